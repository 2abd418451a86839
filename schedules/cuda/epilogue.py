"""Runs an epilogue on the few adjacent elements that one thread holds."""

import math
from collections.abc import Sequence

from .. import elementwise
from ..builder import Expr, Index, like
from ..epilogue import Epilogue, Operand, Result, Value
from ..kernel import Tensor
from .builder import Condition, GpuBuilder, item_bytes, offset_of, widest


def vector_length(output: Tensor, *counts: int) -> int:
    """How many adjacent elements a thread finishes at once."""
    return widest(4 if item_bytes(output.dtype) >= 4 else 8, output.shape[-1], *counts)


class GpuOperand:
    """The stage's next parameter, read as if it had `shape`. Its columns are the last axis."""

    def __init__(self, builder: GpuBuilder, tensor: Tensor, shape: tuple[int, ...]) -> None:
        self._builder, self._is_bool, self._shape = builder, tensor.dtype == "bool", shape
        self._memory = builder.buffer(tensor.dtype)
        *self._leading, self.columns = tensor.shape or (1,)

    def load(self, row: Expr, column: Index, count: int, inside: Condition = True) -> list[Expr]:
        builder, rows = self._builder, math.prod(self._leading)
        if rows != math.prod(self._shape[:-1]):
            position = builder.unravel(row, self._shape[:-1]) if rows > 1 else []
            row = offset_of(position, self._leading if rows > 1 else [])
        if self.columns == 1:
            values = builder.read(self._memory, row, 1) * count
        else:
            values = builder.read(self._memory, row * self.columns + column, count, inside)
        return [x > like(x, 0) for x in values] if self._is_bool else values


class GpuEpilogue:
    """Declares the epilogue's operands and the output as the stage's next parameters."""

    def __init__(self, builder: GpuBuilder, epilogue: Epilogue) -> None:
        self._builder, self._epilogue = builder, epilogue
        self._operands = [GpuOperand(builder, x, epilogue.output.shape) for x in epilogue.operands]
        self.output = builder.buffer(epilogue.output.dtype)

    def write(self, row: Expr, column: Index, sums: Sequence[Expr]) -> None:
        at = row * self._epilogue.output.shape[-1] + column
        self._builder.write(self.output, at, self.finished(row, column, sums))

    def finished(self, row: Expr, column: Index, sums: Sequence[Expr]) -> list[Expr]:
        known: dict[Value, Sequence[Expr]] = {Result(0): sums}
        for position, operand in enumerate(self._operands):
            known[Operand(position)] = operand.load(row, column, len(sums))
        for number, step in enumerate(self._epilogue.steps, 1):
            arguments = [known.get(x) or [x] * len(sums) for x in step.arguments]
            known[Result(number)] = [
                self._builder.let(elementwise.apply(step.operation, *lane))
                for lane in zip(*arguments, strict=True)
            ]
        return list(known[Result(len(self._epilogue.steps))])
