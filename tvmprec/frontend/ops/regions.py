"""RoiAlign, which pools a grid of interpolated samples in each bin of each region."""

import functools
from dataclasses import dataclass

from tvm import te, tirx

from ...ir.extents import (
    Size,
)
from ...ir.graph import Expr
from ...schedules.builder import index
from ..node import Node, converts
from ..refusals import Invalid, Unsupported
from ..repeats import compute_in_steps, step
from ..tensors import number, transpose
from .index import lengths_within
from .sample import bounded, weighted

_MOST_RATIO = 64
_LONGEST = 2.0**40


@dataclass(frozen=True)
class _Axis:
    number: int  # 0 runs down, and 1 across
    extent: Size
    bins: int
    scale: float
    shift: float

    def span(self, boxes: Expr, region: Expr) -> tuple[Expr, Expr]:
        """A region's start and length, in pixels."""
        start, end = (boxes(region, at - self.number) * self.scale - self.shift for at in (1, 3))
        return start, end - start if self.shift else tirx.max(end - start, number(end, 1))

    def tap(self, x: Expr, side: Expr) -> tuple[Expr, Expr]:
        """The pixel before or after a sample, and its share."""
        inside = bounded(x, 0, self.extent - 1)
        low = tirx.floor(inside)
        share = tirx.Select(side > 0, inside - low, 1 - (inside - low))
        share = tirx.Select(tirx.Or(x < -1, x > number(x, self.extent)), number(x, 0), share)
        return tirx.min(low.astype("int64") + side, self.extent - 1), share


@converts("RoiAlign")
def _roi_align(node: Node) -> Expr:
    node.require("mode", "avg", "max")
    modes = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    node.require("coordinate_transformation_mode", *modes)
    shift = 0.5 * (node.attribute("coordinate_transformation_mode", modes[0]) == "half_pixel")
    ratio, scale = node.attribute("sampling_ratio", 0), node.attribute("spatial_scale", 1.0)
    if not 0 <= ratio <= _MOST_RATIO:
        raise Unsupported(f"sampling_ratio={ratio}, which must be from 0 to {_MOST_RATIO}")
    (images, channels, *extents), regions = node.shape(), node.shape(1)[0]
    if not (node.fit(1, (regions, 4)) and node.fit(2, (regions,))):
        raise Invalid("it needs four numbers and an image for each region")
    for extent in extents:
        node.emitter.require(1 - extent, "it samples an axis of {}", extent)
    size = [node.attribute(f"output_{name}", 1) for name in ("height", "width")]
    axes = [_Axis(at, extents[at], size[at], scale, shift) for at in (0, 1)]
    is_max, image_of = node.attribute("mode") == "max", lengths_within(node, 2, images - 1)
    if not ratio:
        return _adaptive(node, axes, image_of, is_max)

    def element(x: Expr, image: Expr, *rest: Expr) -> Expr:
        rows, row_shares, columns, column_shares, region, channel, down, across = rest
        i, j = (te.reduce_axis((index(0), index(2 * ratio))) for _ in range(2))
        value = x(image(region), channel, rows(region, down, i), columns(region, across, j))
        term = weighted(value, row_shares(region, down, i) * column_shares(region, across, j))
        return te.max(term, [i, j]) if is_max else te.sum(term / ratio**2, [i, j])

    tables = [table for axis in axes for table in _taps(node, axis, ratio)]
    return node.compute((regions, channels, *size), element, node.tensor(), image_of, *tables)


def _taps(node: Node, axis: _Axis, ratio: int) -> list[Expr]:
    """The pixels and their shares, as [region, bin, tap]."""

    def tap(kind: int, boxes: Expr, region: Expr, at: Expr, n: Expr) -> Expr:
        start, length = axis.span(boxes, region)
        width, sample = length / axis.bins, (n // 2).astype(node.dtype()) + 0.5
        x = start + at.astype(node.dtype()) * width + sample * width / ratio
        return axis.tap(x, n % 2)[kind]

    shape = (node.shape(1)[0], axis.bins, 2 * ratio)
    return [node.compute(shape, functools.partial(tap, kind), node.tensor(1)) for kind in (0, 1)]


def _samples(node: Node, axis: _Axis) -> Expr:
    """As [region, bin, 4]: where the first sample lies, their spacing, count and share of a mean.

    Samples are over half a pixel apart, and those far outside the image are skipped, so a huge
    region takes bounded time. One outside stays on each side, since a maximum sees its zero.
    """

    def element(boxes: Expr, region: Expr, at: Expr, field: Expr) -> Expr:
        start, length = axis.span(boxes, region)
        # In integers, since TVM may multiply by a rounded reciprocal, and 21 / 7 must stay 3.
        pixels = tirx.ceil(bounded(length, 0, _LONGEST)).astype("int64")
        ratio = tirx.max((pixels + axis.bins - 1) // axis.bins, 1).astype(node.dtype())
        spacing = tirx.Select(pixels > 0, length / (ratio * axis.bins), number(length, 1))
        first = start + (at.astype(node.dtype()) * ratio + 0.5) * spacing
        skipped = tirx.floor(bounded((-1 - first) / spacing - 1, 0, _LONGEST))
        skipped = tirx.min(skipped, ratio - 1)
        # A region of no size has no samples, which gives 0 as one outside does.
        first = tirx.Select(pixels > 0, first + skipped * spacing, number(first, -2))
        count = bounded(ratio - skipped, 1, 2 * axis.extent + 8)
        return tirx.Select(
            field < 2,
            tirx.Select(field < 1, first, spacing),
            tirx.Select(field < 3, count, 1 / ratio),
        )

    return node.compute((node.shape(1)[0], axis.bins, 4), element, node.tensor(1))


def _adaptive(node: Node, axes: list[_Axis], image_of: Expr, is_max: bool) -> Expr:
    """With channels last, so that a vector's lanes all take the same samples."""

    def element(x: Expr, image: Expr, *rest: Expr) -> Expr:
        *tables, region, down, across, channel = rest
        sides, pixels, share = [te.reduce_axis((index(0), index(2))) for _ in axes], [], 1
        for axis, table, at, side in zip(axes, tables, (down, across), sides, strict=True):
            first, spacing, count, part = (table(region, at, field) for field in range(4))
            place = first + step(count.astype("int64")).astype(node.dtype()) * spacing
            pixel, own = axis.tap(place, side.var)
            pixels.append(pixel)
            share = own * share if is_max else own * part * share
        term = weighted(x(image(region), *pixels, channel), share)
        return (te.max if is_max else te.sum)(term, sides)

    x, tables = transpose(node, node.tensor(), [0, 2, 3, 1]), [_samples(node, x) for x in axes]
    shape = (node.shape(1)[0], axes[0].bins, axes[1].bins, node.shape()[1])
    pooled = compute_in_steps(node, shape, element, x, image_of, *tables)
    return transpose(node, pooled, [0, 3, 1, 2])
