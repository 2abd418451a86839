"""Convolutions with run-time weights, and both of their gradients, on the inference templates.

Activations are channels last, and weights are [filters, *window, channels of a group].
"""

import math
from collections.abc import Callable, Sequence

from tvm import ir
from tvm.relax import op

from ..ir.graph import Expr, shape_of, tensor_of
from ..ir.packing import packed_conv
from ..ir.tensor import Tensor
from ..lowering.backend import Backend, PackedConv
from ..lowering.packed import pack_and_convolve
from ..schedules.window import Window


def window_of(call: ir.Call) -> Window:
    """Of a convolution or a pool."""
    attrs = call.attrs
    size = shape_of(call.args[1])[1:-1] if len(call.args) > 1 else attrs.pool_size
    parts = (size, attrs.strides, attrs.dilation, attrs.padding[: len(size)])
    return Window(*(tuple(map(int, part)) for part in parts))


class Convolutions:
    def __init__(self, backend: Backend, emit: Callable[[Expr], Expr]) -> None:
        self._backend, self._emit = backend, emit

    def forward(self, call: ir.Call, shape: tuple[int, ...]) -> Expr:
        x, weights = call.args
        return self._convolve(x, weights, window_of(call), int(call.attrs.groups), shape)

    def source_gradient(self, call: ir.Call, gradient: Expr) -> Expr:
        """The flipped window over the gradient, with zeros where a stride skipped."""
        (x, weights), window, groups = call.args, window_of(call), int(call.attrs.groups)
        filters, *size, channels = shape_of(weights)
        grouped = op.reshape(weights, (groups, filters // groups, window.taps, channels))
        swapped = op.permute_dims(op.flip(grouped, 2) if window.taps > 1 else grouped, [0, 3, 2, 1])
        flipped = self._emit(op.reshape(swapped, (groups * channels, *size, filters // groups)))
        if max(window.strides) > 1:
            images, *pixels, _ = shape_of(gradient)
            pairs = list(zip(pixels, window.strides, strict=True))
            apart = op.reshape(gradient, (images, *(k for n in pixels for k in (n, 1)), filters))
            gaps = [k for stride in window.strides for k in (0, 0, 0, stride - 1)]
            spread = op.nn.pad(apart, [0, 0, *gaps, 0, 0])
            gradient = self._emit(op.reshape(spread, (images, *(n * s for n, s in pairs), filters)))
        before = tuple(
            (n - 1) * dilation - padding
            for n, dilation, padding in zip(size, window.dilations, window.before, strict=True)
        )
        back = Window(window.size, (1,) * len(size), window.dilations, before)
        return self._convolve(gradient, flipped, back, groups, shape_of(x))

    def weight_gradient(self, call: ir.Call, gradient: Expr) -> Expr:
        """The gradient is the window, images and channels trade places, and so do the steps."""
        (x, weights), window, groups = call.args, window_of(call), int(call.attrs.groups)
        (filters, *size, channels), (images, *pixels, _) = shape_of(weights), shape_of(gradient)
        rank = len(size)
        back = Window(tuple(pixels), window.dilations, window.strides, window.before)
        x = self._framed(x, back, size)
        extents = shape_of(x)[1:-1]
        if groups == filters > 1 and channels == 1:
            steps = ((1, *back.strides), (1, *back.dilations), (0,) * (rank + 1))
            x = self._emit(op.reshape(x, (1, *shape_of(x))))
            # As [*window, channels], the gradient is packed already.
            sums = packed_conv(
                x, gradient, ((images, *pixels), *steps), groups, (1, 1, *size, filters)
            )
            return op.reshape(
                op.permute_dims(op.reshape(sums, (window.taps, filters))), shape_of(weights)
            )
        grouped = op.reshape(x, (images, math.prod(extents), groups, channels))
        source = op.reshape(
            op.permute_dims(grouped, [3, 1, 2, 0]), (channels, *extents, groups * images)
        )
        swap = [rank + 1, *range(1, rank + 1), 0]
        sums = self._convolve(
            self._emit(source),
            self._emit(op.permute_dims(gradient, swap)),
            Window(back.size, back.strides, back.dilations, (0,) * rank),
            groups,
            (channels, *size, filters),
        )
        return op.permute_dims(sums, swap)

    def _framed(self, x: Expr, window: Window, pixels: Sequence[int]) -> Expr:
        """Padded or cut to exactly what the window reaches."""
        widths = [0, 0]
        for axis, count in enumerate(pixels):
            before, extent = window.before[axis], shape_of(x)[1 + axis]
            span = (window.size[axis] - 1) * window.dilations[axis] + 1
            after = (count - 1) * window.strides[axis] + span - before - extent
            widths += [before, after]
        starts, ends = [max(0, -n) for n in widths[2::2]], [min(0, n) for n in widths[3::2]]
        if max(widths) > 0:
            x = self._emit(op.nn.pad(x, [*(max(0, n) for n in widths), 0, 0]))
        if min(widths) < 0:
            ends = [n + cut for n, cut in zip(shape_of(x)[1:-1], ends, strict=True)]
            x = self._emit(op.strided_slice(x, list(range(1, len(ends) + 1)), starts, ends))
        return x

    def _convolve(
        self, x: Expr, weights: Expr, window: Window, groups: int, shape: tuple[int, ...]
    ) -> Expr:
        # The templates take no negative padding, and a pointwise result for the source's shape.
        if min(window.before) < 0 or window.taps == max(window.strides) == 1:
            x = self._framed(x, window, shape[1:-1])
            window = Window(window.size, window.strides, window.dilations, (0,) * len(window.size))
        conv = PackedConv(tensor_of(x), window, groups, Tensor(shape, "float32"))
        return pack_and_convolve(x, weights, conv, self._backend)
