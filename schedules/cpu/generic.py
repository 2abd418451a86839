"""A vectorized, parallel schedule for any function of dense loop nests."""

import contextlib
import math

import tvm
from tvm import ir, s_tir, tirx

from ...ir.extents import Size, is_fixed, typical
from ...ir.variables import size_of
from ..builder import Builder, unravel
from ..kernel import Kernel, Stage, ceil_div
from ..nests import (
    LOWERING,
    SPATIAL,
    blocks_of,
    extent_of,
    finished,
    loops_of,
    prepared,
    with_slots_read,
    work_of,
)
from .gathers import by_runs
from .instructions import VectorUnit

_TASK_ELEMENTS = 4096
_SHORTEST_SIDE, _SHORT_AXIS = 16, 4


def generic(func: tirx.PrimFunc, unit: VectorUnit) -> Kernel:
    """Inline what is cheap to inline. Each loop nest that remains becomes a stage."""
    schedule = prepared(func)
    for block in blocks_of(schedule):
        _split_reduction(schedule, block, unit.lanes)
    work = [work_of(schedule.get(block)) for block in blocks_of(schedule)]
    depths = [_vectorize(schedule, block, unit.lanes) for block in blocks_of(schedule)]
    buffers, nests, scratch = finished(schedule)
    stages = [_stage(buffers, *parts) for parts in zip(nests, depths, work, strict=True)]
    return Kernel("generic", tuple(stages), scratch)


def _split_reduction(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV, lanes: int) -> None:
    """A reduction along memory keeps a partial result in each lane, and then combines them.

    One over a map's pixels keeps one for each row, so that threads share the rows, not each pixel.
    """
    _, reduced = loops_of(schedule, block)
    node = schedule.get(block)
    if not reduced or len(node.writes) > 1:
        return
    if not _reads_along(node):
        extents = [extent_of(schedule, loop) for loop in reduced]
        is_map = len(extents) > 1 and is_fixed(*extents) and min(extents) >= _SHORTEST_SIDE
        if is_map and work_of(node) <= _TASK_ELEMENTS * math.prod(extents):
            rows = schedule.rfactor(reduced[0], factor_axis=0)
            *others, row = loops_of(schedule, rows)[0]
            schedule.reorder(row, *others)
        return
    extent = extent_of(schedule, reduced[-1])
    width = max(n for n in (1, 2, 4, lanes, 2 * lanes) if extent % n == 0)
    if width > 1 and is_fixed(extent) and extent >= 4 * width:
        _, lane = schedule.split(reduced[-1], [None, width])
        schedule.rfactor(lane, factor_axis=len(node.writes[0].region))


def _reads_along(block: s_tir.SBlock) -> bool:
    """Whether the block's last reduction axis is the last axis of something that it reads."""
    last = [axis.var for axis in block.iter_vars if axis.iter_type != SPATIAL][-1]
    return any(len(read.region) and read.region[-1].min.same_as(last) for read in block.reads)


def _vectorize(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV, lanes: int) -> int:
    """Gives how many of the outermost loops have independent iterations."""
    spatial, reduced = loops_of(schedule, block)
    inner, last = [], list[s_tir.schedule.LoopRV]()
    wide = [loop for loop in spatial if extent_of(schedule, loop) != 1]
    node = schedule.get(block)
    if wide and len(node.writes) == 1 and not (reduced and _reads_along(node)):
        extent = extent_of(schedule, wide[-1])
        width = max(n for n in range(1, 2 * lanes + 1) if extent % n == 0)
        if (
            wide[1:]
            and not reduced
            and (both := _width_of_two(schedule, wide[-2], wide[-1], lanes))
        ):
            joined = spatial[spatial.index(wide[-2]) : spatial.index(wide[-1]) + 1]
            spatial, width = [loop for loop in spatial if loop not in joined], both
            extent = extent_of(schedule, (fused := schedule.fuse(*joined)))
            wide = [fused]
        else:
            spatial.remove(wide[-1])
        if not is_fixed(extent):  # LLVM vectorizes a loop that leaves a remainder.
            (last if reduced else spatial).append(wide[-1])
        elif width >= min(extent, lanes):
            outer, lane = schedule.split(wide[-1], [None, width])
            spatial.append(outer)
            inner = [lane]
        else:
            (spatial if reduced else last).append(wide[-1])
    if len(spatial) + len(reduced) + len(inner) + len(last) > 1:
        schedule.reorder(*spatial, *reduced, *inner, *last)
    if not spatial:
        schedule.add_unit_loop([*reduced, *last, block][0])
    elif is_fixed(*(extent_of(schedule, loop) for loop in spatial)):
        # A long last loop stays apart, so that the others' indices are not divided anew in it.
        apart = spatial[1:][-1:] if extent_of(schedule, spatial[-1]) >= _SHORTEST_SIDE else []
        spatial = [schedule.fuse(*spatial[: len(spatial) - len(apart)]), *apart]
    if inner:
        schedule.vectorize(inner[0])
    if not is_fixed(*(extent_of(schedule, loop) for loop in reduced)):
        schedule.decompose_reduction(block, reduced[0])  # Its first iteration may never come.
    return max(len(spatial), 1)


