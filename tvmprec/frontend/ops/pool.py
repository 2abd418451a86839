"""Pooling."""

import functools
import math

import numpy as np
from tvm import te, tirx
from tvm.relax import op

from ...ir.graph import Expr, shape_of
from ...schedules.builder import index, ravel
from ..node import Invalid, Misfit, Node, Unsupported, converts
from ..tensors import check_table, unravel
from ..windows import Geometry, sliding


@converts("AveragePool", "LpPool", "MaxPool")
def _pool(node: Node) -> Expr | list[Expr]:
    window, counts = sliding(node, node.attribute("kernel_shape")), []
    counts_padding = node.attribute("count_include_pad", 0)
    rounded = math.ceil if node.attribute("ceil_mode", 0) else math.floor
    for axis, extent in enumerate(node.shape()[2:]):
        before, after = window.before[axis], window.after[axis]
        stride, span = window.strides[axis], window.spans[axis]
        steps = rounded((extent + before + after - span) / stride)
        if rounded is math.ceil and steps * stride >= extent + before:
            steps -= 1  # The last window may not start in the padding.
        window.after[axis] = max(0, steps * stride + span - extent - before)
        check_table(steps + 1, window.size[axis])
        taps = (
            np.arange(steps + 1)[:, None] * stride
            + np.arange(0, span, window.dilations[axis])
            - before
        )
        low, high = (-before, extent + after) if counts_padding else (0, extent)
        counts.append(((low <= taps) & (taps < high)).sum(1))
    if not all(count.size and count.all() for count in counts):
        raise Misfit("a window that lies wholly in the padding")
    taps_count = math.prod(window.size)
    if node.op == "MaxPool":
        node.ignore("storage_order")
        largest = window.call("max_pool", node.tensor(), pool_size=window.size)
        return (
            [largest := node.emit(largest), _places(node, window, largest)]
            if node.wants(1)
            else largest
        )
    if node.op == "LpPool":
        return _norm(node, window)
    mean = window.call("avg_pool", node.tensor(), pool_size=window.size, count_include_pad=True)
    if all((count == n).all() for count, n in zip(counts, window.size, strict=True)):
        return mean
    check_table(*map(len, counts))
    return op.multiply(mean, node.number(taps_count / functools.reduce(np.multiply.outer, counts)))


def _norm(node: Node, window: Geometry) -> Expr:
    x, power = node.tensor(), node.attribute("p", 2)
    if power <= 0:
        raise Invalid(f"p is {power}")
    powers = op.multiply(x, x) if power == 2 else op.power(op.abs(x), node.number(power))
    mean = window.call("avg_pool", powers, pool_size=window.size, count_include_pad=True)
    total = op.multiply(mean, node.number(math.prod(window.size)))
    return op.sqrt(total) if power == 2 else op.power(total, node.number(1 / power))


def _places(node: Node, window: Geometry, largest: Expr) -> Expr:
    """Where each window's first largest element lies in the flattened input."""
    shape = node.shape()
    extents, pixels = shape[2:], math.prod(shape[2:])

    def first(x: Expr, best: Expr, *at: Expr) -> Expr:
        taps = [te.reduce_axis((index(0), index(n))) for n in window.size]
        parts = zip(at[2:], window.strides, taps, window.dilations, window.before, strict=True)
        place = [step * stride + tap * gap - pad for step, stride, tap, gap, pad in parts]
        inside = [tirx.And(i >= 0, i < n) for i, n in zip(place, extents, strict=True)]
        found = tirx.Select(
            x(*at[:2], *place) < best(*at), index(pixels - 1), ravel(place, extents)
        )
        return te.min(tirx.if_then_else(tirx.all(*inside), found, index(pixels - 1)), taps)

    def flattened(found: Expr, *at: Expr) -> Expr:
        place = found(*at)
        if node.attribute("storage_order", 0):
            place = ravel(unravel(place, extents)[::-1], extents[::-1])
        return ravel(at[:2], shape[:2]) * pixels + place

    found = node.compute(shape_of(largest), first, node.tensor(), largest)
    return node.compute(shape_of(largest), flattened, found)


@converts("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(node: Node) -> Expr:
    size, is_max = list(node.shape()[2:]), "Max" in node.op
    if not 1 <= len(size) <= 3:
        raise Unsupported(f"pooling over {len(size)} axes")
    ones, zeros = [1] * len(size), [0] * len(size)
    window = Geometry(size, ones, ones, zeros, zeros)
    if node.op == "GlobalLpPool":
        return _norm(node, window)
    return window.call("max_pool" if is_max else "avg_pool", node.tensor(), pool_size=size)
