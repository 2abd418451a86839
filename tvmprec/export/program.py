"""The program: kernel calls on buffers, as plain data. It is all that the exporter reads."""

from dataclasses import dataclass, field

import numpy as np

from ..schedules.kernel import Stage


@dataclass(frozen=True, eq=False)
class Buffer:
    """A constant if it has data, else a block of the arena."""

    nbytes: int
    data: np.ndarray | None = None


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


@dataclass(frozen=True)
class Peak:
    """A stage with no arguments, which does nothing but multiply and add."""

    stage: str
    operations: int


@dataclass
class Program:
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    stages: dict[str, Stage] = field(default_factory=dict)
    peaks: dict[str, Peak] = field(default_factory=dict)  # for each layer that multiplies
