"""Reductions, and the normalizations that are built on them."""

import functools
import math

from onnx import TensorProto
from tvm import tirx
from tvm.relax import op

from ...ir.extents import (
    least,
    maximum,
)
from ...ir.graph import Expr, constant, dtype_of, shape_of
from ..node import Node, converts
from ..refusals import Invalid, Unsupported
from ..tensors import replaced, reshape, reversed_along
from .pool import global_pool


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
    if node.has(1):
        node.check_rank(1, 1)
    axes = sorted({node.axis(axis) for axis in node.setting("axes", 1, [])})
    if not node.attribute("noop_with_empty_axes", 0):
        axes = axes or list(range(len(shape)))
    if not axes:
        return after(before(node.tensor()))
    if node.dtype() == "bool":
        numbers = reduce(op.astype(node.tensor(), "uint8"), axes, True)
        result = op.greater(numbers, constant(0, "uint8"))
    elif "int" in node.dtype() and node.op in ("ReduceL2", "ReduceMean"):
        exact = after(reduce(before(op.astype(node.tensor(), "float64")), axes, True))
        result = op.astype(exact, node.dtype())
    elif "int" in node.dtype() and "Log" in node.op:
        raise Unsupported(f"the type {node.dtype()}")
    elif node.op == "ReduceMean" and least(count := math.prod(shape[a] for a in axes)) < 1:
        # ONNX leaves the mean of nothing open. ONNX Runtime and PyTorch's EmbeddingBag give 0.
        terms = op.astype(node.emitter.integers([maximum(count, 1)]), node.dtype())
        result = op.divide(op.sum(node.tensor(), axes, True), terms)
    elif node.op == "ReduceMean" and axes == [2, 3] and len(shape) == 4:
        result = global_pool(node)
    else:
        result = after(reduce(before(node.tensor()), axes, True))
    return result if keep else op.reshape(result, [n for a, n in enumerate(shape) if a not in axes])


def _first_extreme(x: Expr, is_max: bool, axis: int, keep: bool) -> Expr:
    # TVM gives -1 where nothing beats the type's limit, as in a row that is all masked.
    return op.maximum((op.argmax if is_max else op.argmin)(x, axis, keep), constant(0, "int64"))


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Expr:
    axis, keep = node.axis(node.attribute("axis", 0)), bool(node.attribute("keepdims", 1))
    node.emitter.require(1 - (extent := node.shape()[axis]), "it searches an axis of {}", extent)
    if not node.attribute("select_last_index", 0):
        return _first_extreme(node.tensor(), node.op == "ArgMax", axis, keep)
    flipped = reversed_along(node, node.tensor(), axis)
    found = _first_extreme(flipped, node.op == "ArgMax", axis, keep)
    return op.subtract(node.emitter.integers([extent - 1]), found)


def _hardmax(node: Node, x: Expr, axis: int) -> Expr:
    def element(best: Expr, *at: Expr) -> Expr:
        return tirx.EQ(best(*replaced(at, axis, 0)), at[axis]).astype(node.dtype())

    return node.compute(shape_of(x), element, _first_extreme(x, True, axis, True))


@converts("Hardmax", "LogSoftmax", "Softmax")
def _softmax(node: Node) -> Expr:
    function = {"LogSoftmax": op.nn.log_softmax, "Softmax": op.nn.softmax}.get(
        node.op, functools.partial(_hardmax, node)
    )
    shape, axis = node.shape(), node.axis(node.attribute("axis", -1 if node.opset >= 13 else 1))
    if node.opset >= 13 or math.prod(shape[axis + 1 :]) == 1:
        return function(node.tensor(), axis)
    # Older opsets work on everything from the axis onwards.
    return op.reshape(function(reshape(node, node.tensor(), (*shape[:axis], -1)), axis), shape)


def _standardized(node: Node, x: Expr, axes: list[int]) -> list[Expr]:
    """With the mean and the inverse deviation.

    Two passes, since the mean of squares loses a small variance beside a large mean.
    """
    node.require("stash_type", TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    mean = x
    if node.op != "RMSNormalization":
        x = op.subtract(x, mean := node.emit(op.mean(x, axes, True)))
    variance = op.add(
        op.mean(_squared(x := node.emit(x)), axes, True),
        node.number(node.attribute("epsilon", 1e-5)),
    )
    inverse = node.emit(op.divide(node.number(1), op.sqrt(variance)))
    return [op.multiply(x, inverse), mean, inverse]


@converts("LayerNormalization", "RMSNormalization")
def _layer_norm(node: Node) -> list[Expr]:
    axes = list(range(node.axis(node.attribute("axis", -1)), len(node.shape())))
    x, *moments = _standardized(node, node.tensor(), axes)
    scaled = op.multiply(x, node.broadcast(1, node.shape()))
    moments = [m if node.dtype() == "float32" else op.astype(m, "float32") for m in moments]
    return [op.add(scaled, node.broadcast(2, node.shape())) if node.has(2) else scaled, *moments]


@converts("GroupNormalization", "InstanceNormalization")
def _group_norm(node: Node) -> Expr:
    shape = node.shape()
    if groups := node.attribute("num_groups"):
        grouped = reshape(node, node.tensor(), (shape[0], groups, -1))
        x = op.reshape(_standardized(node, grouped, [2])[0], shape)
    else:
        x = _standardized(node, node.tensor(), list(range(2, len(shape))))[0]

    def by_channel(position: int) -> Expr:
        """Opset 18 has a value for each group."""
        node.check_rank(position, 1)
        if len(shape) < 2 or 0 in node.shape(position) or shape[1] % node.shape(position)[0]:
            raise Invalid(f"input {position} does not have a value for each channel")
        column, repeats = (-1, *[1] * (len(shape) - 2)), shape[1] // node.shape(position)[0]
        values = (
            node.tensor(position)
            if repeats == 1
            else constant(node.array(position).repeat(repeats))
        )
        return reshape(node, values, column)

    scale, shift = by_channel(1), by_channel(2)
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
