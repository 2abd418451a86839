"""Convolution and matrix products."""

import math
import operator

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.extents import (
    Size,
    is_fixed,
    minimum,
)
from ...ir.graph import Expr, array_of, constant, is_constant, shape_of
from ...ir.variables import as_expr
from ..broadcasting import broadcast_shape
from ..node import Node, converts, take
from ..refusals import Invalid, Unsupported
from ..tensors import check_table, number, replaced, reshape, transpose
from ..windows import Geometry, geometry, sliding, split_padding


def with_bias(node: Node, result: Expr, position: int = 2) -> Expr:
    if not node.has(position):
        return result
    shape = (*node.shape(position), *[1] * (len(node.shape()) - 2))
    return op.add(result, reshape(node, node.tensor(position), shape))


def check_channels(node: Node, taken: int, given: int) -> None:
    """ONNX's own check misses this, and a wrong `--shape` often leads to it."""
    if int(node.shape()[1]) != taken:
        raise Invalid(f"its input has {node.shape()[1]} channels, but its weights take {taken}")
    if node.shape(1)[0] % node.attribute("group", 1):
        raise Invalid("its weights do not divide into its groups")
    bias = 3 if node.op == "DeformConv" else 2
    if node.has(bias):
        broadcast_shape(node.shape(bias), (given,))


@converts("Conv")
def _conv(node: Node) -> Expr:
    window, groups = sliding(node, list(node.shape(1)[2:])), node.attribute("group", 1)
    check_channels(node, node.shape(1)[1] * groups, node.shape(1)[0])
    return with_bias(node, window.call("conv", node.tensor(), node.weights(1), groups=groups))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Expr:
    window, groups = geometry(node, list(node.shape(1)[2:])), node.attribute("group", 1)
    check_channels(node, node.shape(1)[0], node.shape(1)[1] * groups)
    rank = len(window.size)
    extra, wanted = node.attribute("output_padding", [0] * rank), node.attribute("output_shape")
    for axis, extent in enumerate(node.shape()[2:]):
        stride = window.strides[axis]
        full = (extent - 1) * stride + window.spans[axis] + extra[axis]
        if wanted or node.attribute("auto_pad", "").startswith("SAME"):
            total = full - (wanted[axis - rank] if wanted else extent * stride)
            split_padding(node, window, axis, max(0, total := int(total)))
            window.after[axis] += min(0, total)
        window.after[axis] -= extra[axis]
        if not is_fixed(extent):
            length = full - extra[axis] - window.before[axis] - window.after[axis]
            node.emitter.require(1 - minimum(length, extent), "it leaves an axis of {}", length)
    has_phases = max(window.strides) > 1 and max(window.dilations) == groups == 1
    if has_phases and node.is_known(1) and (not node.has(2) or node.is_known(2)):
        return _by_phases(node, window)
    return _with_zeros(node, window, groups)


def _cropped(x: Expr, first_axis: int, starts: list[Size], ends: list[Size]) -> Expr:
    axes = list(range(first_axis, first_axis + len(starts)))
    is_whole = not any(starts) and ends == [shape_of(x)[axis] for axis in axes]
    if is_whole or is_fixed(*shape_of(x)):
        return x if is_whole else op.strided_slice(x, axes, starts, ends, [1] * len(axes))
    lists = (list(map(as_expr, side)) for side in (starts, ends))
    return op.strided_slice(x, axes, *lists, [1] * len(axes), assume_inbound=True)


