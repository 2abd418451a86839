"""Streams samples through the float32 model, and keeps statistics rather than activations."""

import tempfile
import warnings
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ..data.samples import Sample, shapes_text
from ..pipeline.building import build_probe
from ..pipeline.model import LayeredModel
from ..precision.statistics import Statistics, TensorStatistics
from ..runtime.info import variant_for
from ..support.errors import Error
from ..support.ranks import Workers
from .host import EXACT
from .observers import Axes, Observer, SentProbe, observations
from .references import References


def check_needs_no_data(precisions: Container[str]) -> None:
    if "int8" in precisions:
        raise Error(
            "int8 needs calibration data. Pass a hundred or so typical samples as "
            "calibration=... or --calibration DATA, or choose bf16."
        )


def collect_statistics(
    model: LayeredModel, samples: Iterable[Sample], references: References | None = None
) -> Statistics:
    """Samples of all shapes add to the same statistics. Under mpiexec the ranks share them out.

    `references` is offered each sample with its outputs.
    """
    variants, sets = model.variants, model.input_sets
    axes = [
        {x.name: each.layers.channel_axis(x) for x in each.layers.observed()} for each in variants
    ]
    tensors = {name: TensorStatistics() for observed in axes for name in observed}
    names, count = [x.name for x in sets[0]], 0
    met: set[Hashable] = set()

    def kind(number: int) -> Hashable:
        """A variant's shapes without their batch, which changes no range."""
        return tuple(x.axes[1:] for x in sets[number])

    def tasks(workers: Workers[Observer]) -> Iterator[tuple[int, Sample]]:
        nonlocal count
        built = set()
        for sample in model.progress.track(samples, "Running samples"):
            count, number = count + 1, variant_for(sets, [sample[name].shape for name in names])
            met.add(kind(number))
            if not axes[number] and references is None:
                continue
            if number not in built:
                built.add(number)
                probe = _probe(number, variants[number], axes[number])
                workers.each(Observer.learn, [probe] * workers.size)
                del probe  # It holds a copy of the weights.
            yield number, sample

    with model.progress.step("Calibrating"), Workers(Observer, None) as workers:
        for observed in observations(workers, tasks(workers), references):
            for name, seen in observed.items():
                tensors[name].absorb(seen)
    unmet = [x for number, x in enumerate(variants) if kind(number) not in met]
    if unmet:
        listed = " or ".join(shapes_text(variant.inputs) for variant in unmet[:3])
        more = f" or {len(unmet) - 3} more" if len(unmet) > 3 else ""
        warnings.warn(
            f"No calibration sample is like {listed}{more}. Such a shape gets the others' ranges, "
            "and its error is unknown. Add samples of it.",
            stacklevel=1,
        )
    return Statistics(model.digest, count, tensors)


def _probe(number: int, model: LayeredModel, axes: Axes) -> SentProbe:
    with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
        path, (shown,) = build_probe(replace(model, others=[]), EXACT, list(axes), Path(scratch))
        return SentProbe(number, path.read_bytes(), shown, axes)
