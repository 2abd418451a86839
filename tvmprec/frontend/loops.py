"""Loop and Scan. They stay loops, unless only unrolling can convert them or keep shapes fixed."""

import itertools
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..ir.extents import NotFixed, Size, is_fixed, maximum, symbols_in
from .arithmetic import read_sizes
from .broadcasting import common_axis
from .emitter import INT64_RANGE
from .refusals import Invalid, RunTimeLength, Unsupported
from .repetition import FEW_TRIPS
from .rolling import Rolled, is_true
from .sequences import joined, tensor
from .subgraphs import Inner
from .values import Entry, ImportedTensor

OPERATORS = ("Loop", "Scan")
MOST_TRIPS = 2048  # when unrolled
# Without a first condition the specification ignores the later ones, but engines do not.
_UNASKED_CONDITION = "a condition that turns false in a loop that was given none"
_Form = Callable[[], Sequence[Entry]]


class _Unsettled(Exception):
    """Discards a rolled loop, so that unrolling can be tried."""


def convert(
    node: onnx.NodeProto,
    opset: int,
    operands: list[Entry | None],
    inner: Inner,
    is_read: Sequence[bool],
) -> Sequence[Entry]:
    """`is_read` says of each output whether another node reads it."""
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if unknown := set(attributes) - set(onnx.defs.get_schema(node.op_type, opset).attributes):
        raise Unsupported(f"the attribute {min(unknown)!r}")
    if node.op_type == "Loop":
        return _loop(attributes["body"], operands, inner, is_read)
    if opset > 8:
        return _scan(attributes, list(map(tensor, operands)), inner, is_read)
    if operands[0] is not None:
        raise Unsupported("sequence_lens")
    # Opset 8 has a batch axis in front of everything.
    tensors = list(map(tensor, operands[1:]))
    attributes["scan_input_directions"] = attributes.get("directions")
    rows = [
        _scan(
            attributes, [inner.apply("Gather", x, np.array(at))[0] for x in tensors], inner, is_read
        )
        for at in range(_within_limit(tensors[0].declared.shape[0]))
    ]
    return [joined(inner, column, 0, new_axis=True) for column in zip(*rows, strict=True)]


def _within_limit(trips: int) -> int:
    if operator.index(trips) > MOST_TRIPS:
        raise Unsupported(f"over {MOST_TRIPS} trips")
    return trips


def _known(entry: Entry, what: str) -> int:
    if not tensor(entry).is_known:
        raise RunTimeLength(f"{what} that is known only at run time")
    return int(tensor(entry).value.item())


def _never_breaks(graph: onnx.GraphProto, first: Entry) -> bool:
    """Whether a condition that starts out true is only handed on."""
    sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
    result = graph.output[0].name
    return sources.get(result, result) == graph.input[1].name and bool(_known(first, "a condition"))


def _in_best_form(
    inner: Inner,
    rolled: Rolled,
    unrolled: _Form,
    operands: Sequence[Entry | None],
    settles: bool,
) -> Sequence[Entry]:
    """`settles` says that a later node reads a result which unrolling makes constant."""
    given = [x for x in operands if x is not None]
    is_constant = inner.reads_only_constants and all(map(_is_known, given))
    is_short = is_fixed(rolled.limit) and rolled.limit <= FEW_TRIPS

    def with_fixed_shapes() -> Sequence[Entry]:
        results = rolled.results(may_grow=False)
        if rolled.may_end_early and is_fixed(rolled.limit) and results[len(rolled.state) :]:
            raise Unsupported("a condition that may turn out to be constant")
        return results

    def unless_unrolling_settles_sizes() -> Sequence[Entry]:
        """What a rolled loop checks in each run may be plain, and fit, on each single trip."""
        emitter, before = inner.emitter, len(inner.emitter.requirements)
        with suppress(_Unsettled), emitter.tentatively():
            results = with_fixed_shapes()
            added = symbols_in(x.excess for x in emitter.requirements[before:])
            if not is_fixed(rolled.limit) or (not settles and all(x.is_input for x in added)):
                return results
            raise _Unsettled
        with (
            suppress(Invalid, NotFixed, Unsupported),
            inner.tentatively(),
            emitter.without_new_symbols(),
        ):
            return unrolled()
        return with_fixed_shapes()

    forms: list[_Form] = [unless_unrolling_settles_sizes, unrolled]
    if is_constant or is_short or not all(isinstance(x, ImportedTensor) for x in given):
        forms = [unrolled]
    for form in forms:
        with suppress(Invalid, NotFixed, Unsupported), inner.tentatively():
            return form()
    return rolled.results(may_grow=True)


