"""A schedule for any function of dense loop nests: a thread for each element of each result."""

import math

import tvm
from tvm import ir, s_tir, tirx

from ..kernel import Kernel
from ..nests import LOWERING, blocks_of, extent_of, finished, loops_of, prepared, with_slots_read
from .builder import GpuStage, spread_over

_FEW_RESULTS, _LONG_REDUCTION = 16384, 128


def generic(func: tirx.PrimFunc) -> Kernel:
    """Inline what is cheap to inline. Each loop nest that remains becomes a stage."""
    schedule = prepared(func)
    for block in blocks_of(schedule):
        _split_reduction(schedule, block)
    for block in blocks_of(schedule):
        spatial, reduced = loops_of(schedule, block)
        if spatial and reduced:
            schedule.reorder(*spatial, *reduced)
        if spatial:
            schedule.fuse(*spatial)
        else:
            schedule.add_unit_loop(reduced[0] if reduced else block)

    buffers, nests, scratch = finished(schedule)
    return Kernel("generic", tuple(_stage(buffers, nest) for nest in nests), scratch)


def _split_reduction(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> None:
    """A long reduction with few results is done in two stages, the first with many threads."""
    spatial, reduced = loops_of(schedule, block)
    node = schedule.get(block)
    results, length = (
        math.prod(extent_of(schedule, x) for x in part) for part in (spatial, reduced)
    )
    if len(node.writes) > 1 or results > _FEW_RESULTS or length < _LONG_REDUCTION:
        return
    most = 2 * math.isqrt(length)
    width, at = max(
        (n, at)
        for at, loop in enumerate(reduced)
        for n in range(1, most + 1)
        if extent_of(schedule, loop) % n == 0
    )
    if width >= 4:
        _, lane = schedule.split(reduced[at], [None, width])
        schedule.rfactor(lane, factor_axis=len(node.writes[0].region))


def _stage(buffers: list[ir.Var], nest: tirx.For) -> GpuStage:
    builder, blocks = spread_over(int(nest.extent))
    func = tirx.PrimFunc([*buffers, nest.loop_var], nest.body).with_attr("s_tir", True)
    func = tvm.transform.Sequential(LOWERING)(tvm.IRModule({"main": func}))["main"]
    *lowered, position = func.params
    for buffer in lowered:
        builder.emit(tirx.DeclBuffer(buffer, data=builder.pointer(str(buffer.dtype))))
    with builder.each(int(nest.extent)) as item:
        builder.emit(tirx.Bind(position, item.astype("uint32").astype(position.ty.dtype)))
        builder.emit(with_slots_read(func.body, builder))
    return builder.finish(blocks, distinct=True)
