"""Whisper's encoder and decoder on one recording, beside ONNX Runtime."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from onnxruntime.quantization import quantize_dynamic
from transformers import WhisperProcessor

import tvmprec
from examples.transcribe import PROMPT, compile_whisper, transcribe, windows_of

from .fed_back import FedBack
from .race import latencies
from .workloads import print_heads, print_row, processor

_PARTS = ("encoder_model.onnx", "decoder_model_merged.onnx")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("folder", type=Path, help="as in examples/transcribe.py")
    options.add_argument("recording", type=Path, help="its first 30 s are transcribed")
    options.add_argument("--calibration", type=Path, help="another recording, for int8")
    options.add_argument("--threads", type=int, default=2)
    options.add_argument("--rounds", type=int, default=7)
    arguments = options.parse_args()
    whisper = WhisperProcessor.from_pretrained(arguments.folder)
    window, tokenizer = windows_of(arguments.recording, whisper)[0], whisper.tokenizer
    others = windows_of(arguments.calibration or arguments.recording, whisper)
    settings = window, tokenizer.convert_tokens_to_ids(PROMPT), tokenizer.eos_token_id

    def run(models: list[Any], _: object) -> Any:
        return transcribe(models[0], models[1], *settings)

    print(f"{processor()}, threads: {arguments.threads}\n")
    print_heads("Precision", "Tokens", "ms", "ONNX Runtime's ms", "Speed-up", "Words", "Its words")
    exact = None
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, name) for name in _PARTS]
        for file in files:
            file.symlink_to((arguments.folder / file.name).resolve())
        for precision in ("fp32", "int8"):
            libraries = compile_whisper(Path(scratch), precision, others)
            own = files if precision == "fp32" else list(map(_quantized, files))
            engines = {
                "tvmprec": partial(run, [tvmprec.load(x, arguments.threads) for x in libraries]),
                "onnxruntime": partial(run, [FedBack(x, arguments.threads) for x in own]),
            }
            texts = [tokenizer.decode(engine({})) for engine in engines.values()]
            exact = exact or texts[1]
            ours, peer = latencies(engines, {}, arguments.rounds).values()
            words = ("fp32's" if text == exact else repr(text) for text in texts)
            times = f"{ours:.0f}", f"{peer:.0f}", f"{peer / ours:.2f}"
            print_row(precision, len(engines["tvmprec"]({})), *times, *words)
    print(f"\n{exact}")


def _quantized(model: Path) -> Path:
    path, extra = model.with_suffix(".int8.onnx"), {"EnableSubgraph": True}
    # With all 8 bits its sums saturate on a CPU without VNNI, and the words are lost.
    quantize_dynamic(
        model, path, ["MatMul"], per_channel=True, reduce_range=True, extra_options=extra
    )
    return path


if __name__ == "__main__":
    main()
