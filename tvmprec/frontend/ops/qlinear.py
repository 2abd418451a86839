"""Operators on quantized tensors, ONNX's and those that ONNX Runtime's quantizer writes.

Each dequantizes its inputs, applies the float operator, and quantizes the result.
"""

import numpy as np
from tvm.relax import op

from ...ir.graph import Expr
from ..node import Node, Value, converts, microsoft
from ..refusals import Unsupported
from .quantized import convert_as, dequantize, dynamic_quantize, integer_product, optional, quantize


def _input(node: Node, position: int, axis: int = 1) -> Value:
    """A tensor is followed by its scale and its zero point."""
    x, scale = node.inputs[position : position + 2]
    return dequantize(node, x, scale, optional(node, position + 2), axis)


def _output(node: Node, value: Value, position: int, typed_like: int = 0) -> Value:
    default = np.zeros((), node.dtype(typed_like))
    zero_point = node.inputs[position + 1] if node.has(position + 1) else default
    if np.prod(node.shape(position)) != 1:
        raise Unsupported("several scales for its result")
    return quantize(node, value, node.inputs[position], zero_point)


def _bias(node: Node, position: int) -> np.ndarray | None:
    """It is counted in steps of both operands."""
    if not node.has(position):
        return None
    return node.array(position).astype("float32") * (node.array(1) * node.array(4)).ravel()


@converts("QLinearConv")
def _conv(node: Node) -> Value:
    operands = [_input(node, 0), _input(node, 3, axis=0), _bias(node, 8)]
    return _output(node, convert_as(node, "Conv", operands), 6)


@converts("QLinearMatMul")
def _matmul(node: Node) -> Value:
    return _output(node, convert_as(node, "MatMul", [_input(node, 0, -2), _input(node, 3, -1)]), 6)


@converts(*microsoft("QGemm"))
def _gemm(node: Node) -> Value:
    bias, weights = _bias(node, 6), _input(node, 3, axis=0 if node.attribute("transB") else 1)
    bias = None if bias is None else bias * np.float32(node.attribute("alpha", 1))
    if node.attribute("beta", 1) != 1:
        raise Unsupported("beta")
    result = convert_as(node, "Gemm", [_input(node, 0), weights, bias])
    return _output(node, result, 7) if node.has(7) else result


@converts(*microsoft("QLinearAdd", "QLinearMul"))
def _binary(node: Node) -> Value:
    operands = [_input(node, 0), _input(node, 3)]
    return _output(node, convert_as(node, node.op.removeprefix("QLinear"), operands), 6)


@converts(*microsoft("QLinearLeakyRelu", "QLinearSigmoid"))
def _activation(node: Node) -> Value:
    return _output(node, convert_as(node, node.op.removeprefix("QLinear"), [_input(node, 0)]), 3)


@converts(*microsoft("QLinearAveragePool", "QLinearGlobalAveragePool"))
def _pool(node: Node) -> Value:
    node.require("channels_last", 0)
    return _activation(node)


@converts(*microsoft("QLinearSoftmax"))
def _softmax(node: Node) -> Value:
    node.opset = node.attribute("opset", 13)  # Of the Softmax that it stands for.
    return _activation(node)


@converts(*microsoft("QLinearConcat"))
def _concat(node: Node) -> Value:
    parts = [_input(node, position) for position in range(2, len(node.inputs), 3)]
    return _output(node, convert_as(node, "Concat", parts), 0, typed_like=2)


@converts(*microsoft("QLinearWhere"))
def _where(node: Node) -> Value:
    operands = [node.inputs[0], _input(node, 1), _input(node, 4)]
    return _output(node, convert_as(node, "Where", operands), 7, typed_like=1)


def _scaled_sums(node: Node, sums: Expr, scale: Expr, weights_scale: int, bias: int) -> Expr:
    scales = op.multiply(scale, node.tensor(weights_scale))
    result = op.multiply(op.astype(sums, "float32"), scales)
    return op.add(result, node.tensor(bias)) if node.has(bias) else result


@converts(*microsoft("MatMulIntegerToFloat"))
def _matmul_to_float(node: Node) -> Expr:
    if np.prod(node.shape(2)) != 1:
        raise Unsupported("several scales for its first input")
    sums = integer_product(node, "MatMul", [optional(node, at) for at in (0, 1, 4, 5)])
    return _scaled_sums(node, sums, node.tensor(2), 3, 6)


@converts(*microsoft("DynamicQuantizeMatMul"))
def _dynamic_matmul(node: Node) -> Expr:
    stored, scale, zero_point = map(node.emit, dynamic_quantize(node))
    sums = integer_product(node, "MatMul", [stored, node.inputs[1], zero_point, optional(node, 3)])
    return _scaled_sums(node, sums, scale, 2, 4)
