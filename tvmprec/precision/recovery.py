"""What the plan records of each tensor, to win back accuracy in int8."""

import os
from collections.abc import Mapping

import numpy as np

from .layers import Layers
from .options import Quantization
from .plan import Range, TensorPlan
from .ranges import choose_range
from .statistics import TensorStatistics

# A channel gets this power of the gain that would fill the range. The rest is headroom for
# unseen data, and spares the weights, which are divided by the gain.
_STRENGTH = float(os.environ.get("ST", 0.5))
_WEAKEST_CHANNEL = 1 / float(os.environ.get("WK", 64))


def plan_tensors(
    layers: Layers, statistics: Mapping[str, TensorStatistics], options: Quantization
) -> dict[str, TensorPlan]:
    tensors = {}
    for tensor in layers.observed():
        seen = statistics.get(tensor.name)
        if seen is None or seen.low > seen.high:
            continue
        covered, gains, means = choose_range(seen, options), None, None
        if seen.channels is not None and seen.is_finite:
            lows, highs, sums = seen.channels
            if options.bias_correction:
                means = _short(sums * len(sums) / seen.counts.sum())
            if (
                options.equalization
                and options.weights == "per-channel"
                and layers.can_equalize(tensor)
            ):
                gains = _short(_gains(lows, highs, covered))
        tensors[tensor.name] = TensorPlan(covered, gains, means)
    return tensors


def _gains(lows: np.ndarray, highs: np.ndarray, covered: Range) -> np.ndarray:
    """Weak channels are amplified, so that they use more of the 256 steps."""
    low, high = min(covered[0], -1e-30), max(covered[1], 1e-30)
    used = np.maximum(lows / low, highs / high).clip(_WEAKEST_CHANNEL, 1)
    return used**-_STRENGTH


def _short(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
