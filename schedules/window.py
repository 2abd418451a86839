"""The geometry of a sliding window, over any number of spatial axes."""

import math
from dataclasses import dataclass, replace

from ..ir.extents import Shape, Size, most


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

    def within(self, source: Shape) -> "Window":
        """Without the taps that even the first window has past the source's end."""
        parts = zip(self.size, source, self.before, self.dilations, strict=True)
        size = (min(n, max(most(x) + before - 1, 0) // gap + 1) for n, x, before, gap in parts)
        return replace(self, size=tuple(size))

    def overhang(self, axis: int, source_extent: Size, output_extent: Size) -> int:
        """How far the last tap may lie past the source's end along this axis."""
        reach = (self.size[axis] - 1) * self.dilations[axis] - self.before[axis]
        return max(0, most((output_extent - 1) * self.strides[axis] + reach + 1 - source_extent))

    def overhangs(self, axis: int, source_extent: Size, output_extent: Size) -> bool:
        """Whether any tap may fall in the padding along this axis."""
        return self.before[axis] > 0 or self.overhang(axis, source_extent, output_extent) > 0
