"""Turns a vector's scattered loads into a few loads of runs and one shuffle.

A pixel or channel shuffle has indices that divide, so TVM would compute and load each lane alone.
"""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, sym, tirx

from ..builder import Expr, first_lanes, lanes_of, picked

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod)
_WIDEST_GAP = 4  # Loading what lies between two lanes is cheaper than a second load.


class _Irregular(Exception):
    """Only a run can tell how far apart the lanes lie."""


def by_runs(body: tirx.Stmt, nest: tirx.For) -> tirx.Stmt:
    """`body` is a share of the `nest`, whose loops bound its indices."""
    analyzer, loops = sym.Analyzer(), list[tirx.For]()
    tvm_ffi.structural_walk(nest, (tirx.For, loops.append))
    for loop in loops:
        if isinstance(loop.extent, tirx.IntImm) and int(loop.extent) > 1:
            analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent))

    def load(node: ir.TensorLoad) -> Expr:
        if not (found := _offsets(analyzer, node.indices[0])):
            return _by_table(node)
        first, offsets = found
        runs = _runs(offsets)
        loaded = [offset for run in runs for offset in run]
        parts = [tirx.BufferLoad(node.source, [_span(first, run)]) for run in runs]
        if len(runs) == 1 and loaded == offsets:
            return parts[0]
        return picked(parts, list(map(loaded.index, offsets)))

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        found, run = _offsets(analyzer, node.indices[0]), range(lanes_of(node.value))
        if not found or found[1] != list(run):
            return node
        return tirx.BufferStore(node.buffer, node.value, [_span(found[0], run)])

    loading = tvm_ffi.structural_map(body, (ir.TensorLoad, load))
    return tvm_ffi.structural_map(loading, (tirx.BufferStore, store))


def _by_table(node: ir.TensorLoad) -> Expr:
    """Loading each index alone is quicker than taking a vector of them apart."""
    places, tables = node.indices[0], list[ir.TensorLoad]()
    tvm_ffi.structural_walk(places, (ir.TensorLoad, tables.append))
    if all(lanes_of(table) == 1 for table in tables):
        return node
    try:
        lanes = [
            tirx.BufferLoad(node.source, [_lane(places, at)]) for at in range(lanes_of(places))
        ]
    except _Irregular:
        return node
    return first_lanes(lanes, len(lanes))


def _offsets(analyzer: sym.Analyzer, places: Expr) -> tuple[Expr, list[int]] | None:
    """The first lane's place, and each one's from there. None unless that tells something new."""
    is_ramp = isinstance(places, tirx.Ramp) and isinstance(places.stride, tirx.IntImm)
    if lanes_of(places) == 1 or (is_ramp and not 1 < abs(int(places.stride)) <= _WIDEST_GAP):
        return None
    try:
        first, offsets = analyzer.simplify(_lane(places, 0)), [0]
        for at in range(1, lanes_of(places)):
            distance = analyzer.simplify(analyzer.simplify(_lane(places, at)) - first)
            if not isinstance(distance, tirx.IntImm):
                return None
            offsets.append(int(distance))
    except _Irregular:
        return None
    return first, offsets


def _lane(vector: Expr, at: int) -> Expr:
    if isinstance(vector, tirx.Broadcast):
        return vector.value
    if isinstance(vector, tirx.Ramp):
        return vector.base + vector.stride * at
    if isinstance(vector, _ARITHMETIC):
        return type(vector)(_lane(vector.a, at), _lane(vector.b, at))
    if isinstance(vector, ir.TensorLoad):
        return tirx.BufferLoad(vector.source, [_lane(vector.indices[0], at)])
    raise _Irregular


def _runs(offsets: Sequence[int]) -> list[range]:
    runs: list[range] = []
    for offset in sorted(set(offsets)):
        is_near = runs and offset - runs[-1][-1] <= _WIDEST_GAP
        runs.append(range(runs.pop().start if is_near else offset, offset + 1))
    return runs


def _span(first: Expr, run: range) -> Expr:
    start = first + run.start
    return start if len(run) == 1 else tirx.Ramp(start, tirx.const(1, start.ty.dtype), len(run))
