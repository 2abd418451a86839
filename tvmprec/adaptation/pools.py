"""The gradients of channels-last pools. Relax's own are scalar, and ignore dilation."""

import functools
from collections.abc import Callable, Sequence

from tvm import ir, te, tirx

from ..ir.graph import Expr, shape_of
from ..ir.operators import compute
from ..schedules.builder import index, ravel
from ..schedules.kernel import ceil_div
from ..schedules.window import Window
from .convolutions import window_of


def pool_gradient(
    emit: Callable[[Expr], Expr], call: ir.Call, result: Expr, gradient: Expr
) -> Expr:
    """Of equal maxima the first gets the gradient. A mean counts its padding."""
    (x,), window, operands = call.args, window_of(call), [gradient]
    if "max" in call.op.name:
        winners = compute(shape_of(result), functools.partial(_winner, window), x, result)
        operands.append(emit(winners))
    return compute(shape_of(x), functools.partial(_spread, window, len(operands) > 1), *operands)


def _spread(window: Window, is_max: bool, gradient: te.Tensor, *rest: Expr) -> Expr:
    """What one element of the source gets from the windows that cover it."""
    winners, (image, *at) = (rest[0], rest[1:]) if is_max else (None, rest)
    pooled = list(map(int, gradient.shape))
    spans = [(n - 1) * step + 1 for n, step in zip(window.size, window.dilations, strict=True)]
    # The most windows that cover one pixel, along each axis.
    counts = list(map(min, map(ceil_div, spans, window.strides), pooled[1:-1]))
    backs = [te.reduce_axis((index(0), index(count))) for count in counts]
    covers, place, taps = [], [], []
    for axis, back in enumerate(backs):
        stride, dilation = window.strides[axis], window.dilations[axis]
        padded = at[axis] + window.before[axis]
        number = tirx.min(padded // stride, pooled[1 + axis] - 1) - back
        reach = padded - number * stride
        covers += [number >= 0, reach < spans[axis], tirx.EQ(reach % dilation, index(0))]
        place.append(tirx.max(number, 0))
        taps.append(reach // dilation)
    there, zero = (image, *place, at[-1]), tirx.const(0, "float32")
    if winners is None:
        part = gradient(*there) * tirx.const(1 / window.taps, "float32")
    else:
        has_won = tirx.EQ(winners(*there), _number(taps, window))
        part = tirx.Select(has_won, gradient(*there), zero)
    return te.sum(tirx.Select(tirx.all(*covers), part, zero), backs)


def _winner(window: Window, x: te.Tensor, maxima: te.Tensor, image: Expr, *at: Expr) -> Expr:
    """The number of a window's first tap that holds its maximum."""
    taps = [te.reduce_axis((index(0), index(size))) for size in window.size]
    place = [
        at[a] * window.strides[a] + tap * window.dilations[a] - window.before[a]
        for a, tap in enumerate(taps)
    ]
    inside = [tirx.min(tirx.max(p, 0), x.shape[1 + a] - 1) for a, p in enumerate(place)]
    none = tirx.const(window.taps, "int32")
    number = tirx.Select(tirx.all(*map(tirx.EQ, place, inside)), _number(taps, window), none)
    holds = x(image, *inside, at[-1]) >= maxima(image, *at)
    return te.min(tirx.Select(holds, number, none), taps)


def _number(taps: Sequence[Expr], window: Window) -> Expr:
    return ravel(taps, window.size).astype("int32")
