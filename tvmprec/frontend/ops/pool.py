"""Pooling."""

import functools
import math

import numpy as np
from tvm import ir, te, tirx
from tvm.relax import op

from ...ir.extents import (
    is_fixed,
    least,
    minimum,
    most,
)
from ...ir.graph import Expr, shape_of
from ...schedules.builder import index, ravel
from ..node import Node, converts
from ..refusals import Invalid, Misfit, Unsupported
from ..tensors import check_table, unravel
from ..values import Value
from ..windows import Geometry, sliding


@converts("AveragePool", "LpPool", "MaxPool")
def _pool(node: Node) -> Expr | list[Expr]:
    window = sliding(node, node.attribute("kernel_shape"))
    counts = [_tap_counts(node, window, axis) for axis in range(len(window.size))]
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
    if all(count is None for count in counts):
        return mean
    if any(isinstance(count, ir.Expr) for count in counts):
        return op.multiply(mean, _shares(node, window, counts))
    steps = window.steps(node.shape()[2:])
    if not is_fixed(*steps):
        steps = [n if is_fixed(n) else 1 for n in steps]
    check_table(*steps)
    columns = [
        np.full(n, size) if x is None else x
        for x, n, size in zip(counts, steps, window.size, strict=True)
    ]
    return op.multiply(mean, node.number(taps_count / functools.reduce(np.multiply.outer, columns)))


def _tap_counts(node: Node, window: Geometry, axis: int) -> Value | None:
    """How many taps of each window count, unless all do. It pads for the last window too."""
    extent, before, after = node.shape()[2 + axis], window.before[axis], window.after[axis]
    stride, span, gap = window.strides[axis], window.spans[axis], window.dilations[axis]
    low, high = (-before, extent + after) if node.attribute("count_include_pad", 0) else (0, extent)
    rounds_up = node.attribute("ceil_mode", 0)
    if not is_fixed(extent):
        if max(most(before), most(after)) >= span or (gap > least(extent) and most(before + after)):
            raise Misfit("a window that may lie wholly in the padding")
        # The last window may not start in the padding.
        window.after[axis] = minimum(after + (stride - 1) * rounds_up, span - 1)
        if node.op != "AveragePool" or (low, high) == (-before, extent + window.after[axis]):
            return None

        def count(step: Expr) -> Expr:
            taps = (step * stride + tap - before for tap in range(0, span, gap))
            return sum(tirx.And(i >= low, i < high).astype(node.dtype()) for i in taps)

        return node.compute([window.steps(node.shape()[2:])[axis]], count)
    steps = (extent + before + after - span + (stride - 1) * rounds_up) // stride
    if rounds_up and steps * stride >= extent + before:
        steps -= 1
    window.after[axis] = max(0, steps * stride + span - extent - before)
    check_table(steps + 1, window.size[axis])
    taps = np.arange(steps + 1)[:, None] * stride + np.arange(0, span, gap) - before
    counts = ((low <= taps) & (taps < high)).sum(1)
    if not (counts.size and counts.all()):
        raise Misfit("a window that lies wholly in the padding")
    return None if (counts == window.size[axis]).all() else counts


def _shares(node: Node, window: Geometry, counts: list[Value | None]) -> Expr:
    """What turns a mean over all taps into one over those that count."""
    axes = [axis for axis, count in enumerate(counts) if count is not None]
    tables = [x if isinstance(x, ir.Expr) else node.number(x) for x in counts if x is not None]

    def share(*arguments: Expr) -> Expr:
        at = arguments[len(axes) :]
        return math.prod(window.size[a] / x(at[a]) for a, x in zip(axes, arguments, strict=False))

    return node.compute(window.steps(node.shape()[2:]), share, *tables)


def _norm(node: Node, window: Geometry) -> Expr:
    x, power = node.tensor(), node.attribute("p", 2)
    if power <= 0:
        raise Invalid(f"p is {power}")
    powers = op.multiply(x, x) if power == 2 else op.power(op.abs(x), node.number(power))
    mean = window.call(
        "avg_pool",
        powers if is_fixed(*window.before, *window.after) else node.emit(powers),
        pool_size=window.size,
        count_include_pad=True,
    )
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
    if not is_fixed(*size):
        axes, power = list(range(2, 2 + len(size))), node.attribute("p", 2)
        if node.op != "GlobalLpPool":
            return (op.max if is_max else op.mean)(node.tensor(), axes, True)
        total = op.sum(op.power(op.abs(node.tensor()), node.number(power)), axes, True)
        return op.power(total, node.number(1 / power))
    ones, zeros = [1] * len(size), [0] * len(size)
    window = Geometry(size, ones, ones, zeros, zeros)
    if node.op == "GlobalLpPool":
        return _norm(node, window)
    return window.call("max_pool" if is_max else "avg_pool", node.tensor(), pool_size=size)
