"""Floats that follow from one size, as in `floor(height * 1.5)`.

They are computed for each value that the size can have, so they round exactly as a run would.
"""

from dataclasses import dataclass

import numpy as np

from ..ir.extents import Size, bounds

_MOST_VALUES, _MOST_DIVISOR, _GLANCE = 1 << 22, 1024, 256


@dataclass(frozen=True, eq=False)
class Tabulated:
    size: Size
    values: np.ndarray  # from its lower bound to its upper one

    @staticmethod
    def of(size: Size, dtype: str) -> "Tabulated | None":
        low, high = bounds(size)
        if high - low > _MOST_VALUES or max(high, -low) > 2**31:
            return None
        return Tabulated(size, np.arange(low, high + 1).astype(dtype))

    def truncated(self) -> Size | None:
        """As `(a * size + b) // c`, if that gives every value."""
        if not (np.abs(self.values) < 2**40).all():
            return None
        low, high = bounds(self.size)
        x, y = np.arange(low, high + 1), self.values.astype("int64")
        slope = (float(self.values[-1]) - float(self.values[0])) / (high - low or 1)
        for c in range(1, _MOST_DIVISOR + 1):
            a = round(slope * c)
            if all(np.ptp(y[::n] * c - a * x[::n]) < c for n in (len(x) // _GLANCE + 1, 1)):
                offsets = y * c - a * x
                b = min(max(0, int(offsets.max())), int(offsets.min()) + c - 1)
                return (a * self.size + b) // c
        return None
