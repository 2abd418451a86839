"""Estimates from the statistics how much int8 disturbs a product's result.

Channels are taken to be independent, and rounding errors to be uniform. That is good to a few dB,
which tells a layer that int8 ruins from one that it does not.
"""

from collections.abc import Mapping

import numpy as np

from ..ir.graph import Graph, Var
from ..ir.weights import bias_of, weight_values
from .layers import Layers
from .options import Quantization
from .plan import Plan, Range, TensorPlan
from .ranges import STEPS, choose_range
from .statistics import LOUDNESS_BINS, TensorStatistics
from .weights import groups_of, weight_rows

MOST_NOISE = 0.01  # that a single layer may have in int8: 20 dB
_MOST_FILTERS = 64  # that stand for all of a layer's
_WEIGHT_STEPS = 127
_UNEVEN = 10**-2.5  # 25 dB
_UNEVEN_IMAGE = 0.2  # 7 dB, as in a spectrogram. The quiet parts of a photo matter less.
_TINY = 1e-300


def is_uneven(
    layers: Layers, product: Var, seen: TensorStatistics | None, options: Quantization
) -> bool:
    """Whether one scale would lose the quiet parts of a signal.

    They count as much as the loud ones here, as they do after a normalization.
    """
    if seen is None or seen.loudness is None:
        return False
    is_signal = layers.runs_along_time(product)
    if not is_signal and layers.graph.op(product) == "matmul":
        return False
    limit = _UNEVEN if is_signal else _UNEVEN_IMAGE
    low, high = choose_range(seen, options)
    rounding = seen.nonzero_share() * ((high - low) / STEPS) ** 2 / 12
    counts, powers = seen.loudness[1:], 1.5 * 2.0 ** (np.arange(1, LOUDNESS_BINS) - 127)
    return bool((counts * np.minimum(rounding / powers, 1)).sum() > limit * counts.sum())


def scales_rows(
    layers: Layers, product: Var, seen: TensorStatistics | None, options: Quantization
) -> bool:
    """Whether a product's operand gets its scales at run time."""
    return (
        options.row_scales
        and layers.can_scale_rows(product)
        and (layers.has_token_rows(product) or is_uneven(layers, product, seen, options))
    )


class ProductNoise:
    """`overall` gives the power of the noise over that of the result."""

    def __init__(
        self, graph: Graph, product: Var, seen: TensorStatistics, by_row: bool, per_channel: bool
    ) -> None:
        assert seen.channels is not None and seen.squares is not None
        rows = weight_rows(weight_values(graph, graph.operands(product)[1]))
        groups, (filters, self._taps, width) = groups_of(graph.values[product]), rows.shape
        chosen = np.arange(0, filters, 1 if groups > 1 else -(-filters // _MOST_FILTERS))
        # For each chosen filter, the input channels that it reads.
        self._reads = chosen[:, None] // (filters // groups) * width + np.arange(width)
        rows = rows[chosen].astype("float64")
        self._peaks, self._powers = np.abs(rows).max(1), np.square(rows).sum(1)
        self._by_row, self._per_channel = by_row, per_channel
        positions = seen.counts.sum() / len(seen.squares)
        self._squares = seen.squares / positions
        means = seen.channels[2] / positions
        self._variances = (self._squares - np.square(means)).clip(0)
        offsets = (rows.sum(1) * means[self._reads]).sum(1) + bias_of(graph, product)[chosen]
        self._inexact = seen.nonzero_share()  # Zeros are not rounded.
        self._signal = (self._powers * self._variances[self._reads]).sum() + offsets @ offsets

    @staticmethod
    def can_tell(seen: TensorStatistics | None) -> bool:
        return bool(
            seen and seen.is_finite and seen.squares is not None and np.isfinite(seen.squares).all()
        )

    def weight_peaks(self) -> np.ndarray:
        """The largest weight on each input channel, as a share of its filter's largest."""
        peaks = np.zeros(len(self._squares))
        np.maximum.at(peaks, self._reads, self._peaks / (self._peaks.max(1, keepdims=True) + _TINY))
        return peaks

    def overall(self, covered: Range, gains: np.ndarray) -> float:
        if not self._signal:  # The result was all zeros, so there is nothing to go by.
            return 0.0
        lost = np.minimum(self._rounding(covered, gains) / np.square(gains), self._squares)
        own = gains[self._reads]
        steps = (self._peaks / own).max(1 if self._per_channel else None, keepdims=True)
        errors = np.minimum(self._taps * np.square(steps / _WEIGHT_STEPS * own) / 12, self._powers)
        noise = self._powers * lost[self._reads] + errors * self._variances[self._reads]
        return float(noise.sum() / self._signal)

    def _rounding(self, covered: Range, gains: np.ndarray) -> float:
        """The power of one element's rounding error, after its gain."""
        extent = covered[1] - covered[0]
        if self._by_row:  # A row reaches about three deviations, or as far as its loudest channel.
            powers = self._variances * np.square(gains)
            extent = 2 * np.sqrt(9 * powers.mean() + powers.max())
        return float(self._inexact * (extent / STEPS) ** 2 / 12)


def planned_noise(
    layers: Layers,
    product: Var,
    seen: TensorStatistics | None,
    tensors: Mapping[str, TensorPlan],
    by_row: bool,
    weights: str,
) -> float:
    """With the range and the gains that a plan has for its operand. 0 if that is not known."""
    entry = tensors.get(layers.graph.operands(product)[0].name)
    if seen is None or entry is None or not ProductNoise.can_tell(seen):
        return 0.0
    noise = ProductNoise(layers.graph, product, seen, by_row, weights == "per-channel")
    return noise.overall(entry.range, np.array(entry.gains or np.ones_like(seen.squares)))


def noisiest(layers: Layers, plan: Plan, statistics: Mapping[str, TensorStatistics]) -> list[str]:
    """The plan's int8 products that have an estimate, worst first."""
    noise = {}
    for name, entry in plan.layers.items():
        if entry.precision == "int8" and (product := layers[name].product) is not None:
            seen = statistics.get(layers.graph.operands(product)[0].name)
            noise[name] = planned_noise(
                layers, product, seen, plan.tensors, entry.row_scales, plan.weights
            )
    return sorted(filter(noise.get, noise), key=noise.__getitem__, reverse=True)
