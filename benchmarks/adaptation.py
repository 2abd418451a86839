"""What `adapt` wins back on the demo's ResNet-18, scored on photos that it has not seen."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from safetensors.numpy import load_file

import tvmprec
from examples.demo.__main__ import WEIGHTS_REPOSITORY, download
from examples.demo.resnet18 import INPUT, OUTPUT, resnet18
from tvmprec.data.folders import photos_in
from tvmprec.data.samples import samples
from tvmprec.runtime.info import TensorInfo

_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], "float32")[..., None, None]
_NOISE = 0.1  # The standard deviation, for pixels from 0 to 1.


def read_photos(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Pixels from 0 to 1, and labels."""
    read = samples(
        tvmprec.Images(folder, resize=224), [TensorInfo(INPUT, "float32", (1, 3, 224, 224))]
    )
    labels = np.array([int(path.stem) for path in photos_in(folder)])
    return np.concatenate([sample[INPUT] for sample in read]), labels


def normalized(pixels: np.ndarray) -> np.ndarray:
    return (pixels - _MEAN) / _STD


def scores(
    model: onnx.ModelProto | Path, x: np.ndarray, folder: Path, **options: Any
) -> np.ndarray:
    with tvmprec.load(tvmprec.compile(model, folder / "model.so", **options).library) as library:
        return np.concatenate([library.run({INPUT: row[None]})[OUTPUT] for row in x])


def after_a_shift(
    model: onnx.ModelProto, pixels: np.ndarray, labels: np.ndarray, folder: Path
) -> None:
    noise = np.random.default_rng(0).standard_normal(pixels.shape, "float32")
    noisy = normalized((pixels + _NOISE * noise).clip(0, 1))
    adapted = tvmprec.adapt(model, folder / "shifted.onnx", data={INPUT: noisy[::2]}).output
    print("| Photos | Model | Top-1 |\n| --- | --- | --- |")
    for photos, x, name, source in (
        ("Clean", normalized(pixels), "Original", model),
        ("Noisy", noisy, "Original", model),
        ("Noisy", noisy, "Re-estimated", adapted),
    ):
        right = scores(source, x[1::2], folder).argmax(1) == labels[1::2]
        print(f"| {photos} | {name} | {right.mean():.1%} |", flush=True)


def in_int8(
    model: onnx.ModelProto, pixels: np.ndarray, labels: np.ndarray, folder: Path, **training: Any
) -> None:
    seen, held_out = {INPUT: normalized(pixels[::2])}, normalized(pixels[1::2])
    exact = scores(model, held_out, folder)
    print("| Model | Relative L2 error | Agreement with fp32 | Top-1 |\n| --- | --- | --- | --- |")

    def row(name: str, got: np.ndarray) -> None:
        error, classes = np.linalg.norm(got - exact) / np.linalg.norm(exact), got.argmax(1)
        agreement, top = np.mean(classes == exact.argmax(1)), np.mean(classes == labels[1::2])
        print(f"| {name} | {error:.2%} | {agreement:.1%} | {top:.1%} |", flush=True)

    row("fp32", exact)
    row("int8, calibrated", scores(model, held_out, folder, precision="int8", calibration=seen))
    tuned = tvmprec.adapt(model, folder / "tuned.onnx", data=seen, precision="int8", **training)
    row("int8, fine-tuned", scores(tuned.output, held_out, folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", type=Path, required=True, help="named by ImageNet class: 207.jpg"
    )
    parser.add_argument("--only", choices=("shift", "int8"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-3)
    arguments = parser.parse_args()
    model = resnet18(load_file(download(WEIGHTS_REPOSITORY, "model.safetensors")))
    pixels, labels = read_photos(arguments.photos)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "int8":
            after_a_shift(model, pixels, labels, Path(scratch))
            print()
        if arguments.only != "shift":
            training = {name: getattr(arguments, name) for name in ("steps", "batch", "lr")}
            in_int8(model, pixels, labels, Path(scratch), **training)


if __name__ == "__main__":
    main()
