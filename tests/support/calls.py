"""Builds one model from many calls of operators, so that they share a library."""

import itertools
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

import tvmprec
from tests.support.graphs import reference, results, weights


class Call(NamedTuple):
    """Its inputs are names of the model's inputs, other calls, constants, or None."""

    op: str
    inputs: tuple
    attributes: dict
    outputs: int = 1


def op(name, *inputs, outputs=1, **attributes):
    return Call(name, inputs, attributes, outputs)


def build(cases, opset, inputs, as_constants=False):
    nodes, constants, names, numbers = [], [], {}, itertools.count()

    def add(value):
        if value is None or isinstance(value, str):
            return [value or ""]
        if id(value) not in names and isinstance(value, Call):
            operands, name = [add(x)[0] for x in value.inputs], f"{value.op}{next(numbers)}"
            names[id(value)] = [f"{name}_{at}" for at in range(value.outputs)]
            domain, _, op_type = value.op.rpartition(".")
            settings = value.attributes | {"domain": domain or None}
            nodes.append(helper.make_node(op_type, operands, names[id(value)], **settings))
        elif id(value) not in names:
            array, names[id(value)] = np.asarray(value), [f"c{next(numbers)}"]
            array = array.astype("float32") if array.dtype.kind == "f" else array
            constants.append(numpy_helper.from_array(array, names[id(value)][0]))
        return names[id(value)]

    outputs = [helper.make_empty_tensor_value_info(name) for case in cases for name in add(case)]
    tensors = [numpy_helper.from_array(array, name) for name, array in inputs.items()]
    ports = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors]
    ports, constants = ([], constants + tensors) if as_constants else (ports, constants)
    graph = helper.make_graph(nodes, "cases", ports, outputs, constants)
    made = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    made.opset_import.extend(helper.make_opsetid(x, 1) for x in {n.domain for n in nodes} if x)
    return made


def assert_matches(onnx_model, samples, folder):
    library = tvmprec.compile(onnx_model, folder / "model.so").library
    nodes = {name: node for node in onnx_model.graph.node for name in node.output}
    wrong = [
        helper.printable_node(nodes[value.name]) if value.name in nodes else value.name
        for value, got, want in zip(
            onnx_model.graph.output,
            results(library, samples),
            reference(onnx_model, samples),
            strict=True,
        )
        if not same(got, want)
    ]
    assert not wrong, "\n".join(wrong)


def same(got, want, float32_tolerance=1e-5):
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if got.dtype.kind != "f":
        return np.array_equal(got, want)
    tolerance = float32_tolerance if got.dtype == "float32" else 1e-12
    return np.allclose(got, want, tolerance, tolerance, equal_nan=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


INPUTS = {
    "x": normal(1, 4, 7, 6),
    "line": normal(2, 4, 9),
    "cube": normal(1, 2, 4, 5, 3),
    "a": normal(3, 5),
    "b": normal(3, 5, seed=1),
    "v": normal(5),
    "s": np.array(0.75, "float32"),
    "edges": np.array([-np.inf, -100, -2.5, -0.5, 0, 1e-6, 0.5, 1.5, 100, np.inf, np.nan], "f4"),
    "double": normal(3, 5).astype("float64") / 3,
    "long": np.array([[-7, 2**40 + 1, 3], [0, -(2**53) - 1, 9]]),
    "int": np.array([[-7, 8, 3], [0, -1, 9]], "int32"),
    "bytes": np.arange(0, 240, 5, "uint8").reshape(1, 2, 4, 6),
    "flags": normal(3, 5) > 0,
}
BIG = 2**63 - 1


def conv(*shape, x="x", kind="Conv", **attributes):
    return op(kind, x, weights(*shape), **attributes)


def assert_family(cases, opset, folder, inputs=INPUTS, as_constants=False):
    samples = [{} if as_constants else inputs]
    assert_matches(build(cases, opset, inputs, as_constants), samples, folder)
