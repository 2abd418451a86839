"""Sentences at their own lengths, alone and in mixed batches, beside ONNX Runtime and OpenVINO."""

import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import tvmprec

from .engines import Engine, open_engine
from .peers import peers
from .race import SETTLE_SECONDS
from .workloads import Feed, parser, prepare, print_heads, print_row, processor, signal_to_noise

MASK, LARGEST_BATCH, LONGEST = "attention_mask", 16, 512


def batched(sentences: Sequence[Feed], sizes: Sequence[int]) -> list[Feed]:
    """Each batch is cut to its longest sentence. Sentences that fill no batch are left out."""
    batches, start = [], 0
    for size in sizes:
        if len(chosen := sentences[start : start + size]) < size:
            break
        length, start = max(int(x[MASK].sum()) for x in chosen), start + size
        batches.append({k: np.concatenate([x[k][:, :length] for x in chosen]) for k in chosen[0]})
    return batches


def stream_times(
    engines: Mapping[str, Engine], stream: Sequence[Feed], rounds: int
) -> dict[str, float]:
    """Medians in ms for the whole stream. Engines take turns."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for name, engine in list(engines.items()) * rounds:
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        for feed in stream:
            engine(feed)
        times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(seen) for name, seen in times.items()}


def real_tokens(engine: Engine, stream: Sequence[Feed]) -> np.ndarray:
    return np.concatenate([engine(feed)[feed[MASK] > 0] for feed in stream])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    options.add_argument("--rounds", type=int, default=7)
    options.set_defaults(names=["minilm"], samples=200)
    arguments = options.parse_args()
    print(f"{processor()}, threads: {arguments.threads}", end="\n\n")
    print_heads(
        "Model",
        "Precision",
        "Batches",
        "ms",
        "Peer's ms",
        "Fastest peer",
        "Speed-up",
        "dB",
        "Peer's dB",
    )
    for workload in prepare(arguments):
        sentences, calibration = workload.feeds("eval", arguments.samples), workload.feeds("calib")
        mixed = np.random.default_rng(0).integers(1, LARGEST_BATCH + 1, len(sentences)).tolist()
        streams = {"of 1": [1] * len(sentences), f"of 1 to {LARGEST_BATCH}": mixed}
        shapes = {MASK: (tvmprec.Dim(1, LARGEST_BATCH), tvmprec.Dim(1, LONGEST))}
        reference = open_engine("onnxruntime", str(workload.model), {}, arguments.threads)
        for precision in arguments.precisions:
            with tempfile.TemporaryDirectory() as folder:
                library = tvmprec.compile(
                    workload.model, Path(folder, "model.so"), precision=precision, shapes=shapes,
                    calibration=batched(calibration, [1] * len(calibration)),
                ).library  # fmt: skip
                files = {"tvmprec": library, **peers(workload, precision, is_ragged=True)}
                engines = {
                    k: open_engine(k, str(x), {}, arguments.threads) for k, x in files.items()
                }
            for label, sizes in streams.items():
                stream = batched(sentences, sizes)
                results = {name: real_tokens(engine, stream) for name, engine in engines.items()}
                times, want = (
                    stream_times(engines, stream, arguments.rounds),
                    real_tokens(reference, stream),
                )
                peer = min(times.keys() - {"tvmprec"}, key=times.__getitem__)
                print_row(
                    workload.name, precision, label, f"{times['tvmprec']:.0f}",
                    f"{times[peer]:.0f}", peer, f"{times[peer] / times['tvmprec']:.2f}",
                    *(f"{signal_to_noise(results[name], want):.1f}" for name in ("tvmprec", peer)),
                )  # fmt: skip


if __name__ == "__main__":
    main()
