"""Extents as TVM sees them: each distinct one is a variable, whose name says which.

TVM then takes two axes for equal exactly when we do. It may copy a variable, but keeps its name.
"""

import hashlib
import operator
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from .extents import Extent, Size, choose, maximum, minimum

_variables: dict[Extent, ir.Var] = {}
_extents: dict[str, Extent] = {}

_BINARY: dict[type, Callable[[Size, Size], Size]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: minimum,
    tirx.Max: maximum,
}
_TESTS: dict[type, Callable[[Size, Size], Size]] = {
    tirx.GE: operator.sub,
    tirx.GT: lambda a, b: a - b - 1,
    tirx.LE: lambda a, b: b - a,
    tirx.LT: lambda a, b: b - a - 1,
}


def variable_of(extent: Extent) -> ir.Var:
    if extent not in _variables:
        # Kernels are cached by these names, so they are the same in every process.
        whole = repr((extent.key, sorted(map(repr, extent.symbols))))
        name = f"{str(extent)[:40]} @{hashlib.sha256(whole.encode()).hexdigest()[:16]}"
        _extents[name] = extent
        _variables.setdefault(extent, tirx.Var(name, "int64"))
    return _variables[extent]


def as_expr(size: Size) -> ir.Expr:
    return variable_of(size) if isinstance(size, Extent) else tirx.const(int(size), "int64")


def extent_named(name: str) -> Extent | None:
    return _extents.get(name)


def size_of(value: Any) -> Size:
    """Of an axis as TVM has inferred it."""
    kind = type(value)
    if kind is tirx.IntImm or kind is int:
        return int(value)
    if isinstance(value, ir.Var) and value.name in _extents:
        return _extents[value.name]
    if kind in _BINARY:
        return _BINARY[kind](size_of(value.a), size_of(value.b))
    if kind is tirx.Cast:
        return size_of(value.value)
    if kind is tirx.Select and type(test := value.condition) in _TESTS:
        sides = size_of(value.true_value), size_of(value.false_value)
        return choose(_TESTS[type(test)](size_of(test.a), size_of(test.b)), *sides)
    raise TypeError(f"{value} is no extent")


def extents_in(node: object) -> list[Extent]:
    """In the order of their first use."""
    found: list[ir.Var] = []

    def walk(part: object) -> None:
        tvm_ffi.structural_walk(part, [(ir.Var, found.append), (ir.Call, enter)])

    def enter(call: ir.Call) -> None:
        """TVM's walk skips attributes, where our own operators keep their extents."""
        if isinstance(call.attrs, ir.DictAttrs):
            walk(call.attrs)

    walk(node)
    return list(dict.fromkeys(_extents[x.name] for x in found if x.name in _extents))


def to_json(size: Size) -> int | str:
    """For a function's attributes. Only this process can read it back."""
    return variable_of(size).name if isinstance(size, Extent) else int(size)


def from_json(value: int | str) -> Size:
    return _extents[value] if isinstance(value, str) else value
