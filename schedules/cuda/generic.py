"""A schedule for any function of dense loop nests: a thread for each element of each result."""

import math

import tvm
from tvm import ir, s_tir, tirx

from ..cpu.generic import _LOWERING, _blocks, _extent, _inline, _loops
from ..kernel import Kernel, Tensor
from .builder import GpuStage, spread_over

_FEW_RESULTS, _LONG_REDUCTION = 16384, 128


def generic(func: tirx.PrimFunc) -> Kernel:
    """Inline what is cheap to inline. Each loop nest that remains becomes a stage."""
    schedule = s_tir.Schedule(func)
    _inline(schedule)
    for block in _blocks(schedule):
        _split_reduction(schedule, block)
    for block in _blocks(schedule):
        spatial, reduced = _loops(schedule, block)
        if spatial and reduced:
            schedule.reorder(*spatial, *reduced)
        if spatial:
            schedule.fuse(*spatial)
        else:
            schedule.add_unit_loop(reduced[0] if reduced else block)

    func = schedule.mod["main"]
    root = func.body.block
    # Inner buffers become parameters, so that they live in the arena.
    buffers = [*func.params, *root.alloc_buffers]
    nests = list(root.body.seq) if isinstance(root.body, tirx.SeqStmt) else [root.body]
    scratch = [Tensor(tuple(map(int, b.shape)), str(b.dtype)) for b in root.alloc_buffers]
    return Kernel("generic", tuple(_stage(buffers, nest) for nest in nests), tuple(scratch))


def _split_reduction(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> None:
    """A long reduction with few results is done in two stages, the first with many threads."""
    spatial, reduced = _loops(schedule, block)
    node = schedule.get(block)
    results, length = (math.prod(_extent(schedule, x) for x in part) for part in (spatial, reduced))
    if len(node.writes) > 1 or results > _FEW_RESULTS or length < _LONG_REDUCTION:
        return
    most = 2 * math.isqrt(length)
    width, at = max(
        (n, at)
        for at, loop in enumerate(reduced)
        for n in range(1, most + 1)
        if _extent(schedule, loop) % n == 0
    )
    if width >= 4:
        _, lane = schedule.split(reduced[at], [None, width])
        schedule.rfactor(lane, factor_axis=len(node.writes[0].region))


def _stage(buffers: list[ir.Var], nest: tirx.For) -> GpuStage:
    builder, blocks = spread_over(int(nest.extent))
    func = tirx.PrimFunc([*buffers, nest.loop_var], nest.body).with_attr("s_tir", True)
    func = tvm.transform.Sequential(_LOWERING)(tvm.IRModule({"main": func}))["main"]
    *lowered, position = func.params
    for buffer in lowered:
        builder.emit(tirx.DeclBuffer(buffer, data=builder.pointer(str(buffer.dtype))))
    with builder.each(int(nest.extent)) as item:
        builder.emit(tirx.Bind(position, item.astype("uint32").astype(position.ty.dtype)))
        builder.emit(func.body)
    return builder.finish(blocks, distinct=True)
