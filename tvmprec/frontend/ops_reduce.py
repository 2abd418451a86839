"""Reductions, and the normalizations that are built on them."""

import math

from tvm.relax import op

from ..passes.graph import Expr, constant, dtype_of
from .node import Node, Unsupported, converts
from .ops_linear import global_pool


def _unchanged(x: Expr) -> Expr:
    return x


def _squared(x: Expr) -> Expr:
    return op.multiply(x, x)


def _log_sum_exp(x: Expr, axes: list[int], keep: bool) -> Expr:
    largest = op.max(x, axes, keep)
    total = op.add(op.log(op.sum(op.exp(op.subtract(x, largest)), axes, keep)), largest)
    # Where the largest is infinite, subtracting it gave NaN.
    return op.where(op.equal(op.abs(largest), constant(math.inf, dtype_of(x))), largest, total)


# What comes before the reduction, the reduction, and what follows it.
_REDUCTIONS = {
    "ReduceL1": (op.abs, op.sum, _unchanged),
    "ReduceL2": (_squared, op.sum, op.sqrt),
    "ReduceLogSum": (_unchanged, op.sum, op.log),
    "ReduceLogSumExp": (_unchanged, _log_sum_exp, _unchanged),
    "ReduceMax": (_unchanged, op.max, _unchanged),
    "ReduceMean": (_unchanged, op.mean, _unchanged),
    "ReduceMin": (_unchanged, op.min, _unchanged),
    "ReduceProd": (_unchanged, op.prod, _unchanged),
    "ReduceSum": (_unchanged, op.sum, _unchanged),
    "ReduceSumSquare": (_squared, op.sum, _unchanged),
}


@converts(*_REDUCTIONS)
def _reduce(node: Node) -> Expr:
    before, reduce, after = _REDUCTIONS[node.op]
    shape, keep = node.shape(), node.attribute("keepdims", 1)
    axes = sorted({node.axis(axis) for axis in node.setting("axes", 1, [])})
    if not node.attribute("noop_with_empty_axes", 0):
        axes = axes or list(range(len(shape)))
    if not axes:
        return after(before(node.tensor()))
    if node.dtype() == "bool" or (node.op == "ReduceMean" and "int" in node.dtype()):
        raise Unsupported(f"the type {node.dtype()}")
    if node.op == "ReduceMean" and axes == [2, 3] and len(shape) == 4:
        result = global_pool(node)
    else:
        result = after(reduce(before(node.tensor()), axes, True))
    return result if keep else op.reshape(result, [n for a, n in enumerate(shape) if a not in axes])


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Expr:
    node.require("select_last_index", 0)
    function = op.argmax if node.op == "ArgMax" else op.argmin
    index = function(
        node.tensor(), node.axis(node.attribute("axis", 0)), bool(node.attribute("keepdims", 1))
    )
    # TVM gives -1 where nothing beats the type's limit, as in a row that is all masked.
    return op.maximum(index, constant(0, "int64"))


@converts("LogSoftmax", "Softmax")
def _softmax(node: Node) -> Expr:
    function = op.nn.softmax if node.op == "Softmax" else op.nn.log_softmax
    shape, axis = node.shape(), node.axis(node.attribute("axis", -1 if node.opset >= 13 else 1))
    if node.opset >= 13 or math.prod(shape[axis + 1 :]) == 1:
        return function(node.tensor(), axis)
    # Older opsets work on everything from the axis onwards.
    return op.reshape(
        function(op.reshape(node.tensor(), (*shape[:axis], math.prod(shape[axis:]))), -1), shape
    )


def _standardized(node: Node, x: Expr, axes: list[int]) -> Expr:
    """Two passes, since the mean of squares loses a small variance beside a large mean."""
    node.require("stash_type", 1)
    if node.op != "RMSNormalization":
        x = op.subtract(x, op.mean(x, axes, True))
    variance = op.add(
        op.mean(_squared(x), axes, True), node.number(node.attribute("epsilon", 1e-5))
    )
    return op.multiply(x, op.divide(node.number(1), op.sqrt(variance)))


@converts("LayerNormalization", "RMSNormalization")
def _layer_norm(node: Node) -> Expr:
    axes = list(range(node.axis(node.attribute("axis", -1)), len(node.shape())))
    scaled = op.multiply(_standardized(node, node.tensor(), axes), node.tensor(1))
    return op.add(scaled, node.tensor(2)) if node.has(2) else scaled


@converts("GroupNormalization", "InstanceNormalization")
def _group_norm(node: Node) -> Expr:
    shape = node.shape()
    if groups := node.attribute("num_groups"):
        grouped = op.reshape(node.tensor(), (shape[0], groups, math.prod(shape[1:]) // groups))
        x = op.reshape(_standardized(node, grouped, [2]), shape)
    else:
        x = _standardized(node, node.tensor(), list(range(2, len(shape))))
    scale, shift = (
        constant(values.repeat(shape[1] // values.size).reshape(-1, *[1] * (len(shape) - 2)))
        for values in (node.array(1), node.array(2))
    )
    return op.add(op.multiply(x, scale), shift)


@converts("LpNormalization")
def _lp_norm(node: Node) -> Expr:
    node.require("p", 2, 1)
    before, _, after = _REDUCTIONS[f"ReduceL{node.attribute('p', 2)}"]
    norm = after(op.sum(before(node.tensor()), [node.axis(node.attribute("axis", -1))], True))
    return op.where(op.equal(norm, node.number(0)), node.number(0), op.divide(node.tensor(), norm))


@converts("LRN")
def _local_response_norm(node: Node) -> Expr:
    shape, size = node.shape(), node.attribute("size")
    squares = op.reshape(_squared(node.tensor()), (shape[0], 1, shape[1], math.prod(shape[2:])))
    padding = ((size - 1) // 2, 0, size // 2, 0)
    mean = op.reshape(
        op.nn.avg_pool2d(squares, (size, 1), padding=padding, count_include_pad=True), shape
    )
    scaled = op.multiply(mean, node.number(node.attribute("alpha", 1e-4)))
    base = op.add(scaled, node.number(node.attribute("bias", 1)))
    return op.divide(node.tensor(), op.power(base, node.number(node.attribute("beta", 0.75))))
