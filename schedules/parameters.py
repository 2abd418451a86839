"""Numbers that a kernel gets with each call, so that layers which differ only in them share it.

Lowering writes a `Parameter` into a spec. `extract` then moves its value to the call's parameter
block and leaves a `Slot`, which is all that a template, or the key of a kernel, ever sees.
"""

from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeAlias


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
Scalar: TypeAlias = float | Parameter | Slot
ParameterBlock: TypeAlias = tuple[float | int, ...]


def unless_zero(number: float | int) -> Scalar:
    """Templates leave out the work for a zero, so that stays a literal."""
    return Parameter(number) if number else number


def extract(settings: Any) -> tuple[Any, ParameterBlock]:
    """Gives nested tuples and dataclasses with a slot for each parameter, and the slots' values."""
    block: list[float | int] = []

    def visit(node: Any) -> Any:
        if isinstance(node, Parameter):
            block.append(node.value)
            return Slot(len(block) - 1, node.dtype)
        before = len(block)
        if isinstance(node, tuple):
            items = tuple(map(visit, node))
            return items if len(block) > before else node
        if is_dataclass(node) and not isinstance(node, type):
            fields = {name: visit(getattr(node, name)) for name in node.__dataclass_fields__}
            return replace(node, **fields) if len(block) > before else node
        return node

    return visit(settings), tuple(block)
