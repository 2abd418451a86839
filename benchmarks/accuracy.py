"""The signal-to-noise ratio of int8 with each option changed alone, beside the peers'."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import tvmprec

from .engines import open_engine
from .peers import peers
from .workloads import Workload, parser, prepare, print_heads, print_row, signal_to_noise

VARIANTS: dict[str, dict[str, Any]] = {
    "Default": {},
    "mse": {"ranges": "mse"},
    **{method: {"ranges": method} for method in ("minmax", "percentile", "entropy")},
    "No bias correction": {"bias_correction": False},
    "No equalization": {"equalization": False},
    "No row scales": {"row_scales": False},
    "Per-tensor weights": {"weights": "per-tensor"},
}


def measure(workload: Workload, samples: int, threads: int, library: Path) -> list[float]:
    feeds, shapes = workload.feeds("eval", samples), workload.shapes

    def outputs(engine: str, path: Path) -> np.ndarray:
        run = open_engine(engine, str(path), shapes, threads)
        return np.concatenate([run(feed).copy() for feed in feeds])

    want, results = outputs("onnxruntime", workload.model), []
    statistics = tvmprec.calibrate(workload.model, workload.feeds("calib"), shapes=shapes)
    for changes in VARIANTS.values():
        options = tvmprec.Quantization(**changes)
        tvmprec.compile(
            workload.model,
            library,
            precision="int8",
            calibration=statistics,
            shapes=shapes,
            quantization=options,
        )
        results.append(outputs("tvmprec", library))
    files = peers(workload, "int8")
    results += [outputs(engine, files[engine]) for engine in ("onnxruntime", "openvino+f32")]
    return [signal_to_noise(got, want) for got in results]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    workloads = prepare(arguments)
    print_heads("Model", *VARIANTS, "ONNX Runtime", "OpenVINO")
    with tempfile.TemporaryDirectory() as folder:
        for workload in workloads:
            decibels = measure(
                workload, arguments.samples, arguments.threads, Path(folder) / "model.so"
            )
            print_row(workload.name, *(f"{value:.1f}" for value in decibels))


if __name__ == "__main__":
    main()
