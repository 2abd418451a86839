"""A convolution or matrix product on int8 weights, written in plain Relax."""

import numpy as np
from tvm import ir
from tvm.relax import op

from ..precision.ranges import SMALLEST_SCALE, STEPS
from ..precision.weights import groups_of, quantize_weights, weight_rows
from .graph import Expr, constant, shape_of


class Int8Product:
    def __init__(
        self, call: ir.Call, gains: np.ndarray | None, per_channel: bool, limit_pairs: bool
    ) -> None:
        """`gains` were applied to the operand's channels, and are taken out of the weights."""
        self._call, self._is_matmul = call, call.op.name == "relax.matmul"
        self._groups, self._rows = groups_of(call), weight_rows(call)
        self._gains = 1 if gains is None else self._per_weight(gains)
        is_depthwise = self._groups == len(self._rows) > 1 and self._rows.shape[2] == 1
        self._quantized = quantize_weights(
            self._rows / self._gains, per_channel, limit_pairs and not is_depthwise
        )

    def of(self, operand: Expr) -> Expr:
        steps, scales = self._quantized.steps, self._quantized.scales
        shape = shape_of(self._call.args[1])
        steps = steps[:, 0].T if self._is_matmul else steps.swapaxes(1, 2).reshape(shape)
        zeros = constant(np.zeros(len(scales), "int8"))
        weights = op.dequantize(constant(steps), constant(scales), zeros, axis=int(self._is_matmul))
        return ir.Call(self._call.op, [operand, weights], self._call.attrs)

    def of_rows(self, stored: Expr, step: Expr, low: Expr) -> Expr:
        """For an operand from `quantize_rows`."""
        sums = self._quantized.values.sum((1, 2), "float64")
        scaled = op.multiply(self.of(op.dequantize(stored, *_unit_scale())), step)
        return op.add(scaled, op.multiply(low, constant(sums, "float32")))

    def correction(self, means: np.ndarray) -> np.ndarray:
        """What rounding the weights takes from each output channel, on average."""
        lost = (self._rows - self._quantized.values * self._gains) * self._per_weight(means)
        return self._as_bias(lost.sum((1, 2), "float64"))

    def response(self, shifts: np.ndarray) -> np.ndarray:
        """What the exact weights make of an operand that is constant in each channel."""
        return self._as_bias((self._rows * self._per_weight(shifts)).sum((1, 2), "float64"))

    def _as_bias(self, values: np.ndarray) -> np.ndarray:
        spatial = 0 if self._is_matmul else len(shape_of(self._call.args[1])) - 2
        return values.reshape(-1, *[1] * spatial).astype("float32")

    def _per_weight(self, channels: np.ndarray) -> np.ndarray:
        by_group = channels.astype("float32").reshape(self._groups, 1, -1)
        return by_group.repeat(len(self._rows) // self._groups, 0) if self._groups > 1 else by_group


def _unit_scale() -> tuple[Expr, Expr]:
    return constant(1, "float32"), constant(0, "uint8")


def quantize_rows(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Each row in uint8 over its own range, with the size of a step and the value of step 0.

    Zero is exact. In a sparse row its rounding error would add up, not cancel.
    """

    def number(value: float) -> Expr:
        return constant(value, "float32")

    low = op.minimum(op.min(x, [-1], True), number(0))
    extent = op.subtract(op.maximum(op.max(x, [-1], True), number(0)), low)
    step = op.maximum(op.multiply(extent, number(1 / STEPS)), number(SMALLEST_SCALE))
    inverse = op.divide(number(1), step)
    first = op.round(op.multiply(low, inverse))
    steps = op.subtract(op.multiply(x, inverse), first)
    return op.quantize(steps, *_unit_scale(), out_dtype="uint8"), step, op.multiply(first, step)
