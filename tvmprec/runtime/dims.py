"""The range of an axis, and the limits on shapes."""

import math
import operator
from dataclasses import dataclass

from ..support.errors import Error

MOST_VARIANTS = 32  # sets of shapes in one library
MAX_LENGTH = 2048  # the default bound of a length or trip count that the graph leaves open


@dataclass(frozen=True)
class Dim:
    """An axis of any size from `low` to `high`. Kernels are fitted to the `typical` one.

    That defaults to the samples' median, or else to the geometric mean of the ends.
    """

    low: int
    high: int
    typical: int | None = None

    def __post_init__(self) -> None:
        try:
            for name in ("low", "high", *["typical"] * (self.typical is not None)):
                object.__setattr__(self, name, operator.index(getattr(self, name)))
        except TypeError:
            raise Error(f"{self!r} is not of whole numbers. Write it as Dim(1, 512).") from None
        if self.low < 0:
            raise Error(f"The range {self} starts below 0. Give sizes from 0 upwards.")
        if self.low > self.high:
            raise Error(f"The range {self} has its ends reversed. Give the smaller one first.")
        if self.typical is not None and not self.low <= self.typical <= self.high:
            raise Error(f"The typical size {self.typical} is outside {self}. Give one within it.")

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


def usual(axis: int | Dim) -> int:
    if not isinstance(axis, Dim):
        return axis
    if axis.typical is not None:
        return axis.typical
    return min(axis.high, round(math.sqrt(max(axis.low, 1) * axis.high)))


def ends(axis: int | Dim) -> tuple[int, int]:
    return (axis.low, axis.high) if isinstance(axis, Dim) else (axis, axis)
