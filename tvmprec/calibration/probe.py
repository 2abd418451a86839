"""Reads a probe's inner tensors while it runs. It imports no TVM."""

import ctypes
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np

from ..data.samples import Sample
from ..data.sequences import Step, repeatable_run
from ..ir.observation import ADDRESS, OBSERVER, Observation
from ..runtime.info import variant_for
from ..runtime.loader import Model

_Integers = ctypes.POINTER(ctypes.c_int64)
# The tensor, its turn, an unused size, and the values of the symbols.
_Hook = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, _Integers, ctypes.c_int64, _Integers)


class Probe:
    def __init__(self, model: Model, observations: Sequence[Sequence[Observation]]) -> None:
        """Each variant has its own `observations`."""
        self._model, self._observations = model, observations
        self._sets = [[x for x in each.inputs if x.name != OBSERVER] for each in model.variants]

    @contextmanager
    def running(self, sample: Sample) -> Iterator["ProbeRun"]:
        number = variant_for(self._sets, [sample[x.name].shape for x in self._sets[0]])
        run = ProbeRun(self._model, self._observations[number], sample)
        try:
            yield run
        finally:
            run.stop()


class ProbeRun:
    """The library runs on a thread of its own, and waits at each tensor until the next is wanted.

    So two probes can advance side by side, and no signal lands in a callback, which would lose it.
    """

    def __init__(self, model: Model, observations: Sequence[Observation], sample: Sample) -> None:
        self._observations, self._hook = observations, _Hook(self._pause)
        self._turn = self._shown = 0
        address = ctypes.c_void_p.from_buffer(self._hook).value
        self._events: SimpleQueue[int | Sample | BaseException] = SimpleQueue()
        self._goes_on: SimpleQueue[bool] = SimpleQueue()
        self._outputs: Sample | None = None
        self._is_paused = self._is_replaying = False
        inputs = sample | ({OBSERVER: np.array([address], ADDRESS.dtype)} if observations else {})
        inputs = sample.with_arrays(inputs) if isinstance(sample, Step) else inputs
        self._thread = threading.Thread(target=self._run, args=(model, inputs), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each array lies in the library's memory, and is valid until the next is asked for.

        A tensor of a branch that the run has skipped is empty.
        """
        while self._outputs is None:
            if self._is_paused:
                self._goes_on.put(True)
            event = self._events.get()
            self._is_paused = isinstance(event, int)
            if isinstance(event, BaseException):
                raise event
            if not isinstance(event, int):
                self._outputs, self._turn = event, len(self._observations)
            skipped, self._shown = self._observations[self._shown : self._turn], self._turn + 1
            yield from ((x.name, np.empty(0, x.dtype)) for x in skipped)
            if isinstance(event, int):
                seen = self._observations[self._turn].in_run(self._sizes)
                yield seen.name, seen.restored(_array_at(event, seen.shape, seen.dtype))

    def outputs(self) -> Sample:
        """The model's own. Tensors that were not read yet are skipped."""
        for _ in self:
            pass
        assert self._outputs is not None
        return self._outputs

    def stop(self) -> None:
        self._goes_on.put(False)
        self._thread.join()
        del self._hook  # It refers back to this object, and so would keep the outputs alive.

    def _run(self, model: Model, inputs: Sample) -> None:
        def unobserved(step: Sample) -> None:
            self._is_replaying = True
            model.run(inputs | step)
            self._is_replaying = False

        try:
            self._events.put(repeatable_run(model, inputs, unobserved))
        except BaseException as error:
            self._events.put(error)

    def _pause(self, source: int, turn: Sequence[int], _: int, sizes: Sequence[int]) -> int:
        if self._is_replaying:
            return 1
        self._turn, self._sizes = turn[0], sizes
        self._events.put(source)
        return int(self._goes_on.get())


def side_by_side(first: ProbeRun, second: ProbeRun) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each tensor as both show it. One that the second shows earlier is copied."""
    others, early = iter(second), {}
    for name, values in first:
        while name not in early:
            other, reference = next(others)
            early[other] = reference if other == name else reference.copy("K")
        yield name, values, early.pop(name)


def _array_at(address: int, shape: Sequence[int], dtype: str) -> np.ndarray:
    memory = ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(memoryview(memory.from_address(address)).toreadonly(), dtype).reshape(
        shape
    )


def in_memory_order(values: np.ndarray, axis: int | None) -> tuple[np.ndarray, int | None]:
    """Undoes a transposition, for work that cares about only one axis. Gives where that is now."""
    order = sorted(range(values.ndim), key=lambda at: -values.strides[at])
    return values.transpose(order), None if axis is None else order.index(axis)
