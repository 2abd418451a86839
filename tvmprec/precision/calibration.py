"""Streams samples through the float32 model, and keeps statistics rather than activations."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..data import Sample
from ..errors import Error
from ..passes.graph import Expr
from ..runtime.loader import Model
from .layers import Layers
from .statistics import TensorStatistics


def observed_tensors(layers: Layers) -> list[Expr]:
    """Every tensor that some plan could store in a lower precision."""
    return list(layers.readers)


def finite_samples(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Infinities pass, since a mask may hold them."""
    for number, sample in enumerate(samples):
        for name, array in sample.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise Error(f"Sample {number} has NaN in {name!r}. Remove or repair that sample.")
        yield sample


def collect_statistics(probe: Model, samples: Iterable[Sample]) -> dict[str, TensorStatistics]:
    statistics = {tensor.name: TensorStatistics() for tensor in probe.outputs}
    for sample in samples:
        for name, values in probe.run(sample).items():
            statistics[name].add(values)
    return statistics
