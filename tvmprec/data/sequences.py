"""Samples that continue a sequence of runs, for a model with state. It imports no TVM."""

import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np

_Arrays = dict[str, np.ndarray]


class Step(_Arrays):
    """A run that follows the `earlier` ones with no reset between them."""

    sequence: uuid.UUID
    earlier: tuple[_Arrays, ...]

    def with_arrays(self, arrays: _Arrays) -> "Step":
        step = Step(arrays)
        step.sequence, step.earlier = self.sequence, self.earlier
        return step


def as_steps(samples: Iterable[_Arrays]) -> Iterator[Step]:
    sequence, earlier = uuid.uuid4(), tuple[_Arrays, ...]()
    for sample in samples:
        step = Step(sample)
        step.sequence, step.earlier = sequence, earlier
        earlier += ({name: array.copy() for name, array in sample.items()},)
        yield step


class Runner(Protocol):
    def reset(self) -> None: ...

    def seed(self, seed: int) -> None: ...

    def run(self, inputs: _Arrays) -> _Arrays: ...


# How far each model is in a sequence, so that one that is run in order is never replayed.
_reached: "weakref.WeakKeyDictionary[Runner, tuple[uuid.UUID, int]]" = weakref.WeakKeyDictionary()


def rewind(
    model: Runner, sample: _Arrays, replay: Callable[[_Arrays], object] | None = None
) -> None:
    """To the state that the sample is meant for. `replay` stands in for `run` on earlier steps."""
    _reached.pop(model, None)
    model.reset()
    for step in sample.earlier if isinstance(sample, Step) else ():
        (replay or model.run)(step)


def continued_run(
    model: Runner, sample: _Arrays, replay: Callable[[_Arrays], object] | None = None
) -> _Arrays:
    """After a reset, unless the sample is a later step of a sequence."""
    place = (sample.sequence, len(sample.earlier)) if isinstance(sample, Step) else None
    if _reached.pop(model, ()) != place:
        rewind(model, sample, replay)
    outputs = model.run(sample)
    if place:
        _reached[model] = place[0], place[1] + 1
    return outputs


def repeatable_run(
    model: Runner, sample: _Arrays, replay: Callable[[_Arrays], object] | None = None
) -> _Arrays:
    """Two libraries of one model can be compared only on the same random numbers."""
    model.seed(0)
    return continued_run(model, sample, replay)
