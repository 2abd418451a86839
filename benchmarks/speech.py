"""A Piper voice, whose output's length depends on its data, beside ONNX Runtime."""

# ruff: noqa: RUF001 - The phonemes are IPA.
import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import tvmprec

from .engines import open_engine
from .ragged import stream_times
from .workloads import Feed, print_heads, print_row, processor, signal_to_noise

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PHONEMES = (
    "ɡˈʊd mˈɔːɹnɪŋ.",
    "ðə nˈɛkst tɹˈeɪn lˈiːvz fɹʌm plˈætfɔːɹm fˈoːɹ.",
    "tˈɜːn lˈɛft æt ðə bɹˈɪdʒ, ðˈɛn fˈɑːloʊ ðə ɹˈɪvɚ "
    "fɔːɹ ɐbˌaʊt tˈuː mˈaɪlz ʌntˈɪl juː sˈiː ðə mˈɪl.",
)


def spoken(phonemes: str, ids: dict[str, list[int]], scales: list[float]) -> Feed:
    """Piper marks the start and the end, and follows each phoneme with a pad."""
    numbers = [n for letter in f"^{phonemes}" for n in (*ids[letter], *ids["_"])] + ids["$"]
    return {
        "input": np.array([numbers]),
        "input_lengths": np.array([len(numbers)]),
        "scales": np.array(scales, "float32"),
    }


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--voice", type=Path, help="an .onnx file with its .onnx.json")
    options.add_argument("--threads", type=int, default=2)
    options.add_argument("--rounds", type=int, default=9)
    arguments = options.parse_args()
    voice, settings = (
        Path(
            f"{arguments.voice}{suffix}"
            if arguments.voice
            else hf_hub_download("rhasspy/piper-voices", _VOICE + suffix)
        )
        for suffix in ("", ".json")
    )
    ids = json.loads(settings.read_text("utf-8"))["phoneme_id_map"]
    with tempfile.TemporaryDirectory() as folder:
        library, start = Path(folder, "model.so"), time.perf_counter()
        tvmprec.compile(voice, library, shapes={"input": (1, tvmprec.Dim(1, 512))}, cache=False)
        seconds = time.perf_counter() - start
        print(f"{processor()}, threads: {arguments.threads}, compiled in {seconds:.0f} s\n")
        files = {"tvmprec": library, "onnxruntime": voice}
        engines = {k: open_engine(k, str(x), {}, arguments.threads) for k, x in files.items()}
    print_heads("Ids", "Samples", "ms", "ONNX Runtime's ms", "Speed-up", "dB")
    for phonemes in _PHONEMES:
        feed = spoken(phonemes, ids, [0, 1, 0])  # Without noise, both give the same sound.
        got, want = (engine(feed) for engine in engines.values())
        ours, peer = stream_times(engines, [feed], arguments.rounds).values()
        print_row(
            feed["input"].size,
            got.size,
            f"{ours:.1f}",
            f"{peer:.1f}",
            f"{peer / ours:.2f}",
            f"{signal_to_noise(got, want):.0f}",
        )


if __name__ == "__main__":
    main()
