"""The geometry of a sliding window, over any number of spatial axes."""

import math
from dataclasses import dataclass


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

    def overhangs(self, axis: int, source_extent: int, output_extent: int) -> bool:
        """Whether any tap falls in the padding along this axis."""
        last = (output_extent - 1) * self.strides[axis] + (self.size[axis] - 1) * self.dilations[
            axis
        ]
        return self.before[axis] > 0 or last - self.before[axis] >= source_extent