def _loop(
    graph: onnx.GraphProto, operands: list[Entry | None], inner: Inner, is_read: Sequence[bool]
) -> Sequence[Entry]:
    limit, given = [*operands, None, None][:2]
    state = [[] if x is None else x for x in operands[2:]]
    if not inner.emitter.is_dynamic:
        return _unrolled_loop(graph, limit, given, state, inner)
    true = ImportedTensor(np.array(True))
    trips: Size = INT64_RANGE[1]
    if limit is not None:
        if tensor(limit).declared.size != 1:
            raise Invalid("its trip count is not one number")
        trips = maximum(read_sizes(inner.emitter, tensor(limit), inner.serves).item(), 0)

    def step(inner: Inner, trip: ImportedTensor, state: list[Entry]) -> list[Entry]:
        results = inner.body(graph, 1)([trip, true, *state])
        if given is None and not is_true(results[0]):
            raise Unsupported(_UNASKED_CONDITION)
        return results

    rolled = Rolled(inner, step, trips, true if given is None else given, state)
    known = [True, given is None or _is_known(given), *map(_is_known, state)]
    constant = _constant_outputs(inner, graph, known, slice(1, len(known)))[1:]
    settles = any(map(operator.and_, constant, is_read))
    return _in_best_form(
        inner, rolled, lambda: _unrolled_loop(graph, limit, given, state, inner), operands, settles
    )


def _is_known(x: Entry) -> bool:
    return isinstance(x, ImportedTensor) and x.is_known


def _constant_outputs(
    inner: Inner, graph: onnx.GraphProto, known: list[bool], carried: slice
) -> list[bool]:
    """On every trip, given which inputs start out so. The first outputs become the `carried`."""
    while True:
        constant = inner.constant_outputs(graph, known)
        still = list(map(operator.and_, known[carried], constant))
        if len(still) != len(known[carried]) or still == known[carried]:
            return constant
        known[carried] = still


def _unrolled_loop(
    graph: onnx.GraphProto,
    limit: Entry | None,
    given: Entry | None,
    state: list[Entry],
    inner: Inner,
) -> Sequence[Entry]:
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
        if given is None and trip + 1 != trips and not _known(going, "a condition"):
            raise Unsupported(_UNASKED_CONDITION)
        state = results[: len(state)]
        scanned.append(results[len(state) :])
    columns = zip(*scanned, strict=True)
    return [*state, *(joined(inner, list(map(tensor, c)), 0, new_axis=True) for c in columns)]


def _scan(
    attributes: dict[str, Any],
    operands: list[ImportedTensor],
    inner: Inner,
    is_read: Sequence[bool],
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
    lengths = [x.declared.shape[axis] for x, (axis, _) in ways]
    if len(set(filter(is_fixed, lengths))) > 1:
        raise Invalid("its scanned inputs differ in length")
    trips, outputs = common_axis(lengths), setting("output", len(graph.output) - kept)
    for length in lengths:
        inner.emitter.require_equal(length, trips, "lengths of its scanned inputs")

    def slices(inner: Inner, trip: ImportedTensor) -> list[ImportedTensor]:
        (back,) = inner.apply("Sub", np.array(-1), trip)
        return [
            inner.apply("Gather", x, back if way else trip, axis=axis)[0] for x, (axis, way) in ways
        ]

    def unrolled() -> list[ImportedTensor]:
        body, scanned, current = inner.body(graph, _within_limit(trips)), [], state
        for trip in range(trips):
            results = list(
                map(tensor, body([*current, *slices(inner, ImportedTensor(np.array(trip)))]))
            )
            current = results[:kept]
            scanned.append(results[kept:])
        return current + [
            joined(inner, column[::-1] if backwards else column, axis, new_axis=True)
            for column, (axis, backwards) in zip(zip(*scanned, strict=True), outputs, strict=False)
        ]

    if not inner.emitter.is_dynamic:
        return unrolled()
    true = ImportedTensor(np.array(True))

    def step(inner: Inner, trip: ImportedTensor, state: list[Entry]) -> list[Entry]:
        return [true, *inner.body(graph, 1)([*state, *slices(inner, trip)])]

    def arranged(results: list[Entry]) -> list[Entry]:
        pairs = zip(results[kept:], outputs, strict=True)
        return [*results[:kept], *(_arranged(inner, tensor(x), *way) for x, way in pairs)]

    rolled = Rolled(inner, step, trips, true, list(state), finish=arranged)
    constant = _constant_outputs(inner, graph, list(map(_is_known, operands)), slice(kept))
    settles = any(map(operator.and_, constant, is_read))
    return list(map(tensor, _in_best_form(inner, rolled, unrolled, operands, settles)))


def _arranged(inner: Inner, rows: ImportedTensor, axis: int, backwards: int) -> ImportedTensor:
    if backwards:
        (rows,) = inner.apply("Slice", rows, *np.array([[-1], [INT64_RANGE[0]], [0], [-1]]))
    order = list(range(1, rank := len(rows.declared.shape)))
    order.insert(axis % rank, 0)
    return inner.apply("Transpose", rows, perm=order)[0]
