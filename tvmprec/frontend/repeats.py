"""Reductions with loops whose lengths are read from a tensor, which TE cannot express."""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..ir.graph import Expr
from ..ir.operators import Element, compute
from .node import Node

_STEP = "tvmprec_step"


def step(count: Expr) -> Expr:
    """In the term of a reduction, stands for each number below `count`, an int64."""
    return tirx.call_pure_extern("int64", _STEP, count)


def compute_in_steps(node: Node, shape: Sequence[int], element: Element, *operands: Expr) -> Expr:
    """`element` must be a reduction, which no schedule inlines. Equal counts share one loop."""
    call = compute(shape, element, *map(node.emit, operands))
    func = call.attrs["loops"]
    func = func.with_body(tvm_ffi.structural_map(func.body, (s_tir.SBlock, _with_loops)))
    return node.emit(ir.Call(call.op, call.args, {"loops": func}, call.ty_args))


def _with_loops(block: s_tir.SBlock) -> s_tir.SBlock:
    if block.init is None:
        return block
    counters: dict[tvm_ffi.StructuralKey, tuple[Expr, Expr]] = {}

    def counter(call: ir.Call) -> Expr:
        if not (call.args and getattr(call.args[0], "value", None) == _STEP):
            return call
        fresh = tirx.Var("step", "int64"), call.args[1]
        return counters.setdefault(tvm_ffi.StructuralKey(call), fresh)[0]

    body = tvm_ffi.structural_map(block.body, (ir.Call, counter))
    for variable, count in reversed(counters.values()):
        body = tirx.For(variable, tirx.const(0, "int64"), count, tirx.ForKind.SERIAL, body)
    reads = [
        tirx.BufferRegion(
            read.source, [ir.Range(tirx.const(0, "int64"), n) for n in read.source.shape]
        )
        for read in block.reads
    ]
    return s_tir.SBlock(block.iter_vars, reads, block.writes, block.name_hint, body, block.init)
