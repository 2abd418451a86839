"""Numbers that a kernel gets with each call, so that layers which differ only in them share it.

Lowering writes a `Parameter` into a spec. `extract` then moves its value to the call's parameter
block and leaves a `Slot`, which is all that a template, or the key of a kernel, ever sees.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeAlias

from ..ir.extents import Extent, typical


@dataclass(frozen=True)
class Parameter:
    """A float is passed as a float32: a scale. An int is an int64: a zero point, or an extent."""

    value: float | int

    @property
    def dtype(self) -> str:
        return "float32" if isinstance(self.value, float) else "int64"


@dataclass(frozen=True)
class Slot:
    """A place in the parameter block. Each has 8 bytes."""

    position: int
    dtype: str


# A plain number is a literal in the kernel's code.
Scalar: TypeAlias = float | Parameter | Slot | Extent
ParameterBlock: TypeAlias = tuple[float | int, ...]


def unless_zero(number: float | int) -> Scalar:
    """Templates leave out the work for a zero, so that stays a literal."""
    return Parameter(number) if number else number


def extract(settings: Any) -> tuple[Any, ParameterBlock]:
    """Gives nested tuples and dataclasses with a slot for each parameter, and the slots' values."""
    block: list[float | int] = []

    def slot(parameter: Parameter) -> Slot:
        block.append(parameter.value)
        return Slot(len(block) - 1, parameter.dtype)

    return replaced(settings, Parameter, slot), tuple(block)


def at_typical(settings: Any) -> Any:
    """With each extent at its typical size, for which knobs are chosen."""
    return replaced(settings, Extent, typical)


def replaced(node: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Within nested tuples and dataclasses. Whatever holds nothing of that kind stays itself."""
    if isinstance(node, kind):
        return change(node)
    if isinstance(node, tuple):
        items = tuple(replaced(item, kind, change) for item in node)
        return node if all(map(operator.is_, items, node)) else items
    if is_dataclass(node) and not isinstance(node, type | Extent):
        old = {name: getattr(node, name) for name in node.__dataclass_fields__}
        new = {name: replaced(value, kind, change) for name, value in old.items()}
        return node if all(map(operator.is_, new.values(), old.values())) else replace(node, **new)
    return node
