"""Computes only the part of a tensor that is read, such as a classifier's one token."""

import math

from tvm import relax

from ..ir import kinds
from ..ir.extents import Size, is_fixed, least
from ..ir.graph import Expr, Graph, Var, array_of, constant, is_constant, shape_of, substitute
from ..ir.grouping import find_groups
from ..ir.operators import sliced
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..ir.variables import size_of
from ..ir.weights import is_weight

Part = tuple[int, Size, Size]  # an axis, and where the part starts and stops on it


def DropUnreadRows() -> Pass:
    return function_pass("DropUnreadRows", lambda graph: _Dropper(graph).run())


def _picked(graph: Graph, var: Var) -> Part | None:
    """What a selection of adjacent elements reads."""
    call = graph.values[var]
    if graph.op(var) == "take" and is_constant(call.args[1]) and array_of(call.args[1]).size == 1:
        at = int(array_of(call.args[1]).item())
        return (
            (int(call.attrs.axis), at, at + 1) if call.attrs.axis is not None and at >= 0 else None
        )
    if graph.op(var) == "strided_slice" and len(call.args[1].fields) == 1:
        axis, start, _, *step = (size_of(part.fields[0]) for part in call.args[1:])
        if is_fixed(shape_of(var)[axis]) and step in ([], [1]) and min(axis, least(start)) >= 0:
            return axis, start, start + shape_of(var)[axis]
    return None


def _source_axes(graph: Graph, var: Var, axis: int) -> list[int | None] | None:
    """For each operand, the axis that runs along this one. None if the operation mixes it."""
    op, call, shape = graph.op(var), graph.values[var], shape_of(var)
    shapes = list(map(shape_of, graph.operands(var)))
    if op in kinds.ELEMENTWISE:
        places = [axis - len(shape) + len(other) for other in shapes]
        return [
            at if at >= 0 and other[at] != 1 else None
            for at, other in zip(places, shapes, strict=True)
        ]
    if op == "matmul" and axis == len(shape) - 2 and min(map(len, shapes)) >= 2:
        return [len(shapes[0]) - 2, None]
    if op == "softmax":
        return None if call.attrs.axis % len(shape) == axis else [axis]
    if op in kinds.REDUCTIONS and call.attrs.keepdims:
        return [axis]
    if op == "permute_dims" and call.attrs.axes:
        return [int(call.attrs.axes[axis]) % len(shape)]
    if op == "reshape":
        for at, extent in enumerate(shapes[0]):
            if extent == shape[axis] and math.prod(shapes[0][:at]) == math.prod(shape[:axis]):
                return [at]
    return None


class _Dropper(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        read: dict[Expr, set[Part | None]] = {output: {None} for output in graph.outputs}
        self._parts: dict[Var, Part] = {}  # of the values that are computed in part
        self._operand_parts: dict[Var, list[Part | None]] = {}
        anchors = {
            var: anchor
            for group in find_groups(graph, lambda *_: True)
            for anchor in [x for x in group if not is_weight(graph, x)][:1]
            if kinds.is_anchor(graph, anchor)
            for var in group
        }
        for var in reversed(graph.values):
            part = next(iter(read[var])) if len(read.get(var, ())) == 1 else None
            shrinks = part is not None and part[2] - part[1] != shape_of(var)[part[0]]
            # An epilogue shrinks only with its anchor. On its own it would need a kernel.
            follows = part and shrinks and _source_axes(graph, anchors.get(var, var), part[0])
            if part and follows and (axes := _source_axes(graph, var, part[0])):
                self._parts[var] = part
                parts = [None if axis is None else (axis, *part[1:]) for axis in axes]
                self._operand_parts[var] = parts
            else:
                parts = [_picked(graph, var)] + [None] * len(graph.operands(var))
            for operand, wanted in zip(graph.operands(var), parts, strict=False):
                read.setdefault(operand, set()).add(wanted)

    def rewrite(self, var: Var) -> Expr:
        graph, operands = self.graph, self.graph.operands(var)
        if var in self._parts:
            parts, shape = iter(self._operand_parts[var]), list(shape_of(var))
            if graph.op(var) != "reshape":
                return substitute(graph.values[var], lambda x: self._cut(x, next(parts)))
            axis, start, stop = self._parts[var]
            shape[axis] = stop - start
            return relax.op.reshape(self._cut(operands[0], next(parts)), shape)
        if operands and operands[0] in self._parts:
            return relax.op.reshape(self.new(operands[0]), shape_of(var))
        return super().rewrite(var)

    def _cut(self, old: Expr, part: Part | None) -> Expr:
        if part is None or old in self._parts:
            return self.new(old)
        axis, start, stop = part
        if is_constant(old) and is_fixed(start):
            return constant(array_of(old).take(range(start, stop), axis))
        return sliced(self.new(old), axis, start, stop)
