"""Latency and fidelity beside ONNX Runtime and OpenVINO, in every precision."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .chart import Cell, draw
from .engines import Engine, open_engine
from .peers import ncnn_peers, peers
from .workloads import (
    Feed,
    Workload,
    parser,
    prepare,
    print_heads,
    print_row,
    processor,
    signal_to_noise,
)

SETTLE_SECONDS = 0.2  # Lets the previous engine's threads stop spinning.
_BURST_SECONDS = 0.3


def latencies(engines: Mapping[str, Engine], feed: Feed, rounds: int) -> dict[str, float]:
    """Medians in ms. Engines take turns, so that a noisy machine slows them all alike."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for name, engine in list(engines.items()) * rounds:
        time.sleep(SETTLE_SECONDS)
        engine(feed)
        end = time.perf_counter() + _BURST_SECONDS
        while (start := time.perf_counter()) < end:
            engine(feed)
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(seen) for name, seen in times.items()}


def race(
    workload: Workload,
    precision: str,
    feeds: list[Feed],
    want: np.ndarray,
    arguments: argparse.Namespace,
) -> Cell:
    engines = {}
    with tempfile.TemporaryDirectory() as folder:
        library, start = Path(folder) / "model.so", time.perf_counter()
        workload.compile(
            precision, library, target=arguments.target, threads=arguments.threads, cache=False
        )
        seconds = time.perf_counter() - start
        rivals = (ncnn_peers if arguments.peers == "ncnn" else peers)(workload, precision)
        rivals = {name: x for name, x in rivals.items() if name.startswith(arguments.peers)}
        for name, path in {"tvmprec": library, **rivals}.items():
            try:
                engines[name] = open_engine(name, str(path), workload.shapes, arguments.threads)
            except RuntimeError as error:
                print(f"{name} cannot run {workload.name} in {precision}: {error}")
    times = latencies(engines, feeds[0], arguments.rounds)
    peer = min(times.keys() - {"tvmprec"}, key=times.__getitem__)
    decibels = [
        signal_to_noise(np.concatenate([engines[name](feed).copy() for feed in feeds]), want)
        for name in ("tvmprec", peer)
    ]
    cell = Cell(workload.name, precision, times[peer] / times["tvmprec"])
    print_row(
        workload.name, precision, f"{times['tvmprec']:.2f}", f"{times[peer]:.2f}", peer,
        f"{cell.speedup:.2f}", *(f"{value:.1f}" for value in decibels), f"{seconds:.0f}",
    )  # fmt: skip
    return cell


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--precisions", nargs="+", default=["fp32", "bf16", "int8"])
    options.add_argument("--target", default="native")
    options.add_argument(
        "--peers", default="", choices=["onnxruntime", "openvino", "ncnn"], help="only this one"
    )
    options.add_argument("--rounds", type=int, default=7)
    options.add_argument("--chart", type=Path, default=Path("build/speed.svg"))
    arguments, cells = options.parse_args(), []
    workloads = prepare(arguments)
    setting = f"{processor()}, batch {arguments.batch}, threads: {arguments.threads}"
    print(setting, end="\n\n")
    print_heads(
        "Model",
        "Precision",
        "ms",
        "Peer's ms",
        "Fastest peer",
        "Speed-up",
        "dB",
        "Peer's dB",
        "Compile, s",
    )
    for workload in workloads:
        feeds = workload.feeds("eval", arguments.samples)
        reference = open_engine("onnxruntime", str(workload.model), {}, arguments.threads)
        want = np.concatenate([reference(feed) for feed in feeds])
        cells += [
            race(workload, precision, feeds, want, arguments) for precision in arguments.precisions
        ]
    print(f"\nGeometric mean: {statistics.geometric_mean(cell.speedup for cell in cells):.2f}")
    draw(cells, setting, arguments.chart)
    print(f"Wrote {arguments.chart}")


if __name__ == "__main__":
    main()
