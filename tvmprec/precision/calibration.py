"""Streams samples through the float32 model, and keeps statistics rather than activations."""

from collections.abc import Container, Iterable, Iterator

import numpy as np

from ..data import Sample
from ..errors import Error
from ..pipeline import Simplified
from .statistics import Statistics, TensorStatistics


def check_needs_no_data(precisions: Container[str]) -> None:
    if "int8" in precisions:
        raise Error(
            "int8 needs calibration data. Pass a hundred or so typical samples as "
            "calibration=... or --calibration DATA, or choose bf16."
        )


def without_nan(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Infinities pass, since a mask may hold them."""
    for number, sample in enumerate(samples):
        for name, array in sample.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise Error(f"Sample {number} has NaN in {name!r}. Remove or repair that sample.")
        yield sample


def collect_statistics(model: Simplified, samples: Iterable[Sample]) -> Statistics:
    axes = {tensor.name: model.layers.channel_axis(tensor) for tensor in model.layers.observed()}
    tensors, count = {name: TensorStatistics() for name in axes}, 0
    if not axes:
        return Statistics(model.digest, sum(1 for _ in samples), tensors)
    with model.progress.step("Calibrating"), model.on_host(exposed=list(axes)) as probe:
        for sample in model.progress.track(samples, "Running samples"):
            count += 1
            for name, values in probe.run(sample).items():
                tensors[name].add(values, axes[name])
    return Statistics(model.digest, count, tensors)
