"""Turns the elementwise operations of a fused function into the steps that a template runs."""

from collections.abc import Sequence

import numpy as np

from ..ir.graph import Expr, Graph, Var, array_of, dtype_of, is_constant, tensor_of
from ..ir.tensor import Tensor
from ..schedules import epilogue
from ..schedules.epilogue import Result, Step, Value
from ..schedules.parameters import Parameter, Scalar
from .launch import Argument

NARROWINGS = {"bfloat16": "narrow_bf16", "float16": "narrow_fp16"}
# Their numbers are scales, shifts and zero points. Others, such as a divisor or a clip's bound,
# are the same in equal layers, and as literals they get cheaper instructions.
_AFFINE = ("add", "subtract", "multiply", "quantize", "dequantize", "fake_quantize")
_LARGEST = float(np.finfo("float32").max)


def operation_of(graph: Graph, var: Var) -> tuple[str, list[Expr], list[float]]:
    """A vectorized operation's name in the schedules, its tensor operands, and its numbers."""
    op, operands = graph.op(var), graph.operands(var)
    if op in ("quantize", "dequantize"):
        scale, zero_point = (array_of(operand).item() for operand in operands[1:])
        return op, operands[:1], [1 / scale if op == "quantize" else scale, float(zero_point)]
    if op == "fake_quantize":
        scale, zero_point = (array_of(operand).item() for operand in operands[1:])
        return op, operands[:1], [1 / scale, float(-zero_point), 255.0 - zero_point, scale]
    return NARROWINGS.get(dtype_of(var), "widen") if op == "astype" else op, operands, []


def as_parameter(number: float) -> Scalar:
    """Zeros, ones and infinities belong to the structure, and stay literal."""
    is_structural = abs(number) in (0, 1) or not abs(number) <= _LARGEST
    return number if is_structural else Parameter(float(np.float32(number)))


def scalar_for(operation: str, number: float) -> Scalar:
    return as_parameter(number) if operation in _AFFINE else number


def step_of(operation: str, *arguments: Value) -> Step:
    """With parameters for the numbers in which equal layers differ."""
    passed = (scalar_for(operation, x) if isinstance(x, float) else x for x in arguments)
    return Step(operation, tuple(passed))


class StepReader:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.steps: list[Step] = []
        self.operands: list[Argument] = []
        self.types: list[Tensor] = []
        self.values: dict[Expr, Value] = {}

    def value(self, value: Expr) -> Value:
        if value not in self.values:
            if is_constant(value):
                self.values[value] = self.constant(array_of(value))
            elif value in self.graph.params:
                self.values[value] = self._operand(value, tensor_of(value))
            else:
                self.values[value] = self.evaluate(value)
        return self.values[value]

    def evaluate(self, var: Var) -> Value:
        operation, operands, numbers = operation_of(self.graph, var)
        return self.add(operation, [*map(self.value, operands), *numbers])

    def constant(self, array: np.ndarray) -> Value:
        if array.dtype.kind == "f":
            array = np.asarray(array, "float32")
            if array.size == 1 or (array == array.flat[0]).all():
                return float(array.flat[0])
        return self._operand(array, Tensor(array.shape, array.dtype.name))

    def add(self, operation: str, arguments: Sequence[Value]) -> Result:
        self.steps.append(step_of(operation, *arguments))
        return Result(len(self.steps))

    def _operand(self, operand: Argument, tensor: Tensor) -> epilogue.Operand:
        self.operands.append(operand)
        self.types.append(tensor)
        return epilogue.Operand(len(self.types) - 1)
