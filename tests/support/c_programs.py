"""Builds and runs C programs against a compiled library."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tvmprec

SOURCES = Path(__file__).parent / "c"


def make_model(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(*port) for port in inputs],
        [helper.make_tensor_value_info(*port) for port in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def network():
    """Two inputs of different types, and two outputs of different ranks."""
    random = np.random.default_rng(0)
    shapes = {"w1": (32, 8, 3, 3), "w2": (32, 32, 3, 3), "w3": (32, 10), "table": (5, 10)}
    nodes = [
        helper.make_node("Conv", ["image", "w1"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w2"], ["features"], strides=[2, 2]),
        helper.make_node("ReduceMean", ["features"], ["c"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["c", "w3"], ["d"]),
        helper.make_node("Gather", ["table", "ids"], ["e"]),
        helper.make_node("Add", ["d", "e"], ["scores"]),
    ]
    return make_model(
        nodes,
        [("image", TensorProto.FLOAT, [1, 8, 12, 12]), ("ids", TensorProto.INT64, [3])],
        [("scores", TensorProto.FLOAT, [3, 10]), ("features", TensorProto.FLOAT, [1, 32, 5, 5])],
        [(name, random.standard_normal(shape, np.float32) / 8) for name, shape in shapes.items()],
    )


def sample(seed=0):
    random = np.random.default_rng(seed)
    image = random.standard_normal((1, 8, 12, 12), np.float32)
    return {"image": image, "ids": random.integers(0, 5, 3)}


def compile_network(folder, precision, target="native"):
    library, calibration = folder / "model.so", [sample(seed) for seed in range(1, 9)]
    tvmprec.compile(network(), library, precision=precision, calibration=calibration, target=target)
    return library


def call(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, timeout=300, **options)
    assert result.returncode == status, result.stderr.decode(errors="replace")
    return result


def build(source, *libraries, flags=("-std=c99",), machine=None):
    folder = libraries[0].parent
    # Naming a target keeps zig to the baseline instructions, which an emulated CPU has too.
    target = f"{machine or platform.machine()}-linux-gnu.2.17"
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target]
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-fno-sanitize=undefined"]
    program = folder / source.stem
    call(*compiler, *strict, f"-I{folder}", *flags, source, "-x", "none", *libraries, "-o", program)
    return program


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")
