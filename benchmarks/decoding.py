"""A language model's prompt and steps, beside ONNX Runtime and llama.cpp.

Every engine is fed the same tokens. KL is the mean divergence of its predictions from fp32's.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import numpy as np
from transformers import AutoTokenizer

import tvmprec
from examples.chat import compile_decoder, feed

from .fed_back import FedBack
from .race import SETTLE_SECONDS
from .workloads import Feed, print_heads, print_row, processor

_PROMPT, _STEPS, _CALIBRATION = 128, 64, 48


class LlamaCpp:
    """Install llama-cpp-python from source, so that it is built for this CPU."""

    def __init__(self, file: Path, threads: int) -> None:
        import llama_cpp

        counts = {"n_threads": threads, "n_threads_batch": threads}
        self._model, self._api = llama_cpp.Llama(str(file), verbose=False, **counts), llama_cpp
        self.inputs, self.reset = [SimpleNamespace(name="input_ids")], self._model.reset

    def run(self, inputs: Feed) -> Feed:
        self._model.eval(inputs["input_ids"][0].tolist())
        logits = self._api.llama_get_logits_ith(self._model.ctx, -1)
        return {"logits": np.ctypeslib.as_array(logits, (1, 1, self._model.n_vocab())).copy()}


def read(model: Any, passage: list[int]) -> tuple[np.ndarray, float, float]:
    """The log-probabilities, and the tokens a second of the prompt and of the steps."""
    names, rows, times = {x.name for x in model.inputs}, [], []
    time.sleep(SETTLE_SECONDS)
    model.reset()
    for start, stop in [(0, _PROMPT), *((at, at + 1) for at in range(_PROMPT, len(passage)))]:
        inputs = {k: x for k, x in feed(passage[start:stop], start).items() if k in names}
        before = time.perf_counter()
        rows.append(model.run(inputs)["logits"][0, -1])
        times.append(time.perf_counter() - before)
    logits = np.array(rows, "float64")
    logits -= np.logaddexp.reduce(logits, -1, keepdims=True)
    return logits, _PROMPT / times[0], _STEPS / sum(times[1:])


def bandwidth(nbytes: int, threads: int) -> float:
    """Bytes a second of a plain read of so many, on huge pages where the system gives them."""
    parts = [np.ones(nbytes // 8 // threads, "int64") for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(lambda part: [part.max() for _ in range(_STEPS)], parts))
        return _STEPS * nbytes / (time.perf_counter() - start)


def _engines(
    arguments: argparse.Namespace, text: list[int], scratch: Path
) -> Iterator[tuple[str, Any, Path]]:
    model, threads = arguments.folder / "model.onnx", arguments.threads
    for file in (model, *arguments.peers):
        is_gguf = file.suffix == ".gguf"
        name = f"{'llama.cpp' if is_gguf else 'ONNX Runtime'}, {file.name}"
        yield name, (LlamaCpp if is_gguf else FedBack)(file, threads), file
    for precision in arguments.precisions:
        library, start = scratch / f"{precision}.so", time.perf_counter()
        compile_decoder(model, library, precision, text)
        print(f"Compiled {precision} in {time.perf_counter() - start:.0f} s", flush=True)
        yield f"tvmprec, {precision}", tvmprec.load(library, threads), library


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("folder", type=Path, help="as in examples/chat.py")
    options.add_argument("--peers", type=Path, nargs="*", default=[], help=".gguf and .onnx files")
    options.add_argument("--text", type=Path, help="default: Python's own help")
    options.add_argument("--precisions", nargs="+", default=["fp32", "int8", "int4"])
    options.add_argument("--threads", type=int, default=2)
    options.add_argument("--rounds", type=int, default=7)
    arguments, length = options.parse_args(), _PROMPT + _STEPS
    text = arguments.text.read_text("utf-8") if arguments.text else " ".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(arguments.folder)
    tokens = tokenizer.encode(" ".join(text.split()), verbose=False)
    if len(tokens) < (needed := (_CALIBRATION + arguments.rounds) * length):
        raise SystemExit(f"The text has {len(tokens)} tokens. Give one of {needed}.")
    seen, sizes = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        engines = list(_engines(arguments, tokens[: _CALIBRATION * length], Path(scratch)))
        for start in range(_CALIBRATION * length, needed, length):
            exact = None
            for name, model, file in engines:
                got, prompt, step = read(model, tokens[start : start + length])
                exact, sizes[name] = got if exact is None else exact, file.stat().st_size
                divergence = (np.exp(exact) * (exact - got)).sum(-1).mean()
                seen[name].append(
                    (prompt, step, divergence, bandwidth(sizes[name], arguments.threads))
                )
    print(f"\n{processor()}, threads: {arguments.threads}\n")
    print_heads("Engine", "Prompt", "Step", "KL", "MB", "Plain read, GB/s", "Step's share of it")
    for name, figures in seen.items():
        prompts, steps, divergences, rates = zip(*figures, strict=True)
        print_row(
            name, *(f"{statistics.median(x):.0f}" for x in (prompts, steps)),
            f"{statistics.mean(divergences):.4f}", f"{sizes[name] / 1e6:.0f}",
            f"{statistics.median(rates) / 1e9:.0f}",
            f"{statistics.median(np.divide(steps, rates)) * sizes[name]:.0%}",
        )  # fmt: skip


if __name__ == "__main__":
    main()
