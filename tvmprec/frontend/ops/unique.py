"""Unique: the rows are sorted, and each run of equal ones becomes one."""

import math

from tvm import te, tirx
from tvm.relax import op

from ...ir.extents import most
from ...ir.graph import Expr, shape_of, tensor_of
from ...ir.operators import running_sum, sequential
from ...ir.tensor import Tensor
from ...schedules.builder import index
from ..node import Node, converts, take
from ..tensors import reshape, transpose
from .select import true_positions


def _sorted(node: Node, rows: Expr) -> Expr:
    """Equal rows keep their order."""
    return node.emit(sequential("sort_rows", Tensor(shape_of(rows)[:1], "int64"), rows))


def _placed(node: Node, values: Expr, places: Expr) -> Expr:
    return node.emit(
        sequential("scatter", tensor_of(values), values, places, values, reduction="none")
    )


@converts("Unique")
def _unique(node: Node) -> list[Expr]:
    is_flat = node.attribute("axis") is None
    x = reshape(node, node.tensor(), [-1]) if is_flat else node.tensor()
    axis, shape = 0 if is_flat else node.axis(node.attribute("axis")), shape_of(x)
    others = [at for at in range(len(shape)) if at != axis]
    length, width = shape[axis], math.prod(shape[at] for at in others)
    rows = reshape(node, transpose(node, x, [axis, *others]), [length, width])
    rows = node.emit(op.astype(rows, "uint8")) if node.dtype() == "bool" else rows
    order = _sorted(node, rows)

    def is_new(source: Expr, order: Expr, at: Expr) -> Expr:
        column = te.reduce_axis((index(0), index(width)))
        own, previous = (source(order(n), column) for n in (at, tirx.max(at - 1, 0)))
        return te.max(tirx.Or(at < 1, tirx.Not(tirx.EQ(own, previous))).astype("int64"), column)

    new = node.compute([length], is_new, rows, order)
    starts, found = true_positions(node, op.astype(new, "bool"), length)
    count = node.emitter.define(found, node.serves, (0, most(length)))

    def run_length(starts: Expr, at: Expr) -> Expr:
        return tirx.if_then_else(at + 1 < count, starts(at + 1), index(length)) - starts(at)

    firsts = node.compute([count], lambda order, starts, at: order(starts(at)), order, starts)
    counts = node.compute([count], run_length, starts)
    totals = running_sum(new, 0)
    inverse = _placed(node, node.compute([length], lambda x, at: x(at) - 1, totals), order)
    if not node.attribute("sorted", 1):
        by_first = _sorted(node, reshape(node, firsts, [count, 1]))
        firsts, counts = (node.emit(take(each, by_first, 0)) for each in (firsts, counts))
        inverse = take(_placed(node, node.compute([count], lambda at: at), by_first), inverse, 0)
    return [take(x, firsts, axis), firsts, inverse, counts]
