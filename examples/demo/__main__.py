"""Downloads a ResNet-18, compiles it in three precisions and classifies a photo with each."""

import json
import statistics
import sys
import timeit
from pathlib import Path

import numpy as np
import onnx
import rich
from huggingface_hub import hf_hub_download
from rich.table import Column, Table
from safetensors.numpy import load_file

import tvmprec

from .photos import CAT, as_pixels, calibration_pixels, read_photo
from .resnet18 import INPUT, OUTPUT, resnet18

FOLDER = Path("build/demo")
WEIGHTS_REPOSITORY = "timm/resnet18.a1_in1k"
CLASSES_REPOSITORY = "microsoft/resnet-50"  # Its configuration names ImageNet's classes.


def download(repository: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The client's errors have no common base.
        sys.exit(
            f"Cannot download {file} of {repository} from Hugging Face. Check the connection and "
            f"run the demo again; it downloads 47 MB, once.\nCause: {error}"
        )


def classify(library: Path, pixels: np.ndarray) -> tuple[int, float, float]:
    """The likeliest class, its probability, and the median seconds of a run."""
    with tvmprec.load(library) as model:
        logits = model.run({INPUT: pixels})[OUTPUT][0]
        seconds = timeit.repeat(lambda: model.run({INPUT: pixels}), number=1, repeat=100)
    odds = np.exp(logits - logits.max())
    return int(odds.argmax()), float(odds.max() / odds.sum()), statistics.median(seconds)


def main() -> None:
    print(f"Fetching {WEIGHTS_REPOSITORY}", flush=True)
    weights = load_file(download(WEIGHTS_REPOSITORY, "model.safetensors"))
    classes = json.loads(download(CLASSES_REPOSITORY, "config.json").read_text())["id2label"]
    FOLDER.mkdir(parents=True, exist_ok=True)
    model = FOLDER / "resnet18.onnx"
    onnx.save(resnet18(weights), model)

    calibration = [{INPUT: pixels} for pixels in calibration_pixels()]
    cat = as_pixels(read_photo(CAT))
    numbers = (Column(name, justify="right") for name in ("confidence", "latency", "size"))
    table = Table("precision", "class", *numbers, box=None)
    for precision in ("fp32", "bf16", "int8"):
        library = FOLDER / f"resnet18-{precision}.so"
        print(f"Compiling {library}", flush=True)
        report = tvmprec.compile(model, library, precision=precision, calibration=calibration)
        index, probability, seconds = classify(library, cat)
        table.add_row(
            precision,
            classes[str(index)].split(",")[0],
            f"{probability:.1%}",
            f"{seconds * 1e3:.2f} ms",
            f"{report.size / 1e6:.1f} MB",
        )
    print(f"\nA photo of a cat, on {report.target}:\n")
    rich.print(table)


if __name__ == "__main__":
    try:
        main()
    except tvmprec.Error as error:
        sys.exit(str(error))
