"""The instruction table: what each vector unit offers the templates."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tvm import tirx

from ..builder import Expr, cast, first_lanes, lanes_of, splat, vector_type
from ..elementwise import widen
from ..transcendental import Let

INT16_LIMIT = 128  # 255 times as much still fits.
MOST_INT16_STEPS = 2  # More would leave the tile too few registers.


@dataclass(frozen=True)
class Dot:
    """Adds `depth` products to each 32-bit lane of an accumulator."""

    name: str
    activation: str
    weight: str
    accumulator: str
    depth: int
    # Takes the accumulator, one lane's activations in every lane, and lanes x depth weights.
    apply: Callable[[Expr, Any, Any], Expr]
    # Registers that it needs besides its three operands.
    temporaries: int = 0
    # Cycles until the accumulator can be added to again, and between two starts.
    latency: float = 4
    interval: float = 0.5
    # It adds two products from each of so many steps in int16, and then takes lists of operands.
    # Of the weights that meet there, neither the positive nor the negative may pass INT16_LIMIT.
    int16_steps: int = 0

    @property
    def steps(self) -> int:
        return self.int16_steps or 1


@dataclass(frozen=True, eq=False)
class VectorUnit:
    lanes: int  # of 32 bits
    registers: int
    cache_bytes: int  # a typical L2 of the cores that have this unit
    dots: Mapping[str, Dot]  # by the type that activations are stored in
    # Elementwise operations that it has one instruction for.
    native: dict[str, Callable[..., Expr]] = field(default_factory=dict)
    llvm_helpers: str = ""


def _retyped(value: Expr, dtype: str, per_lane: int) -> Expr:
    return tirx.reinterpret(vector_type(dtype, lanes_of(value) * per_lane), value)


def _intrinsic(dtype: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, name, *operands)


def _fma(total: Expr, x: Expr, w: Expr) -> Expr:
    return x * widen(w) + total


def _portable_int8(total: Expr, x: Expr, w: Expr) -> Expr:
    products = cast(cast(_retyped(x, "uint8", 4), "int16") * cast(w, "int16"), "int32")
    for start in range(4):
        total = total + tirx.Shuffle([products], list(range(start, lanes_of(products), 4)))
    return total


def _vpmaddubsw(total: Expr, xs: list[Expr], ws: list[Expr]) -> Expr:
    lanes = lanes_of(total)
    family, suffix = ("avx2", "") if lanes == 8 else ("avx512", ".512")
    first = "pmadd.ub.sw" if lanes == 8 else "pmaddubs.w"
    second = "pmadd.wd" if lanes == 8 else "pmaddw.d"
    pairs = functools.reduce(
        tirx.Add,
        (
            _intrinsic(
                f"int16x{2 * lanes}",
                f"llvm.x86.{family}.{first}{suffix}",
                _retyped(x, "int8", 4),
                w,
            )
            for x, w in zip(xs, ws, strict=True)
        ),
    )
    ones = splat(tirx.const(1, "int16"), 2 * lanes)
    return total + _intrinsic(f"int32x{lanes}", f"llvm.x86.{family}.{second}{suffix}", pairs, ones)


def _vpdpbusd(total: Expr, x: Expr, w: Expr) -> Expr:
    return _intrinsic("int32x16", "llvm.x86.avx512.vpdpbusd.512", total, _retyped(x, "int8", 4), w)


# TVM cannot name LLVM's bfloat type, so these are reached through inlined wrappers.
_BF16_HELPERS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)
define <16 x float> @dot_bf16(<16 x float> %c, <16 x i32> %a, <32 x i16> %b) alwaysinline {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <32 x i16> %b to <32 x bfloat>
  %r = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %c, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %r
}
define <16 x i16> @narrow_bf16(<16 x float> %x) alwaysinline {
  %h = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %x)
  %r = bitcast <16 x bfloat> %h to <16 x i16>
  ret <16 x i16> %r
}
"""


def _vdpbf16ps(total: Expr, x: Expr, w: Expr) -> Expr:
    return tirx.call_pure_extern("float32x16", "dot_bf16", total, x, w)


def _vcvtneps2bf16(_: Let, x: Expr) -> Expr:
    lanes = lanes_of(x)
    filler, parts = splat(tirx.const(0, "float32"), 16), []
    for start in range(0, lanes, 16):
        part = tirx.Shuffle([x, filler], list(range(start, start + 16)))
        parts.append(tirx.call_pure_extern("uint16x16", "narrow_bf16", part))
    return first_lanes(parts, lanes)


def _float_dots(name: str, temporaries: int = 0) -> dict[str, Dot]:
    """With no 16-bit arithmetic, operands are stored small and multiplied in fp32."""
    notes = {"float32": "", "bfloat16": " on widened bf16", "float16": " on widened fp16"}
    return {
        weight: Dot(name + note, "float32", weight, "float32", 1, _fma, temporaries)
        for weight, note in notes.items()
    }


_INT8 = ("uint8", "int8", "int32", 4)
_PORTABLE_INT8 = Dot("portable int8", *_INT8, _portable_int8, 5, latency=1, interval=6)
_VPMADDUBSW = Dot("vpmaddubsw", *_INT8, _vpmaddubsw, 2, latency=1, interval=1, int16_steps=1)
_VPDPBUSD = Dot("vpdpbusd", *_INT8, _vpdpbusd, latency=5)
_VDPBF16PS = Dot("vdpbf16ps", "bfloat16", "bfloat16", "float32", 2, _vdpbf16ps, latency=6)
_FMA = _float_dots("vfmadd231ps")
_KB = 1024

SSE2 = VectorUnit(4, 16, 256 * _KB, _float_dots("mulps", 1) | {"uint8": _PORTABLE_INT8})
NEON = VectorUnit(4, 32, 256 * _KB, _float_dots("fmla") | {"uint8": _PORTABLE_INT8})
AVX2 = VectorUnit(8, 16, 512 * _KB, _FMA | {"uint8": _VPMADDUBSW})
AVX512 = VectorUnit(16, 32, 1024 * _KB, _FMA | {"uint8": _VPMADDUBSW})
AVX512_VNNI = VectorUnit(16, 32, 1024 * _KB, _FMA | {"uint8": _VPDPBUSD})
AVX512_BF16 = VectorUnit(
    16,
    32,
    1024 * _KB,
    {**AVX512_VNNI.dots, "bfloat16": _VDPBF16PS},
    native={"narrow_bf16": _vcvtneps2bf16},
    llvm_helpers=_BF16_HELPERS,
)


def with_int16_steps(dot: Dot, steps: int) -> Dot:
    """Widening to int32 takes a multiplier's turn, so doing it less often is faster."""
    return replace(dot, int16_steps=steps, interval=(steps + 1) / (2 * steps))


def int16_reach(weights: np.ndarray, steps: int) -> np.ndarray:
    """For weights as [filters, steps, 4]: each filter's largest sum of one sign in an int16."""
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % steps), (0, 0)]).astype("float32")
    parts = [padded[:, step::steps, at::2] for step in range(steps) for at in range(2)]
    return np.max((sum(map(np.abs, parts)) + np.abs(sum(parts))) / 2, (1, 2))
