"""Operators that rearrange or repeat elements, or make a tensor of a given shape."""

import math
import operator
from collections.abc import Sequence

import numpy as np
from onnx import numpy_helper
from tvm.relax import op

from ...ir.extents import (
    Size,
    choose,
    clamped,
    is_fixed,
    maximum,
    minimum,
    most,
)
from ...ir.graph import Expr, constant
from ...ir.operators import padded
from ..broadcasting import broadcast_shape, within
from ..emitter import INT64_RANGE
from ..node import Node, converts
from ..refusals import Invalid
from ..tabulated import Tabulated
from ..tensors import concat, filled, reshape, reshaped
from ..values import MOST_ELEMENTS, widened


def _reshaped(node: Node, shape: Sequence[Size]) -> Expr:
    shape = reshaped(node, node.shape(), shape)
    return node.tensor() if shape == node.shape() else op.reshape(node.tensor(), shape)


@converts("Reshape")
def _reshape(node: Node) -> Expr:
    copies_zero = not node.attribute("allowzero", 0)
    node.check_rank(1, 1)
    old, new = node.shape(), node.sizes(1)
    if copies_zero and 0 in list(new) and node.input_names[0] in node.emitter.loosely_squeezed:
        _require_rank(node, old)
    new = [old[at] if n == 0 and copies_zero else n for at, n in enumerate(new)]
    return _reshaped(node, [n if is_fixed(n) or n in old else _part_of(node, n) for n in new])


def _part_of(node: Node, size: Size) -> Size:
    """An axis of a view, which cannot be longer than all of the tensor."""
    if most(size) <= MOST_ELEMENTS:
        return node.emitter.length(size)
    total = most(math.prod(node.shape()))
    node.emitter.require(maximum(-size, size - total), "it gives an axis of {}", size)
    return clamped(size, 0, total)


@converts("Flatten")
def _flatten(node: Node) -> Expr:
    return _reshaped(node, (math.prod(node.shape()[: node.attribute("axis", 1)]), -1))


@converts("Squeeze", "Unsqueeze")
def _squeeze(node: Node) -> Expr:
    axes, shape = node.setting("axes", 1), node.shape()
    if node.op == "Unsqueeze":
        marks, rest = np.expand_dims(np.empty([0] * len(shape)), axes).shape, iter(shape)
        return _reshaped(node, [mark or next(rest) for mark in marks])
    if node.has(1):
        node.check_rank(1, 1)
    if axes and len(set(map(node.axis, axes))) < len(axes):
        raise Invalid("it repeats an axis")
    dropped = (
        set(map(node.axis, axes)) if axes else {a for a, n in enumerate(shape) if most(n) == 1}
    )
    for axis, n in enumerate(shape):
        if axis in dropped:
            node.emitter.require(maximum(n - 1, 1 - n), "it drops an axis of {}, not of 1", n)
    if not axes and node.readers[0] == {"Reshape"}:  # That gives it a rank of its own.
        node.emitter.loosely_squeezed.add(node.output_names[0])
    elif not axes:
        _require_rank(node, [n for axis, n in enumerate(shape) if axis not in dropped])
    return _reshaped(node, [n for axis, n in enumerate(shape) if axis not in dropped])


def _require_rank(node: Node, kept: Sequence[Size]) -> None:
    problem = "Squeeze names no axes, so an axis of {} would change its result's rank"
    for n in kept:
        node.emitter.require(minimum(n, 2 - n), problem, n)


@converts("Transpose")
def _transpose(node: Node) -> Expr:
    rank = len(node.shape())
    axes = node.attribute("perm") or list(reversed(range(rank)))
    node.check_rank(0, len(axes))
    return node.tensor() if axes == list(range(rank)) else op.permute_dims(node.tensor(), axes)


@converts("Concat")
def _concat(node: Node) -> Expr:
    parts = [node.tensor(at) for at in range(len(node.inputs)) if math.prod(node.shape(at))]
    axis = node.axis(node.attribute("axis"))
    return concat(node, parts, axis)


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Expr:
    value = node.attribute("value")
    array = np.zeros((), "float32") if value is None else widened(numpy_helper.to_array(value))
    return filled(node, array.reshape(()), list(map(node.emitter.length, node.sizes(0))))


@converts("Range")
def _range(node: Node) -> Expr:
    node.ignore("stash_type")
    start, limit, delta = (reshape(node, node.tensor(at), ()) for at in range(3))
    count = _whole_steps(node) if "int" in node.dtype() else _float_steps(node, start, limit, delta)
    return node.compute(
        [node.emitter.length(maximum(count, 0))],
        lambda first, step, at: first() + at.astype(node.dtype()) * step(),
        start,
        delta,
    )


