"""Operators that read or write at given positions. One out of range fails the run."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.extents import (
    Size,
    is_fixed,
    least,
)
from ...ir.graph import Expr, constant, shape_of, tensor_of
from ...ir.operators import sequential
from ...schedules.builder import index, ravel
from ..node import Node, Value, converts, take
from ..refusals import Invalid, Misfit, Unsupported
from ..tensors import check_table, filled, in_range, replaced, reshape, transpose, unless
from ..windows import geometry


@converts("Gather")
def _gather(node: Node) -> Expr:
    axis = node.axis(node.attribute("axis", 0))
    extent = node.shape()[axis]
    if not node.is_known(1):
        return take(node.tensor(), node.tensor(1), axis)
    indices = node.array(1)
    if is_fixed(extent) or 0 <= indices.min() <= indices.max() < least(extent):
        return take(node.tensor(), constant(in_range(indices, least(extent))), axis)
    # No longer a constant, so each run checks it.
    copy = node.compute(indices.shape, lambda x, *at: x(*at), node.tensor(1))
    return take(node.tensor(), copy, axis)


def _flat(
    node: Node, shape: Sequence[Size], extents: Sequence[Size], place: Callable[..., list[Expr]]
) -> Expr:
    """The positions that `place(indices, *at)` gives, or one past the end for a bad one."""

    def element(indices: Expr, *at: Expr) -> Expr:
        given = [x.astype("int64") for x in place(indices, *at)]
        fits = [tirx.And(x >= -n, x < n) for x, n in zip(given, extents, strict=True)]
        counted = [tirx.Select(x < 0, x + n, x) for x, n in zip(given, extents, strict=True)]
        return tirx.Select(tirx.all(*fits), ravel(counted, extents), index(math.prod(extents)))

    return node.compute(shape, element, node.tensor(1))


def _element_positions(node: Node) -> Expr:
    axis, shape = node.axis(node.attribute("axis", 0)), node.shape(1)
    node.check_rank(1, len(node.shape()))
    extents = replaced(node.shape(), axis, shape[axis])
    for n, extent in zip(shape, extents, strict=True):
        node.emitter.require(n - extent, "its indices are larger than its data")
    if not (node.is_known(1) and is_fixed(*node.shape())):
        return _flat(node, shape, node.shape(), lambda i, *at: replaced(at, axis, i(*at)))
    picked = in_range(node.array(1), node.shape()[axis])
    place = replaced(np.indices(shape, sparse=True), axis, picked)
    return constant(np.ravel_multi_index(place, node.shape()), "int64")


def _row_positions(node: Node, batch_axes: int) -> tuple[Expr, int]:
    """And how many leading axes they index."""
    *shape, depth = node.shape(1)
    extents = node.shape()[: batch_axes + depth]
    shape[:batch_axes] = extents[:batch_axes]
    if len(extents) < batch_axes + depth or not node.fit(1, [*shape, depth]):
        raise Invalid("its indices do not fit its data")
    if node.is_known(1) and is_fixed(*extents):
        picked = np.moveaxis(in_range(node.array(1), np.array(extents[batch_axes:])), -1, 0)
        place = [*np.indices(shape, sparse=True)[:batch_axes], *picked]
        return constant(np.ravel_multi_index(place, extents), "int64"), len(extents)

    def row(indices: Expr, *at: Expr) -> list[Expr]:
        return [*at[:batch_axes], *(indices(*at, column) for column in range(depth))]

    return _flat(node, shape, extents, row), len(extents)


@converts("GatherElements")
def _gather_elements(node: Node) -> Expr:
    return take(reshape(node, node.tensor(), [-1]), _element_positions(node), 0)


@converts("GatherND")
def _gather_nd(node: Node) -> Expr:
    rows, leading = _row_positions(node, node.attribute("batch_dims", 0))
    return take(reshape(node, node.tensor(), [-1, *node.shape()[leading:]]), rows, 0)


def _scattered(node: Node, data: Expr, rows: Expr, updates: Expr, reduction: str = "none") -> Expr:
    """`data` is seen as rows, each as long as an update."""
    if reduction != "none" and node.dtype() == "bool":
        raise Unsupported("a reduction of bool")
    operands = list(map(node.emit, (data, rows, updates)))
    return sequential("scatter", tensor_of(operands[0]), *operands, reduction=reduction)


@converts("Scatter", "ScatterElements", "ScatterND")
def _scatter(node: Node) -> Value:
    node.require("reduction", "none", "add", "mul", "max", "min")
    if 0 in node.shape(2):
        node.ignore("axis")
        return node.inputs[0]
    if node.op == "ScatterND":
        rows, leading = _row_positions(node, 0)
    else:
        rows, leading = _element_positions(node), len(node.shape())
    if not node.fit(2, (*shape_of(rows), *node.shape()[leading:])):
        raise Invalid("its updates do not fit its indices")
    return _scattered(
        node, node.tensor(), rows, node.tensor(2), node.attribute("reduction", "none")
    )


def _zeros(node: Node, shape: Sequence[Size]) -> Expr:
    return node.emit(op.broadcast_to(node.number(0), list(shape)))


@converts("MaxUnpool")
def _unpool(node: Node) -> Expr:
    window = geometry(node, node.attribute("kernel_shape"))
    parts = zip(
        node.shape()[2:], window.strides, window.size, window.before, window.after, strict=True
    )
    usual = [*node.shape()[:2], *((n - 1) * s + k - a - b for n, s, k, a, b in parts)]
    if not node.fit(1, node.shape()):
        raise Invalid("its indices do not fit its data")
    shape = list(map(node.emitter.length, node.sizes(2))) if node.has(2) else usual
    return _scattered(node, _zeros(node, shape), node.tensor(1), node.tensor())


@converts("Col2Im")
def _columns_to_image(node: Node) -> Expr:
    image, block = node.array(1).tolist(), node.array(2).tolist()
    rank, (batch, _, count) = len(image), node.shape()
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * rank)
    if min(*strides, *dilations) < 1:
        raise Invalid("its strides and dilations must be positive")
    padded = [n + pads[at] + pads[rank + at] for at, n in enumerate(image)]
    steps = [
        (n - (k - 1) * d - 1) // s + 1
        for n, k, d, s in zip(padded, block, dilations, strides, strict=True)
    ]
    if math.prod(steps) != count or min(pads) < 0:
        raise Invalid("its blocks do not fit its image")
    check_table(*block, count)
    grid = np.indices([*block, *steps], sparse=True)
    place = [grid[at] * dilations[at] + grid[rank + at] * strides[at] for at in range(rank)]
    rows = constant(np.ravel_multi_index(place, padded).ravel(), "int64")
    updates = transpose(node, reshape(node, node.tensor(), [-1, math.prod(block) * count]), [1, 0])
    canvas = _zeros(node, [*padded, batch, shape_of(updates)[1] // batch])
    total = _scattered(node, canvas, rows, updates, "add")
    ends = [start + n for start, n in zip(pads, image, strict=False)]
    cropped = op.strided_slice(total, list(range(rank)), pads[:rank], ends, [1] * rank)
    return transpose(node, cropped, [rank, rank + 1, *range(rank)])


def lengths_within(node: Node, position: int, most: Size) -> Expr:
    """An input of counts from 0 to `most`, as int64."""
    if node.is_known(position) and is_fixed(most):
        if node.array(position).min() < 0 or node.array(position).max() > most:
            raise Misfit(f"a constant length or position outside 0 to {most}")
        return constant(node.array(position), "int64")
    wide = node.emit(op.astype(node.tensor(position), "int64"))
    return unless(node, lambda n: tirx.Or(n < 0, n > most), wide)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Expr:
    time, batch = (
        node.axis(node.attribute(f"{name}_axis", at)) for at, name in enumerate(("time", "batch"))
    )
    if not node.fit(1, (node.shape()[batch],)) or time == batch:
        raise Invalid("it needs one length for each batch")

    def element(x: Expr, lengths: Expr, *at: Expr) -> Expr:
        length = lengths(at[batch])
        return x(
            *replaced(at, time, tirx.Select(at[time] < length, length - 1 - at[time], at[time]))
        )

    return node.compute(
        node.shape(), element, node.tensor(), lengths_within(node, 1, node.shape()[time])
    )


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Expr:
    node.require("mode", "linear", "circular")
    axis, shape = node.axis(node.attribute("axis", -2)), node.shape()
    room, count = shape[axis], node.shape(1)[axis]
    fits = node.fit(1, replaced(shape, axis, count))
    if not fits or not axis or (node.has(2) and not node.fit(2, shape[:1])):
        raise Invalid("its update does not fit its cache")
    node.emitter.require(count - room, "its update does not fit its cache")
    if not node.has(2):
        starts = filled(node, np.zeros((), "int64"), shape[:1])
    else:
        starts = lengths_within(
            node, 2, 2**62 if node.attribute("mode") == "circular" else room - count
        )

    def element(cache: Expr, update: Expr, first: Expr, *at: Expr) -> Expr:
        step = tirx.floormod(at[axis] - first(at[0]), room)
        return tirx.if_then_else(step < count, update(*replaced(at, axis, step)), cache(*at))

    return node.compute(shape, element, node.tensor(), node.tensor(1), starts)


@converts("OneHot")
def _one_hot(node: Node) -> Expr:
    rank = len(node.shape()) + 1
    depth = int(node.array(1).item()) if node.is_known(1) else node.emitter.length(*node.sizes(1))
    axis = node.axis(node.attribute("axis", -1), rank)
    shape = (*node.shape()[:axis], depth, *node.shape()[axis:])

    def element(indices: Expr, values: Expr, *at: Expr) -> Expr:
        given = indices(*at[:axis], *at[axis + 1 :]).astype("int64")
        is_hot = tirx.Or(tirx.EQ(given, at[axis]), tirx.EQ(given + depth, at[axis]))
        return tirx.Select(is_hot, values(1), values(0))

    return node.compute(shape, element, node.tensor(), reshape(node, node.tensor(2), [2]))
