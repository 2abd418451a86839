"""Elementwise operations, shared by every epilogue and generic kernel.

`apply` gives an opaque call, and `expand` writes it out just before code generation. TVM's
simplifier, which treats floats as real numbers, therefore never sees the arithmetic.
"""

from collections.abc import Callable

import tvm_ffi
from tvm import ir, tirx

from . import transcendental
from .builder import (
    Expr,
    bitcast,
    cast,
    constant_like,
    element_type,
    lanes_of,
    rounded,
    splat,
    vector_type,
)
from .transcendental import Let

_PREFIX = "tvmprec."
ROUGH = "rough_"


def _constant(value: Expr) -> float | None:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return float(value.value) if isinstance(value, tirx.FloatImm | tirx.IntImm) else None


def _extreme(pick: Callable[[Expr, Expr], Expr]) -> Callable[[Let, Expr, Expr], Expr]:
    """`pick` gives its second operand where either is NaN; ONNX wants the NaN."""

    def extreme(_: Let, x: Expr, y: Expr) -> Expr:
        if _constant(y) is not None:
            x, y = y, x  # LLVM then drops the test below.
        return tirx.Select(tirx.isnan(x), x, pick(x, y))

    return extreme


def widen(x: Expr) -> Expr:
    """To float32. uint16 holds bfloat16."""
    if element_type(x) != "uint16":
        return cast(cast(x, "int32") if element_type(x) == "uint8" else x, "float32")
    bits = cast(x, "uint32")
    return bitcast(bits << constant_like(bits, 16), "float32")


def _narrow_bf16(let: Let, x: Expr) -> Expr:
    bits = let(bitcast(x, "uint32"))
    odd = (bits >> constant_like(bits, 16)) & constant_like(bits, 1)
    nearest = (bits + constant_like(bits, 0x7FFF) + odd) >> constant_like(bits, 16)
    return cast(tirx.Select(tirx.isnan(x), constant_like(bits, 0x7FC0), nearest), "uint16")


def to_uint8(let: Let, x: Expr) -> Expr:
    """Rounds and saturates. The integer clamp costs nothing where it becomes a pack."""
    bounded = tirx.Min(x, constant_like(x, 255))  # So that it fits in an int32.
    whole = let(rounded(bounded))
    return cast(
        tirx.Min(tirx.Max(whole, constant_like(whole, 0)), constant_like(whole, 255)), "uint8"
    )


def quantize(
    let: Let, x: Expr, inverse_scale: Expr, zero_point: Expr, saturate: Callable = to_uint8
) -> Expr:
    scaled = x * inverse_scale
    return saturate(let, let(scaled + zero_point if _constant(zero_point) != 0 else scaled))


def _dequantize(_: Let, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    steps = widen(x)
    return (steps - zero_point if _constant(zero_point) != 0 else steps) * scale


def _fake_quantize(
    _: Let, x: Expr, inverse_scale: Expr, low: Expr, high: Expr, scale: Expr
) -> Expr:
    """Quantizes and dequantizes. The bounds are in steps from zero."""
    return tirx.nearbyint(tirx.Min(high, tirx.Max(low, x * inverse_scale))) * scale


# The first argument binds a value that is used twice.
_DEFINITIONS: dict[str, Callable[..., Expr]] = {
    "abs": lambda _, x: tirx.abs(x),
    "add": lambda _, x, y: tirx.Add(x, y),
    "at_least": lambda _, x, bound: tirx.Max(bound, x),
    "at_most": lambda _, x, bound: tirx.Min(bound, x),
    "dequantize": _dequantize,
    "divide": lambda _, x, y: tirx.Div(x, y),
    "erf": transcendental.erf,
    "exp": transcendental.exp,
    "exp_of_negative": transcendental.exp_of_negative,
    "gelu": transcendental.gelu,
    "greater": lambda _, x, y: x > y,
    "isnan": lambda _, x: tirx.isnan(x),
    "less": lambda _, x, y: x < y,
    "maximum": _extreme(tirx.Max),
    "minimum": _extreme(tirx.Min),
    "multiply": lambda _, x, y: tirx.Mul(x, y),
    "narrow_bf16": _narrow_bf16,
    "narrow_fp16": lambda _, x: cast(x, "float16"),
    "negative": lambda _, x: x * constant_like(x, -1),
    "quantize": quantize,
    "relu": lambda _, x: tirx.Max(constant_like(x, 0), x),
    "rough_exp_of_negative": transcendental.rough_exp_of_negative,
    "rough_gelu": transcendental.rough_gelu,
    "rough_sigmoid": transcendental.rough_sigmoid,
    "round": lambda _, x: tirx.nearbyint(x),
    "sigmoid": transcendental.sigmoid,
    "fake_quantize": _fake_quantize,
    "softplus": transcendental.softplus,
    "sqrt": lambda _, x: tirx.sqrt(x),
    "subtract": lambda _, x, y: tirx.Sub(x, y),
    "tanh": transcendental.tanh,
    "to_uint8": to_uint8,
    "where": lambda _, condition, x, y: tirx.Select(condition, x, y),
    "widen": lambda _, x: widen(x),
}
_RESULT_TYPES = {
    "dequantize": "float32",
    "greater": "bool",
    "isnan": "bool",
    "less": "bool",
    "narrow_bf16": "uint16",
    "narrow_fp16": "float16",
    "quantize": "uint8",
    "to_uint8": "uint8",
    "where": "float32",
    "widen": "float32",
}
# TVM's own operators, such as softmax, use these. LLVM would call libm for them lane by lane.
_STOCK = {f"tirx.{name}": name for name in ("erf", "exp", "sigmoid", "tanh")}

for _name in _DEFINITIONS:
    ir.register_op_attr(_PREFIX + _name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    ir.register_op_attr(_PREFIX + _name, "TVectorizable", True)


def apply(name: str, *operands: Expr | float) -> Expr:
    """Python numbers stand for float32 constants, and scalars are broadcast."""
    values = [tirx.const(x, "float32") if isinstance(x, int | float) else x for x in operands]
    lanes = max(map(lanes_of, values))
    values = [splat(value, lanes) for value in values]
    result = vector_type(_RESULT_TYPES[name], lanes) if name in _RESULT_TYPES else values[0].ty
    return tirx.call_intrin(result, ir.Op.get(_PREFIX + name), *values)


def expand(body: tirx.Stmt, native: dict[str, Callable[..., Expr]]) -> tirx.Stmt:
    """Write out every opaque call. `native` holds the ones that a target has instructions for."""

    def write_out(call: ir.Call) -> Expr:
        name = getattr(call.op, "name", "")
        if name in _STOCK and str(call.ty.dtype).startswith("float32"):
            name = _STOCK[name]
        elif name.startswith(_PREFIX):
            name = name.removeprefix(_PREFIX)
        else:
            return call
        bound: list[tuple[ir.Var, Expr]] = []

        def let(value: Expr) -> Expr:
            if isinstance(value, ir.Var) or _constant(value) is not None:
                return value
            # TVM analyses what is bound, and crashes on a vector comparison unless a call hides it.
            bound.append(
                (tirx.Var("t", value.ty), tirx.call_intrin(value.ty, "tirx.reinterpret", value))
            )
            return bound[-1][0]

        result = native.get(name, _DEFINITIONS[name])(let, *map(let, call.args))
        for var, value in reversed(bound):
            result = tirx.Let(var, value, result)
        return result

    return tvm_ffi.structural_map(body, (ir.Call, write_out))
