"""What the plan records of each tensor, to win back accuracy in int8."""

from collections.abc import Container, Mapping

from ..ir.graph import Expr
from ..ir.weights import bias_of
from .equalization import Equalizer
from .layers import Layers
from .magnifiers import find_normalized
from .noise import is_uneven
from .options import Quantization
from .plan import TensorPlan, shortened
from .ranges import choose_range
from .statistics import TensorStatistics


def plan_tensors(
    layers: Layers, statistics: Mapping[str, TensorStatistics], options: Quantization
) -> dict[str, TensorPlan]:
    tensors, normalized = {}, find_normalized(layers.graph)
    for tensor in layers.observed():
        seen = statistics.get(tensor.name)
        if seen is None or seen.low > seen.high or tensor in layers.grids:
            continue
        corrects = options.bias_correction and not _must_keep_zeros(
            layers, tensor, seen, normalized
        )
        means = _means(layers, tensor, seen, options) if corrects else None
        tensors[tensor.name] = TensorPlan(choose_range(seen, options), None, means)
    if options.equalization:
        Equalizer(layers, statistics, options).equalize(tensors)
    return tensors


def _means(
    layers: Layers, tensor: Expr, seen: TensorStatistics, options: Quantization
) -> list[float] | None:
    """The values at which a product's result is made exact."""
    if seen.channels is None or not seen.is_finite:
        return None
    if any(is_uneven(layers, var, seen, options) for var in layers.products_of(tensor)):
        # Quiet parts suffer most from an error. If some are zeros, those are exact already.
        assert seen.loudness is not None and seen.quiet is not None
        is_usable = not seen.loudness[0] and seen.quiet[-1] > 0
        return shortened(seen.quiet[:-1] / seen.quiet[-1]) if is_usable else None
    sums = seen.channels[2]
    return shortened(sums * len(sums) / seen.counts.sum())


def _must_keep_zeros(
    layers: Layers, tensor: Expr, seen: TensorStatistics, normalized: Container[Expr]
) -> bool:
    """With no bias, a position of zeros gives exact zeros, which a correction would spoil."""
    is_silent = seen.loudness is not None and seen.loudness[0] > 0
    return any(
        (is_silent or product in normalized) and not bias_of(layers.graph, product).any()
        for product in layers.products_of(tensor)
    )
