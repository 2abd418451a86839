"""What each rank does: it runs the library on its share of a batch. This imports no TVM."""

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..calibration.observers import load_sent
from ..support.errors import Error
from ..support.ranks import team

Arrays = dict[str, np.ndarray]

# A library's inputs and outputs, besides the model's own inputs and weights.
SHARES = "tvmprec:shares"  # each sample's part in the whole batch, and 0 for padding
LOSS_SCALE, HOOK = "tvmprec:loss scale", "tvmprec:hook"
TARGET = "tvmprec:target:"
LOSS, GRADIENT = "tvmprec:loss", "tvmprec:gradient:"
STATISTIC = "tvmprec:statistic:"

_FLOATS = ctypes.POINTER(ctypes.c_float)
_Hook = ctypes.CFUNCTYPE(ctypes.c_int32, _FLOATS, _FLOATS, ctypes.c_int64)


@dataclass(frozen=True)
class Order:
    inputs: Arrays  # this rank's own
    weights: Arrays | None  # only the first rank is given them


class Worker:
    def __init__(self, library: bytes) -> None:
        self._model, self._team = load_sent(library), team()
        self._failure: BaseException | None = None

    def run(self, order: Order) -> Arrays:
        """The first rank gives the results for the whole batch."""
        hook = _Hook(self._sum_over_ranks)
        address = np.array([ctypes.cast(hook, ctypes.c_void_p).value], "uint64")
        inputs = order.inputs | {HOOK: address}
        shapes = {x.name: x.shape for x in self._model.inputs if x.name not in inputs}
        inputs |= self._shared(order.weights, shapes)
        try:
            results = self._model.run({x.name: inputs[x.name] for x in self._model.inputs})
        except Error as error:
            raise self._failure or error from None
        if self._team.size == 1:
            return results
        parts = {name: x for name, x in results.items() if not name.startswith(STATISTIC)}
        if parts:
            total = self._team.sum(_joined(parts))
            results |= _parted(total, {name: x.shape for name, x in parts.items()})
        return {} if self._team.rank else results

    def _shared(self, weights: Arrays | None, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
        if weights is not None and self._team.size == 1:
            return weights
        if weights is None:
            flat = np.empty(sum(map(math.prod, shapes.values())), "float32")
        else:
            flat = _joined({name: weights[name] for name in shapes})
        self._team.broadcast(flat)
        return _parted(flat, shapes)

    def _sum_over_ranks(
        self, source: "ctypes._Pointer", result: "ctypes._Pointer", count: int
    ) -> int:
        """The library calls this in the middle of a run. No exception can pass through it."""
        try:
            own, total = (np.ctypeslib.as_array(x, (count,)) for x in (source, result))
            total[:] = self._team.sum(own.astype("float64"))
        except BaseException as error:
            self._failure = error
            return 0
        return 1


def _joined(arrays: Arrays) -> np.ndarray:
    return np.concatenate([array.reshape(-1) for array in arrays.values()])


def _parted(flat: np.ndarray, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    return {name: x.reshape(shape) for (name, shape), x in zip(shapes.items(), parts, strict=True)}
