"""A vectorized, parallel schedule for any function of dense loop nests."""

import math

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from ..builder import Builder
from ..kernel import Kernel, Stage, Tensor, ceil_div
from .instructions import VectorUnit

_TASK_ELEMENTS = 4096
_SPATIAL = 0  # tirx.IterVar.DataPar


def generic(func: tirx.PrimFunc, unit: VectorUnit) -> Kernel:
    """Inline what is cheap to inline. Each loop nest that remains becomes a stage."""
    # `rfactor` knows a maximum or minimum only if it starts from the last finite number.
    schedule = s_tir.Schedule(_with_starts(func, infinite=False))
    _inline(schedule)
    for block in _blocks(schedule):
        if not schedule.get_loops(block):  # `rfactor` trips over a neighbour that is in no loop.
            schedule.add_unit_loop(block)
    for block in _blocks(schedule):
        _split_reduction(schedule, block, unit.lanes)
    work = [_work(schedule.get(block)) for block in _blocks(schedule)]
    for block in _blocks(schedule):
        _vectorize(schedule, block, unit.lanes)

    func = _with_starts(schedule.mod["main"], infinite=True)
    root = func.body.block
    # Inner buffers become parameters, so that they live in the arena.
    buffers = [*func.params, *root.alloc_buffers]
    nests = list(root.body.seq) if isinstance(root.body, tirx.SeqStmt) else [root.body]
    stages = [_stage(buffers, nest, elements) for nest, elements in zip(nests, work, strict=True)]
    scratch = [Tensor(tuple(map(int, b.shape)), str(b.dtype)) for b in root.alloc_buffers]
    return Kernel("generic", tuple(stages), tuple(scratch))


def _with_starts(func: tirx.PrimFunc, infinite: bool) -> tirx.PrimFunc:
    def restarted(block: s_tir.SBlock) -> s_tir.SBlock:
        store = block.init
        if not isinstance(store, tirx.BufferStore) or not isinstance(store.value, tirx.FloatImm):
            return block
        start, dtype = store.value.value, str(store.value.ty.dtype)
        if dtype not in ("float32", "float64") or abs(start) < tirx.max_value(dtype).value:
            return block
        size = math.inf if infinite else tirx.max_value(dtype).value
        value = tirx.const(math.copysign(size, start), dtype)
        parts = block.iter_vars, block.reads, block.writes, block.name_hint, block.body
        return s_tir.SBlock(*parts, tirx.BufferStore(store.buffer, value, store.indices))

    return func.with_body(tvm_ffi.structural_map(func.body, (s_tir.SBlock, restarted)))


def _blocks(schedule: s_tir.Schedule) -> list[s_tir.schedule.SBlockRV]:
    return list(schedule.get_child_blocks(schedule.get_sblock("root")))


def _work(block: s_tir.SBlock) -> int:
    return math.prod(int(axis.dom.extent) for axis in block.iter_vars)


def _count(node: object, kind: type) -> int:
    found: list[object] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return len(found)


def _inline(schedule: s_tir.Schedule) -> None:
    """A block is inlined unless that would repeat much arithmetic."""
    for block in _blocks(schedule):
        node, readers = schedule.get(block), list(map(schedule.get, schedule.get_consumers(block)))
        if not readers or any(axis.iter_type != _SPATIAL for axis in node.iter_vars):
            continue
        written, loads = node.writes[0].source, []
        for reader in readers:
            found: list[ir.TensorLoad] = []
            tvm_ffi.structural_walk(reader.body, (ir.TensorLoad, found.append))
            loads += [_work(reader) for load in found if load.source.same_as(written)]
        operations = _count(node.body, ir.Call) + _count(node.body, ir.TensorLoad)
        repeats = sum(loads) / _work(node)
        if (repeats <= 2 and operations * len(loads) <= 64) or operations <= 2:
            schedule.compute_inline(block)


def _loops(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> tuple[list, list]:
    """The spatial loops, then the reduction loops."""
    loops = list(schedule.get_loops(block))
    reduced: list[ir.Var] = []
    realize = schedule.get(loops[-1]).body if loops else None
    for axis, value in zip(
        schedule.get(block).iter_vars, realize.iter_values if realize else [], strict=False
    ):
        if axis.iter_type != _SPATIAL:
            tvm_ffi.structural_walk(value, (ir.Var, reduced.append))
    is_reduced = [any(schedule.get(loop).loop_var.same_as(v) for v in reduced) for loop in loops]
    spatial = [loop for loop, flag in zip(loops, is_reduced, strict=True) if not flag]
    return spatial, [loop for loop, flag in zip(loops, is_reduced, strict=True) if flag]


def _extent(schedule: s_tir.Schedule, loop: s_tir.schedule.LoopRV) -> int:
    return int(schedule.get(loop).extent)


def _split_reduction(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV, lanes: int) -> None:
    """A reduction along memory keeps a partial result in each lane, and then combines them."""
    _, reduced = _loops(schedule, block)
    node = schedule.get(block)
    if not reduced or len(node.writes) > 1 or not _reads_along(node):
        return
    extent = _extent(schedule, reduced[-1])
    width = max(n for n in (1, 2, 4, lanes, 2 * lanes) if extent % n == 0)
    if width > 1 and extent >= 4 * width:
        _, lane = schedule.split(reduced[-1], [None, width])
        schedule.rfactor(lane, factor_axis=len(node.writes[0].region))


def _reads_along(block: s_tir.SBlock) -> bool:
    """Whether the block's last reduction axis is the last axis of something that it reads."""
    last = [axis.var for axis in block.iter_vars if axis.iter_type != _SPATIAL][-1]
    return any(len(read.region) and read.region[-1].min.same_as(last) for read in block.reads)


def _vectorize(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV, lanes: int) -> None:
    """Leaves one outermost loop, whose iterations are independent."""
    spatial, reduced = _loops(schedule, block)
    inner = []
    wide = [loop for loop in spatial if _extent(schedule, loop) > 1]
    node = schedule.get(block)
    if wide and len(node.writes) == 1 and not (reduced and _reads_along(node)):
        spatial.remove(wide[-1])
        extent = _extent(schedule, wide[-1])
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


_LOWERING = [
    s_tir.transform.LowerInitBlock(),
    s_tir.transform.ConvertBlocksToOpaque(),
    s_tir.transform.LowerOpaqueBlock(),
    tirx.transform.FlattenBuffer(),
    tirx.transform.ConvertSSA(),
    tirx.transform.VectorizeLoop(),
]


def _stage(buffers: list[ir.Var], nest: tirx.For, elements: int) -> Stage:
    builder, iterations = Builder(), int(nest.extent)
    per_task = ceil_div(iterations, ceil_div(elements, _TASK_ELEMENTS))
    start = (builder.begin * per_task).astype(nest.loop_var.ty.dtype)
    stop = tirx.min(builder.end * per_task, iterations).astype(nest.loop_var.ty.dtype)
    share = tirx.For(nest.loop_var, start, stop - start, tirx.ForKind.SERIAL, nest.body)
    func = tirx.PrimFunc([*buffers, builder.begin, builder.end], share).with_attr("s_tir", True)
    func = tvm.transform.Sequential(_LOWERING)(tvm.IRModule({"main": func}))["main"]
    *lowered, builder.begin, builder.end = func.params
    for buffer in lowered:
        builder.emit(tirx.DeclBuffer(buffer, data=builder.pointer(str(buffer.dtype))))
    builder.emit(func.body)
    return builder.finish(ceil_div(iterations, per_task))
