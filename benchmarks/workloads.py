"""The models that are measured, and the options that every benchmark shares."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tvmprec
from tvmprec.tuning.machine import cpu_model

Feed = dict[str, np.ndarray]

NAMES = (
    *("resnet50", "mobilenetv2", "minilm", "distilbert", "vit"),
    *("detector", "unet", "upscaler", "whisper"),
)


@dataclass(frozen=True)
class Workload:
    name: str
    model: Path
    batch: int

    def feeds(self, part: str, most: int | None = None) -> list[Feed]:
        """`part` is "calib" or "eval"."""
        arrays = {k: v[:most] for k, v in np.load(self.model.with_suffix(f".{part}.npz")).items()}
        arrays.pop("label", None)
        starts = range(0, len(next(iter(arrays.values()))) - self.batch + 1, self.batch)
        return [{k: v[at : at + self.batch] for k, v in arrays.items()} for at in starts]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds("calib", self.batch)[0].items()}

    def options(self, precision: str) -> dict[str, Any]:
        """For `compile` and `tune`."""
        calibration = self.feeds("calib") if precision == "int8" else None
        return {"precision": precision, "calibration": calibration, "shapes": self.shapes}

    def compile(self, precision: str, library: Path, **options: Any) -> None:
        tvmprec.compile(self.model, library, **self.options(precision), **options)


def parser(description: str | None) -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(description=description)
    add = shared.add_argument
    add(
        "names", nargs="*", default=NAMES, help="built-in workloads, or others that are in --folder"
    )
    add(
        "--folder",
        type=Path,
        default=Path("build/workloads"),
        help="holds NAME.onnx, NAME.calib.npz and NAME.eval.npz",
    )
    add("--photos", type=Path, help="a folder; used when a workload is first made")
    add("--sentences", type=Path, help="a text or .tsv file; likewise")
    add("--batch", type=int, default=1)
    add("--threads", type=int, default=2)
    add("--samples", type=int, default=400, help="for fidelity")
    return shared


def prepare(arguments: argparse.Namespace) -> list[Workload]:
    """Makes what is not in the folder yet."""
    workloads = []
    for name in arguments.names:
        suffix = f"-batch{arguments.batch}" if arguments.batch > 1 else ""
        path = arguments.folder / f"{name}{suffix}.onnx"
        if not path.exists():
            if name not in NAMES:
                raise SystemExit(
                    f"There is no {path}. The built-in workloads are {', '.join(NAMES)}."
                )
            from .export import export

            path.parent.mkdir(parents=True, exist_ok=True)
            export(name, path, arguments.batch, arguments.photos, arguments.sentences)
        workloads.append(Workload(name, path, arguments.batch))
    return workloads


def signal_to_noise(got: np.ndarray, want: np.ndarray) -> float:
    noise = max(np.square(got - want, dtype="float64").sum(), 1e-30)
    return float(10 * np.log10(np.square(want, dtype="float64").sum() / noise))


def processor() -> str:
    return cpu_model(Path("/proc/cpuinfo").read_text())


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heads(*heads: str) -> None:
    print_row(*heads)
    print_row(*["---"] * len(heads))
