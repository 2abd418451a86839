"""Lets a probe show its inner tensors as they lie in memory, with no kernel to rearrange them."""

import json
from collections.abc import Sequence

import tvm
from tvm import ir, relax

from ..ir.extents import Size
from ..ir.graph import OBSERVATIONS_ATTRIBUTE, Graph, dtype_of, shape_of
from ..ir.observation import Observation
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..ir.variables import from_json, to_json


def ObserveTensors(names: Sequence[str]) -> Pass:
    """The function's last results are these tensors. Each gives way to what it rearranges."""
    return function_pass("ObserveTensors", lambda graph: _observe(graph, names))


def observations_of(module: tvm.IRModule) -> list[Observation]:
    """One for each of the last results."""
    return [
        Observation(name, dtype, _sizes(shape), [(step, _sizes(x)) for step, x in steps])
        for name, dtype, shape, steps in json.loads(
            module["main"].attrs.get(OBSERVATIONS_ATTRIBUTE, "[]")
        )
    ]


def _sizes(stored: list[int | str]) -> list[Size]:
    return list(map(from_json, stored))


def _observe(graph: Graph, names: Sequence[str]) -> relax.Function:
    results = graph.outputs[: len(graph.outputs) - len(names)]
    needed, observations = set(results), []
    for var in reversed(graph.values):
        if var in needed:
            needed.update(graph.operands(var))
    for name, value in zip(names, graph.outputs[len(results) :], strict=True):
        steps: list[tuple[str, list[int]]] = []
        while graph.op(value) in ("permute_dims", "reshape") and value not in needed:
            if graph.op(value) == "reshape":
                steps.insert(0, ("reshape", list(shape_of(value))))
            else:
                axes = graph.values[value].attrs.axes or reversed(range(len(shape_of(value))))
                steps.insert(0, ("transpose", list(map(int, axes))))
            value = graph.operands(value)[0]
        results.append(value)
        observations.append((name, dtype_of(value), shape_of(value), steps))
    func = Rewriter(graph).run(ir.Tuple(results))
    return func.with_attr(OBSERVATIONS_ATTRIBUTE, json.dumps(observations, default=to_json))
