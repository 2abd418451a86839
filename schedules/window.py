"""The geometry of a sliding window, over any number of spatial axes."""

import math
from dataclasses import dataclass

from ..ir.extents import Size, most


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    # Padding before each axis. The padding after it follows from the output's shape.
    before: tuple[int, ...] = ()

    def __str__(self) -> str:
        parts = {"size": self.size, "stride": self.strides, "dilation": self.dilations}
        parts["pad"] = self.before
        return " ".join(f"{name} {'x'.join(map(str, part))}" for name, part in parts.items())

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    def overhang(self, axis: int, source_extent: Size, output_extent: Size) -> int:
        """How far the last tap may lie past the source's end along this axis."""
        reach = (self.size[axis] - 1) * self.dilations[axis] - self.before[axis]
        return max(0, most((output_extent - 1) * self.strides[axis] + reach + 1 - source_extent))

    def overhangs(self, axis: int, source_extent: Size, output_extent: Size) -> bool:
        """Whether any tap may fall in the padding along this axis."""
        return self.before[axis] > 0 or self.overhang(axis, source_extent, output_extent) > 0
