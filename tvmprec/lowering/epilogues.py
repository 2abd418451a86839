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
            return self._constant(array_of(value))
        if value in graph.params:
            return self._operand(value, tensor_of(value))
        operation, operands, numbers = operation_of(graph, value)
        if operation == "quantize":
            return self._quantize(operands[0], *numbers)
        if (
            operation == "multiply"
            and graph.op(operands[0]) == "dequantize"
            and is_constant(operands[1])
        ):
            _, (source,), (scale, zero_point) = operation_of(graph, operands[0])
            if operands[0] not in self._values:
                return self._add(
                    "dequantize",
                    [
                        self._value(source),
                        self._constant(array_of(operands[1]) * np.float32(scale)),
                        zero_point,
                    ],
                )
        return self._add(operation, [*map(self._value, operands), *numbers])

    def _quantize(self, source: Expr, inverse_scale: float, zero_point: float) -> Value:
        """Takes in a positive gain before it, and a ReLU that its own clipping makes needless."""
        graph, factor = self._graph, np.array(inverse_scale, "float32")
        gains = graph.operands(source)[1] if graph.op(source) == "multiply" else None
        if is_constant(gains) and (array_of(gains) > 0).all():
            source, factor = graph.operands(source)[0], array_of(gains) * factor
        if graph.op(source) == "relu" and zero_point == 0:
            source = graph.operands(source)[0]
        return self._add("quantize", [self._value(source), self._constant(factor), zero_point])

    def _constant(self, array: np.ndarray) -> Value:
        if array.size == 1 and array.dtype == "float32":
            return float(array.item())
        return self._operand(array, Tensor(array.shape, array.dtype.name))

    def _operand(self, operand: Operand, tensor: Tensor) -> Value:
        self.operands.append(operand)
        self._types.append(tensor)
        return epilogue.Operand(len(self._types) - 1)

    def _add(self, operation: str, arguments: list[Value]) -> Value:
        self._steps.append(Step(operation, tuple(arguments)))
        return Result(len(self._steps))
