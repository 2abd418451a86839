"""The program: kernel calls on buffers, as plain data. It is all that the exporter reads."""

from dataclasses import dataclass, field

import numpy as np

from ..schedules.kernel import Stage
from ..schedules.parameters import ParameterBlock


@dataclass(frozen=True, eq=False)
class Buffer:
    """A constant if it has data, else a block of the arena, or a part of such a block."""

    nbytes: int
    data: np.ndarray | None = None
    part_of: "tuple[Buffer, int] | None" = None  # with its offset there

    def place(self) -> "tuple[Buffer, int]":
        """The block that holds it, and its offset there."""
        if self.part_of is None:
            return self, 0
        block, offset = self.part_of[0].place()
        return block, offset + self.part_of[1]


# A buffer that holds one bool, and the value that it must have.
Guard = tuple[Buffer, bool]


@dataclass(frozen=True)
class Call:
    stage: str
    arguments: tuple[Buffer, ...]
    layer: str | None
    label: str
    operations: int
    guards: tuple[Guard, ...] = ()  # It is skipped unless all of them hold.
    schedule: str | None = None  # where its knobs came from
    parameters: ParameterBlock = ()


@dataclass(frozen=True)
class Peak:
    """A stage with no arguments, which does nothing but multiply and add."""

    stage: str
    operations: int


@dataclass
class Routine:
    """What runs for one set of input shapes."""

    inputs: list[Buffer]
    outputs: list[Buffer] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # The positions of the outputs whose shape is only a bound. Their real shapes end `outputs`.
    bounded: list[int] = field(default_factory=list)


@dataclass
class Program:
    """Its routines share their code, their constants and one arena."""

    routines: list[Routine] = field(default_factory=list)
    stages: dict[str, Stage] = field(default_factory=dict)
    peaks: dict[str, Peak] = field(default_factory=dict)  # for each layer that multiplies

    def pointer_counts(self) -> dict[str, int]:
        """How many buffers each stage takes."""
        calls = (call for routine in self.routines for call in routine.calls)
        return dict.fromkeys(self.stages, 0) | {call.stage: len(call.arguments) for call in calls}
