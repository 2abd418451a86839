"""Builds a bundle that checks and times CUDA libraries on any GPU machine with NumPy."""

import argparse
import json
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tvmprec
from tvmprec.schedules.targets import CUDA_TARGETS
from tvmprec.support.files import replacing

from .gpu_check_models import MODELS
from .gpu_check_run import relative_error

PRECISIONS = ("fp32", "fp16", "bf16", "int8")
_MOST_BYTES = 60_000_000


def fill(
    folder: Path, models: Sequence[str], targets: Sequence[str], precisions: Sequence[str]
) -> None:
    """A library may be half again as far from ONNX Runtime as its plan is on this CPU."""
    package = Path(tvmprec.__file__).parent
    loader = ("__init__.py", "support/__init__.py", "support/errors.py", "runtime/*.py")
    for source in (path for pattern in loader for path in package.glob(pattern)):
        copy = folder / source.relative_to(package.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    shutil.copy(Path(__file__).with_name("gpu_check_run.py"), folder / "check.py")
    manifest: dict[str, dict[str, object]] = {}
    for name in models:
        model, feed = MODELS[name]()
        onnx.save(model, folder / f"{name}.onnx")
        (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
        arrays: dict[str, Any] = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
        arrays.update(feed, wanted=wanted)
        np.savez(folder / f"{name}.npz", **arrays)
        limits = {}
        for precision in precisions:
            print(f"Compiling {name} in {precision}", flush=True)
            host = tvmprec.compile(
                model, folder / "host.so", precision=precision, calibration=[feed]
            )
            with tvmprec.load(host.library) as loaded:
                (got,) = loaded.run(feed).values()
            limits[precision] = 1.5 * relative_error(got, wanted) + 1e-5
            for target in targets:
                library = folder / f"{name}-{precision}-{target}.so"
                tvmprec.compile(model, library, plan=host.plan, target=target)
        nodes = [
            (
                node.op_type,
                list(node.input),
                node.output[0],
                {x.name: helper.get_attribute_value(x) for x in node.attribute},
            )
            for node in model.graph.node
        ]
        manifest[name] = {"inputs": list(feed), "limits": limits, "nodes": nodes}
    for unused in (folder / "host.so", *folder.glob("*.h")):
        unused.unlink()
    document = {"format_version": 1, "targets": list(targets), "models": manifest}
    (folder / "manifest.json").write_text(json.dumps(document))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [target.name for target in CUDA_TARGETS]
    add("--output", type=Path, default=Path("build/gpu-check.tar.gz"))
    add("--targets", nargs="+", choices=names, default=["cuda-sm75", "cuda-sm80", "cuda-sm90"])
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    arguments = parser.parse_args(argv)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, replacing(arguments.output) as draft:
        fill(Path(scratch), arguments.models, arguments.targets, arguments.precisions)
        with tarfile.open(draft, "w:gz", compresslevel=6) as archive:
            archive.add(scratch, "gpu-check")
        if (size := draft.stat().st_size) >= _MOST_BYTES:
            raise SystemExit(f"The bundle would have {size / 1e6:.0f} MB. Name fewer --targets.")
    print(f"Wrote {arguments.output} ({size / 1e6:.0f} MB). On a machine with a GPU:")
    print(f"  tar xf {arguments.output.name} && python3 gpu-check/check.py")


if __name__ == "__main__":
    main()
