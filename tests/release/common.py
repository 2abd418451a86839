"""What the stored files were made with, and how results are compared with them."""

import json
import platform
import re
from pathlib import Path

import numpy as np
import pytest

import tvmprec

STORED = Path(__file__).resolve().parent / "stored"
TARGET = "x86-avx2"
SMALL_SHAPES = [{"x": (1, 3, 8, 8)}, {"x": (2, 3, 8, 8)}]
# For each model that has statistics. Keeping batch norm out of a layer puts a split in the plan.
OVERRIDES = {"mixed": {"/late_norm": "fp32"}, "quantized": {}}
TRAINING = {
    "batch": 4,
    "lr": 0.05,
    "momentum": 0.8,
    "precision": "int8",
    "overrides": {"/y": "fp32"},
    "shapes": SMALL_SHAPES[0],
    "target": TARGET,
    "freeze_statistics": False,
    "seed": 3,
}


def host_runs_target():
    if platform.machine() != "x86_64":
        return False
    features = {"avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe"}
    return features <= set(Path("/proc/cpuinfo").read_text().split())


def skip_unless_host_runs_target():
    if not host_runs_target():
        pytest.skip(f"this CPU cannot run {TARGET}")


def stored_json(name):
    return json.loads((STORED / name).read_text())


def images():
    with np.load(STORED / "data.npz") as data:
        return data["x"]


def run_on_images(library):
    with tvmprec.load(library, threads=1) as model:
        return np.concatenate([model.run({"x": image[None]})["y"] for image in images()])


def relative_error(got, want):
    assert np.shape(got) == np.shape(want)
    return np.linalg.norm(np.subtract(got, want)) / np.linalg.norm(want)


def layer_rows(layers):
    """Without `kernel` and `schedule`, which a faster compiler is free to change."""
    fields = ("name", "op", "precision", "nodes", "fused", "reason", "operations")
    return [{field: getattr(layer, field) for field in fields} for layer in layers]


def tiles(layers):
    """Of the layers that have knobs. A chained layer has two tiles."""
    return {x.name: re.findall(r"\d+x\d+", x.kernel) for x in layers if x.schedule}


def leaves(value, path=""):
    """Nested JSON as one dictionary, so that a difference is reported with its place."""
    if not value or not isinstance(value, dict | list):
        return {path: str(value) if isinstance(value, dict | list) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in leaves(item, f"{path}/{key}").items()}


def assert_contains(got, want, **tolerance):
    """`got` may have more keys than `want`. The tolerance is for floats."""
    got = leaves(got)
    for path, value in leaves(want).items():
        wanted = pytest.approx(value, **tolerance) if isinstance(value, float) else value
        assert got.get(path, "missing") == wanted, path
