"""The elementwise work that a template does on a tile before storing it."""

import math
from dataclasses import dataclass

from . import elementwise
from .builder import Builder, Expr, Index, element_type, lanes_of, ravel_broadcast, splat, unravel
from .kernel import Tensor


@dataclass(frozen=True)
class Operand:
    """A tensor that is broadcast against the output. Each is a parameter of the kernel."""

    position: int


@dataclass(frozen=True)
class Result:
    """The value after so many steps: 0 is the accumulator."""

    steps: int


Value = Operand | Result | float


@dataclass(frozen=True)
class Step:
    operation: str
    arguments: tuple[Value, ...]


@dataclass(frozen=True)
class Epilogue:
    output: Tensor
    operands: tuple[Tensor, ...] = ()
    steps: tuple[Step, ...] = ()


class EpilogueWriter:
    """Declares the epilogue's operands and the output as the stage's next parameters."""

    def __init__(self, builder: Builder, epilogue: Epilogue) -> None:
        self._builder, self._epilogue = builder, epilogue
        self._operands = [builder.argument(operand.dtype) for operand in epilogue.operands]
        self._output = builder.argument(epilogue.output.dtype)

    def write(self, row: Expr, column: Index, accumulator: Expr) -> None:
        """Finish adjacent elements of the output. Its columns are its last axis."""
        builder, lanes = self._builder, lanes_of(accumulator)
        results = [builder.let(accumulator)]

        def evaluate(value: Value) -> Expr | float:
            if isinstance(value, Operand):
                return self._load(value.position, row, column, lanes)
            return results[value.steps] if isinstance(value, Result) else value

        for step in self._epilogue.steps:
            result = elementwise.apply(step.operation, *map(evaluate, step.arguments))
            # TVM crashes when it analyses a bound vector comparison.
            results.append(result if element_type(result) == "bool" else builder.let(result))
        builder.store(self._output, row * self._epilogue.output.shape[-1] + column, results[-1])

    def _load(self, position: int, row: Expr, column: Index, lanes: int) -> Expr:
        memory, output = self._operands[position], self._epilogue.output.shape
        *leading, columns = self._epilogue.operands[position].shape or (1,)
        if math.prod(leading) != math.prod(output[:-1]):
            row = ravel_broadcast(unravel(row, output[:-1]), leading)
        if columns == 1:
            return splat(memory.load(row), lanes)
        return memory.load(row * columns + column, lanes)
