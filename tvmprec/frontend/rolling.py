"""Converts the body of a Loop or Scan once, for all of its trips."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tvm.relax import op

from ..ir.extents import Shape, Size, is_fixed, minimum, most, symbols_in
from ..ir.graph import Expr, constant, shape_of
from .arithmetic import as_tensor
from .refusals import Invalid, Unsupported
from .repetition import Repetition
from .sequences import tensor
from .subgraphs import Inner
from .values import HALVES, MOST_ELEMENTS, Collected, Entry, ImportedTensor, widened

# From the trip's number and the state to the condition, the next state and the scanned outputs.
Step = Callable[[Inner, ImportedTensor, list[Entry]], list[Entry]]
_Axis = tuple[int, int]  # of the state: which tensor, and which axis of it


class Growing(Unsupported):
    """Carried tensors change their shape."""

    bounds: dict[_Axis, int]


def _expr(entry: Entry) -> Expr:
    x = tensor(entry)
    if x.length:
        raise Unsupported("a padded tensor in a loop")
    return constant(widened(x.value)) if x.is_known else x.value


def _like(entry: Entry, value: Expr) -> ImportedTensor:
    dtype = tensor(entry).declared.dtype
    return ImportedTensor(value, dtype if dtype in HALVES else None)


def is_true(entry: Entry) -> bool:
    return tensor(entry).is_known and bool(tensor(entry).value.all())


@dataclass
class Rolled:
    inner: Inner
    step: Step
    limit: Size
    going: Entry
    state: list[Entry]
    finish: Callable[[list[Entry]], list[Entry]] = list
    growing: dict[_Axis, int] = field(default_factory=dict)  # with their bounds
    may_end_early: bool = False

    def results(self, may_grow: bool) -> list[Entry]:
        """The final state, then the scanned outputs. Only trying tells which axes grow."""
        while True:
            try:
                with self.inner.tentatively():
                    return self.finish(self._attempt(self.inner.in_loop()))
            except Growing as found:
                if not may_grow:
                    raise
                self.growing |= found.bounds

    def _attempt(self, inner: Inner) -> list[Entry]:
        emitter, serves = inner.emitter, inner.serves
        # One trip too many shows that the loop would not have ended by itself.
        is_open = most(self.limit) > MOST_ELEMENTS
        limit = minimum(self.limit, emitter.max_length + 1) if is_open else self.limit
        if empty := {x: 0 for x in self._axes() if self._size(x) == 0 and x not in self.growing}:
            raise self._growth(empty, limit)
        loop = Repetition(emitter, serves, limit)
        lengths = {x: loop.carried(emitter.integers([self._size(x)])) for x in self.growing}
        sizes = {x: emitter.define(n, serves, (0, self.growing[x])) for x, n in lengths.items()}
        state = [
            _like(x, loop.carried(_expr(x), self._shape(at, sizes)))
            if isinstance(x, ImportedTensor)
            else Collected([], None)
            for at, x in enumerate(self.state)
        ]
        trip = as_tensor(emitter, np.array(loop.trip, object), "int64", serves, is_inner=True)
        going, *results = self.step(inner, trip, list(state))
        following, scanned = results[: len(state)], results[len(state) :]
        pairs = self._pairs(state, following, limit)
        for (at, axis), length in lengths.items():
            size, bound = tensor(following[at]).declared.shape[axis], self.growing[at, axis]
            problem = f"a carried axis grows to {{}}, and max_length allows {bound}"
            emitter.require(size - bound, problem, size)
            pairs.append((length, emitter.integers([size])))
        appended = {
            at: _appended(x) for at, x in enumerate(following) if isinstance(state[at], Collected)
        }
        rows = [*appended.values(), *map(tensor, scanned)]
        first_own = symbols_in([loop.trip])
        if any(
            s.number >= x.number
            for x in first_own
            for row in rows
            for s in symbols_in(row.declared.shape)
        ):
            raise Unsupported("a scanned output whose shape changes from trip to trip")
        rooms = [loop.collect(_expr(row), loop.trip) for row in rows]
        trips = self._end(inner, loop, pairs, going, limit)
        stacked = [
            _like(row, loop.final(room, (trips, *shape_of(room)[1:])))
            for row, room in zip(rows, rooms, strict=True)
        ]
        sizes = {
            x: emitter.define(loop.final(n), serves, (0, self.growing[x]))
            for x, n in lengths.items()
        }
        finals: list[Entry] = [
            _like(x, loop.final(_expr(x), self._shape(at, sizes)))
            if isinstance(x, ImportedTensor)
            else Collected(_listed(self.state[at]), stacked.pop(0))
            for at, x in enumerate(state)
        ]
        return [*finals, *stacked]

    def _end(
        self,
        inner: Inner,
        loop: Repetition,
        pairs: list[tuple[Expr, Expr]],
        going: Entry,
        limit: Size,
    ) -> Size:
        """Gives the number of trips."""
        emitter, is_open = inner.emitter, limit != self.limit
        bound = emitter.max_length if is_open else most(limit)
        self.may_end_early = not (is_true(self.going) and is_true(going))
        if not self.may_end_early:
            if is_open:
                emitter.require_max_length(self.limit)
            loop.end(pairs)
            return minimum(limit, bound)
        first, following = (op.reshape(_expr(x), ()) for x in (self.going, going))
        count = emitter.symbol(inner.serves, 0, max(bound, 1))
        loop.end([(loop.carried(first), following), *pairs], count)
        if is_open:
            emitter.require_max_length(count.size, is_known_within=True)
        return count.size

    def _axes(self) -> list[_Axis]:
        tensors = ((at, x) for at, x in enumerate(self.state) if isinstance(x, ImportedTensor))
        return [(at, axis) for at, x in tensors for axis in range(len(x.declared.shape))]

    def _size(self, axis: _Axis) -> Size:
        return tensor(self.state[axis[0]]).declared.shape[axis[1]]

    def _shape(self, at: int, sizes: dict[_Axis, Size]) -> Shape:
        first = tensor(self.state[at]).declared.shape
        return tuple(sizes.get((at, axis), n) for axis, n in enumerate(first))

    def _pairs(
        self, state: Sequence[Entry], following: Sequence[Entry], limit: Size
    ) -> list[tuple[Expr, Expr]]:
        pairs, gains = [], {}
        for at, (old, new) in enumerate(zip(state, following, strict=True)):
            if not isinstance(old, ImportedTensor):
                continue
            before, after = old.declared, tensor(new).declared
            if before.dtype != after.dtype:
                raise Invalid("a carried tensor changes its type")
            if len(before.shape) != len(after.shape):
                raise Unsupported("a carried tensor that changes its number of axes")
            for axis, (a, b) in enumerate(zip(before.shape, after.shape, strict=True)):
                if a != b and (at, axis) not in self.growing:
                    gains[at, axis] = b - a if is_fixed(b - a) else 0
            pairs.append((old.value, _expr(new)))
        if gains:
            raise self._growth(gains, limit)
        return pairs

    def _growth(self, gains: dict[_Axis, int], limit: Size) -> Growing:
        error, longest = (
            Growing("a carried tensor that changes its shape"),
            self.inner.emitter.max_length,
        )
        trips = 0 if limit != self.limit else most(limit)
        error.bounds = {
            x: max(longest, most(self._size(x)) + max(n, 0) * trips) for x, n in gains.items()
        }
        return error


def _appended(entry: Entry) -> ImportedTensor:
    if not isinstance(entry, Collected) or entry.rows is not None or len(entry.after) != 1:
        raise Unsupported("a carried sequence that does not gain one tensor on each trip")
    return entry.after[0]


def _listed(entry: Entry) -> list[ImportedTensor]:
    if not isinstance(entry, list):
        raise Unsupported("a sequence that two loops add to")
    return entry
