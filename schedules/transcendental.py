"""Branch-free float32 functions that vectorize. Their absolute or relative error is under 1e-6.

That of the rough ones is under 3e-4.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from .builder import Expr, bitcast, constant_like

Let = Callable[[Expr], Expr]


def _fit(
    function: Callable[[np.ndarray], np.ndarray], terms: int, reach: float, middle: float = 0
) -> list[float]:
    """A polynomial that is nearly the best within `reach` of `middle`."""
    points = middle + reach * np.cos(np.pi * (np.arange(64) + 0.5) / 64)
    return np.polynomial.polynomial.polyfit(points, function(points), terms - 1).tolist()


def _fit_normal_tail(terms: int) -> list[float]:
    """The logarithm, to base 2, of the chance that a normal value exceeds x, from 0 upwards."""
    points = np.linspace(0, 6, 97)
    tail = np.array([math.erfc(x / math.sqrt(2)) / 2 for x in points])
    weights = tail * np.maximum(points, 0.5)  # as an error shows in GELU
    return np.polynomial.polynomial.polyfit(points, np.log2(tail), terms - 1, w=weights).tolist()


def _fit_rough_tail(terms: int, end: float) -> list[float]:
    """Of the chance that a normal value exceeds x, as a polynomial in `end` - x that is 0 there."""
    points = end / 2 * (1 + np.cos(np.pi * (np.arange(64) + 0.5) / 64))
    tail = np.array([math.erfc(x / math.sqrt(2)) / 2 for x in points])
    powers, weights = range(1, terms + 1), np.maximum(points, 0.5)
    return np.polynomial.polynomial.polyfit(end - points, tail, powers, w=weights).tolist()


# Floats near this one are a whole unit apart, so adding it rounds to an integer.
ROUNDER = 1.5 * 2**23
_LN2_HIGH = 355 / 512  # Few enough bits that its product with an exponent is exact.
_EXP_UNDERFLOW, _EXP_OVERFLOW = -104.0, 89.0
_EXP_FIT = [1, *_fit(lambda r: np.expm1(r) / r, 5, math.log(2) / 2)]
_EXP2_FIT = [term * math.log(2) ** n for n, term in enumerate(_EXP_FIT)]
_NORMAL_TAIL = _fit_normal_tail(9)  # With so many terms it keeps falling past its last point.
# There the tail is 2 ** -127, which `_power_of_two` makes 0.
_TAIL_END = min(
    float(x.real)
    for x in (np.polynomial.Polynomial(_NORMAL_TAIL) + 127).roots().tolist()
    if x.real > 0 and not x.imag
)
_ROUGH_EXP2 = [1, *_fit(lambda r: np.expm1(r * math.log(2)) / r, 3, 0.5)]
ROUGH_EXP2_OF_FRACTION = [1, *_fit(lambda r: np.expm1(r * math.log(2)) / r, 3, 0.5, 0.5)]
_ROUGH_TAIL_END = 4.0
_ROUGH_TAIL = _fit_rough_tail(8, _ROUGH_TAIL_END)
# Abramowitz and Stegun, formula 7.1.26.
_ERFC_P = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)
]
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Keeps NaN."""
    return tirx.Min(constant_like(x, high), tirx.Max(constant_like(x, low), x))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = constant_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + constant_like(x, coefficient)
    return total


