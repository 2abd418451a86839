"""Running totals, and operators that choose elements by their values."""

import math

import numpy as np
from tvm.relax import op

from ...ir.graph import Expr, constant
from ...ir.operators import sequential
from ...ir.tensor import Tensor
from ..node import Invalid, Node, Unsupported, Value, converts, take
from ..tensors import replaced, reshape, transpose
from ..values import ImportedTensor, Length
from .index import lengths_within


@converts("CumProd", "CumSum")
def _cumulative(node: Node) -> Expr:
    return sequential(
        "accumulate",
        Tensor(node.shape(), node.dtype()),
        node.tensor(),
        axis=node.axis(node.scalar(1)),
        multiplies=node.op == "CumProd",
        exclusive=bool(node.attribute("exclusive", 0)),
        reverse=bool(node.attribute("reverse", 0)),
    )


@converts("TopK")
def _top_k(node: Node) -> list[ImportedTensor]:
    node.ignore("sorted")  # They always are.
    axis, shape, length = node.axis(node.attribute("axis", -1)), node.shape(), None
    if node.has(1) and not node.is_known(1):
        count, length = (
            shape[axis],
            Length(axis, reshape(node, lengths_within(node, 1, shape[axis]), ())),
        )
    else:
        count = np.asarray(node.setting("k", 1)).item()
    if not 0 < count <= shape[axis]:
        raise Invalid(f"k is {count}, of {shape[axis]}")
    order = [*range(axis), *range(axis + 1, len(shape)), axis]
    kind = Tensor((*shape[:axis], *shape[axis + 1 :], count), "int64")
    rows = transpose(node, node.tensor(), order)
    found = sequential("top_k", kind, rows, largest=bool(node.attribute("largest", 1)))
    indices = transpose(node, found, np.argsort(order).tolist())
    values = node.compute(
        replaced(shape, axis, count),
        lambda x, picked, *at: x(*replaced(at, axis, picked(*at))),
        node.tensor(),
        indices,
    )
    return [ImportedTensor(values, length=length), ImportedTensor(indices, length=length)]


def _count(node: Node, flags: Expr) -> Expr:
    return node.emit(op.sum(op.astype(flags, "int64")))


def _positions(node: Node, flags: Expr, size: int) -> tuple[Expr, Expr]:
    """Of the true ones, followed by zeros. And how many they are."""
    flags = reshape(node, flags, [size])
    return node.emit(sequential("nonzero", Tensor((size,), "int64"), flags)), _count(node, flags)


@converts("NonZero")
def _nonzero(node: Node) -> ImportedTensor:
    shape, x = node.shape(), node.tensor()
    if not shape:
        raise Unsupported("a scalar")
    flags = x if node.dtype() == "bool" else op.logical_not(op.equal(x, node.number(0)))
    found, count = _positions(node, flags, math.prod(shape))
    strides = constant([math.prod(shape[at + 1 :]) for at in range(len(shape))], "int64")
    coordinates = node.compute(
        (len(shape), math.prod(shape)),
        lambda flat, stride, extent, axis, at: flat(at) // stride(axis) % extent(axis),
        found,
        strides,
        constant(shape, "int64"),
    )
    return ImportedTensor(coordinates, length=Length(1, count))


@converts("Compress")
def _compress(node: Node) -> ImportedTensor:
    node.check_rank(1, 1)
    is_flat = node.attribute("axis") is None
    x = reshape(node, node.tensor(), [-1]) if is_flat else node.tensor()
    shape = (math.prod(node.shape()),) if is_flat else node.shape()
    axis, (size,) = 0 if is_flat else node.axis(node.attribute("axis")), node.shape(1)
    if size > shape[axis]:
        raise Unsupported("a condition that is longer than its data")
    if not node.is_known(1):
        found, count = _positions(node, node.tensor(1), size)
        return ImportedTensor(take(x, found, axis), length=Length(axis, count))
    kept = np.flatnonzero(node.array(1))
    return ImportedTensor(
        take(x, constant(kept), axis)
        if kept.size
        else np.empty(replaced(shape, axis, 0), node.dtype())
    )


@converts("NonMaxSuppression")
def _suppress(node: Node) -> ImportedTensor | Value:
    node.check_rank(1, 3)
    (batches, classes, boxes), centred = node.shape(1), node.attribute("center_point_box", 0)
    if node.shape() != (batches, boxes, 4):
        raise Invalid("its boxes do not fit its scores")
    most = 0 if not node.has(2) else node.scalar(2) if node.is_known(2) else boxes
    bound = batches * classes * min(max(most, 0), boxes)
    if not bound:
        return np.empty((0, 3), "int64")

    def setting(position: int, default: float) -> Expr:
        given = node.tensor(position) if node.has(position) else constant(default, "float32")
        return reshape(node, given, ())

    operands = [node.tensor(), node.tensor(1), setting(2, 0), setting(3, 0), setting(4, -math.inf)]
    kind, settings = Tensor((bound, 3), "int64"), {"centred": centred, "filters": node.has(4)}
    chosen = node.emit(sequential("suppress", kind, *operands, **settings))
    count = _count(node, node.compute([bound], lambda rows, at: rows(at, 0) >= 0, chosen))
    return ImportedTensor(chosen, length=Length(0, count))
