"""A kernel together with what it is called on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..passes.graph import Expr, Var, array_of, is_constant
from ..schedules.kernel import Kernel, Tensor


@dataclass(frozen=True, eq=False)
class Launch:
    """An operand is a parameter of the fused function, a constant, or another launch's result."""

    key: Hashable  # Launches with equal keys share their code.
    build: Callable[[], Kernel]
    operands: "tuple[Var | np.ndarray | Launch, ...]"
    results: tuple[Tensor, ...]
    operations: int = 0  # multiplications and additions of a product


Operand: TypeAlias = Var | np.ndarray | Launch


def as_operand(value: Expr) -> Operand:
    return array_of(value) if is_constant(value) else value


def launch(
    template: Callable[..., Kernel],
    settings: tuple[Hashable, ...],
    operands: list[Operand],
    *results: Tensor,
    operations: int = 0,
) -> Launch:
    return Launch(
        (template, settings), lambda: template(*settings), tuple(operands), results, operations
    )
