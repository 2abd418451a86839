"""Extents that are known only at run time, as expressions of bounded symbols. It imports no TVM.

An extent is a polynomial in a normal form, so `==` says whether two are the same expression. They
may still be equal in a run if it says no. `<` answers only where the bounds settle it. Otherwise it
raises `NotFixed`, as `int()` does, so code that assumes a fixed size refuses and is never wrong.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ..support.errors import Error

# Bounds are exact if the symbols have at most so many combinations of values.
_MOST_POINTS = 1 << 20
_MOST_CORNER_FACTORS = 8


class NotFixed(Error):
    """Whoever catches it names the node."""

    way_out = "Give that axis a fixed size, or a list of shapes"


@dataclass(frozen=True)
class Symbol:
    number: int  # its place in a handle's table of sizes
    name: str
    low: int
    high: int
    typical: int
    is_input: bool = False  # An input's shape sets it. Otherwise the run itself does.

    def __str__(self) -> str:
        return self.name

    @property
    def bounds(self) -> tuple[int, int]:
        return self.low, self.high

    @property
    def symbols(self) -> "frozenset[Symbol]":
        return frozenset([self])

    @property
    def key(self) -> str:
        return f"{self.number:06}"

    @property
    def size(self) -> "Size":
        return _of_factor(self)


@dataclass(frozen=True)
class Function:
    """`floordiv` has a positive divisor. `choose` gives its second if the first is 0 or more."""

    name: str
    arguments: "tuple[Size, ...]"

    def __str__(self) -> str:
        if self.name == "floordiv":
            a, b = (f"({x})" if " " in str(x) else str(x) for x in self.arguments)
            return f"({a} // {b})"
        return f"{self.name}({', '.join(map(str, self.arguments))})"

    @cached_property
    def bounds(self) -> tuple[int, int]:
        *_, a, b = map(bounds, self.arguments)
        if self.name == "floordiv":
            ends = [x // max(y, 1) for x in a for y in b]
            return min(ends), max(ends)
        lows, highs = zip(a, b, strict=True)
        return (max if self.name == "max" else min)(lows), (min if self.name == "min" else max)(
            highs
        )

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(self.arguments)

    @cached_property
    def key(self) -> str:
        return f"{self.name}({','.join(map(_key, self.arguments))})"


Factor: TypeAlias = Symbol | Function
_Terms: TypeAlias = Mapping[tuple[Factor, ...], int]


@dataclass(frozen=True)
class Extent:
    """Never a constant: arithmetic gives an `int` for that. With TIR it gives TIR."""

    terms: tuple[tuple[tuple[Factor, ...], int], ...]

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        parts = (
            " * ".join(map(str, [n] * (n != 1 or not factors) + list(factors)))
            for factors, n in self.terms
        )
        return " + ".join(parts).replace("+ -1 * ", "- ").replace("+ -", "- ")

    @cached_property
    def key(self) -> str:
        return "+".join(f"{n}*{'*'.join(x.key for x in factors)}" for factors, n in self.terms)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(s for factors, _ in self.terms for x in factors for s in x.symbols)

    @property
    def bounds(self) -> tuple[int, int]:
        return _bounds(self)

    @property
    def factor(self) -> Factor | None:
        """If it is no more than that."""
        (factors, n), *rest = self.terms
        return factors[0] if not rest and n == 1 == len(factors) else None

    def __tvm_ffi_object__(self) -> Any:
        from .variables import variable_of

        return variable_of(self)

    def __index__(self) -> NoReturn:
        names = " and ".join(sorted(x.name for x in self.symbols))
        raise NotFixed(f"this use of a size that varies with {names}")

    __int__ = __float__ = __index__

    def _with(self, other: Any, sizes: Callable[..., Any], tir: Callable[..., Any]) -> Any:
        if isinstance(other, Extent | int | np.integer):
            return sizes(self, other if isinstance(other, Extent) else int(other))
        if isinstance(other, np.ndarray):
            return NotImplemented
        if isinstance(other, float | np.floating | list | tuple):
            self.__index__()
        return tir(self.__tvm_ffi_object__(), other)

    def __add__(self, other: Any) -> Any:
        return self._with(other, _sum, operator.add)

    def __mul__(self, other: Any) -> Any:
        return self._with(other, _product, operator.mul)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return _product(self, -1)

    def __sub__(self, other: Any) -> Any:
        return self._with(other, lambda a, b: a + -b, operator.sub)

    def __rsub__(self, other: Any) -> Any:
        return self._with(other, lambda a, b: b + -a, lambda a, b: b - a)

    def __floordiv__(self, other: Any) -> Any:
        return self._with(other, _floordiv, operator.floordiv)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._with(other, lambda a, b: _floordiv(b, a), lambda a, b: b // a)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __truediv__(self, _: object) -> NoReturn:
        self.__index__()

    __rtruediv__ = __pow__ = __truediv__

    def __ge__(self, other: Any) -> Any:
        return self._with(other, lambda a, b: _is_natural(a - b), operator.ge)

    def __le__(self, other: Any) -> Any:
        return self._with(other, lambda a, b: _is_natural(b - a), operator.le)

    def __gt__(self, other: Any) -> Any:
        return self._with(other, lambda a, b: _is_natural(a - b - 1), operator.gt)

    def __lt__(self, other: Any) -> Any:
        return self._with(other, lambda a, b: _is_natural(b - a - 1), operator.lt)


# An int or an Extent. A union would need a cast wherever the code knows an axis to be fixed.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]


def is_fixed(*sizes: Size) -> bool:
    return Extent not in map(type, sizes)


def bounds(size: Size) -> tuple[int, int]:
    return size.bounds if isinstance(size, Extent) else (size, size)


def least(size: Size) -> int:
    return bounds(size)[0]


def most(size: Size) -> int:
    return bounds(size)[1]


def typical(size: Size) -> int:
    """What knobs are chosen for. It is at least 1 unless the size is fixed."""
    if not isinstance(size, Extent):
        return size
    return max(1, value_of(size, {x.number: x.typical for x in size.symbols}))


def settled(size: Size) -> Size:
    """A number if it can have only one value."""
    return least(size) if least(size) == most(size) else size


def symbols_in(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return frozenset(x for size in sizes if isinstance(size, Extent) for x in size.symbols)


def minimum(a: Size, b: Size) -> Size:
    return a if most(a - b) <= 0 else b if most(b - a) <= 0 else _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return b if most(a - b) <= 0 else a if most(b - a) <= 0 else _extreme("max", a, b)


def clamped(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def choose(test: Size, if_natural: Size, if_negative: Size) -> Size:
    if least(test) >= 0 or if_natural == if_negative:
        return if_natural
    if most(test) < 0:
        return if_negative
    return _of_factor(Function("choose", (test, if_natural, if_negative)))


def exact_quotient(a: Size, b: Size) -> Size | None:
    """If one polynomial divides the other."""
    if b == 0:
        return None
    (lead, divisor), quotient = next(iter(_terms(b).items())), 0
    while a != 0:
        factors, n = next(iter(_terms(a).items()))
        rest = Counter(factors)
        rest.subtract(lead)
        if n % divisor or min(rest.values(), default=0) < 0:
            return None
        term = _normal({tuple(rest.elements()): n // divisor})
        quotient, a = quotient + term, a - term * b
    return quotient


def computed(size: Size, of_symbol: Callable[[Symbol], Any], apply: Callable[..., Any]) -> Any:
    """In any values that can be added and multiplied. `apply` takes a function's name first."""

    @functools.cache
    def of_factor(x: Factor) -> Any:
        return of_symbol(x) if isinstance(x, Symbol) else apply(x.name, *map(of, x.arguments))

    def of(size: Size) -> Any:
        if not isinstance(size, Extent):
            return size
        parts = ([*map(of_factor, x), *[n] * (n != 1 or not x)] for x, n in size.terms)
        return functools.reduce(operator.add, (functools.reduce(operator.mul, x) for x in parts))

    return of(size)


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "choose": lambda test, a, b: a if test >= 0 else b,
    "floordiv": lambda a, b: a // max(b, 1),
    "max": max,
    "min": min,
}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "choose": lambda test, a, b: np.where(test >= 0, a, b),
    "floordiv": lambda a, b: a // np.maximum(b, 1),
    "max": np.maximum,
    "min": np.minimum,
}


