"""The instruction table's rows for AArch64."""

from tvm import tirx

from ..builder import Expr, cast, lanes_of
from .instructions import KB, Dot, VectorUnit, float_dots, retyped


def _portable_int8(total: Expr, x: Expr, w: Expr) -> Expr:
    products = cast(cast(retyped(x, "uint8", 4), "int16") * cast(w, "int16"), "int32")
    for start in range(4):
        total = total + tirx.Shuffle([products], list(range(start, lanes_of(products), 4)))
    return total


_PORTABLE_INT8 = Dot("portable int8", "uint8", "int8", "int32", 4, _portable_int8, 5, 1, 6)
NEON = VectorUnit(4, 32, 256 * KB, float_dots("fmla") | {"uint8": _PORTABLE_INT8})
