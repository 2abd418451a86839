"""Elementwise work mixed with reductions along the last axis, done one row at a time.

Softmax, the normalizations and quantization by row are all such programs. A row stays in L1
through all of its passes.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from ...ir.extents import is_fixed, typical
from ...ir.tensor import Tensor
from .. import elementwise
from ..builder import (
    Builder,
    Expr,
    Memory,
    cast,
    first_lanes,
    index,
    lane_range,
    reduced,
    splat,
)
from ..epilogue import BroadcastOperand, Operand, Result, Step, Value
from ..kernel import Kernel, ceil_div, round_up
from ..specs import REDUCTIONS, SPREAD, RowProgram
from .instructions import VectorUnit

_BOOLEANS = ("greater", "isnan", "less")
_TASK_ELEMENTS = 2048

# Takes an output's number, a column, the values from there on, and their count unless all exist.
Store = Callable[[int, Expr, Expr, Expr | None], None]


def rowwise(program: RowProgram, outputs: tuple[Tensor, ...], unit: VectorUnit) -> Kernel:
    builder, rows = Builder(), math.prod(program.shape[:-1])
    writer = RowWriter(builder, program, unit)
    memories = [builder.argument(output.dtype.replace("bool", "uint8")) for output in outputs]
    per_task = ceil_div(_TASK_ELEMENTS, typical(program.shape[-1]))
    with builder.loop(builder.begin * per_task, tirx.min(builder.end * per_task, rows)) as row:

        def store(number: int, column: Expr, value: Expr, count: Expr | None) -> None:
            value = cast(value, "uint8") if outputs[number].dtype == "bool" else value
            at = row * outputs[number].shape[-1] + column
            builder.store_first(memories[number], at, value, count)

        writer.write(row, store)
    return Kernel("rows", (builder.finish(ceil_div(rows, per_task)),))


class RowWriter:
    """Declares the program's operands as the stage's next arguments.

    A value's level is how many reductions lead to it. There is a pass over the row for each level.
    """

    def __init__(
        self,
        builder: Builder,
        program: RowProgram,
        unit: VectorUnit,
        like: "RowWriter | None" = None,
    ) -> None:
        """`like` has declared the same operands already."""
        self._builder, self._program, self._length = builder, program, program.shape[-1]
        self._lanes = unit.lanes
        self._width = unit.lanes * (4 if typical(self._length) >= 8 * unit.lanes else 1)
        self._operands: list[BroadcastOperand] = (
            like._operands
            if like
            else [BroadcastOperand(builder, x, program.shape) for x in program.operands]
        )
        self._steps = {Result(number): step for number, step in enumerate(program.steps, 1)}
        self._levels: dict[Value, int] = {}
        self._is_wide: dict[Value, bool] = {Result(0): True}
        self._is_wide |= {Operand(at): x.columns != 1 for at, x in enumerate(self._operands)}
        self._kept: dict[Value, Memory] = {}  # for a later pass
        for result, step in self._steps.items():
            level = max(self._levels.get(argument, 0) for argument in step.arguments)
            reduces = step.operation in REDUCTIONS
            self._levels[result] = level + reduces
            varies = step.operation == SPREAD or any(map(self._is_wide.get, step.arguments))
            self._is_wide[result] = varies and not reduces
            self._keep_earlier(step.arguments, level)

    def _keep_earlier(self, arguments: Sequence[Value], level: int) -> None:
        for value in arguments:
            if not isinstance(value, Result) or value not in self._steps or value in self._kept:
                continue
            if self._is_wide[value] and self._levels[value] < level:
                if self._steps[value].operation in _BOOLEANS:
                    self._keep_earlier(self._steps[value].arguments, level)
                else:
                    self._kept[value] = self._builder.local(round_up(self._length, self._lanes))

    def write(self, row: Expr, store: Store, given: Memory | None = None) -> None:
        self._row, self._given = row, given
        self._scalars: dict[Value, Expr] = {}
        for level in range(max(self._levels.values()) + 1):
            for result, step in self._steps.items():
                if (
                    self._levels[result] == level
                    and not self._is_wide[result]
                    and result not in self._scalars
                ):
                    self._scalars[result] = self._apply(step, index(0), 1, level, {})
            for number, output in enumerate(self._program.outputs):
                if self._levels[output] == level and not self._is_wide[output]:
                    store(number, index(0), self._scalars[output], None)
            self._pass(level, store)

    def _pass(self, level: int, store: Store) -> None:
        builder, width = self._builder, self._width
        due = [r for r in self._steps if self._levels[r] == level and self._is_wide[r]]
        reductions = {
            result: (*REDUCTIONS[step.operation], step.arguments[0])
            for result, step in self._steps.items()
            if step.operation in REDUCTIONS and self._levels[result] == level + 1
        }
        if not due and not reductions:
            return
        starts = {
            r: splat(tirx.const(start, "float32"), width) for r, (_, start, _) in reductions.items()
        }
        totals = {result: builder.register(start) for result, start in starts.items()}
        for column, lanes, count in self._pieces():
            known: dict[Value, Expr] = {}
            for result in due:
                value = self._value(result, column, lanes, level, known)
                if result in self._kept:
                    builder.store(self._kept[result], column, value)
            for number, output in enumerate(self._program.outputs):
                if output in due:
                    store(number, column, known[output], count)
            for result, (combine, _, argument) in reductions.items():
                value = splat(self._value(argument, column, lanes, level, known), lanes)
                if count is not None:
                    places = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes)
                    exists = places < splat(count.astype("int32"), lanes)
                    value = tirx.Select(exists, value, lane_range(starts[result], 0, lanes))
                value = first_lanes([value, starts[result]], width) if lanes < width else value
                builder.assign(totals[result], combine(totals[result].load(0), value))
        for result, (combine, _, _) in reductions.items():
            self._scalars[result] = reduced(builder, combine, totals[result].load(0))

    def _pieces(self) -> Iterator[tuple[Expr, int, Expr | None]]:
        """A rest that varies is one vector, of which only so many lanes exist."""
        builder, length, lanes = self._builder, self._length, self._lanes
        rest = 0 if is_fixed(length) else length % lanes
        for column, width in builder.pieces(length - rest, self._width, lanes):
            yield column, width, None
        if rest:
            with builder.when(index(rest) > 0):
                yield index(length - rest), lanes, index(rest)

    def _apply(
        self, step: Step, column: Expr, lanes: int, level: int, known: dict[Value, Expr]
    ) -> Expr:
        arguments = [self._value(x, column, lanes, level, known) for x in step.arguments]
        if step.operation == SPREAD:
            return splat(arguments[0], lanes)
        return self._builder.kept(elementwise.apply(step.operation, *arguments))

    def _value(
        self, value: Value, column: Expr, lanes: int, level: int, known: dict[Value, Expr]
    ) -> Expr:
        if not isinstance(value, Operand | Result):
            return self._builder.scalar(value)
        if isinstance(value, Operand):
            return self._operands[value.position].load(self._row, column, lanes)
        if value in self._scalars:
            return self._scalars[value]
        if self._given is not None and value not in self._steps:
            return self._given.load(column, lanes)
        if value in self._kept and self._levels[value] < level:
            return self._kept[value].load(column, lanes)
        if value not in known:
            known[value] = self._apply(self._steps[value], column, lanes, level, known)
        return known[value]