def value_of(size: Size, values: Sequence[int] | Mapping[int, int]) -> int:
    """`values` are by the symbols' numbers."""
    return computed(size, lambda x: values[x.number], lambda name, *x: _ON_NUMBERS[name](*x))


def values_over(size: Size, values: Mapping[Symbol, np.ndarray]) -> np.ndarray:
    return computed(size, values.__getitem__, lambda name, *x: _ON_ARRAYS[name](*x))


def _key(size: Size) -> str:
    return size.key if isinstance(size, Extent) else str(size)


def _terms(size: Size) -> _Terms:
    return dict(size.terms) if isinstance(size, Extent) else {(): size}


def _normal(terms: _Terms) -> Size:
    """Terms of higher degree come first, which is the order that division needs."""
    kept = [(factors, n) for factors, n in terms.items() if n]
    if not any(factors for factors, _ in kept):
        return terms.get((), 0)
    return Extent(tuple(sorted(kept, key=lambda x: (-len(x[0]), [f.key for f in x[0]]))))


def _of_factor(factor: Factor) -> Size:
    low, high = factor.bounds
    return low if low == high else Extent((((factor,), 1),))


def _sum(a: Size, b: Size) -> Size:
    terms = Counter(_terms(a))
    terms.update(_terms(b))
    return _normal(terms)


