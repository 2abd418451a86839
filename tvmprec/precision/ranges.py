"""From statistics to the range that int8 covers, and from a range to its scale."""

import numpy as np

from .options import Quantization
from .plan import Range
from .statistics import TensorStatistics

STEPS = 255
SMALLEST_SCALE = 1e-30  # Its inverse is still finite in float32.
_FRACTIONS = np.geomspace(1, 1 / 32, 81)
_ZERO = 1e-38
_ENTROPY_BINS = 2048
# Rounding errors cancel in the next layer's sums. Clipping errors add up, and fall on the rare
# strong responses that a detector lives on.
_CAUTIOUS_CLIPPING_WEIGHT = 16


def scale_and_zero_point(low: float, high: float) -> tuple[float, int]:
    """Zero is always exact, since padding relies on it."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = float(np.float32(max((high - low) / STEPS, SMALLEST_SCALE)))
    return scale, min(round(-low / scale), STEPS)


def choose_range(seen: TensorStatistics, options: Quantization) -> Range:
    low, high = min(seen.low, 0.0), max(seen.high, 0.0)
    if high - low > _ZERO and options.ranges != "minmax":
        method = {"entropy": _entropy, "percentile": _percentile}
        low, high = method.get(options.ranges, _least_squares)(seen, low, high, options)
    if options.activations == "int8" or (options.activations == "auto" and low < 0):
        reach = max(-low, high)
        low, high = -reach * 128 / 127, reach
    return float(f"{low:.7g}"), float(f"{high:.7g}")


def cumulative(seen: TensorStatistics, at: np.ndarray, with_zeros: bool = True) -> np.ndarray:
    """How many values lie below each point."""
    lower, upper, counts = seen.histogram()
    counts = counts if with_zeros else counts * (np.maximum(-lower, upper) > _ZERO)
    after = np.cumsum(counts)
    return np.interp(at, np.ravel([lower, upper], "F"), np.ravel([after - counts, after], "F"))


def _percentile(seen: TensorStatistics, low: float, high: float, options: Quantization) -> Range:
    lower, upper, counts = seen.histogram()
    after = np.cumsum(counts)
    tail = after[-1] * (1 - options.percentile / 100)
    first, last = np.searchsorted(after, tail, "right"), np.searchsorted(after, after[-1] - tail)
    return min(float(lower[first]), 0.0), max(float(upper[last]), 0.0)


def _least_squares(seen: TensorStatistics, low: float, high: float, options: Quantization) -> Range:
    """The least error from rounding and clipping together, one end at a time."""
    lower, upper, counts = seen.histogram()
    values, full = (lower + upper) / 2, (low, high)
    rounded = counts[np.abs(values) > _ZERO].sum()  # Zeros are exact.
    weight = _CAUTIOUS_CLIPPING_WEIGHT if options.ranges == "cautious" else 1

    def best(lows: np.ndarray, highs: np.ndarray) -> Range:
        lows, highs = np.broadcast_arrays(lows, highs)
        clipping = ((values - values.clip(lows[:, None], highs[:, None])) ** 2 * counts).sum(1)
        at = np.argmin(weight * clipping + rounded * ((highs - lows) / STEPS) ** 2 / 12)
        return float(lows[at]), float(highs[at])

    for _round in range(2):
        low, high = best(np.array(low), full[1] * _FRACTIONS)
        if not full[0]:  # As after ReLU: there is no lower end to choose.
            break
        low, high = best(full[0] * _FRACTIONS, np.array(high))
    return low, high


def _entropy(seen: TensorStatistics, low: float, high: float, _: Quantization) -> Range:
    """The threshold on magnitudes whose quantized distribution diverges least from the true one."""
    edges = np.linspace(0, max(-low, high), _ENTROPY_BINS + 1)
    counts = np.diff(cumulative(seen, edges, False) - cumulative(seen, -edges, False))
    levels = STEPS // 2 if low < 0 < high else STEPS

    def divergence(kept: int) -> float:
        true = counts[:kept].copy()
        true[-1] += counts[kept:].sum()
        used, level = true > 0, np.arange(kept) * levels // kept
        spread = np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, used), 1)
        p, q = true[used] / true.sum(), spread[level][used] / counts.sum()
        return float((p * np.log(p / np.maximum(q, 1e-12))).sum())

    reach = float(edges[min(range(_ENTROPY_BINS, levels, -16), key=divergence)])
    return max(low, -reach), min(high, reach)
