"""Streams samples through the float32 model, and keeps statistics rather than activations."""

import tempfile
import warnings
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.samples import Sample, shapes_text
from ..pipeline.building import build_library
from ..pipeline.model import LayeredModel
from ..precision.plan import Plan
from ..precision.statistics import Statistics, TensorStatistics
from ..schedules.targets import host_target
from ..support.errors import Error
from ..support.ranks import Workers
from .observers import Observer, Probe, observations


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


def collect_statistics(model: LayeredModel, samples: Iterable[Sample]) -> Statistics:
    """Samples of all shapes add to the same statistics. Under mpiexec the ranks share them out."""
    variants = {tuple(x.shape for x in each.inputs): each for each in model.variants}
    axes = {
        shapes: {x.name: each.layers.channel_axis(x) for x in each.layers.observed()}
        for shapes, each in variants.items()
    }
    tensors = {name: TensorStatistics() for observed in axes.values() for name in observed}
    names, count = [x.name for x in model.inputs], 0
    met: set[Hashable] = set()  # Shapes without their batch, which changes no range.

    def tasks(workers: Workers[Observer]) -> Iterator[tuple[Hashable, Sample]]:
        nonlocal count
        built = set()
        for sample in model.progress.track(samples, "Running samples"):
            count, shapes = count + 1, tuple(sample[name].shape for name in names)
            met.add(tuple(shape[1:] for shape in shapes))
            if not axes[shapes]:
                continue
            if shapes not in built:
                built.add(shapes)
                probe = Probe(shapes, _probe_library(variants[shapes], axes[shapes]), axes[shapes])
                workers.each(Observer.learn, [probe] * workers.size)
            yield shapes, sample

    with model.progress.step("Calibrating"), Workers(Observer, None) as workers:
        for observed in observations(workers, tasks(workers)):
            for name, seen in observed.items():
                tensors[name].absorb(seen)
    for shapes, variant in variants.items():
        if tuple(shape[1:] for shape in shapes) not in met:
            warnings.warn(
                f"No calibration sample is like {shapes_text(variant.inputs)}, so that shape gets "
                "the others' ranges, and its error is unknown. Add samples of it.",
                stacklevel=1,
            )
    return Statistics(model.digest, count, tensors)


def _probe_library(model: LayeredModel, exposed: Iterable[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
        path, _ = build_library(
            replace(model, others=[]),
            Plan("fp32", {}),
            host_target(),
            Path(scratch),
            exposed=list(exposed),
        )
        return path.read_bytes()
