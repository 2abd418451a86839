"""Reads the epilogue of a fused function, with the fewest steps that give its result.

In int8 the dequantizing scale, the bias, a residual, a clip and the next scale would take a dozen
instructions for each vector. Their constants are multiplied out here instead, which leaves four.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..ir.graph import Expr, Var, array_of, is_constant, tensor_of
from ..schedules.epilogue import Epilogue, Result, Value
from .steps import StepReader, as_parameter, operation_of

Numbers = np.ndarray | float


@dataclass(frozen=True)
class _Line:
    """`clip(sum of value x factor + shift, low, high)`, not yet written as steps."""

    terms: tuple[tuple[Value, Numbers], ...]
    shift: Numbers = 0.0
    low: Numbers = -np.inf
    high: Numbers = np.inf

    @property
    def clips(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def clipped(self, low: Numbers, high: Numbers) -> "_Line":
        return replace(self, low=np.clip(self.low, low, high), high=np.clip(self.high, low, high))

    def mapped(self, factor: Numbers, shift: Numbers) -> "_Line":
        """For a positive factor."""
        terms = tuple((value, own * factor) for value, own in self.terms)
        return _Line(terms, *(x * factor + shift for x in (self.shift, self.low, self.high)))


class EpilogueReader(StepReader):
    def then(self, operation: str, *others: np.ndarray | float) -> None:
        """Apply an operation to the latest result. Templates prepare their sums this way."""
        self.add(
            operation, [Result(len(self.steps)), *(self.constant(np.asarray(x)) for x in others)]
        )

    def read(self, anchor: Expr, scale: Numbers = 1.0) -> Epilogue:
        """The latest result, times `scale`, is the anchor's value."""
        self._anchor, self._sums = anchor, _Line(((Result(len(self.steps)), np.float64(scale)),))
        self.value(self.graph.outputs[0])
        return Epilogue(tensor_of(self.graph.outputs[0]), tuple(self.types), tuple(self.steps))

    def evaluate(self, var: Var) -> Value:
        if var == self._anchor:
            return self._written(self._sums)
        if self.graph.op(var) == "fake_quantize":
            return self._written(self._rounded(var))
        if self.graph.op(var) != "quantize":
            return super().evaluate(var)
        _, (source,), (inverse_scale, zero_point) = operation_of(self.graph, var)
        line = self._line(source).mapped(inverse_scale, zero_point)
        low, high = (
            np.where(line.low < 0.5, -np.inf, line.low),
            np.where(line.high > 254.5, np.inf, line.high),
        )
        return self.add("to_uint8", [self._written(replace(line, low=low, high=high), True)])

    def _line(self, value: Expr) -> _Line:
        is_inner = value in self.graph.values and len(self.graph.users[value]) == 1
        line = self._unfolded(value) if is_inner and value not in self.values else None
        return line or _Line(((self.value(value), 1.0),))

    def _unfolded(self, var: Var) -> _Line | None:
        if var == self._anchor:
            return self._sums
        operation, operands, numbers = operation_of(self.graph, var)
        if operation == "dequantize":
            scale, zero_point = numbers
            return _Line(
                ((self.add("widen", [self.value(operands[0])]), scale),), -zero_point * scale
            )
        if operation == "fake_quantize":
            return self._rounded(var)
        if operation == "relu":
            return self._line(operands[0]).clipped(0.0, np.inf)
        if len(operands) != 2 or operands[0] == operands[1]:
            return None
        if not is_constant(operands[1]):
            return self._sum(*operands) if operation == "add" else None
        number = array_of(operands[1]).astype("float64")
        # A constant as large as the output would be copied into every factor.
        if not np.isfinite(number).all() or number.size != (number.shape or (1,))[-1]:
            return None
        if operation in ("maximum", "minimum"):
            bounds = (number, np.inf) if operation == "maximum" else (-np.inf, number)
            return self._line(operands[0]).clipped(*bounds)
        if operation == "add":
            return self._line(operands[0]).mapped(1.0, number)
        if operation == "multiply" and (number > 0).all():
            return self._line(operands[0]).mapped(number, 0.0)
        return None

    def _rounded(self, var: Var) -> _Line:
        _, (source,), (inverse_scale, low, high, scale) = operation_of(self.graph, var)
        steps = self._line(source).mapped(inverse_scale, 0.0).clipped(low, high)
        return _Line(((self.add("round", [self._written(steps, True)]), scale),))

    def _sum(self, first: Expr, second: Expr) -> _Line:
        lines = [self._line(first), self._line(second)]
        a, b = (_Line(((self._written(line), 1.0),)) if line.clips else line for line in lines)
        return _Line(a.terms + b.terms, a.shift + b.shift)

    def _written(self, line: _Line, is_quantized: bool = False) -> Value:
        """The bounds of a quantized line depend on its scale, so they are parameters too."""
        total = self.constant(np.asarray(line.shift)) if np.any(line.shift) else None
        for value, factor in line.terms:
            if np.any(factor != 1):
                value = self.add("multiply", [value, self.constant(np.asarray(factor))])
            total = value if total is None else self.add("add", [value, total])
        assert total is not None
        for operation, bound in (("at_least", line.low), ("at_most", line.high)):
            if np.isfinite(bound).any():
                limit = self.constant(np.asarray(bound))
                if is_quantized and isinstance(limit, float):
                    limit = as_parameter(limit)
                total = self.add(operation, [total, limit])
        return total
