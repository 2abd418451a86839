"""Re-estimation and SGD. The first rank holds the data and the weights, and deals out batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..schedules.kernel import ceil_div
from ..support.errors import Error
from ..support.progress import Progress
from ..support.ranks import Workers, team
from . import worker
from .checkpoint import State
from .dataset import Dataset
from .loss import Loss
from .network import Network
from .simulation import Simulation
from .step import StepSpec, build_step
from .worker import Arrays, Order, Worker

_LOSS_SCALE_PERIOD = 200  # So many steps apart, a scale twice as large is tried.
_SMALLEST_LOSS_SCALE, _LARGEST_LOSS_SCALE = 2.0**-12, 2.0**24


@dataclass(frozen=True)
class Objective:
    loss: Loss
    targets: Callable[[np.ndarray], Arrays]  # by output, for the samples with these numbers


@dataclass(frozen=True)
class Trainer:
    network: Network
    simulation: Simulation
    dataset: Dataset
    batch: int
    seed: int
    progress: Progress

    def reestimate(self, state: State) -> None:
        """Each layer's statistics over all samples, with those before it on their batch's."""
        norms, count = self.network.norms, self.dataset.count
        batches = np.array_split(self._shuffled(0), ceil_div(count, self.batch))
        weights, parts = self.simulation.rounded(state.arrays, state.scales), []
        self.check_variances(min(map(len, batches)))
        with self.workers(None, batch_statistics=True) as workers:
            for rows in self.progress.track(batches, "Estimating batch norm"):
                parts.append(_statistics(self._run(workers, rows, weights)))
        shares = np.array([len(rows) / count for rows in batches])
        for norm in norms:
            means, variances = (
                np.array([x[name] for x in parts]) for name in (norm.mean, norm.variance)
            )
            if not np.isfinite(variances).all():
                raise Error(
                    f"The statistics of {norm.output!r} are not finite. Check the scale of the "
                    "data, or use a precision with more range."
                )
            mean = shares @ means
            state.arrays[norm.mean] = mean.astype("float32")
            state.arrays[norm.variance] = (shares @ (variances + (means - mean) ** 2)).astype(
                "float32"
            )

    def check_variances(self, batch: int) -> None:
        """One value has no variance, and a zero there would ruin the model."""
        for norm in self.network.norms:
            if batch * math.prod(self.network.shapes[norm.output][2:]) == 1:
                raise Error(
                    f"A batch of one sample gives the batch norm of {norm.output!r} one value in "
                    "each channel, which has no variance. Raise the batch or give more samples, "
                    "or fine-tune with --freeze-statistics."
                )

    def workers(self, loss: Loss | None, batch_statistics: bool) -> Workers[Worker]:
        ranks = team().size
        spec = StepSpec(ceil_div(self.batch, ranks), ranks, batch_statistics, loss)
        return Workers(Worker, build_step(self.network, self.simulation, spec, self.progress))

    def step(
        self,
        workers: Workers[Worker],
        state: State,
        objective: Objective,
        lr: float,
        momentum: float,
    ) -> None:
        epoch, place = divmod(len(state.losses), self.dataset.count // self.batch)
        rows = self._shuffled(epoch)[place * self.batch : (place + 1) * self.batch]
        results, scale = self._gradients(workers, state, objective, rows)
        with np.errstate(over="ignore", invalid="ignore"):
            for name in self.network.trainable:
                if (velocity := results.get(worker.GRADIENT + name)) is None:
                    continue
                if scale != 1:
                    velocity /= np.float32(scale)
                if name in state.velocities:
                    velocity += np.float32(momentum) * state.velocities[name]
                state.velocities[name] = velocity
                state.arrays[name] = state.arrays[name] - np.float32(lr) * velocity
            seen = _statistics(results)
            for norm in self.network.norms:
                for name in seen.keys() & {norm.mean, norm.variance}:
                    mixed = state.arrays[name] * norm.momentum + seen[name] * (1 - norm.momentum)
                    state.arrays[name] = mixed.astype("float32")
        if not _are_finite(state.arrays):
            raise _diverged("weights are", state)
        state.losses.append(results[worker.LOSS].item())
        if len(state.losses) % _LOSS_SCALE_PERIOD == 0:
            state.loss_scale = min(2 * state.loss_scale, _LARGEST_LOSS_SCALE)

    def _gradients(
        self, workers: Workers[Worker], state: State, objective: Objective, rows: np.ndarray
    ) -> tuple[Arrays, float]:
        """With their scale. A step that overflows fp16 is done again, so that none is lost."""
        weights, scaled = (
            self.simulation.rounded(state.arrays, state.scales),
            self.simulation.can_overflow,
        )
        while True:
            scale = state.loss_scale if scaled else 1.0
            results = self._run(workers, rows, weights, objective, scale)
            if not math.isfinite(results[worker.LOSS].item()):
                raise _diverged("loss is", state)
            if not scaled or _are_finite(results):
                return results, scale
            if scale <= _SMALLEST_LOSS_SCALE:
                raise _diverged("gradients are", state)
            state.loss_scale /= 2

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch]).permutation(self.dataset.count)

    def _run(
        self,
        workers: Workers[Worker],
        rows: np.ndarray,
        weights: Arrays,
        objective: Objective | None = None,
        loss_scale: float = 1.0,
    ) -> Arrays:
        """A rank with fewer samples is given others too, which count for nothing."""
        share, orders = ceil_div(self.batch, workers.size), []
        for rank, own in enumerate(np.array_split(rows, workers.size)):
            padded = np.resize(own if len(own) else rows, share)
            inputs = {name: array[padded] for name, array in self.dataset.arrays.items()}
            inputs[worker.SHARES] = (np.arange(share) < len(own)) / np.float32(len(rows))
            inputs[worker.LOSS_SCALE] = np.array([loss_scale], "float32")
            if objective is not None:
                inputs |= {worker.TARGET + k: x for k, x in objective.targets(padded).items()}
            orders.append(Order(inputs, None if rank else weights))
        return workers.each(Worker.run, orders)[0]


def _statistics(results: Arrays) -> Arrays:
    return {
        name.removeprefix(worker.STATISTIC): array.reshape(-1).astype("float64")
        for name, array in results.items()
        if name.startswith(worker.STATISTIC)
    }


def _are_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


def _diverged(subject: str, state: State) -> Error:
    advice = "Lower the learning rate" if state.losses else "Check the data and the learning rate"
    return Error(
        f"The {subject} not finite at step {len(state.losses) + 1}, so no model was written. "
        f"{advice}, or use a precision with more range."
    )
