"""Streams samples through the float32 model, and keeps statistics rather than activations."""

from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from ..data import Sample
from ..errors import Error
from ..pipeline import Simplified
from ..runtime.loader import Model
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
    """Samples of all shapes add to the same statistics."""
    variants = {tuple(x.shape for x in each.inputs): each for each in model.variants}
    axes = {
        shapes: {x.name: each.layers.channel_axis(x) for x in each.layers.observed()}
        for shapes, each in variants.items()
    }
    tensors = {name: TensorStatistics() for observed in axes.values() for name in observed}
    names, count = [x.name for x in model.inputs], 0
    probes: dict[object, Model] = {}
    with model.progress.step("Calibrating"), ExitStack() as stack:
        for sample in model.progress.track(samples, "Running samples"):
            count, shapes = count + 1, tuple(sample[name].shape for name in names)
            if not axes[shapes]:
                continue
            if shapes not in probes:
                alone = replace(variants[shapes], others=[])
                probes[shapes] = stack.enter_context(alone.on_host(exposed=list(axes[shapes])))
            for name, values in probes[shapes].run(sample).items():
                tensors[name].add(values, axes[shapes][name])
    return Statistics(model.digest, count, tensors)
