"""What every generic schedule does first and last, and how it reads a function's loop nests."""

import math

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..ir.extents import Size, typical
from ..ir.tensor import Tensor
from ..ir.variables import extent_named, size_of
from .builder import Builder, Expr
from .parameters import Slot

# Code generation is exponential in how deeply operations that reuse their operand are nested.
_REUSE = dict.fromkeys(("erf", "exp", "gelu", "sigmoid", "softplus", "tanh"), 3)
_REUSE |= dict.fromkeys(("maximum", "minimum", "narrow_bf16"), 1)
_MOST_REUSE = 6
SPATIAL = 0  # tirx.IterVar.DataPar
LOWERING = [
    s_tir.transform.LowerInitBlock(),
    s_tir.transform.ConvertBlocksToOpaque(),
    s_tir.transform.LowerOpaqueBlock(),
    tirx.transform.FlattenBuffer(),
    tirx.transform.ConvertSSA(),
    tirx.transform.VectorizeLoop(),
]

_SLOT = "tvmprec_slot"

ir.register_op_attr(_SLOT, "TCallEffectKind", tirx.CallEffectKind.Pure.value)


def slot_reference(slot: Slot) -> Expr:
    """Stands for a parameter in a function that has no stages yet."""
    return tirx.call_intrin(slot.dtype, ir.Op.get(_SLOT), tirx.const(slot.position, "int32"))


def with_slots_read(body: tirx.Stmt, builder: Builder) -> tirx.Stmt:
    """Replaces each `slot_reference` with what the builder's stage gets."""

    def read(call: ir.Call) -> Expr:
        if not _is_slot(call):
            return call
        return builder.scalar(Slot(int(call.args[0]), str(call.ty.dtype)), str(call.ty.dtype))

    return tvm_ffi.structural_map(body, (ir.Call, read))


def _is_slot(node: object) -> bool:
    return isinstance(node, ir.Call) and getattr(node.op, "name", "") == _SLOT


def prepared(func: tirx.PrimFunc) -> s_tir.Schedule:
    used = tirx.analysis.undefined_vars(func.body, func.params)
    if extents := [x for x in used if extent_named(x.name) is not None]:
        func = tirx.PrimFunc([*func.params, *extents], func.body, func.ret_type, attrs=func.attrs)
    # `rfactor` knows a maximum or minimum only if it starts from the last finite number.
    schedule = s_tir.Schedule(_with_starts(func, infinite=False))
    _inline(schedule)
    for block in blocks_of(schedule):
        if not schedule.get_loops(block):  # `rfactor` trips over a neighbour that is in no loop.
            schedule.add_unit_loop(block)
    return schedule


def finished(schedule: s_tir.Schedule) -> tuple[list[ir.Var], list[tirx.For], tuple[Tensor, ...]]:
    """Every stage's buffers, each stage's nest, and which of those buffers are scratch."""
    func = _with_starts(schedule.mod["main"], infinite=True)
    root = func.body.block
    # Inner buffers become parameters, so that they live in the arena.
    buffers = [*(x for x in func.params if extent_named(x.name) is None), *root.alloc_buffers]
    nests = list(root.body.seq) if isinstance(root.body, tirx.SeqStmt) else [root.body]
    scratch = (Tensor(tuple(map(size_of, b.shape)), str(b.dtype)) for b in root.alloc_buffers)
    return buffers, nests, tuple(scratch)


def _with_starts(func: tirx.PrimFunc, infinite: bool) -> tirx.PrimFunc:
    def restarted(block: s_tir.SBlock) -> s_tir.SBlock:
        is_apart = block.name_hint.endswith("_init")  # as `decompose_reduction` names it
        store = block.body if is_apart else block.init
        if not isinstance(store, tirx.BufferStore) or not isinstance(store.value, tirx.FloatImm):
            return block
        start, dtype = store.value.value, str(store.value.ty.dtype)
        if dtype not in ("float32", "float64") or abs(start) < tirx.max_value(dtype).value:
            return block
        size = math.inf if infinite else tirx.max_value(dtype).value
        value = tirx.const(math.copysign(size, start), dtype)
        parts = block.iter_vars, block.reads, block.writes, block.name_hint
        store = tirx.BufferStore(store.buffer, value, store.indices)
        return s_tir.SBlock(*parts, store) if is_apart else s_tir.SBlock(*parts, block.body, store)

    return func.with_body(tvm_ffi.structural_map(func.body, (s_tir.SBlock, restarted)))


def blocks_of(schedule: s_tir.Schedule) -> list[s_tir.schedule.SBlockRV]:
    return list(schedule.get_child_blocks(schedule.get_sblock("root")))


def work_of(block: s_tir.SBlock) -> int:
    return math.prod(typical(size_of(axis.dom.extent)) for axis in block.iter_vars)


def _count(node: object, kind: type) -> int:
    """A parameter costs no more than a literal, so it does not count."""
    found: list[object] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return sum(not _is_slot(x) for x in found)


def _reuse(node: object) -> int:
    found: list[ir.Call] = []
    tvm_ffi.structural_walk(node, (ir.Call, found.append))
    return sum(_REUSE.get(getattr(call.op, "name", "").rpartition(".")[2], 0) for call in found)


def _inline(schedule: s_tir.Schedule) -> None:
    """A block is inlined unless that would repeat much arithmetic."""
    for block in blocks_of(schedule):
        node, readers = schedule.get(block), list(map(schedule.get, schedule.get_consumers(block)))
        if not readers or any(axis.iter_type != SPATIAL for axis in node.iter_vars):
            continue
        if _reuse(node.body) >= _MOST_REUSE:
            continue
        # Softmax needs x - max(x) to be 0, but a product that is redone would fuse with the minus.
        is_reduced = any(axis.iter_type != SPATIAL for x in readers for axis in x.iter_vars)
        if is_reduced and readers[1:] and _count(node.body, ir.Call):
            continue
        written, loads = node.writes[0].source, []
        for reader in readers:
            found: list[ir.TensorLoad] = []
            tvm_ffi.structural_walk(reader.body, (ir.TensorLoad, found.append))
            loads += [work_of(reader) for load in found if load.source.same_as(written)]
        operations = _count(node.body, ir.Call) + _count(node.body, ir.TensorLoad)
        repeats = sum(loads) / work_of(node)
        if (repeats <= 2 and operations * len(loads) <= 64) or operations <= 2:
            schedule.compute_inline(block)


def loops_of(schedule: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> tuple[list, list]:
    """The spatial loops, then the reduction loops."""
    loops = list(schedule.get_loops(block))
    reduced: list[ir.Var] = []
    realize = schedule.get(loops[-1]).body if loops else None
    for axis, value in zip(
        schedule.get(block).iter_vars, realize.iter_values if realize else [], strict=False
    ):
        if axis.iter_type != SPATIAL:
            tvm_ffi.structural_walk(value, (ir.Var, reduced.append))
    is_reduced = [any(schedule.get(loop).loop_var.same_as(v) for v in reduced) for loop in loops]
    spatial = [loop for loop, flag in zip(loops, is_reduced, strict=True) if not flag]
    return spatial, [loop for loop, flag in zip(loops, is_reduced, strict=True) if flag]


def extent_of(schedule: s_tir.Schedule, loop: s_tir.schedule.LoopRV) -> Size:
    return size_of(schedule.get(loop).extent)
