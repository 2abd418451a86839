"""Emits one loop that stays a loop in the library."""

from collections.abc import Sequence

from ..ir import control
from ..ir.extents import Shape, Size, Symbol, most, typical
from ..ir.graph import Expr, shape_of, tensor_of
from ..ir.operators import sequential
from ..ir.tensor import Tensor
from .emitter import SizedEmitter

# So few trips are unrolled: their code is small, and they fuse with what surrounds them.
FEW_TRIPS = 4


class Repetition:
    """What is emitted between its creation and `end` is the body."""

    def __init__(self, emitter: SizedEmitter, serves: str, limit: Size) -> None:
        self._emitter, self._serves, self._limit = emitter, serves, limit
        # With one possible value it would be a constant, and no longer mark the body.
        self._trip = emitter.symbol("trip", 0, max(most(limit) - 1, 1), typical(limit) // 2)
        self.trip: Size = self._trip.size
        self._outer, emitter.trip = emitter.trip, self.trip
        self._collected: list[Expr] = []

    def carried(self, first: Expr, shape: Shape | None = None) -> Expr:
        first = self._emit(first)
        return self._emit(control.carried(first, shape or shape_of(first), self._trip))

    def collect(self, row: Expr, position: Size) -> Expr:
        """Room for a row from each trip."""
        tensor = tensor_of(row := self._emit(row))
        room = Tensor((self._limit, *tensor.shape), tensor.dtype)
        self._collected.append(self._emit(sequential("collect", room, row, position=position)))
        return self._collected[-1]

    def end(self, pairs: Sequence[tuple[Expr, Expr]], count: Symbol | None = None) -> None:
        """As `control.repeat`."""
        pairs = [(carried, self._emit(following)) for carried, following in pairs]
        self._end = self._emit(
            control.repeat(self._trip, self._limit, pairs, self._collected, count)
        )
        self._emitter.trip = self._outer

    def final(self, value: Expr, shape: Shape | None = None) -> Expr:
        return self._emit(control.final(self._end, value, shape or shape_of(value)))

    def _emit(self, value: Expr) -> Expr:
        return self._emitter.helper(value, self._serves)
