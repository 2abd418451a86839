"""A kernel together with what it is called on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ..ir.extents import Size
from ..ir.graph import Expr, Var, array_of, is_constant
from ..ir.tensor import Tensor
from ..schedules.kernel import Kernel
from ..schedules.parameters import ParameterBlock, extract
from ..schedules.space import Pick


@dataclass(frozen=True, eq=False)
class Launch:
    """An operand is a parameter of the fused function, a constant, or another launch's result."""

    key: Hashable  # Launches with equal keys share their code.
    build: Callable[[], Kernel]
    operands: "tuple[Var | np.ndarray | Launch, ...]"
    results: tuple[Tensor, ...]
    operations: Size = 0  # multiplications and additions of a product
    pick: Pick | None = None  # if its template has knobs
    template: Callable[..., Kernel] | None = None
    settings: tuple[Any, ...] = ()  # the template's arguments
    # Its first setting has an epilogue, whose `pitches` it heeds.
    takes_pitch: bool = False
    work: object = None  # what the back end was asked for, if a reader may absorb it
    # Given an operand's position and the launch that writes it: one that does both, if faster.
    absorb: "Callable[[int, Launch], Launch | None] | None" = None
    parameters: ParameterBlock = ()  # the values of the slots in its settings

    def variables(self) -> list[Var]:
        """The parameters of the fused function that it reads, as often as it reads them."""
        inner = (x.variables() if isinstance(x, Launch) else [x] for x in self.operands)
        return [x for operands in inner for x in operands if not isinstance(x, np.ndarray)]

    @property
    def pitches(self) -> tuple[int, ...]:
        return tuple(self.settings[0].epilogue.pitches) if self.takes_pitch else (0,)

    def with_pitches(self, pitches: tuple[int, ...]) -> "Launch":
        """It then has a result for each."""
        if pitches == self.pitches:
            return self
        assert self.template is not None
        spec, *rest = self.settings
        settings = replace(spec, epilogue=replace(spec.epilogue, pitches=pitches)), *rest
        changed = launch(self.template, settings, list(self.operands), *self.results)
        results = self.results[:1] * len(pitches)
        return replace(
            self, key=changed.key, build=changed.build, settings=settings, results=results
        )


Argument: TypeAlias = Var | np.ndarray | Launch


def as_argument(value: Expr) -> Argument:
    return array_of(value) if is_constant(value) else value


def launch(
    template: Callable[..., Kernel],
    settings: tuple[Hashable, ...],
    operands: list[Argument],
    *results: Tensor,
    operations: Size = 0,
    pick: Pick | None = None,
    takes_pitch: bool = False,
) -> Launch:
    """Each `Parameter` in the settings goes to the call's block, and stays out of the key."""
    settings, parameters = extract(settings)

    def build() -> Kernel:
        return template(*settings)

    return Launch(
        (template, settings),
        build,
        tuple(operands),
        results,
        operations,
        pick,
        template,
        settings,
        takes_pitch,
        parameters=parameters,
    )
