"""Chat with a small language model, compiled to int4 with its cache in the handle.

    pip install optimum-onnx onnxruntime  # in an environment of its own
    optimum-cli export onnx -m HuggingFaceTB/SmolLM2-135M-Instruct smollm2
    python -m examples.chat smollm2  # needs `pip install '.[examples]'`

The first start compiles the model, for about two minutes. End with Ctrl-D.
"""

import argparse
import operator
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import tvmprec

MAX_LENGTH, LONGEST_PIECE, LONGEST_ANSWER = 2048, 512, 256
_SAMPLES, _SAMPLE_LENGTH = 48, 192


def feed(tokens: Sequence[int], before: int) -> dict[str, np.ndarray]:
    """The mask and the positions count the tokens that are in the cache, as in ONNX Runtime."""
    total = before + len(tokens)
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, total), "int64"),
        "position_ids": np.arange(before, total)[None],
    }


def compile_decoder(model: Path, library: Path, precision: str, text: Sequence[int]) -> None:
    """int4 rounds its weights to suit the tokens of `text`."""
    starts = range(0, len(text), _SAMPLE_LENGTH)[:_SAMPLES]
    tvmprec.compile(
        model,
        library,
        precision=precision,
        calibration=[feed(text[at : at + _SAMPLE_LENGTH], 0) for at in starts],
        shapes={
            "input_ids": (1, tvmprec.Dim(1, LONGEST_PIECE)),
            "attention_mask": (1, tvmprec.Dim(1, MAX_LENGTH)),
        },
        state={"past_key_values.*": "present.*"},
        max_length=MAX_LENGTH,
        last_position=["logits"],
    )


class Generator:
    """It remembers what is in the cache, and runs only the part of a prompt that is new."""

    def __init__(self, model: Any, temperature: float = 0) -> None:
        self._model, self._temperature = model, temperature
        self._cached: list[int] = []
        self._random = np.random.default_rng()

    def continuation(self, prompt: list[int], end: int) -> Iterator[int]:
        # At least one token must run, to give the next one's logits.
        shared = sum(takewhile(bool, map(operator.eq, self._cached, prompt[:-1])))
        self._model.truncate(shared)
        del self._cached[shared:]
        new = prompt[shared:]
        for _ in range(min(LONGEST_ANSWER, MAX_LENGTH - len(prompt))):
            for at in range(0, len(new), LONGEST_PIECE):
                piece = new[at : at + LONGEST_PIECE]
                logits = self._model.run(feed(piece, len(self._cached)))["logits"][0, -1]
                self._cached += piece
            noise = self._random.gumbel(size=len(logits)) * self._temperature
            if (token := int((logits + noise).argmax())) == end:
                return
            new = [token]
            yield token


def main() -> None:
    from transformers import AutoTokenizer

    options = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options.add_argument("folder", type=Path, help="that optimum-cli wrote")
    options.add_argument("--precision", default="int4")
    options.add_argument("--temperature", type=float, default=0.3)
    arguments = options.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.folder)
    if not (library := arguments.folder / f"{arguments.precision}.so").exists():
        # Python's own help stands in for text like the users'.
        text = tokenizer.encode(" ".join(" ".join(topics.values()).split())[:60_000], verbose=False)
        compile_decoder(arguments.folder / "model.onnx", library, arguments.precision, text)
    generator, messages = Generator(tvmprec.load(library), arguments.temperature), []
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        if len(prompt := tokenizer.encode(text, add_special_tokens=False)) >= MAX_LENGTH:
            raise SystemExit(f"The chat has reached {MAX_LENGTH} tokens. Start a new one.")
        answer, shown = [], ""
        for token in generator.continuation(prompt, tokenizer.eos_token_id):
            answer.append(token)
            whole = tokenizer.decode(answer).rstrip("\ufffd")  # A character may span tokens.
            print(whole[len(shown) :], end="", flush=True)
            shown = whole
        messages.append({"role": "assistant", "content": shown})
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (OSError, tvmprec.Error) as error:
        sys.exit(str(error))
