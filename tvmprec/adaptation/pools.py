"""The gradients of channels-last pools. Relax's own are scalar, and ignore dilation."""

from collections.abc import Callable, Sequence

from tvm import ir, te, tirx

from ..ir.graph import Expr, shape_of, tensor_of
from ..lowering.launch import launch
from ..schedules.builder import ravel
from ..schedules.kernel import Kernel, ceil_div
from ..schedules.window import Window
from .convolutions import window_of
from .kernels import Kernels

Shape = tuple[int, ...]


def pool_gradient(kernels: Kernels, call: ir.Call, result: Expr, gradient: Expr) -> Expr:
    """Of equal maxima the first gets the gradient. A mean counts its padding."""
    (x,), is_max = call.args, "max" in call.op.name
    settings = (kernels.backend.generic, window_of(call), shape_of(x), shape_of(result), is_max)
    return kernels.call(
        lambda operands: launch(_kernel, settings, operands, tensor_of(x)),
        [gradient, x, result] if is_max else [gradient],
        shape_of(x),
    )


def _kernel(
    schedule: Callable[[tirx.PrimFunc], Kernel],
    window: Window,
    source: Shape,
    pooled: Shape,
    is_max: bool,
) -> Kernel:
    operands = [te.placeholder(shape, "float32") for shape in (pooled, source, pooled)]
    winners = _winners(window, *operands[1:]) if is_max else None
    spans = [(n - 1) * step + 1 for n, step in zip(window.size, window.dilations, strict=True)]
    # The most windows that cover one pixel, along each axis.
    counts = list(map(min, map(ceil_div, spans, window.strides), pooled[1:-1]))
    backs = [te.reduce_axis((0, count)) for count in counts]

    def element(image: Expr, *at: Expr) -> Expr:
        covers, place, taps = [], [], []
        for axis, back in enumerate(backs):
            stride, dilation = window.strides[axis], window.dilations[axis]
            padded = at[axis] + window.before[axis]
            number = tirx.min(padded // stride, pooled[1 + axis] - 1) - back
            reach = padded - number * stride
            covers += [number >= 0, reach < spans[axis], tirx.EQ(reach % dilation, 0)]
            place.append(tirx.max(number, 0))
            taps.append(reach // dilation)
        there, zero = (image, *place, at[-1]), tirx.const(0, "float32")
        if winners is None:
            part = operands[0](*there) * tirx.const(1 / window.taps, "float32")
        else:
            has_won = tirx.EQ(winners(*there), _number(taps, window))
            part = tirx.Select(has_won, operands[0](*there), zero)
        return te.sum(tirx.Select(tirx.all(*covers), part, zero), backs)

    gradient = te.compute(source, lambda *at: element(*at), "gradient")
    return schedule(te.create_prim_func([*operands[: 3 if is_max else 1], gradient]))


def _winners(window: Window, x: te.Tensor, maxima: te.Tensor) -> te.Tensor:
    """The number of each window's first tap that holds its maximum."""
    taps = [te.reduce_axis((0, size)) for size in window.size]

    def element(image: Expr, *at: Expr) -> Expr:
        place = [
            at[a] * window.strides[a] + tap * window.dilations[a] - window.before[a]
            for a, tap in enumerate(taps)
        ]
        inside = [tirx.min(tirx.max(p, 0), x.shape[1 + a] - 1) for a, p in enumerate(place)]
        none = tirx.const(window.taps, "int32")
        number = tirx.Select(tirx.all(*map(tirx.EQ, place, inside)), _number(taps, window), none)
        holds = x(image, *inside, at[-1]) >= maxima(image, *at)
        return te.min(tirx.Select(holds, number, none), taps)

    return te.compute(maxima.shape, lambda *at: element(*at), "winners")


def _number(taps: Sequence[Expr], window: Window) -> Expr:
    return ravel(taps, window.size).astype("int32")
