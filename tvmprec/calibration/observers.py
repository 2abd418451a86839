"""Calibration's work on each MPI rank. It imports no TVM."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from ..data.samples import Sample, copied
from ..ir.observation import Observation
from ..precision.statistics import TensorStatistics
from ..runtime.loader import Model, load
from ..support.ranks import Workers, team
from .probe import Probe, in_memory_order
from .references import References

Axes = Mapping[str, int | None]  # each observed tensor's channel axis
Seen = dict[str, TensorStatistics]


@dataclass(frozen=True)
class SentProbe:
    """A probe for one set of shapes, in a form that can go to another rank."""

    variant: int
    library: bytes
    observations: Sequence[Observation]
    axes: Axes


class Observer:
    """It keeps the histograms, which add up exactly in any order, and gives the rest back."""

    def __init__(self, _: None) -> None:
        self._probes: dict[int, tuple[Probe, Axes]] = {}
        self._totals: Seen = defaultdict(TensorStatistics)

    def learn(self, sent: SentProbe) -> None:
        probe = Probe(load_sent(sent.library), [sent.observations])
        self._probes[sent.variant] = probe, sent.axes

    def observe(self, task: tuple[int, Sample]) -> tuple[Seen, Sample]:
        """Also gives the model's outputs."""
        (probe, axes), summaries = self._probes[task[0]], {}
        with probe.running(task[1]) as run:
            for name, values in run:
                if not values.size:
                    continue
                seen = TensorStatistics()
                seen.add(*in_memory_order(values, axes[name]))
                self._totals[name].counts += seen.counts
                summaries[name] = replace(seen, counts=np.zeros((), "int64"))
            return summaries, run.outputs()

    def histograms(self, _: None) -> Seen:
        return dict(self._totals)


def observations(
    workers: Workers[Observer],
    tasks: Iterable[tuple[int, Sample]],
    references: References | None = None,
) -> Iterator[Seen]:
    """Absorbed in this order, they give the same float sums on any number of ranks."""
    # The caller may fill the same arrays again for its next sample.
    copies = ((key, copied(sample)) for key, sample in tasks)
    while dealt := list(islice(copies, workers.size)):
        results = workers.each(Observer.observe, dealt)
        for _, sample in dealt:
            seen, outputs = results.pop(0)
            if references is not None:
                references.offer(sample, outputs)
            del outputs  # It may be large.
            yield seen
    yield from workers.each(Observer.histograms, [None] * workers.size)


def load_sent(library: bytes) -> Model:
    """With this rank's share of the cores."""
    with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
        path = Path(scratch) / "model.so"
        path.write_bytes(library)
        return load(path, team().threads)
