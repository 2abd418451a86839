"""Running totals, and operators that choose elements by their values."""

import math
from collections.abc import Callable

import numpy as np
from tvm.relax import op

from ...ir.extents import (
    Size,
    clamped,
    is_fixed,
    least,
    maximum,
    most,
)
from ...ir.graph import Expr, constant, shape_of
from ...ir.operators import sequential, sliced
from ...ir.tensor import Tensor
from ..node import Node, Value, converts, take
from ..refusals import Invalid, Unsupported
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
    if not node.has(1) or node.is_known(1):
        count = np.asarray(node.setting("k", 1)).item()
        if not 0 < count <= most(shape[axis]):
            raise Invalid(f"k is {count}, of {shape[axis]}")
    elif node.emitter.is_dynamic:
        (count,) = node.sizes(1)
    else:
        count, length = (
            shape[axis],
            Length(axis, reshape(node, lengths_within(node, 1, shape[axis]), ())),
        )
    node.emitter.require(maximum(-count, count - shape[axis]), "k is {}, of {}", count, shape[axis])
    count = count if is_fixed(count) else clamped(count, 0, shape[axis])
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


def true_positions(node: Node, flags: Expr, size: Size) -> tuple[Expr, Expr]:
    """Of the true ones, followed by zeros. And how many they are."""
    flags = reshape(node, flags, [size])
    return node.emit(sequential("nonzero", Tensor((size,), "int64"), flags)), _count(node, flags)


def _of_length(
    node: Node, count: Expr, room: Size, axis: int, make: Callable[[Size], Expr]
) -> ImportedTensor:
    """`make` gives the result for a length. Where sizes must be fixed, that is all of the room."""
    if not node.emitter.is_dynamic:
        return ImportedTensor(make(room), length=Length(axis, count))
    return ImportedTensor(make(node.emitter.define(count, node.serves, (0, most(room)))))


def _first(x: Expr, count: Size) -> Expr:
    return x if count == shape_of(x)[0] else sliced(x, 0, 0, count)


@converts("NonZero")
def _nonzero(node: Node) -> ImportedTensor:
    shape, x = node.shape(), node.tensor()
    if not shape:
        raise Unsupported("a scalar")
    flags = x if node.dtype() == "bool" else op.logical_not(op.equal(x, node.number(0)))
    found, count = true_positions(node, flags, math.prod(shape))
    strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]

    def coordinates(length: Size) -> Expr:
        return node.compute(
            (len(shape), length),
            lambda flat, stride, extent, axis, at: flat(at) // stride(axis) % extent(axis),
            found,
            *(node.emitter.integers(sizes, [len(shape)]) for sizes in (strides, shape)),
        )

    return _of_length(node, count, math.prod(shape), 1, coordinates)


@converts("Compress")
def _compress(node: Node) -> ImportedTensor:
    node.check_rank(1, 1)
    is_flat = node.attribute("axis") is None
    x = reshape(node, node.tensor(), [-1]) if is_flat else node.tensor()
    shape = (math.prod(node.shape()),) if is_flat else node.shape()
    axis, (size,) = 0 if is_flat else node.axis(node.attribute("axis")), node.shape(1)
    if least(size - shape[axis]) > 0:
        raise Unsupported("a condition that is longer than its data")
    node.emitter.require(size - shape[axis], "its condition is longer than its data")
    if not (node.is_known(1) and is_fixed(*shape)):
        found, count = true_positions(node, node.tensor(1), size)
        return _of_length(node, count, size, axis, lambda n: take(x, _first(found, n), axis))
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
    if not node.fit(0, (batches, boxes, 4)):
        raise Invalid("its boxes do not fit its scores")
    limit = 0 if not node.has(2) else node.scalar(2) if node.is_known(2) else boxes
    bound = batches * classes * clamped(limit, 0, boxes)
    if not bound:
        return np.empty((0, 3), "int64")

    def setting(position: int, default: float) -> Expr:
        given = node.tensor(position) if node.has(position) else constant(default, "float32")
        return reshape(node, given, ())

    operands = [node.tensor(), node.tensor(1), setting(2, 0), setting(3, 0), setting(4, -math.inf)]
    kind, settings = Tensor((bound, 3), "int64"), {"centred": centred, "filters": node.has(4)}
    chosen = node.emit(sequential("suppress", kind, *operands, **settings))
    count = _count(node, node.compute([bound], lambda rows, at: rows(at, 0) >= 0, chosen))
    return _of_length(node, count, bound, 0, lambda n: _first(chosen, n))
