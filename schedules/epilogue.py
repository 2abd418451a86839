"""The elementwise work that a template does on a tile before storing it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..ir.extents import Shape
from ..ir.tensor import Tensor
from . import elementwise
from .builder import (
    Builder,
    Expr,
    Index,
    Memory,
    constant_like,
    element_type,
    first_lanes,
    index,
    lane_range,
    lanes_of,
    ravel_broadcast,
    splat,
    unravel,
)
from .parameters import Scalar
from .stores import PixelShuffle, Store

_WHOLE_LANES = 16
_COSTLY = ("divide", "erf", "exp", "gelu", "log", "sigmoid", "softplus", "sqrt", "tanh")


@dataclass(frozen=True)
class Operand:
    """A tensor that is broadcast against the output. Each is an argument of the kernel."""

    position: int


@dataclass(frozen=True)
class MapOperand(Operand):
    """One that is broadcast against the map that a pixel shuffle makes of the output."""

    # An axis of it, and the position of the operand that has an index for each place along that.
    taken: tuple[int, int] | None = None


@dataclass(frozen=True)
class Result:
    """The value after so many steps: 0 is the accumulator."""

    steps: int


Value = Operand | Result | Scalar


@dataclass(frozen=True)
class Step:
    operation: str
    arguments: tuple[Value, ...]


def roughly(steps: Sequence[Step]) -> tuple[Step, ...]:
    """With cheaper functions, for a result that is about to lose far more to rounding."""
    rough = {name: elementwise.ROUGH + name for name in ("exp_of_negative", "gelu", "sigmoid")}
    return tuple(replace(x, operation=rough.get(x.operation, x.operation)) for x in steps)


@dataclass(frozen=True)
class Epilogue:
    output: Tensor
    operands: tuple[Tensor, ...] = ()
    steps: tuple[Step, ...] = ()
    # One for each tensor that gets the output: between its rows, or 0 unless it is wider.
    pitches: tuple[int, ...] = (0,)
    shuffle: PixelShuffle | None = None

    @property
    def stored(self) -> Tensor:
        return Tensor(self.shuffle.shape, self.output.dtype) if self.shuffle else self.output

    def summary(self) -> str:
        """What it costs, without the numbers in which equal layers differ."""
        whole = [
            x.dtype for x in self.operands if x.size == self.output.size != self.output.shape[-1]
        ]
        return " ".join([*whole, *self.costly, f"-> {self.output}"])

    @property
    def costly(self) -> list[str]:
        names = (step.operation.removeprefix(elementwise.ROUGH) for step in self.steps)
        return [name for name in names if name in _COSTLY]


class BroadcastOperand:
    """The stage's next argument, read as if it had `shape`. Its columns are the last axis."""

    def __init__(self, builder: Builder, tensor: Tensor, shape: Shape) -> None:
        self._is_bool, self._shape = tensor.dtype == "bool", shape
        self._memory = builder.argument("uint8" if self._is_bool else tensor.dtype)
        *self._leading, self.columns = tensor.shape or (1,)

    def load(self, row: Expr, column: Index, lanes: int) -> Expr:
        if math.prod(self._leading) != math.prod(self._shape[:-1]):
            row = ravel_broadcast(unravel(row, self._shape[:-1]), self._leading)
        return self._typed(self._run(row, column, lanes))

    def gather(self, places: Sequence[Sequence[Expr]], lanes: int) -> Expr:
        """Runs of `lanes` end to end, each from its own coordinates."""
        runs = [self._run(ravel_broadcast(x[:-1], self._leading), x[-1], lanes) for x in places]
        return self._typed(first_lanes(runs, len(runs) * lanes))

    def address(self, place: Sequence[Expr]) -> Expr:
        return self._memory.address(ravel_broadcast(place, (*self._leading, self.columns)))

    def _run(self, row: Expr, column: Index, lanes: int) -> Expr:
        if self.columns == 1:
            return splat(self._memory.load(row), lanes)
        return self._memory.load(row * self.columns + column, lanes)

    def _typed(self, value: Expr) -> Expr:
        return value > constant_like(value, 0) if self._is_bool else value


class EpilogueWriter:
    """Declares the epilogue's operands and the output as the stage's next arguments."""

    def __init__(self, builder: Builder, epilogue: Epilogue, output: Memory | None = None) -> None:
        self._builder, self._epilogue = builder, epilogue
        self._operands = [
            BroadcastOperand(builder, x, epilogue.output.shape) for x in epilogue.operands
        ]
        shape, dtype = epilogue.output.shape, epilogue.output.dtype
        self.stores = [
            Store(builder, output or builder.argument(dtype), shape, pitch, epilogue.shuffle)
            for pitch in epilogue.pitches
        ]
        # From a row, a column and the sums there, to what the first step takes.
        self.prepare: Callable[[Expr, Expr, Expr], Expr] = lambda _row, _column, sums: sums

    def write(self, row: Expr, column: Index, accumulator: Expr, count: Expr | None = None) -> None:
        """Finish adjacent elements of the output: one for each lane, or else `count`."""
        lanes = lanes_of(accumulator)
        if count is None and lanes > _WHOLE_LANES and lanes.bit_count() > 1:
            # LLVM may take the operands of such a vector apart, and load them lane by lane.
            first, accumulator = 1 << lanes.bit_length() - 1, self._builder.let(accumulator)
            self.write(row, column, lane_range(accumulator, 0, first))
            self.write(row, column + first, lane_range(accumulator, first, lanes))
            return
        value = self.finished(row, column, accumulator)
        for store in self.stores:
            store.write(row, column, value, count)

    def write_tile(self, first_row: Expr, column: Index, rows: Sequence[Expr]) -> None:
        """Costly steps run in a loop of their own, where the other sums hold no registers."""
        builder, lanes = self._builder, lanes_of(rows[0])
        if len(rows) == 1 or not self._epilogue.costly:
            for offset, row in enumerate(rows):
                self.write(first_row + offset, column, row)
            return
        sums = builder.local(len(rows) * lanes, element_type(rows[0]))
        for offset, row in enumerate(rows):
            builder.store(sums, offset * lanes, row)
        with builder.loop(0, builder.opaque(len(rows))) as at:  # LLVM would unroll it.
            self.write(first_row + at, column, sums.load(at * lanes, lanes))

    def finished(self, row: Expr, column: Index, accumulator: Expr) -> Expr:
        builder, lanes = self._builder, lanes_of(accumulator)
        results = [builder.let(self.prepare(row, index(column), accumulator))]

        def evaluate(value: Value) -> Expr:
            if isinstance(value, MapOperand):
                return self._from_map(value, row, column, lanes)
            if isinstance(value, Operand):
                return self._operands[value.position].load(row, column, lanes)
            return results[value.steps] if isinstance(value, Result) else builder.scalar(value)

        for step in self._epilogue.steps:
            result = elementwise.apply(step.operation, *map(evaluate, step.arguments))
            results.append(builder.kept(result))
        return results[-1]

    def _from_map(self, operand: MapOperand, row: Expr, column: Index, lanes: int) -> Expr:
        shuffle = self._epilogue.shuffle
        assert shuffle is not None
        places = list(map(shuffle.clamped, shuffle.places(self._builder, row, column, lanes)))
        if operand.taken:
            axis, indices = operand.taken
            for place in places:
                place[axis] = self._operands[indices].gather([[place[axis]]], 1).astype("int64")
        source = self._operands[operand.position]
        for place in places if source.columns != 1 else ():
            shuffle.fetch_ahead(self._builder, source.address(place))
        return source.gather(places, shuffle.lanes)
