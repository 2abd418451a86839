"""Bit operations, and the arithmetic whose integer forms need care."""

import functools

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.graph import Expr
from ...runtime.tensors import DTYPES
from ..node import Node, converts
from ..refusals import Unsupported
from ..tensors import broadcast, from_libm, number, unless
from ..values import HALVES

_BITWISE = {
    f"Bitwise{name}": getattr(op, f"bitwise_{name.lower()}") for name in ("And", "Not", "Or", "Xor")
}


@converts(*_BITWISE)
def _bitwise(node: Node) -> Expr:
    return _BITWISE[node.op](*node.tensors())


@converts("BitShift")
def _shift(node: Node) -> Expr:
    node.require("direction", "LEFT", "RIGHT")
    is_left, bits = node.attribute("direction") == "LEFT", 8 * np.dtype(node.dtype()).itemsize

    def shifted(x: Expr, count: Expr) -> Expr:
        # A count past the width, or a negative one, shifts everything out: in two legal steps.
        count = tirx.min(count.astype("int64").astype("uint64"), tirx.const(bits, "uint64"))
        half = count >> number(count, 1)
        for step in (half, count - half):
            x = x << step.astype(node.dtype()) if is_left else x >> step.astype(node.dtype())
        return x

    return broadcast(node, shifted, *node.tensors())


@converts("BitCast")
def _bit_cast(node: Node) -> Expr:
    dtype, source = DTYPES.get(node.attribute("to")), node.declared_dtype(0)
    if dtype is None or dtype == "bool" or {dtype, source} & set(HALVES):
        raise Unsupported(f"reinterpreting {source} as {node.result_dtype}")
    x = op.astype(node.tensor(), "uint8") if source == "bool" else node.tensor()
    return broadcast(node, lambda value: tirx.reinterpret(dtype, value), x)


@converts("Div", "Mod")
def _div(node: Node) -> Expr:
    x, divisor = node.tensors()
    is_integer, follows_divisor = "int" in node.dtype(), not node.attribute("fmod", 0)
    if not is_integer and node.op == "Div":
        return op.divide(x, divisor)
    # The processor traps on a divisor of 0 or -1, which would take the caller's process down.
    if is_integer and not node.is_known(1):
        divisor = unless(node, lambda d: tirx.EQ(d, number(d, 0)), divisor)
    elif is_integer and not node.array(1).all():
        raise Unsupported("integer division by 0")

    def result(a: Expr, b: Expr) -> Expr:
        zero = number(a, 0)
        if is_integer:
            if node.dtype().startswith("u"):
                return (tirx.truncdiv if node.op == "Div" else tirx.truncmod)(a, b)
            negates = tirx.EQ(b, number(b, -1))
            safe = tirx.Select(negates, number(b, 1), b)
            if node.op == "Div":  # Unsigned, because LLVM assumes that a signed product fits.
                sign = tirx.Select(negates, b, number(b, 1))
                quotient, sign = (
                    x.astype(f"u{node.dtype()}") for x in (tirx.truncdiv(a, safe), sign)
                )
                return (quotient * sign).astype(node.dtype())
            rest = tirx.truncmod(a, safe)
        else:
            rest = from_libm("fmod", a, b)
        if not follows_divisor:
            return rest
        wraps = tirx.Or(tirx.And(rest < zero, b > zero), tirx.And(rest > zero, b < zero))
        rest = tirx.Select(wraps, rest + b, rest)
        return rest if is_integer else from_libm("copysign", rest, b)

    if is_integer and node.op == "Div" and node.is_known(1) and not (node.array(1) == -1).any():
        return op.divide(x, divisor)
    return broadcast(node, result, x, divisor)


@converts("Pow")
def _pow(node: Node) -> Expr:
    x = node.tensor()
    is_number = (
        node.is_known(1) and node.array(1).size == 1 and len(node.shape(1)) <= len(node.shape())
    )
    if is_number and (exponent := node.array(1).item()) in (1, 2, 3, 4):
        return functools.reduce(op.multiply, [x] * int(exponent))
    if "float" in node.dtype():
        return op.power(x, op.astype(node.tensor(1), node.dtype()))
    if "float" in node.dtype(1):
        wide = (op.astype(operand, "float64") for operand in node.tensors())
        return op.astype(op.power(*wide), node.dtype())
    return broadcast(node, _integer_power, x, op.astype(node.tensor(1), "int64"))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Exact until it overflows. Outside 0 to 63 only a base of 0, 1 or -1 has a result to give."""
    one, is_usual = number(base, 1), tirx.And(exponent >= 0, exponent < 64)
    bits = tirx.Select(is_usual, exponent, 62 + (exponent & number(exponent, 1)))
    total, square = one, base
    for bit in range(6):
        is_set = (bits & number(bits, 1 << bit)) > 0
        total, square = total * tirx.Select(is_set, square, one), square * square
    return tirx.Select(tirx.And(exponent < 0, tirx.abs(base) > one), number(base, 0), total)
