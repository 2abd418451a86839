"""What the plan records of each tensor, to win back accuracy in int8."""

from collections.abc import Mapping

import numpy as np

from ..ir import kinds
from ..ir.graph import Var, shape_of
from .layers import Layers
from .options import Quantization
from .plan import Range, TensorPlan
from .ranges import choose_range
from .statistics import TensorStatistics

# A weak channel gets this power of the gain that would fill the range. Depthwise weights absorb
# any gain, so there the rest is only headroom. Other weights lose what the activations win.
_DEPTHWISE_STRENGTH, _TOKEN_STRENGTH = 0.8, 0.5
_WEAKEST_CHANNEL = 1 / 64


def plan_tensors(
    layers: Layers, statistics: Mapping[str, TensorStatistics], options: Quantization
) -> dict[str, TensorPlan]:
    tensors = {}
    for tensor in layers.observed():
        seen = statistics.get(tensor.name)
        if seen is None or seen.low > seen.high or tensor in layers.grids:
            continue
        covered, gains, means = choose_range(seen, options), None, None
        if seen.channels is not None and seen.is_finite:
            lows, highs, sums = seen.channels
            centres = sums * len(sums) / seen.counts.sum()
            means = _short(centres) if options.bias_correction else None
            if options.equalization and layers.can_equalize(tensor):
                products = [
                    user
                    for user in layers.graph.users[tensor]
                    if kinds.has_weights(layers.graph, user)
                ]
                if options.weights == "per-channel" and all(
                    _is_depthwise(layers, var) for var in products
                ):
                    gains = _gains(_used(lows, highs, covered), _DEPTHWISE_STRENGTH)
                elif all(
                    layers.has_token_rows(layers[layers.graph.layer(var) or ""]) for var in products
                ):
                    spread = highs - lows
                    used = spread / max(spread.max(), 1e-30)
                    used = used if options.row_scales else _used(lows, highs, covered)
                    gains = _gains(used, _TOKEN_STRENGTH)
                    if options.row_scales:  # A reader with a static range sees the gains too.
                        covered = float((lows * gains).min()), float((highs * gains).max())
        tensors[tensor.name] = TensorPlan(covered, gains, means)
    return tensors


def _is_depthwise(layers: Layers, product: Var) -> bool:
    weights = shape_of(layers.graph.operands(product)[1])
    return len(weights) > 2 and weights[1] == 1


def _used(lows: np.ndarray, highs: np.ndarray, covered: Range) -> np.ndarray:
    """How much of the range each channel needs."""
    return np.maximum(lows / min(covered[0], -1e-30), highs / max(covered[1], 1e-30))


def _gains(used: np.ndarray, strength: float) -> list[float]:
    return _short(used.clip(_WEAKEST_CHANNEL, 1) ** -strength)


def _short(values: np.ndarray) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
