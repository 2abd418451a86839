"""A vectorized, parallel schedule for any function of dense loop nests."""

import tvm
from tvm import ir, s_tir, tirx

from ..builder import Builder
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
from .instructions import VectorUnit

_TASK_ELEMENTS = 4096


def generic(func: tirx.PrimFunc, unit: VectorUnit) -> Kernel:
    """Inline what is cheap to inline. Each loop nest that remains becomes a stage."""
    schedule = prepared(func)
    for block in blocks_of(schedule):
        _split_reduction(schedule, block, unit.lanes)
    work = [work_of(schedule.get(block)) for block in blocks_of(schedule)]
    for block in blocks_of(schedule):
        _vectorize(schedule, block, unit.lanes)

    buffers, nests, scratch = finished(schedule)
    stages = [_stage(buffers, nest, elements) for nest, elements in zip(nests, work, strict=True)]
    return Kernel("generic", tuple(stages), scratch)


def _split_reduction(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV, lanes: int) -> None:
    """A reduction along memory keeps a partial result in each lane, and then combines them."""
    _, reduced = loops_of(schedule, block)
    node = schedule.get(block)
    if not reduced or len(node.writes) > 1 or not _reads_along(node):
        return
    extent = extent_of(schedule, reduced[-1])
    width = max(n for n in (1, 2, 4, lanes, 2 * lanes) if extent % n == 0)
    if width > 1 and extent >= 4 * width:
        _, lane = schedule.split(reduced[-1], [None, width])
        schedule.rfactor(lane, factor_axis=len(node.writes[0].region))


def _reads_along(block: s_tir.SBlock) -> bool:
    """Whether the block's last reduction axis is the last axis of something that it reads."""
    last = [axis.var for axis in block.iter_vars if axis.iter_type != SPATIAL][-1]
    return any(len(read.region) and read.region[-1].min.same_as(last) for read in block.reads)


def _vectorize(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV, lanes: int) -> None:
    """Leaves one outermost loop, whose iterations are independent."""
    spatial, reduced = loops_of(schedule, block)
    inner = []
    wide = [loop for loop in spatial if extent_of(schedule, loop) > 1]
    node = schedule.get(block)
    if wide and len(node.writes) == 1 and not (reduced and _reads_along(node)):
        spatial.remove(wide[-1])
        extent = extent_of(schedule, wide[-1])
        width = max(n for n in range(1, 2 * lanes + 1) if extent % n == 0)
        if width >= min(extent, lanes):
            outer, lane = schedule.split(wide[-1], [None, width])
            spatial.append(outer)
            inner = [lane]
        elif reduced:
            spatial.append(wide[-1])
        else:
            reduced = [wide[-1]]  # LLVM vectorizes a loop that leaves a remainder.
    if len(spatial) + len(reduced) + len(inner) > 1:
        schedule.reorder(*spatial, *reduced, *inner)
    if spatial:
        schedule.fuse(*spatial)
    else:
        schedule.add_unit_loop(reduced[0] if reduced else block)
    if inner:
        schedule.vectorize(inner[0])


def _stage(buffers: list[ir.Var], nest: tirx.For, elements: int) -> Stage:
    builder, iterations = Builder(), int(nest.extent)
    per_task = ceil_div(iterations, ceil_div(elements, _TASK_ELEMENTS))
    start = (builder.begin * per_task).astype(nest.loop_var.ty.dtype)
    stop = tirx.min(builder.end * per_task, iterations).astype(nest.loop_var.ty.dtype)
    share = tirx.For(nest.loop_var, start, stop - start, tirx.ForKind.SERIAL, nest.body)
    func = tirx.PrimFunc([*buffers, builder.begin, builder.end], share).with_attr("s_tir", True)
    func = tvm.transform.Sequential(LOWERING)(tvm.IRModule({"main": func}))["main"]
    *lowered, builder.begin, builder.end = func.params
    for buffer in lowered:
        builder.emit(tirx.DeclBuffer(buffer, data=builder.pointer(str(buffer.dtype))))
    builder.emit(with_slots_read(func.body, builder))
    return builder.finish(ceil_div(iterations, per_task))
