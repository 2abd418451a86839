"""What `adapt` gives. Every rank gets a copy, so this imports no TVM."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Adaptation:
    output: Path
    samples: int
    workers: int
    changed: list[str] = field(repr=False)  # the initializers that have new values
    losses: list[float] = field(repr=False)  # of each step's batch, before its update
    resumed: int  # the steps that a checkpoint held
