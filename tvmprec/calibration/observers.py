"""Calibration's work on each MPI rank. It imports no TVM."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from ..data.samples import Sample
from ..precision.statistics import TensorStatistics
from ..runtime.loader import Model, load
from ..support.ranks import Workers, team

Axes = Mapping[str, int | None]  # each observed tensor's channel axis


@dataclass(frozen=True)
class Probe:
    """A library whose outputs are the observed tensors."""

    key: Hashable
    library: bytes
    axes: Axes


class Observer:
    """It keeps the histograms, which add up exactly in any order, and gives the rest back."""

    def __init__(self, _: None) -> None:
        self._probes: dict[Hashable, tuple[Model, Axes]] = {}
        self._totals: dict[str, TensorStatistics] = defaultdict(TensorStatistics)

    def learn(self, probe: Probe) -> None:
        self._probes[probe.key] = load_sent(probe.library), probe.axes

    def observe(self, task: tuple[Hashable, Sample]) -> dict[str, TensorStatistics]:
        (model, axes), summaries = self._probes[task[0]], {}
        for name, values in model.run(task[1]).items():
            seen = TensorStatistics()
            seen.add(values, axes[name])
            self._totals[name].counts += seen.counts
            summaries[name] = replace(seen, counts=np.zeros((), "int64"))
        return summaries

    def histograms(self, _: None) -> dict[str, TensorStatistics]:
        return dict(self._totals)


def observations(
    workers: Workers[Observer], tasks: Iterable[tuple[Hashable, Sample]]
) -> Iterator[dict[str, TensorStatistics]]:
    """Absorbed in this order, they give the same float sums on any number of ranks."""
    # The caller may fill the same arrays again for its next sample.
    copies = ((key, {name: x.copy() for name, x in sample.items()}) for key, sample in tasks)
    while dealt := list(islice(copies, workers.size)):
        yield from workers.each(Observer.observe, dealt)
    yield from workers.each(Observer.histograms, [None] * workers.size)


def load_sent(library: bytes) -> Model:
    """With this rank's share of the cores."""
    with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
        path = Path(scratch) / "model.so"
        path.write_bytes(library)
        return load(path, team().threads)
