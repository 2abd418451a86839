"""Transcribe English speech with Whisper: an encoder, and a decoder with its caches in the handle.

    pip install optimum-onnx onnxruntime  # in an environment of its own
    optimum-cli export onnx -m openai/whisper-tiny whisper-tiny
    python -m examples.transcribe whisper-tiny speech.wav  # needs `pip install '.[examples]'`

The first start compiles both. In int8, that start's recording calibrates the encoder.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tvmprec

MAX_LENGTH, RATE, WINDOW_SECONDS = 448, 16_000, 30
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def compile_whisper(folder: Path, precision: str, windows: Sequence[np.ndarray]) -> list[Path]:
    """Gives the encoder's library and the decoder's. Those that exist are kept."""
    encoder, decoder = (folder / f"{part}-{precision}.so" for part in ("encoder", "decoder"))
    if not encoder.exists():
        samples = [{"input_features": window} for window in windows]
        source = folder / "encoder_model.onnx"
        tvmprec.compile(source, encoder, precision=precision, calibration=samples)
    if not decoder.exists():
        (hidden,) = tvmprec.inspect(encoder)["outputs"]
        tvmprec.compile(
            folder / "decoder_model_merged.onnx",
            decoder,
            precision=precision,
            shapes={"input_ids": (1, tvmprec.Dim(1, 8)), "encoder_hidden_states": hidden["shape"]},
            state={"past_key_values.*": "present.*"},
            max_length=MAX_LENGTH,
            last_position=["logits"],
        )
    return [encoder, decoder]


def transcribe(
    encoder: Any, decoder: Any, window: np.ndarray, prompt: list[int], end: int
) -> list[int]:
    """The likeliest token at each step. Those after `end` in the vocabulary are no words."""
    (hidden,) = encoder.run({"input_features": window}).values()
    decoder.bind({"encoder_hidden_states": hidden})
    decoder.reset()
    tokens: list[int] = []
    while len(prompt) + len(tokens) < MAX_LENGTH:
        # The first run also fills the cross-attention caches, which later ones leave as they are.
        inputs = {"input_ids": [tokens[-1:] or prompt], "use_cache_branch": [bool(tokens)]}
        logits = decoder.run({name: np.array(x) for name, x in inputs.items()})["logits"]
        if (token := int(logits[0, -1, : end + 1].argmax())) == end:
            break
        tokens.append(token)
    return tokens


def windows_of(recording: Path, processor: Any) -> list[np.ndarray]:
    """The log-mel features of each 30 seconds."""
    import soundfile
    import soxr

    sound, rate = soundfile.read(recording, dtype="float32", always_2d=True)
    sound, length = soxr.resample(sound.mean(1), rate, RATE), RATE * WINDOW_SECONDS
    pieces = (sound[at : at + length] for at in range(0, len(sound), length))
    return [processor(x, sampling_rate=RATE, return_tensors="np").input_features for x in pieces]


def main() -> None:
    from transformers import WhisperProcessor

    options = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options.add_argument("folder", type=Path, help="that optimum-cli wrote")
    options.add_argument("recording", type=Path)
    options.add_argument("--precision", default="fp32")
    arguments = options.parse_args()
    processor = WhisperProcessor.from_pretrained(arguments.folder)
    tokenizer, windows = processor.tokenizer, windows_of(arguments.recording, processor)
    libraries = compile_whisper(arguments.folder, arguments.precision, windows)
    encoder, decoder = map(tvmprec.load, libraries)
    prompt = tokenizer.convert_tokens_to_ids(PROMPT)
    for window in windows:
        tokens = transcribe(encoder, decoder, window, prompt, tokenizer.eos_token_id)
        print(tokenizer.decode(tokens).strip())


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, tvmprec.Error) as error:
        sys.exit(str(error))
