"""Turns the elementwise operations of a fused function into an epilogue."""

import numpy as np

from ..passes.graph import Expr, Graph, Var, array_of, dtype_of, is_constant, tensor_of
from ..schedules import epilogue
from ..schedules.epilogue import Epilogue, Result, Step, Value
from ..schedules.kernel import Tensor
from .launch import Operand

NARROWINGS = {"bfloat16": "narrow_bf16", "float16": "narrow_fp16"}


def operation_of(graph: Graph, var: Var) -> tuple[str, list[Expr], list[float]]:
    """A vectorized operation's name in the schedules, its tensor operands, and its numbers."""
    op, operands = graph.op(var), graph.operands(var)
    if op in ("quantize", "dequantize"):
        scale, zero_point = (array_of(operand).item() for operand in operands[1:])
        return op, operands[:1], [1 / scale if op == "quantize" else scale, float(zero_point)]
    return NARROWINGS.get(dtype_of(var), "widen") if op == "astype" else op, operands, []


class EpilogueReader:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps: list[Step] = []
        self._types: list[Tensor] = []
        self._values: dict[Expr, Value] = {}
        self.operands: list[Operand] = []

    def then(self, operation: str, *others: np.ndarray | float) -> None:
        """Apply an operation to the latest result. Templates prepare their sums this way."""
        values = [self._constant(x) if isinstance(x, np.ndarray) else x for x in others]
        self._add(operation, [Result(len(self._steps)), *values])

    def read(self, anchor: Var) -> Epilogue:
        """The latest result stands for the anchor's value."""
        self._values[anchor] = Result(len(self._steps))
        output = self._graph.outputs[0]
        self._value(output)
        return Epilogue(tensor_of(output), tuple(self._types), tuple(self._steps))

    def _value(self, value: Expr) -> Value:
        if value not in self._values:
            self._values[value] = self._evaluate(value)
        return self._values[value]

    def _evaluate(self, value: Expr) -> Value:
        graph = self._graph
        if is_constant(value):
            array = array_of(value)
            return float(array.item()) if array.size == 1 else self._constant(array)
        if value in graph.params:
            return self._operand(value, tensor_of(value))
        operation, operands, numbers = operation_of(graph, value)
        if operation == "quantize" and numbers[1] == 0 and graph.op(operands[0]) == "relu":
            operands = graph.operands(operands[0])  # Quantizing clips at zero anyway.
        return self._add(operation, [*map(self._value, operands), *numbers])

    def _constant(self, array: np.ndarray) -> Value:
        return self._operand(array, Tensor(array.shape, array.dtype.name))

    def _operand(self, operand: Operand, tensor: Tensor) -> Value:
        self.operands.append(operand)
        self._types.append(tensor)
        return epilogue.Operand(len(self._types) - 1)

    def _add(self, operation: str, arguments: list[Value]) -> Value:
        self._steps.append(Step(operation, tuple(arguments)))
        return Result(len(self._steps))
