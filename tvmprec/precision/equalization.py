"""Chooses gains that amplify a tensor's weak channels, which its readers' weights then undo."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..ir.graph import Expr, Var, shape_of
from .channels import Classes, channel_classes, selections
from .layers import Layers
from .noise import ProductNoise, scales_rows
from .options import Quantization
from .plan import Range, TensorPlan, shortened
from .statistics import TensorStatistics

# A weak channel gets this power of the gain that would fill the range. Depthwise weights absorb
# any gain, so there the rest is only headroom. Other weights lose what the activations win.
_DEPTHWISE_STRENGTH, _TOKEN_STRENGTH, _WINDOW_STRENGTH = 0.8, 0.5, 0.25
_MOST_GAIN = 64

# Other gains are sought for a product that is noisier than 25 dB, and must win 3 dB. For a cleaner
# one they would cost more than they win, since amplified channels clip more often on unseen data.
_NOISY, _WORTH_IT = 10**-2.5, 0.5
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_STRONG_CHANNEL = 0.9  # a quantile
_HEADROOM = 2  # Unseen data exceeds a single channel's extremes more often than the tensor's.


class Equalizer:
    def __init__(
        self, layers: Layers, statistics: Mapping[str, TensorStatistics], options: Quantization
    ) -> None:
        self._layers, self._statistics, self._options = layers, statistics, options
        self._selections = selections(layers)

    def equalize(self, tensors: dict[str, TensorPlan]) -> None:
        done: set[Expr] = set()
        for tensor in self._layers.observed():
            if tensor in done or not self._has_channels(tensor, tensors):
                continue
            classes = channel_classes(self._layers, tensor, self._selections)
            if classes and len(classes) == 1 and self._layers.graph.op(tensor) != "reshape":
                tensors[tensor.name] = self._by_rule(tensor, tensors[tensor.name])
            if self._is_by_row(tensor):  # No selection before it is in int8.
                classes = channel_classes(self._layers, tensor, ())
            if classes:
                done.update(classes)
                tensors |= self._by_noise(classes, tensors)

    def _has_channels(self, tensor: Expr, tensors: Mapping[str, TensorPlan]) -> bool:
        seen = self._statistics.get(tensor.name)
        return tensor.name in tensors and bool(
            seen and seen.is_finite and seen.channels is not None
        )

    def _is_by_row(self, tensor: Expr) -> bool:
        layers, seen = self._layers, self._statistics.get(tensor.name)
        return all(scales_rows(layers, x, seen, self._options) for x in layers.products_of(tensor))

    def _is_tokens(self, tensor: Expr) -> bool:
        return all(map(self._layers.has_token_rows, self._layers.products_of(tensor)))

    def _extremes(self, tensor: Expr) -> np.ndarray:
        channels = self._statistics[tensor.name].channels
        assert channels is not None
        return channels[:2]

    def _used(self, tensor: Expr, covered: Range) -> np.ndarray:
        """How much of the range each channel needs."""
        lows, highs = self._extremes(tensor)
        if self._is_by_row(tensor):
            return (highs - lows) / max((highs - lows).max(), 1e-30)
        return np.maximum(lows / min(covered[0], -1e-30), highs / max(covered[1], 1e-30))

    def _with_gains(self, tensor: Expr, entry: TensorPlan, gains: np.ndarray) -> TensorPlan:
        listed, covered = shortened(gains), entry.range
        if self._is_by_row(tensor):  # A reader with a static range sees the gains too.
            lows, highs = self._extremes(tensor)
            covered = float((lows * listed).min()), float((highs * listed).max())
        return replace(entry, range=covered, gains=listed)

    def _by_rule(self, tensor: Expr, entry: TensorPlan) -> TensorPlan:
        """Where gains nearly always help."""
        products = self._layers.products_of(tensor)
        if self._options.weights == "per-channel" and all(map(self._is_depthwise, products)):
            strength = _DEPTHWISE_STRENGTH
        elif self._is_tokens(tensor):
            strength = _TOKEN_STRENGTH
        elif self._is_by_row(tensor):
            strength = _WINDOW_STRENGTH
        else:
            return entry
        used = self._used(tensor, entry.range).clip(1 / _MOST_GAIN, 1)
        return self._with_gains(tensor, entry, used**-strength)

    def _is_depthwise(self, product: Var) -> bool:
        weights = shape_of(self._layers.graph.operands(product)[1])
        return len(weights) > 2 and weights[1] == 1

    def _by_noise(
        self, classes: Classes, tensors: Mapping[str, TensorPlan]
    ) -> dict[str, TensorPlan]:
        """Tries gains that share the differences out between activations and weights."""
        layers = self._layers
        read = [x for x in classes if layers.products_of(x)]
        if not all(
            x.name in tensors and ProductNoise.can_tell(self._statistics.get(x.name)) for x in read
        ):
            return {}
        ranges = np.array([tensors[x.name].range for x in classes if x.name in tensors])
        covered = float(ranges.min()), float(ranges.max())
        per_channel = self._options.weights == "per-channel"
        noises = [
            (
                x,
                ProductNoise(
                    layers.graph, var, self._statistics[x.name], self._is_by_row(x), per_channel
                ),
            )
            for x in read
            for var in layers.products_of(x)
        ]
        present = [
            noise.overall(covered, np.array(tensors[x.name].gains or np.ones(len(classes[x]))))
            for x, noise in noises
        ]
        if max(present) < _NOISY:
            return {}
        used, weights = np.zeros((2, sum(map(len, classes.values()))))
        for x, noise in noises:
            np.maximum.at(used, classes[x], self._used(x, covered))
            np.maximum.at(weights, classes[x], noise.weight_peaks())

        def total(gains: np.ndarray) -> float:
            return sum(noise.overall(covered, gains[classes[x]]) for x, noise in noises)

        best = min(_candidates(used, weights), key=total, default=None)
        if best is None or total(best) > _WORTH_IT * sum(present):
            return {}
        return {
            x.name: self._with_gains(x, replace(tensors[x.name], range=covered), best[classes[x]])
            for x in read
        }


def _candidates(used: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Gains under which no channel passes the range, with the mildest first.

    A channel that was quiet in the samples may only have had nothing to detect. It is known to be
    weak only if its weights are large: were it to fire, it would outweigh the other channels.
    """
    live = (used > 0) & (weights > 0)
    if not live.any():
        return []
    contribution = np.quantile((used * weights)[live], _STRONG_CHANNEL)
    needed = np.maximum(used, contribution / weights.clip(contribution))
    return [np.minimum(needed * _HEADROOM, 1) ** -strength for strength in _STRENGTHS]
