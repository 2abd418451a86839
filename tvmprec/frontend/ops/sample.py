"""Operators that interpolate at positions known only at run time.

Each axis gets a table of taps and one of their weights, which all channels then share. A tap is
always inside the input, and one that stands for padding has no weight.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from tvm import tirx
from tvm.relax import op

from ...ir.extents import (
    maximum,
)
from ...ir.graph import Expr, shape_of
from ..node import Node, converts
from ..refusals import Invalid, Unsupported
from ..tensors import number, reshape, unravel
from ..windows import sliding
from .linear import check_channels, with_bias

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_FARTHEST = 2.0**30


def bounded(x: Expr, low: float, high: float) -> Expr:
    """NaN becomes `low`, so that the result is safe to make an index of."""
    inside = tirx.min(tirx.max(x, number(x, low)), number(x, high))
    return tirx.Select(tirx.isnan(x), number(x, low), inside)


def weighted(value: Expr, weight: Expr) -> Expr:
    zero = number(value, 0)
    return tirx.Select(tirx.EQ(weight, zero), zero, value * weight)


def _cubic(distance: Expr) -> Expr:
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * -0.75 + 3
    return tirx.Select(distance <= 1, near, far)


def _taps(
    node: Node, places: Expr, extent: int, count: int, padding: str, corners: bool
) -> list[Expr]:
    """From [batch, place] in pixels, the taps and their weights as [batch, tap, place]."""

    def unbounded(source: Expr, batch: Expr, tap: Expr, at: Expr) -> tuple[Expr, Expr]:
        x = bounded(source(batch, at), -_FARTHEST, _FARTHEST)
        whole = tirx.nearbyint(x) if count == 1 else tirx.floor(x)
        offset = tap - (count - 1) // 2
        distance = tirx.abs(x - whole - offset.astype(str(x.ty.dtype)))
        weight = number(x, 1) if count == 1 else 1 - distance if count == 2 else _cubic(distance)
        return whole.astype("int64") + offset, weight

    def position(*arguments: Expr) -> Expr:
        tap = unbounded(*arguments)[0]
        if padding == "reflection" and extent != 1:
            period = maximum(2 * extent - 2 * corners, 1)
            tap = tirx.floormod(tap, period)
            tap = tirx.min(tap, period - (not corners) - tap)
        return tirx.min(tirx.max(tap, 0), extent - 1).astype("int32")

    def weight(source: Expr, batch: Expr, tap: Expr, at: Expr) -> Expr:
        place, share = unbounded(source, batch, tap, at)
        if padding == "zeros":
            share = tirx.Select(tirx.And(place >= 0, place < extent), share, number(share, 0))
        return tirx.Select(tirx.isnan(source(batch, at)), source(batch, at), share)

    batches, size = shape_of(places)
    return [node.compute((batches, count, size), table, places) for table in (position, weight)]


def _sampled(
    node: Node, x: Expr, places: Sequence[Expr], count: int, padding: str, corners: bool = False
) -> Expr:
    """As [batch, channel, place]."""
    batches, channels, *extents = shape_of(x)
    for extent in extents:
        node.emitter.require(1 - extent, "it samples an axis of {}", extent)
    pairs = zip(places, extents, strict=True)
    tables = [t for along, n in pairs for t in _taps(node, along, n, count, padding, corners)]

    def element(source: Expr, *rest: Expr) -> Expr:
        *own, batch, channel, at = rest
        terms = []
        for taps in itertools.product(range(count), repeat=len(extents)):
            positions, weights = (
                [table(batch, tap, at) for table, tap in zip(own[kind::2], taps, strict=True)]
                for kind in (0, 1)
            )
            value = source(batch, channel, *(p.astype("int64") for p in positions))
            terms.append(weighted(value, functools.reduce(operator.mul, weights)))
        return functools.reduce(operator.add, terms)

    return node.compute((batches, channels, shape_of(places[0])[1]), element, x, *tables)


@converts("GridSample")
def _grid_sample(node: Node) -> Expr:
    node.require("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    node.require("padding_mode", "zeros", "border", "reflection")
    count, corners = (
        _TAPS[node.attribute("mode", "linear").removeprefix("bi")],
        bool(node.attribute("align_corners", 0)),
    )
    (batches, channels, *extents), (_, *size, rank) = node.shape(), node.shape(1)
    if "float" not in node.dtype() or node.dtype(1) != node.dtype():
        raise Unsupported("an input and a grid that are not floats of one type")
    if rank != len(extents) or count**rank > 64 or not node.fit(1, (batches, *size, rank)):
        raise Unsupported("a grid that does not fit its input, or has too many axes")
    grid = reshape(node, node.tensor(1), [batches, -1, rank])

    def places(axis: int) -> Expr:
        def pixel(source: Expr, batch: Expr, at: Expr) -> Expr:
            x, extent = source(batch, at, rank - 1 - axis) + 1, extents[axis]
            return x * 0.5 * number(x, extent - 1) if corners else (x * number(x, extent) - 1) * 0.5

        return node.compute((batches, math.prod(size)), pixel, grid)

    padding = node.attribute("padding_mode", "zeros")
    result = _sampled(node, node.tensor(), list(map(places, range(rank))), count, padding, corners)
    return reshape(node, result, [batches, channels, *size])


@converts("AffineGrid")
def _affine_grid(node: Node) -> Expr:
    batches, _, *size = map(node.emitter.length, node.sizes(1))
    if not node.fit(0, (batches, len(size), len(size) + 1)):
        raise Invalid("its matrices do not fit its size")
    corners = node.attribute("align_corners", 0)

    def element(matrices: Expr, batch: Expr, *rest: Expr) -> Expr:
        *at, row = rest
        total = matrices(batch, row, len(size))
        for column, (place, n) in enumerate(zip(at[::-1], size[::-1], strict=True)):
            x = place.astype(node.dtype())
            x = x * (2 / max(n - 1, 1)) - 1 if corners else (x * 2 + 1) * (1 / n) - 1
            total += x * matrices(batch, row, column)
        return total

    return node.compute((batches, *size, len(size)), element, node.tensor())


@converts("DeformConv")
def _deformed_conv(node: Node) -> Expr:
    """Samples each window, which leaves a convolution of one tap."""
    window, groups = sliding(node, list(node.shape(1)[2:])), node.attribute("offset_group", 1)
    check_channels(node, node.shape(1)[1] * node.attribute("group", 1), node.shape(1)[0])
    (batches, channels, *extents), size = node.shape(), node.shape(2)[2:]
    rank, taps, pixels = len(extents), math.prod(window.size), math.prod(size)
    if not node.fit(2, (batches, groups * taps * rank, *window.steps(extents))):
        raise Invalid("its offsets do not fit its input")
    offsets = reshape(node, node.tensor(2), [batches * groups, taps, rank, *size])

    def places(axis: int) -> Expr:
        def pixel(source: Expr, batch: Expr, tap: Expr, *at: Expr) -> Expr:
            start = at[axis] * window.strides[axis] - window.before[axis]
            usual = start + unravel(tap, window.size)[axis] * window.dilations[axis]
            return usual.astype(node.dtype()) + source(batch, tap, axis, *at)

        table = node.compute((batches * groups, taps, *size), pixel, offsets)
        return reshape(node, table, [batches * groups, -1])

    x = reshape(node, node.tensor(), [batches * groups, channels // groups, *extents])
    columns = _sampled(node, x, list(map(places, range(rank))), 2, "zeros")
    if node.has(4):
        columns = op.multiply(columns, reshape(node, node.tensor(4), [-1, 1, taps * pixels]))
    weights = reshape(node, node.tensor(1), [node.shape(1)[0], -1, 1])
    columns = reshape(node, columns, [batches, channels * taps, pixels])
    result = op.nn.conv1d(columns, weights, groups=node.attribute("group", 1))
    return with_bias(node, reshape(node, result, [batches, -1, *size]), 3)
