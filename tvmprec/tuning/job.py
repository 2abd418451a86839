"""A model that is ready to be tuned, and the division of the time."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..backends import backend_for
from ..calibration.timing import made_up
from ..data.samples import Sample
from ..ir.extents import typical
from ..lowering.sites import lower_sites
from ..pipeline.building import Fused, fuse
from ..pipeline.model import LayeredModel
from ..precision.plan import Plan
from ..schedules.space import by_rule
from ..schedules.targets import Target
from ..support.errors import Error
from .confirmation import Arena, Setting
from .runner import Fleet
from .tasks import find_tasks
from .trials import Bench
from .tuner import Outcome, Tuner

# Winners are confirmed this often, so that a long run that is killed has something to show.
_ROUND_SECONDS = 600
_RACE_SHARE, _SHORTEST_RACE, _LONGEST_RACE = 0.08, 0.5, 40.0
_RUNS_TO_CONFIRM, _LARGEST_RACE_SHARE = 120, 0.35
# Confirming lowers the model for each setting, and hashes, writes and links its weights.
_LOWERINGS_TO_CONFIRM = 8


class Job:
    def __init__(
        self,
        model: LayeredModel,
        plan: Plan,
        samples: Sequence[Sample],
        target: Target,
        threads: int,
    ) -> None:
        self.progress = progress = model.progress
        self._variants = list(fuse(model, plan, target))
        self._inputs = [_inputs(variant, samples) for variant in self._variants]
        backend, start = backend_for(target, by_rule), time.monotonic()
        sites = [list(lower_sites(x.module, backend, progress).values()) for x in self._variants]
        self._lowering_seconds = time.monotonic() - start
        self.tasks = find_tasks(sites)
        if not self.tasks:
            raise Error(
                "There is nothing to tune: no layer is a convolution, pool or product with weights "
                "that has knobs. Weights in groups have none."
            )
        self._kernels = len({site.launch.key for each in sites for site in each})
        constants = (
            x for site in sites[0] for x in site.launch.operands if isinstance(x, np.ndarray)
        )
        widest = max(typical(x.nbytes) for site in sites[0] for x in site.launch.results)
        self.bench = Bench(target, threads, sum(x.nbytes for x in constants) + 2 * widest)

    def run(self, tuner: Tuner, first: Setting, fleet: Fleet, end: float) -> Outcome:
        """Until `end` on the monotonic clock, or until all knobs are tried."""
        holders = first
        while True:
            left = end - time.monotonic()
            span = left / max(1, round(left / _ROUND_SECONDS))
            outcome, confirming = self._round(tuner, first, holders, fleet, span)
            if self._is_exhausted() or end - time.monotonic() < 2 * confirming:
                return outcome
            holders = outcome.kept

    def _is_exhausted(self) -> bool:
        return not any(task.untried() for task in self.tasks)

    def _round(
        self, tuner: Tuner, first: Setting, holders: Setting, fleet: Fleet, span: float
    ) -> tuple[Outcome, float]:
        """Also gives how long confirming took."""
        start, runners = time.monotonic(), fleet.runners()

        def race() -> float:
            """A slow model needs longer for enough rounds."""
            run = sum((task.default_seconds or 0) * len(task.layers) for task in self.tasks)
            usual = min(max(span * _RACE_SHARE, _SHORTEST_RACE), _LONGEST_RACE)
            return max(usual, min(run * _RUNS_TO_CONFIRM, span * _LARGEST_RACE_SHARE))

        def left() -> float:
            return start + span - time.monotonic()

        def race_seconds() -> float:
            """Racing takes up what the estimates were off by."""
            return min(max(left(), race() / 3), race() * (1 if self._is_exhausted() else 3))

        with self.progress.step("Tuning", math.ceil(span)) as bar:
            tuner.search(
                runners,
                lambda: left() - race() - self._building_seconds(tuner, holders),
                lambda: self.progress.update(bar, span - left(), f"{tuner.trials} trials"),
            )
        searched = time.monotonic()
        with (
            self.progress.step("Confirming the winners in the whole model"),
            TemporaryDirectory(prefix="tvmprec-") as folder,
        ):
            bench = self.bench
            arena = Arena(self._variants, self._inputs, bench.target, bench.threads, Path(folder))
            outcome = tuner.confirm(first, holders, arena, runners[0], race_seconds)
        return outcome, time.monotonic() - searched

    def _building_seconds(self, tuner: Tuner, holders: Setting) -> float:
        """What the library that confirms the winners will take."""
        rivals = tuner.challengers(holders)
        more = sum(
            len(task.layers) * len({task.space.default, *(x[task] for x in rivals)} - {holder})
            for task, holder in holders.items()
        )
        kernels = (self._kernels + more) * self.bench.kernel_seconds
        return kernels + _LOWERINGS_TO_CONFIRM * self._lowering_seconds


def _inputs(variant: Fused, samples: Sequence[Sample]) -> list[np.ndarray]:
    """The sample that is nearest to the typical shapes."""
    ports = variant.model.inputs

    def distance(sample: Sample) -> int:
        return sum(abs(sample[x.name].size - math.prod(x.typical_shape)) for x in ports)

    real = [x for x in samples if all(port.takes(x[port.name].shape) for port in ports)]
    sample = min(real, key=distance) if real else {port.name: made_up(port) for port in ports}
    return [sample[port.name] for port in ports]
