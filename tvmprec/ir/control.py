"""Operators that the engine carries out itself, between kernels. They stay in `main`.

A loop's body lies in the same flat list as everything else. It consists of whatever depends on the
loop's `carried` values or on the symbol that counts its trips.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tvm import ir, relax

from .extents import Extent, Shape, Size, Symbol, value_of
from .graph import Expr, Graph, dtype_of
from .variables import as_expr, from_json, size_of, to_json

_REQUIREMENTS = "tvmprec.requirements"
_FARTHEST = 1024
_INTEGER = relax.TensorType((), "int64")

for _name in ("carried", "checked", "define", "draw", "final", "loop"):
    ir.register_op_attr(f"relax.{_name}", "FPurity", True)
    ir.register_op_attr(f"relax.{_name}", "FInferType", lambda call, *_: call.ty_args[0])


@dataclass(frozen=True)
class Requirement:
    """A run fails if `excess` is positive."""

    excess: Extent
    parts: tuple[str, ...]  # of the message: its text before, between and after the values shown
    shown: tuple[Size, ...]
    check: int = 0  # in a branch: the number of the `checked` values that it goes with


def with_requirements(func: relax.Function, requirements: Sequence[Requirement]) -> relax.Function:
    rows = [(to_json(x.excess), x.parts, [*map(to_json, x.shown)], x.check) for x in requirements]
    return func.with_attr(_REQUIREMENTS, json.dumps(rows)) if rows else func


def requirements_of(graph: Graph) -> list[Requirement]:
    return [
        Requirement(from_json(excess), tuple(parts), tuple(map(from_json, shown)), check)
        for excess, parts, shown, check in json.loads(graph.func.attrs.get(_REQUIREMENTS, "[]"))
    ]


def usual_values(symbols: Iterable[Symbol], requirements: Sequence[Requirement]) -> dict[int, int]:
    """By number: each input's symbol at the value nearest its typical one that a run accepts."""
    values: dict[int, int] = {}
    for symbol in sorted(symbols, key=lambda x: x.number):
        known = {*values, symbol.number}
        due = [x.excess for x in requirements if symbol in x.excess.symbols and not x.check]
        due = [x for x in due if known >= {s.number for s in x.symbols}]
        near = (symbol.typical + side * step for step in range(_FARTHEST) for side in (1, -1))
        tried = (values | {symbol.number: n} for n in near if symbol.low <= n <= symbol.high)
        accepted = (each for each in tried if all(value_of(x, each) <= 0 for x in due))
        values = next(accepted, values | {symbol.number: symbol.typical})
    return values


def _call(name: str, operands: Sequence[Expr], kind: relax.TensorType, **sizes: Size) -> Expr:
    attributes = {key: as_expr(size) for key, size in sizes.items()}
    return ir.Call(f"relax.{name}", [ir.Tuple(list(operands))], attributes, [kind])


def size_in(call: ir.Call, attribute: str) -> Size:
    return size_of(call.attrs[attribute])


def symbol_in(call: ir.Call, attribute: str) -> Symbol | None:
    size = size_in(call, attribute)
    return size.factor if isinstance(size, Extent) and isinstance(size.factor, Symbol) else None


def define(integers: Expr, element: int, symbol: Symbol) -> Expr:
    """Gives the symbol the value of one element of an int64 tensor."""
    return _call("define", [integers], _INTEGER, symbol=symbol.size, element=element)


def checked(x: Expr, flags: Sequence[Expr], number: int, sizes: Sequence[Size]) -> Expr:
    """`x`, once the requirements of that number hold. They are on `sizes`.

    Where the `flags` of its branches make a run skip all that reads it, they need not hold.
    """
    named = {f"size{at}": size for at, size in enumerate(sizes)}
    return _call("checked", [*flags, x], x.ty, number=number, **named)


def draw(trip: Size) -> Expr:
    """The next 64 bits of the handle's generator. `trip` keeps it inside the loop that it is in."""
    return _call("draw", [], _INTEGER, trip=trip)


def carried(first: Expr, shape: Shape, trip: Symbol) -> Expr:
    """What the previous trip left, or else `first`."""
    return _call("carried", [first], relax.TensorType(shape, dtype_of(first)), trip=trip.size)


def repeat(
    trip: Symbol,
    limit: Size,
    pairs: Sequence[tuple[Expr, Expr]],
    collected: Sequence[Expr],
    count: Symbol | None,
) -> Expr:
    """Ends a loop of at most `limit` trips. Each pair is a carried value and its next one.

    With a `count`, the first pair is a condition that ends it early, and the symbol gets the number
    of trips.
    """
    operands = [*(x for pair in pairs for x in pair), *collected]
    sizes = {"trip": trip.size, "limit": limit, "count": count.size if count else 0}
    return _call("loop", operands, _INTEGER, **sizes, pairs=len(pairs))


def final(end: Expr, value: Expr, shape: Shape) -> Expr:
    """The start of a carried or collected value's memory, once the loop has ended."""
    return _call("final", [end, value], relax.TensorType(shape, dtype_of(value)))
