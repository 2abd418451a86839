"""Convolution, pooling and matrix products."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from tvm.relax import op

from ..passes.graph import Expr, constant, shape_of
from .node import Node, Unsupported, converts, take


@dataclass(frozen=True)
class _Geometry:
    size: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * step + 1 for n, step in zip(self.size, self.dilations, strict=True)]

    def call(self, kind: str, *operands: Expr, **more: object) -> Expr:
        padding = [*self.before, *self.after]
        function = getattr(op.nn, f"{kind}{len(self.size)}d")
        return function(
            *operands, strides=self.strides, padding=padding, dilation=self.dilations, **more
        )


def _geometry(node: Node, size: list[int]) -> _Geometry:
    """With the explicit padding only."""
    rank = len(size)
    if not 1 <= rank <= 3 or rank != len(node.shape()) - 2:
        raise Unsupported(f"a window of {rank} axes on a tensor of {len(node.shape())}")
    node.require("kernel_shape", size)
    node.require("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    pads = node.attribute("pads", [0] * 2 * rank)
    if min(pads) < 0 or (any(pads) and node.attribute("auto_pad") == "VALID"):
        raise Unsupported(f"pads={pads}")
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    return _Geometry(size, strides, dilations, pads[:rank], pads[rank:])


def _split_padding(node: Node, window: _Geometry, axis: int, total: int) -> None:
    smaller, larger = total // 2, total - total // 2
    is_upper = node.attribute("auto_pad") == "SAME_UPPER"
    window.before[axis], window.after[axis] = (smaller, larger) if is_upper else (larger, smaller)


def _sliding(node: Node, size: list[int]) -> _Geometry:
    window = _geometry(node, size)
    for axis, extent in enumerate(node.shape()[2:]):
        stride, span = window.strides[axis], window.spans[axis]
        if node.attribute("auto_pad", "").startswith("SAME"):
            _split_padding(
                node, window, axis, max(0, (extent - 1) // stride * stride + span - extent)
            )
        if extent + window.before[axis] + window.after[axis] < span and not node.attribute(
            "ceil_mode"
        ):
            raise Unsupported("a window that is larger than its padded input")
    return window


def _with_bias(node: Node, result: Expr) -> Expr:
    if not node.has(2):
        return result
    shape = (*node.shape(2), *[1] * (len(node.shape()) - 2))
    bias = (
        constant(node.array(2).reshape(shape))
        if node.is_known(2)
        else op.reshape(node.tensor(2), shape)
    )
    return op.add(result, bias)


@converts("Conv")
def _conv(node: Node) -> Expr:
    window, groups = _sliding(node, list(node.shape(1)[2:])), node.attribute("group", 1)
    return _with_bias(node, window.call("conv", node.tensor(), node.tensor(1), groups=groups))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Expr:
    """A convolution with the flipped window, over an input with zeros between its pixels."""
    weights, groups = node.array(1), node.attribute("group", 1)
    window = _geometry(node, list(weights.shape[2:]))
    rank, x = len(window.size), node.tensor()
    extra, wanted = node.attribute("output_padding", [0] * rank), node.attribute("output_shape")
    before, after = [], []
    for axis, extent in enumerate(node.shape()[2:]):
        stride, span = window.strides[axis], window.spans[axis]
        full = (extent - 1) * stride + span + extra[axis]
        if wanted or node.attribute("auto_pad", "").startswith("SAME"):
            total = full - (wanted[axis - rank] if wanted else extent * stride)
            _split_padding(node, window, axis, max(0, total))
            window.after[axis] += min(0, total)
        x = _spread(node, x, 2 + axis, stride)
        before.append(span - 1 - window.before[axis])
        after.append(span - stride - window.after[axis] + extra[axis])
    if min(before + after) < 0:
        ends = [n + min(0, cut) for n, cut in zip(shape_of(x)[2:], after, strict=True)]
        x = op.strided_slice(x, list(range(2, 2 + rank)), [max(0, -cut) for cut in before], ends)
    pads = ([max(0, n) for n in side] for side in (before, after))
    grouped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    flipped = np.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, 2 + rank)))
    plain = _Geometry(window.size, [1] * rank, window.dilations, *pads)
    return _with_bias(node, plain.call("conv", x, constant(flipped), groups=groups))


def _spread(node: Node, x: Expr, axis: int, stride: int) -> Expr:
    """Follow each element along an axis with `stride - 1` zeros."""
    if stride == 1:
        return x
    shape = shape_of(x)
    indices = np.arange(shape[axis] * stride)
    gaps = (indices % stride > 0).reshape(-1, *[1] * (len(shape) - axis - 1))
    return node.emit(
        op.where(constant(gaps), node.number(0), take(x, constant(indices // stride), axis))
    )


@converts("AveragePool", "MaxPool")
def _pool(node: Node) -> Expr:
    window, counts = _sliding(node, node.attribute("kernel_shape")), []
    counts_padding = node.attribute("count_include_pad", 0)
    rounded = math.ceil if node.attribute("ceil_mode", 0) else math.floor
    for axis, extent in enumerate(node.shape()[2:]):
        before, after = window.before[axis], window.after[axis]
        stride, span = window.strides[axis], window.spans[axis]
        steps = rounded((extent + before + after - span) / stride)
        if rounded is math.ceil and steps * stride >= extent + before:
            steps -= 1  # The last window may not start in the padding.
        window.after[axis] = max(0, steps * stride + span - extent - before)
        taps = (
            np.arange(steps + 1)[:, None] * stride
            + np.arange(0, span, window.dilations[axis])
            - before
        )
        low, high = (-before, extent + after) if counts_padding else (0, extent)
        counts.append(((low <= taps) & (taps < high)).sum(1))
    divisors = functools.reduce(np.multiply.outer, counts)
    if not divisors.size or not divisors.all():
        raise Unsupported("a window that lies wholly in the padding")
    if node.op == "MaxPool":
        node.ignore("storage_order")  # Of the indices, which are refused.
        return window.call("max_pool", node.tensor(), pool_size=window.size)
    mean = window.call("avg_pool", node.tensor(), pool_size=window.size, count_include_pad=True)
    correction = math.prod(window.size) / divisors
    return mean if (correction == 1).all() else op.multiply(mean, node.number(correction))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node) -> Expr:
    size, is_max = list(node.shape()[2:]), "Max" in node.op
    if not 1 <= len(size) <= 3:
        raise Unsupported(f"pooling over {len(size)} axes")
    ones, zeros = [1] * len(size), [0] * len(size)
    window = _Geometry(size, ones, ones, zeros, zeros)
    return window.call("max_pool" if is_max else "avg_pool", node.tensor(), pool_size=size)


@converts("MatMul")
def _matmul(node: Node) -> Expr:
    return op.matmul(*node.tensors())


@converts("Gemm")
def _gemm(node: Node) -> Expr:
    def side(position: int, flag: str) -> Expr:
        if not node.attribute(flag, 0):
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
    if node.is_known(2):
        return op.add(result, node.number(node.array(2) * beta))
    return op.add(
        result, node.tensor(2) if beta == 1 else op.multiply(node.tensor(2), node.number(beta))
    )
