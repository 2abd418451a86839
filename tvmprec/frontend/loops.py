"""Unrolls Loop and Scan, so the number of trips must be known."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper

from .node import Invalid, Unsupported
from .sequences import Applier, joined, tensor
from .values import Entry, ImportedTensor

UNROLLED = ("Loop", "Scan")
MOST_TRIPS = 2048

Body = Callable[[Sequence[Entry]], list[Entry]]


class Inner(Applier, Protocol):
    def body(self, proto: onnx.GraphProto, repeats: int) -> Body: ...


def unroll(
    node: onnx.NodeProto, opset: int, operands: list[Entry | None], inner: Inner
) -> Sequence[Entry]:
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if unknown := set(attributes) - set(onnx.defs.get_schema(node.op_type, opset).attributes):
        raise Unsupported(f"the attribute {min(unknown)!r}")
    if node.op_type == "Loop":
        return _loop(attributes["body"], operands, inner)
    if opset > 8:
        return _scan(attributes, list(map(tensor, operands)), inner)
    if operands[0] is not None:
        raise Unsupported("sequence_lens")
    # Opset 8 has a batch axis in front of everything.
    tensors = list(map(tensor, operands[1:]))
    attributes["scan_input_directions"] = attributes.get("directions")
    rows = [
        _scan(attributes, [inner.apply("Gather", x, np.array(at))[0] for x in tensors], inner)
        for at in range(_within_limit(tensors[0].declared.shape[0]))
    ]
    return [joined(inner, column, 0, new_axis=True) for column in zip(*rows, strict=True)]


def _within_limit(trips: int) -> int:
    if trips > MOST_TRIPS:
        raise Unsupported(f"over {MOST_TRIPS} trips")
    return trips


def _known(entry: Entry, what: str) -> int:
    if not tensor(entry).is_known:
        raise Unsupported(f"{what} that is known only at run time")
    return int(tensor(entry).value.item())


def _never_breaks(graph: onnx.GraphProto, first: Entry) -> bool:
    """Whether a condition that starts out true is only handed on."""
    sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    result = graph.output[0].name
    return sources.get(result, result) == graph.input[1].name and bool(_known(first, "a condition"))


def _loop(graph: onnx.GraphProto, operands: list[Entry | None], inner: Inner) -> Sequence[Entry]:
    limit, given = [*operands, None, None][:2]
    state = [[] if x is None else x for x in operands[2:]]
    trips = None if limit is None else max(0, _known(limit, "a trip count"))
    going = ImportedTensor(np.array(True)) if given is None else given
    body = inner.body(graph, _within_limit(trips or 0) if _never_breaks(graph, going) else 0)
    scanned: list[list[Entry]] = []
    for trip in itertools.count() if trips is None else range(trips):
        if given is not None and not _known(going, "a condition"):
            break
        going, *results = body(
            [ImportedTensor(np.array(_within_limit(trip + 1) - 1)), going, *state]
        )
        # Without a first condition the specification ignores the later ones, but engines do not.
        if given is None and trip + 1 != trips and not _known(going, "a condition"):
            raise Unsupported("a condition that turns false in a loop that was given none")
        state = results[: len(state)]
        scanned.append(results[len(state) :])
    columns = zip(*scanned, strict=True)
    return [*state, *(joined(inner, list(map(tensor, c)), 0, new_axis=True) for c in columns)]


def _scan(
    attributes: dict[str, Any], operands: list[ImportedTensor], inner: Inner
) -> list[ImportedTensor]:
    graph, kept = attributes["body"], len(operands) - attributes["num_scan_inputs"]
    state, sources = operands[:kept], operands[kept:]

    def setting(side: str, count: int) -> list[tuple[int, int]]:
        """Each one's axis, and whether it runs backwards."""
        axes, directions = (
            attributes.get(f"scan_{side}_{name}") or [0] * count for name in ("axes", "directions")
        )
        return list(zip(axes, directions, strict=True))

    ways = list(zip(sources, setting("input", len(sources)), strict=True))
    if any(not -len(x.declared.shape) <= axis < len(x.declared.shape) for x, (axis, _) in ways):
        raise Invalid("it scans an axis that its input lacks")
    lengths = {x.declared.shape[axis] for x, (axis, _) in ways}
    if len(lengths) != 1:
        raise Invalid("its scanned inputs differ in length")
    trips = _within_limit(lengths.pop())
    body, scanned = inner.body(graph, trips), []
    for trip in range(trips):
        slices = [
            inner.apply("Gather", x, np.array(-1 - trip if backwards else trip), axis=axis)[0]
            for x, (axis, backwards) in ways
        ]
        results = list(map(tensor, body([*state, *slices])))
        state = results[:kept]
        scanned.append(results[kept:])
    outputs = zip(
        zip(*scanned, strict=True), setting("output", len(graph.output) - kept), strict=False
    )
    return state + [
        joined(inner, column[::-1] if backwards else column, axis, new_axis=True)
        for column, (axis, backwards) in outputs
    ]
