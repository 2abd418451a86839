"""From statistics to the range that int8 covers, and from a range to its scale."""

import os
import numpy as np

from .plan import Range
from .statistics import TensorStatistics

_STEPS = 255
_SMALLEST_SCALE = 1e-30  # Its inverse is still finite in float32.
_FRACTIONS = np.geomspace(1, 1 / 32, 81)


def scale_and_zero_point(low: float, high: float) -> tuple[float, int]:
    """Zero is always exact, since padding relies on it."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = float(np.float32(max((high - low) / _STEPS, _SMALLEST_SCALE)))
    return scale, min(round(-low / scale), _STEPS)


def choose_range(seen: TensorStatistics) -> Range:
    """The range with the least squared error, from rounding and clipping together."""
    values, counts = seen.histogram()
    low, high = full = min(seen.low, 0.0), max(seen.high, 0.0)
    if os.environ.get("MM"):
        return full
    rounded = counts[np.abs(values) > 1e-38].sum()  # Zeros are exact.

    def best(lows: np.ndarray, highs: np.ndarray) -> Range:
        lows, highs = np.broadcast_arrays(lows, highs)
        clipping = (values - values.clip(lows[:, None], highs[:, None])) ** 2 @ counts
        at = np.argmin(
            clipping * float(os.environ.get("CW", 1))
            + rounded * ((highs - lows) / _STEPS) ** 2 / 12
        )
        return float(lows[at]), float(highs[at])

    for _ in range(2):
        low, high = best(np.array(low), full[1] * _FRACTIONS)
        low, high = best(full[0] * _FRACTIONS, np.array(high))
    return low, high
