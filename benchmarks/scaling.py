"""CPU time and peak memory of a compile as a graph grows, each in a new process."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tvmprec

SHAPES = ("chain", "residual", "wide", "elementwise", "quantized")
_INPUT = (1, 16, 8, 8)


def graph_of(shape: str, layers: int) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    constants = {"scale": np.array(0.03, "float32"), "zero": np.array(128, "uint8")}

    def add(op: str, *operands: str | np.ndarray, **attributes: int | list[int]) -> str:
        name = f"t{len(nodes)}"
        arrays = {f"{name}.{at}": x for at, x in enumerate(operands) if not isinstance(x, str)}
        inputs = [x if isinstance(x, str) else f"{name}.{at}" for at, x in enumerate(operands)]
        constants.update(arrays)
        nodes.append(helper.make_node(op, inputs, [name], name, None, None, None, **attributes))
        return name

    def conv(x: str) -> str:
        weights: str | np.ndarray = random.standard_normal((16, 16, 3, 3), "float32") / 9
        if shape == "quantized":
            x = add("DequantizeLinear", add("QuantizeLinear", x, "scale", "zero"), "scale", "zero")
            steps = random.integers(-127, 128, (16, 16, 3, 3), "int8")
            weights = add("DequantizeLinear", steps, np.array(0.001, "float32"))
        return add("Tanh", add("Conv", x, weights, pads=[1] * 4))

    last = add("Concat", *(conv("x") for _ in range(layers)), axis=1) if shape == "wide" else "x"
    for _ in range(0 if shape == "wide" else layers):
        if shape == "elementwise":
            last = add("Tanh", add("Add", last, random.standard_normal(8, "float32")))
        else:
            last = add("Add", conv(last), last) if shape == "residual" else conv(last)
    graph = helper.make_graph(
        nodes,
        shape,
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, _INPUT)],
        [helper.make_tensor_value_info(last, onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def compile_once(shape: str, precision: str, layers: int) -> tuple[float, float]:
    """Seconds of CPU, the linker's included, and MB. Both count starting Python and TVM."""
    samples = [{"x": np.random.default_rng(n).standard_normal(_INPUT, "float32")} for n in range(4)]
    with tempfile.TemporaryDirectory() as folder:
        model, library = graph_of(shape, layers), Path(folder) / "model.so"
        tvmprec.compile(model, library, precision=precision, calibration=samples, cache=False)
    usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(x.ru_utime + x.ru_stime for x in usage), max(x.ru_maxrss for x in usage) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--layers", nargs=2, type=int, default=[100, 1000])
    arguments = parser.parse_args()
    few, many = arguments.layers
    print(f"| Graph | Precision | s at {few} | s at {many} | MB at {few} | MB at {many} |")
    print("| --- " * 6 + "|")
    for shape in arguments.graphs:
        for precision in arguments.precisions:
            seconds, sizes = zip(
                *(_measured(shape, precision, n) for n in (few, many)), strict=True
            )
            cells = [*(f"{x:.1f}" for x in seconds), *(f"{x:.0f}" for x in sizes)]
            print("|", " | ".join([shape, precision, *cells]), "|", flush=True)


def _measured(*case: object) -> list[float]:
    script = f"from benchmarks.scaling import compile_once; print(list(compile_once{case!r}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


if __name__ == "__main__":
    main()