def _whole_steps(node: Node) -> Size:
    (start,), (limit,), (delta,) = map(node.sizes, range(3))
    node.emitter.require(1 - maximum(delta, -delta), "its step is {}", delta)
    up, down = (-(-sign * (limit - start) // maximum(sign * delta, 1)) for sign in (1, -1))
    return choose(delta, up, down)


def _float_steps(node: Node, start: Expr, limit: Expr, delta: Expr) -> Size:
    sizes = node.known_sizes(1)
    if sizes is not None and node.is_known(0) and node.is_known(2):
        table = sizes.item()
        steps = np.ceil((table.values - node.array(0)).astype("float64") / node.array(2))
        if (count := Tabulated(table.size, steps).truncated()) is not None:
            return count
    span, step = (op.astype(x, "float64") for x in (op.subtract(limit, start), delta))
    steps, far = node.emit(op.ceil(op.divide(span, step))), constant(2.0**62, "float64")
    # A step of 0, or NaN, gives no count. That fails the run as one that is too large does.
    steps = op.where(op.less(op.abs(steps), far), steps, far)
    return node.emitter.define(steps, node.serves, INT64_RANGE)


@converts("Expand")
def _expand(node: Node) -> Expr:
    node.check_rank(1, 1)
    wanted = tuple(n if n in node.shape() else node.emitter.length(n) for n in node.sizes(1))
    shape = broadcast_shape(node.shape(), wanted)
    for given, fitting in zip(wanted, within(wanted, shape), strict=True):
        # Unlike a tensor's axis, this one costs nothing to stretch.
        off = maximum(given - fitting, fitting - given)
        problem = "it needs equal axes, and gets {} and {}"
        node.emitter.require(minimum(off, maximum(given - 1, 1 - given)), problem, given, fitting)
    node.fit(0, within(node.shape(), shape))
    return node.tensor() if shape == node.shape() else op.broadcast_to(node.tensor(), shape)


@converts("Tile")
def _tile(node: Node) -> Expr:
    shape, repeats = node.shape(), list(map(node.emitter.length, node.sizes(1)))
    if is_fixed(*shape, *repeats):
        return op.tile(node.tensor(), repeats)
    if len(repeats) != len(shape):
        raise Invalid("it needs one number of repeats for each axis")
    if all(r == 1 or n == 1 for n, r in zip(shape, repeats, strict=True)):
        return op.broadcast_to(node.tensor(), list(map(operator.mul, shape, repeats)))
    return node.compute(
        list(map(operator.mul, shape, repeats)),
        lambda x, *at: x(
            *(i if r == 1 else i % n for i, n, r in zip(at, shape, repeats, strict=True))
        ),
        node.tensor(),
    )


@converts("Trilu")
def _trilu(node: Node) -> Expr:
    sign, (*_, rows, columns) = 1 if node.attribute("upper", 1) else -1, node.shape()
    offset = reshape(node, node.tensor(1), ()) if node.has(1) else constant(0, "int64")
    kept = node.compute(
        (rows, columns), lambda k, i, j: j - i >= k() if sign > 0 else j - i <= k(), offset
    )
    return op.where(kept, node.tensor(), node.number(0))


@converts("DepthToSpace", "SpaceToDepth")
def _depth_and_space(node: Node) -> Expr:
    node.require("mode", "DCR", "CRD")
    (n, c, h, w), b = node.shape(), node.attribute("blocksize")
    depth_first = node.attribute("mode", "DCR") == "DCR"
    if node.op == "SpaceToDepth":
        split, result = (n, c, h // b, b, w // b, b), (n, c * b * b, h // b, w // b)
        order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
    else:
        split = (n, b, b, c // b**2, h, w) if depth_first else (n, c // b**2, b, b, h, w)
        order = (0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3)
        result = (n, c // b**2, h * b, w * b)
    split = reshaped(node, node.shape(), split)
    return op.reshape(op.permute_dims(op.reshape(node.tensor(), split), order), result)


@converts("If")
def _if(node: Node) -> list[Expr]:
    """Both branches are converted. The program later skips the one that is not taken."""
    count = node.output_count
    flag = node.emit(_reshaped(node, ()))
    return [_chosen(node, flag, 1 + at, 1 + count + at) for at in range(count)]


def _chosen(node: Node, flag: Expr, first: int, second: int) -> Expr:
    """A choice of scalars fuses with what computes them. A vector makes it a branch.

    Fixed shapes outside loops keep the fused form, since stored plans name its layer.
    """
    sides = _alike(node, first, second)
    if node.shape(first) or not (node.emitter.has_ranges or node.emitter.trip != 0):
        return op.where(flag, *sides)
    return op.reshape(op.where(flag, *(op.reshape(x, [1]) for x in sides)), ())


def _alike(node: Node, first: int, second: int) -> list[Expr]:
    """Both with the shape of the one that is chosen."""
    if node.shape(first) == node.shape(second):
        return [node.tensor(first), node.tensor(second)]
    (flag,), zero = node.sizes(0), np.zeros((), node.dtype(first))
    shape = [
        choose(flag - 1, *pair) for pair in zip(node.shape(first), node.shape(second), strict=True)
    ]
    return [
        padded(node.tensor(at), constant(zero), [0] * len(shape), shape)
        if 0 not in node.shape(at)
        else filled(node, zero, shape)
        for at in (first, second)
    ]
