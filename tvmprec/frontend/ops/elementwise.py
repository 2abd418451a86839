"""Arithmetic, logic and activations."""

import functools
import math

import numpy as np
from tvm.relax import op

from ...ir.graph import Expr, constant
from ...runtime.tensors import DTYPES
from ..node import Node, converts
from ..refusals import Unsupported
from ..tensors import broadcast, filled, from_libm
from ..values import HALVES

_DIRECT = {
    **{name: getattr(op, name.lower()) for name in ("Abs", "Add", "Ceil", "Erf", "Exp")},
    **{name: getattr(op, name.lower()) for name in ("Floor", "Greater", "IsNaN", "Less", "Log")},
    **{name: getattr(op, name.lower()) for name in ("Round", "Sigmoid", "Sqrt", "Where")},
    **{name: getattr(op, name.lower()) for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan")},
    **{name: getattr(op, name.lower()) for name in ("Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan")},
    **{name: getattr(op, f"logical_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    "GreaterOrEqual": op.greater_equal,
    "LessOrEqual": op.less_equal,
    "Mul": op.multiply,
    "Neg": op.negative,
    "Relu": op.nn.relu,
    "Softplus": op.nn.softplus,
    "Sub": op.subtract,
    "Tanh": op.tanh,
}
_VARIADIC = {"Max": op.maximum, "Mean": op.add, "Min": op.minimum, "Sum": op.add}


@converts(*_DIRECT)
def _direct(node: Node) -> Expr:
    return _DIRECT[node.op](*node.tensors())


@converts(*_VARIADIC)
def _variadic(node: Node) -> Expr:
    total = functools.reduce(_VARIADIC[node.op], node.tensors())
    return op.divide(total, node.number(len(node.inputs))) if node.op == "Mean" else total


@converts("Equal")
def _equal(node: Node) -> Expr:
    if node.dtype() == "bool":  # TVM compares vectors of these as floats, which LLVM rejects.
        return op.logical_not(op.logical_xor(*node.tensors()))
    return op.equal(*node.tensors())


@converts("Sign")
def _sign(node: Node) -> Expr:
    x = node.tensor()
    return op.where(op.isnan(x), x, op.sign(x)) if "float" in node.dtype() else op.sign(x)


@converts("Identity")
def _identity(node: Node) -> Expr:
    return node.tensor()


@converts("Dropout")
def _dropout(node: Node) -> list[Expr | None]:
    node.ignore("ratio", "seed")
    if node.has(2) and node.array(2).any():
        raise Unsupported("training mode")
    has_mask = node.opset >= 10 and node.wants(1)
    return [node.tensor(), filled(node, np.array(True), node.shape()) if has_mask else None]


@converts("Reciprocal")
def _reciprocal(node: Node) -> Expr:
    return op.divide(node.number(1), node.tensor())


@converts("Expm1", "Log1p")
def _near_zero(node: Node) -> Expr:
    return broadcast(node, lambda x: from_libm(node.op.lower(), x), node.tensor())


@converts("Cast", "CastLike")
def _cast(node: Node) -> Expr:
    node.ignore("saturate", "round_mode", "to")  # The first two are for 8-bit floats.
    x, dtype = node.tensor(), node.result_dtype
    if dtype == node.declared_dtype(0):
        return x
    if dtype in HALVES:
        x = x if node.dtype() == "float32" else op.astype(x, "float32")
        # A product's operands are rounded as its precision says. Doing it here would split kernels.
        if node.readers[0] <= {"Conv", "Gemm", "MatMul"}:
            return x
        return op.astype(op.astype(x, dtype), "float32")
    if dtype not in DTYPES.values():
        raise Unsupported(f"a cast to {dtype}")
    if dtype == node.dtype():
        return x
    if dtype == "bool":
        return op.logical_not(op.equal(x, node.number(0)))
    return op.astype(x, dtype)


@converts("IsInf")
def _is_inf(node: Node) -> Expr:
    signs = [
        s for s, name in ((-1, "negative"), (1, "positive")) if node.attribute(f"detect_{name}", 1)
    ]
    tests = [op.equal(node.tensor(), node.number(sign * math.inf)) for sign in signs]
    return (
        functools.reduce(op.logical_or, tests)
        if tests
        else filled(node, np.array(False), node.shape())
    )


@converts("Clip")
def _clip(node: Node) -> Expr:
    x = node.tensor()
    for position, name, limit in ((1, "min", op.maximum), (2, "max", op.minimum)):
        if node.has(position):
            x = limit(x, node.broadcast(position, node.shape()))
        elif (bound := node.attribute(name)) is not None:
            x = limit(x, node.number(bound))
    return x


def _below_zero(node: Node, value: Expr) -> Expr:
    return op.where(op.less(node.tensor(), node.number(0)), value, node.tensor())


@converts("LeakyRelu", "PRelu")
def _leaky_relu(node: Node) -> Expr:
    slope = (
        node.broadcast(1, node.shape())
        if node.op == "PRelu"
        else node.number(node.attribute("alpha", 0.01))
    )
    return _below_zero(node, op.multiply(node.tensor(), slope))


@converts("Celu", "Elu", "Selu")
def _elu(node: Node) -> Expr:
    alpha = node.number(node.attribute("alpha", 1.6732632423543772 if node.op == "Selu" else 1))
    x = op.divide(node.tensor(), alpha) if node.op == "Celu" else node.tensor()
    result = _below_zero(node, op.multiply(op.subtract(op.exp(x), node.number(1)), alpha))
    if node.op == "Selu":
        return op.multiply(result, node.number(node.attribute("gamma", 1.0507009873554805)))
    return result


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Expr:
    above = op.greater(node.tensor(), node.number(node.attribute("alpha", 1)))
    return op.where(above, node.tensor(), node.number(0))


@converts("HardSigmoid", "HardSwish")
def _hard_sigmoid(node: Node) -> Expr:
    alpha = node.attribute("alpha", 1 / 6 if node.op == "HardSwish" else 0.2)
    scaled = op.multiply(node.tensor(), node.number(alpha))
    line = op.add(scaled, node.number(node.attribute("beta", 0.5)))
    gate = op.minimum(op.maximum(line, node.number(0)), node.number(1))
    return op.multiply(node.tensor(), gate) if node.op == "HardSwish" else gate


@converts("Softsign")
def _softsign(node: Node) -> Expr:
    return op.divide(node.tensor(), op.add(op.abs(node.tensor()), node.number(1)))


@converts("Mish")
def _mish(node: Node) -> Expr:
    return op.multiply(node.tensor(), op.tanh(op.nn.softplus(node.tensor())))


@converts("Swish")
def _swish(node: Node) -> Expr:
    scaled = op.multiply(node.tensor(), node.number(node.attribute("alpha", 1)))
    return op.multiply(node.tensor(), op.sigmoid(scaled))


@converts("Gelu")
def _gelu(node: Node) -> Expr:
    node.require("approximate", "none", "tanh")
    x = node.tensor()
    if node.attribute("approximate") != "tanh":
        return op.nn.gelu(x)
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    linear = 2 * math.sqrt(2 / math.pi)
    factor = op.add(
        op.multiply(op.multiply(x, x), node.number(0.044715 * linear)), node.number(linear)
    )
    return op.multiply(x, op.sigmoid(op.multiply(x, factor)))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Expr:
    node.ignore("momentum")
    node.require("training_mode", 0)
    node.require("spatial", 1)
    gamma, beta, mean, variance = (node.array(at).astype("float64") for at in range(1, 5))
    scale = gamma / np.sqrt(variance + node.attribute("epsilon", 1e-5))
    shape = (-1, *[1] * (len(node.shape()) - 2))
    scaled = op.multiply(node.tensor(), constant(scale.reshape(shape), node.dtype()))
    return op.add(scaled, constant((beta - mean * scale).reshape(shape), node.dtype()))