def _in_pairs(let: Let, x: Expr, coefficients: Sequence[float]) -> Expr:
    """Estrin's scheme. It takes a product or two more than Horner's, and half the latency."""
    terms = [constant_like(x, n) for n in coefficients]
    while terms[1:]:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [let(high * x + low) for low, high in pairs] + terms[len(terms) // 2 * 2 :]
        x = let(x * x)
    return terms[0]


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return tirx.Select(x < constant_like(x, 0), constant_like(x, 0) - magnitude, magnitude)


def _reduced(let: Let, x: Expr) -> tuple[Expr, Expr]:
    """x = n ln 2 + rest. Gives n + 127 in the low bits of an int32, and the rest."""
    shifted = let(x * constant_like(x, 1 / math.log(2)) + constant_like(x, ROUNDER + 127))
    whole = let(shifted - constant_like(x, ROUNDER + 127))
    rest = let(
        x - whole * constant_like(x, _LN2_HIGH) - whole * constant_like(x, math.log(2) - _LN2_HIGH)
    )
    return let(bitcast(shifted, "int32")), rest


def _power_of_two(biased: Expr) -> Expr:
    return bitcast(biased << constant_like(biased, 23), "float32")


def exp(let: Let, x: Expr) -> Expr:
    bits, rest = _reduced(let, let(clamp(x, _EXP_UNDERFLOW, _EXP_OVERFLOW)))
    # Scaling in two halves reaches the largest floats, infinity and the smallest floats.
    biased = let(bits - bitcast(constant_like(x, ROUNDER), "int32") + constant_like(bits, 127))
    half = let(biased >> constant_like(bits, 1))
    series = polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    return series * _power_of_two(half) * _power_of_two(biased - half)


def exp_of_negative(let: Let, x: Expr) -> Expr:
    """Half the work of `exp`, for x up to 88. It is 0 where the result is not a normal float."""
    bits, rest = _reduced(let, let(tirx.Max(constant_like(x, -88), x)))
    return polynomial(rest, _EXP_FIT) * _power_of_two(bits)


def sigmoid(let: Let, x: Expr) -> Expr:
    negated = let(tirx.Min(constant_like(x, _EXP_OVERFLOW), constant_like(x, 0) - x))
    return constant_like(x, 1) / (constant_like(x, 1) + exp_of_negative(let, negated))


def tanh(let: Let, x: Expr) -> Expr:
    size = let(tirx.abs(x))
    far = let(
        constant_like(x, 2)
        / (exp_of_negative(let, let(size * constant_like(x, -2))) + constant_like(x, 1))
        - constant_like(x, 1)
    )
    near = x * polynomial(let(x * x), _TANH_SERIES)
    return tirx.Select(size < constant_like(x, 0.3), near, _with_sign_of(x, far))


def _erfc_of_positive(let: Let, x: Expr) -> Expr:
    t = let(constant_like(x, 1) / (x * constant_like(x, _ERFC_P) + constant_like(x, 1)))
    return t * polynomial(t, _ERFC_TERMS) * exp_of_negative(let, let(constant_like(x, 0) - x * x))


def erf(let: Let, x: Expr) -> Expr:
    size = let(tirx.abs(x))
    far = let(constant_like(x, 1) - _erfc_of_positive(let, size))
    near = x * polynomial(let(x * x), _ERF_SERIES)
    return tirx.Select(size < constant_like(x, 0.5), near, _with_sign_of(x, far))


def gelu(let: Let, x: Expr) -> Expr:
    """Without the division that `erf` has, which takes as long as all the rest."""
    size = let(tirx.Min(tirx.abs(x), constant_like(x, _TAIL_END)))
    power = let(_in_pairs(let, size, _NORMAL_TAIL))
    shifted = let(power + constant_like(x, ROUNDER + 127))
    rest = let(power - let(shifted - constant_like(x, ROUNDER + 127)))
    scaled = let(size * _power_of_two(let(bitcast(shifted, "int32"))))
    half = constant_like(x, 0.5)
    positive = x * half + tirx.abs(x) * half  # Unlike a maximum, NaN at -inf, as ONNX has it.
    return positive - scaled * _in_pairs(let, rest, _EXP2_FIT)


def softplus(let: Let, x: Expr) -> Expr:
    # log(1 + t) = 2 atanh(t / (2 + t)), whose series is short for t up to 1.
    t = let(exp_of_negative(let, let(constant_like(x, 0) - tirx.abs(x))))
    s = let(t / (t + constant_like(x, 2)))
    log1p = s * polynomial(let(s * s), [2 / (2 * n + 1) for n in range(7)])
    return tirx.Max(constant_like(x, 0), x) + log1p


def _rough_exp2(let: Let, x: Expr) -> Expr:
    """For x from -127, where it is 0, to 128."""
    shifted = let(x + constant_like(x, ROUNDER + 127))
    rest = let(x - let(shifted - constant_like(x, ROUNDER + 127)))
    return polynomial(rest, _ROUGH_EXP2) * _power_of_two(let(bitcast(shifted, "int32")))


def rough_exp_of_negative(let: Let, x: Expr) -> Expr:
    power = x * constant_like(x, 1 / math.log(2))
    return _rough_exp2(let, let(tirx.Max(constant_like(x, -127), power)))


def rough_sigmoid(let: Let, x: Expr) -> Expr:
    power = let(clamp(x * constant_like(x, -1 / math.log(2)), -127, 128))
    return constant_like(x, 1) / (constant_like(x, 1) + _rough_exp2(let, power))


def rough_gelu(let: Let, x: Expr) -> Expr:
    size = let(tirx.Min(tirx.abs(x), constant_like(x, _ROUGH_TAIL_END)))
    rest = let(constant_like(x, _ROUGH_TAIL_END) - size)
    return tirx.Max(constant_like(x, 0), x) - size * rest * _in_pairs(let, rest, _ROUGH_TAIL[1:])
