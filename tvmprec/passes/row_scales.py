"""Quantizes at run time, with a scale for each row of a matrix or each window of a convolution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tvm import ir
from tvm.relax import op

from ..ir.extents import is_fixed
from ..ir.graph import Expr, constant, shape_of
from ..ir.operators import compute, pick
from ..precision.ranges import SMALLEST_SCALE, STEPS


class ScaledRows(NamedTuple):
    """The values `stored * step + low`."""

    stored: Expr
    step: Expr
    low: Expr


def unit_scale() -> tuple[Expr, Expr]:
    return constant(1, "float32"), constant(0, "uint8")


def quantize_rows(x: Expr) -> ScaledRows:
    low, high, total = (reduce(x, [-1], True) for reduce in (op.min, op.max, op.sum))
    return _quantized(x, low, high, total, lambda each: each)


def padded(x: Expr, conv: ir.Call) -> Expr:
    padding = list(map(int, conv.attrs.padding))
    return op.nn.pad(x, [0, 0, 0, 0, *padding]) if any(padding) else x


def quantize_windows(x: Expr, conv: ir.Call) -> tuple[ScaledRows, ir.Call]:
    """Of a `padded` signal. Also gives the convolution that reads the result.

    Windows overlap and differ in scale, so each is stored whole, one after the other.
    """
    (batch, _, count), taps = shape_of(conv), shape_of(conv.args[1])[-1]
    (stride,), (dilation,) = map(int, conv.attrs.strides), map(int, conv.attrs.dilation)

    def positions(place: Callable[[Any, Any], Any]) -> Expr:
        """For each window and tap."""
        if is_fixed(count):
            return constant(place(*np.divmod(np.arange(count * taps), taps)))
        return compute([count * taps], lambda at: place(at // taps, at % taps))

    def taken(values: Expr, indices: Expr) -> Expr:
        if taps == stride == 1:
            return values
        return op.take(values, indices, 2, "clip") if is_fixed(count) else pick(values, indices, 2)

    places = positions(lambda window, tap: window * stride + tap * dilation)

    def of_windows(reduce: Callable[..., Expr]) -> Expr:
        by_tap = op.reshape(taken(reduce(x, [1], True), places), (batch, 1, count, taps))
        return reduce(by_tap, [3])

    low, high, total = map(of_windows, (op.min, op.max, op.sum))
    windows = positions(lambda window, _: window)
    rows = _quantized(taken(x, places), low, high, total, lambda each: taken(each, windows))
    return rows, op.nn.conv1d(*conv.args, strides=[taps], groups=conv.attrs.groups)


def _quantized(
    x: Expr, low: Expr, high: Expr, total: Expr, spread: Callable[[Expr], Expr]
) -> ScaledRows:
    """Zero is exact. In a sparse row its rounding error would add up, not cancel."""

    def number(value: float) -> Expr:
        return constant(value, "float32")

    low = op.minimum(low, number(0))
    extent = op.subtract(op.maximum(high, number(0)), low)
    step = op.maximum(op.multiply(extent, number(1 / STEPS)), number(SMALLEST_SCALE))
    # The extremes skip NaN, and uint8 cannot hold it. The sum keeps it, and the step passes it on.
    step = op.where(op.isnan(total), total, step)
    inverse = op.divide(number(1), step)
    first = op.round(op.multiply(low, inverse))
    steps = op.subtract(op.multiply(x, spread(inverse)), spread(first))
    stored = op.quantize(steps, *unit_scale(), out_dtype="uint8")
    return ScaledRows(stored, step, op.multiply(first, step))
