"""A convolution or matrix product on int8 weights, written in plain Relax."""

from collections.abc import Callable

import numpy as np
from tvm import ir
from tvm.relax import op

from ..ir.graph import Expr, constant, shape_of
from ..ir.weights import QuantizedWeight
from ..precision.weights import RoundedRows, groups_of, quantize_weights, weight_rows
from .row_scales import ScaledRows, unit_scale


class Int8Product:
    def __init__(
        self,
        call: ir.Call,
        weights: np.ndarray,
        gains: np.ndarray | None,
        per_channel: bool,
        avoid_saturation: bool,
    ) -> None:
        """`gains` were applied to the operand's channels, and are taken out of the weights."""
        self._call = call
        self._groups, self._rows = groups_of(call), weight_rows(weights)
        self._gains = 1 if gains is None else self._per_weight(gains)
        self._quantized = quantize_weights(
            self._rows / self._gains, per_channel, avoid_saturation and not _is_depthwise(call)
        )

    def of(self, operand: Expr) -> Expr:
        return _product(self._call, operand, self._quantized)

    def of_rows(self, rows: ScaledRows) -> Expr:
        sums = self._quantized.values.sum((1, 2), "float64")
        scaled = op.multiply(self.of(op.dequantize(rows.stored, *unit_scale())), rows.step)
        return op.add(scaled, op.multiply(rows.low, constant(_as_bias(self._call, sums))))

    def correction(self, means: np.ndarray) -> np.ndarray:
        """What rounding the weights takes from each output channel, on average."""
        lost = (self._rows - self._quantized.values * self._gains) * self._per_weight(means)
        return _as_bias(self._call, lost.sum((1, 2), "float64"))

    def response(self, shifts: np.ndarray) -> np.ndarray:
        """What the exact weights make of an operand that is constant in each channel."""
        return _as_bias(self._call, (self._rows * self._per_weight(shifts)).sum((1, 2), "float64"))

    def _per_weight(self, channels: np.ndarray) -> np.ndarray:
        by_group = channels.astype("float32").reshape(self._groups, 1, -1)
        return by_group.repeat(len(self._rows) // self._groups, 0) if self._groups > 1 else by_group


def exact_product(call: ir.Call, operand: Callable[[], Expr], own: QuantizedWeight) -> Expr:
    """On a quantized model's own weights. `operand` widens the source, anew for each reader.

    Steps past int8 are moved into it, and a product with ones makes up for that.
    """
    scales = own.channel_scales(int(own.steps.ndim == 2))
    assert scales is not None
    # A batch norm that was folded in may have made a scale negative, or zero.
    signs = np.sign(scales).astype("int16")
    weights = RoundedRows(weight_rows(own.centred()) * signs[:, None, None], np.abs(scales))
    if _is_depthwise(call):  # Its kernel can multiply in float32.
        return _product(call, operand(), weights)
    shifted = QuantizedWeight.in_int8(weights.steps, weights.scales, 0)
    assert shifted is not None
    steps, offsets = shifted.steps, -shifted.zeros.ravel()
    product = _product(call, operand(), RoundedRows(steps, weights.scales))
    if not offsets.any():
        return product
    ones = np.ones_like(steps if groups_of(call) > 1 else steps[:1])
    sums = _product(call, operand(), RoundedRows(ones, np.ones(len(ones), "float32")))
    # The later of two products takes their sum into its epilogue.
    return op.add(op.multiply(sums, constant(_as_bias(call, offsets * weights.scales))), product)


def _product(call: ir.Call, operand: Expr, weights: RoundedRows) -> Expr:
    is_matmul, shape = call.op.name == "relax.matmul", shape_of(call.args[1])
    steps, scales = weights.steps, weights.scales
    steps = steps[:, 0].T if is_matmul else steps.swapaxes(1, 2).reshape(-1, *shape[1:])
    wide = QuantizedWeight.per_channel(steps, scales, int(is_matmul)).call()
    return ir.Call(call.op, [operand, wide], call.attrs)


def _is_depthwise(call: ir.Call) -> bool:
    filters, channels, *_ = shape_of(call.args[1])
    return groups_of(call) == filters > 1 and channels == 1


def _as_bias(call: ir.Call, values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (len(shape_of(call.args[1])) - 2)).astype("float32")
