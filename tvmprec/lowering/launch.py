"""A kernel together with what it is called on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..passes.graph import Expr, Var, array_of, is_constant
from ..schedules.kernel import Kernel, Tensor
from ..schedules.space import Pick


@dataclass(frozen=True, eq=False)
class Launch:
    """An operand is a parameter of the fused function, a constant, or another launch's result."""

    key: Hashable  # Launches with equal keys share their code.
    build: Callable[[], Kernel]
    operands: "tuple[Var | np.ndarray | Launch, ...]"
    results: tuple[Tensor, ...]
    operations: int = 0  # multiplications and additions of a product
    pick: Pick | None = None  # if its template has knobs


Operand: TypeAlias = Var | np.ndarray | Launch


def as_operand(value: Expr) -> Operand:
    return array_of(value) if is_constant(value) else value


def launch(
    template: Callable[..., Kernel],
    settings: tuple[Hashable, ...],
    operands: list[Operand],
    *results: Tensor,
    operations: int = 0,
    pick: Pick | None = None,
) -> Launch:
    def build() -> Kernel:
        return template(*settings)

    return Launch((template, settings), build, tuple(operands), results, operations, pick)