def _width_of_two(
    schedule: s_tir.Schedule, outer: s_tir.schedule.LoopRV, last: s_tir.schedule.LoopRV, lanes: int
) -> int:
    """A vector of several rows, if the last axis is far too short for one. Else 0."""
    rows, length = extent_of(schedule, outer), extent_of(schedule, last)
    if not is_fixed(rows, length) or not 0 < length <= _SHORT_AXIS:
        return 0
    widths = (n * length for n in range(1, 4 * lanes // length + 1) if rows % n == 0)
    return max((n for n in widths if n >= lanes), default=0)


def _stage(buffers: list[ir.Var], nest: tirx.For, depth: int, elements: int) -> Stage:
    """Tasks share the outer loops and pieces of the next. So no index is divided within a task."""
    loops = [nest]
    while len(loops) < depth:
        loops.append(loops[-1].body)
    extents: list[Size] = [size_of(loop.extent) for loop in loops]
    each = elements / math.prod(map(typical, extents))  # in one iteration of the last of them
    while len(loops) > 1 and is_fixed(extents[-1]) and each * extents[-1] <= _TASK_ELEMENTS:
        each *= extents.pop()
        loops.pop()
    while len(loops) > 1 and each * typical(extents[-1]) <= _TASK_ELEMENTS / 4:
        each *= typical(extents.pop())
        loops.pop()
    *outer, cut = loops
    piece = ceil_div(typical(extents[-1]), math.ceil(each * typical(extents[-1]) / _TASK_ELEMENTS))
    if not is_fixed(extents[-1]):
        piece = math.ceil(_TASK_ELEMENTS / each)
    grid = (*extents[:-1], ceil_div(extents[-1], piece))

    kind = cut.loop_var.ty.dtype
    places = [*(loop.loop_var for loop in outer), tirx.Var("start", kind), tirx.Var("stop", kind)]
    share = tirx.For(
        cut.loop_var, places[-2], places[-1] - places[-2], tirx.ForKind.SERIAL, cut.body
    )
    func = tirx.PrimFunc([*buffers, *places], share).with_attr("s_tir", True)
    func = tvm.transform.Sequential(LOWERING)(tvm.IRModule({"main": func}))["main"]
    builder, lowered = Builder(), list(func.params)
    for buffer in lowered[: len(buffers)]:
        builder.emit(tirx.DeclBuffer(buffer, data=builder.pointer(str(buffer.dtype))))
    with builder.loop(builder.begin, builder.end) if outer else contextlib.nullcontext() as task:
        *at, first = unravel(task, grid) if outer else [builder.begin]
        stop = tirx.min((first + 1 if outer else builder.end) * piece, extents[-1])
        for place, value in zip(lowered[len(buffers) :], [*at, first * piece, stop], strict=True):
            builder.emit(tirx.Bind(place, builder.kept(value.astype(place.ty.dtype))))
        builder.emit(with_slots_read(by_runs(func.body, nest), builder))
    return builder.finish(math.prod(grid))