def _by_phases(node: Node, window: Geometry) -> Expr:
    """Outputs that are a stride apart meet the same taps, so each phase is a plain convolution.

    The phases are computed as channels, and then interleaved.
    """
    weights, strides, rank = node.array(1), window.strides, len(window.size)
    inputs, filters = weights.shape[:2]
    taps = [-(-n // stride) for n, stride in zip(window.size, strides, strict=True)]
    check_table(*strides, filters)
    padding = [(0, t * s - n) for t, s, n in zip(taps, strides, window.size, strict=True)]
    split = np.pad(weights, [(0, 0), (0, 0), *padding]).reshape(
        inputs, filters, *np.ravel([taps, strides], "F")
    )
    tap_axes, phase_axes = range(2, split.ndim, 2), range(3, split.ndim, 2)
    phases = np.flip(split, tuple(tap_axes)).transpose(*phase_axes, 1, 0, *tap_axes)
    before, after, starts, ends = [], [], [], []
    for axis, extent in enumerate(node.shape()[2:]):
        stride, start = strides[axis], window.before[axis]
        end = (extent - 1) * stride + window.size[axis] - window.after[axis]
        skipped = min(start // stride, taps[axis] - 1)
        before.append(taps[axis] - 1 - skipped)
        after.append(max(0, -(-end // stride) - extent))
        starts.append(start - skipped * stride)
        ends.append(end - skipped * stride)
    plain = Geometry(taps, [1] * rank, [1] * rank, before, after)
    x = plain.call("conv", node.tensor(), constant(phases.reshape(-1, inputs, *taps)))
    if node.has(2):
        x = op.add(x, constant(np.tile(node.array(2), math.prod(strides)).reshape(-1, *[1] * rank)))
    x = node.emit(op.permute_dims(x, [0, *range(2, 2 + rank), 1]))
    batch, *pixels, _ = shape_of(x)
    order = [0, *(1 + at + side for at in range(rank) for side in (0, rank)), 1 + 2 * rank]
    x = transpose(node, reshape(node, x, [batch, *pixels, *strides, filters]), order)
    x = reshape(node, x, [batch, *map(operator.mul, pixels, strides), filters])
    return op.permute_dims(_cropped(x, 1, starts, ends), [0, 1 + rank, *range(1, 1 + rank)])


def _with_zeros(node: Node, window: Geometry, groups: int) -> Expr:
    """A convolution with the flipped window, over an input with zeros between its pixels."""
    x, rank, before, after = node.tensor(), len(window.size), [], []
    for axis, (stride, span) in enumerate(zip(window.strides, window.spans, strict=True)):
        x = _spread(node, x, 2 + axis, stride)
        before.append(span - 1 - window.before[axis])
        after.append(span - stride - window.after[axis])
    ends = [n + min(0, cut) for n, cut in zip(shape_of(x)[2:], after, strict=True)]
    x = _cropped(x, 2, [max(0, -cut) for cut in before], ends)
    inputs, taps = node.shape(1)[0] // groups, math.prod(window.size)
    weights = reshape(node, node.tensor(1), [groups, inputs, -1, taps])
    weights = transpose(node, weights, [0, 2, 1, 3])
    if is_constant(weights):
        flipped = constant(array_of(weights)[..., ::-1])
    else:
        flipped = take(weights, constant(np.arange(taps)[::-1]), 3)
    pads = ([max(0, n) for n in side] for side in (before, after))
    plain = Geometry(window.size, [1] * rank, window.dilations, *pads)
    flipped = reshape(node, flipped, [-1, inputs, *window.size])
    return with_bias(node, plain.call("conv", x, flipped, groups=groups))


def _spread(node: Node, x: Expr, axis: int, stride: int) -> Expr:
    """Follow each element along an axis with `stride - 1` zeros."""
    if stride == 1:
        return x
    shape = shape_of(x)
    if not is_fixed(shape[axis]):

        def element(source: Expr, *at: Expr) -> Expr:
            value = source(*replaced(at, axis, at[axis] // stride))
            return tirx.Select(at[axis] % stride > 0, number(value, 0), value)

        return node.compute(replaced(shape, axis, shape[axis] * stride), element, x)
    check_table(shape[axis], stride)
    indices = np.arange(shape[axis] * stride)
    gaps = (indices % stride > 0).reshape(-1, *[1] * (len(shape) - axis - 1))
    return node.emit(
        op.where(constant(gaps), node.number(0), take(x, constant(indices // stride), axis))
    )


@converts("MatMul")
def _matmul(node: Node) -> Expr:
    is_matrix = len(node.shape(1)) == 2
    return op.matmul(node.tensor(), node.weights(1) if is_matrix else node.tensor(1))


@converts("Gemm")
def _gemm(node: Node) -> Expr:
    def side(position: int, flag: str) -> Expr:
        axes = (1, 0) if node.attribute(flag, 0) else None
        if position == 1 and node.is_known(1):
            return node.weights(1, axes)
        if not axes:
            return node.tensor(position)
        if node.is_known(position):
            return constant(node.array(position).T)
        return op.permute_dims(node.tensor(position), [1, 0])

    alpha, beta = node.attribute("alpha", 1), node.attribute("beta", 1)
    if "int" in node.dtype() and (alpha, beta) != (1, 1):
        raise Unsupported("alpha or beta on integers")
    result = op.matmul(side(0, "transA"), side(1, "transB"))
    if alpha != 1:
        result = op.multiply(result, node.number(alpha))
    if not node.has(2) or beta == 0:
        return result
    rows = node.shape(0)[1 if node.attribute("transA") else 0]
    columns = node.shape(1)[0 if node.attribute("transB") else 1]
    broadcast_shape(node.shape(2), (rows, columns))
    if node.is_known(2):
        return op.add(result, node.number(node.array(2) * beta))
    return op.add(
        result, node.tensor(2) if beta == 1 else op.multiply(node.tensor(2), node.number(beta))
    )