def _product(a: Size, b: Size) -> Size:
    terms: Counter[tuple[Factor, ...]] = Counter()
    for (x, m), (y, n) in itertools.product(_terms(a).items(), _terms(b).items()):
        terms[tuple(sorted(x + y, key=lambda factor: factor.key))] += m * n
    return _normal(terms)


def _floordiv(a: Size, b: Size) -> Size:
    if isinstance(b, Extent):
        exact = exact_quotient(a, b)
        return _of_factor(Function("floordiv", (a, b))) if exact is None else exact
    if b < 0:
        return _floordiv(-a, -b)
    whole = _normal({factors: n // b for factors, n in _terms(a).items()})
    rest = {factors: n % b for factors, n in _terms(a).items() if n % b}
    common = math.gcd(b, *(n for factors, n in rest.items() if factors))
    part, b = _normal({factors: n // common for factors, n in rest.items()}), b // common
    if not isinstance(part, Extent):
        return whole + part // b
    shift = _terms(part).get((), 0)
    inner = (part - shift).factor
    if isinstance(inner, Function) and inner.name == "floordiv" and is_fixed(inner.arguments[1]):
        numerator, divisor = inner.arguments
        return whole + (numerator + shift * divisor) // (divisor * b)
    return whole + _of_factor(Function("floordiv", (part, b)))


def _extreme(name: str, a: Size, b: Size) -> Size:
    for outer, other in ((a, b), (b, a)):
        inner = outer.factor if isinstance(outer, Extent) else None
        if isinstance(inner, Function) and other in inner.arguments and inner.name == name:
            return outer
    return _of_factor(Function(name, tuple(sorted((a, b), key=_key))))


def _is_natural(size: Size) -> bool:
    if least(size) < 0 <= most(size):
        size.__index__()
    return least(size) >= 0


@functools.lru_cache(maxsize=1 << 14)
def _bounds(extent: Extent) -> tuple[int, int]:
    factors = list(dict.fromkeys(x for each, _ in extent.terms for x in each))
    is_multilinear = all(len(set(each)) == len(each) for each, _ in extent.terms)
    if is_multilinear and len(factors) <= _MOST_CORNER_FACTORS:
        corners = itertools.product(*(x.bounds for x in factors))
        places = [([factors.index(x) for x in each], n) for each, n in extent.terms]
        values = [sum(n * math.prod(c[at] for at in each) for each, n in places) for c in corners]
        low, high = min(values), max(values)
    else:
        ends = [
            [n * math.prod(x) for x in itertools.product(*(factor.bounds for factor in each))]
            for each, n in extent.terms
        ]
        low, high = sum(map(min, ends)), sum(map(max, ends))
    symbols = list(extent.symbols)
    is_tight = is_multilinear and sum(len(x.symbols) for x in factors) == len(symbols)
    points = math.prod(x.high - x.low + 1 for x in symbols)
    if is_tight or points > _MOST_POINTS or max(-low, high) > 2**48:
        return low, high
    grids = np.meshgrid(*(np.arange(x.low, x.high + 1) for x in symbols), sparse=True)
    table = values_over(extent, dict(zip(symbols, grids, strict=True)))
    return int(table.min()), int(table.max())
