"""Quantizing, dequantizing and integer products.

Eight bits with one constant scale become Relax's `quantize` and `dequantize`, which
passes/recognize_quantization.py takes from there. Every other form is written out as arithmetic.
"""

import copy
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto
from tvm.relax import op

from ...ir.graph import Expr, constant, dtype_of, shape_of
from ...ir.weights import QuantizedWeight
from ...runtime.tensors import DTYPES
from ..broadcasting import broadcast_shape
from ..node import CONVERTERS, Node, Value, converts, take
from ..refusals import Misfit, Unsupported
from ..values import Dequantized

_BYTES = ("int8", "uint8")
_STORED = (*_BYTES, "int16", "uint16")
# How the steps of each are held, and their bits.
_WEIGHT_TYPES = {
    "int8": ("int8", 8),
    "uint8": ("uint8", 8),
    "int4": ("int8", 4),
    "uint4": ("uint8", 4),
}
# Beyond these a scale, its inverse or a multiple of it is not a normal float32.
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-30, 1e30


def convert_as(node: Node, op_type: str, inputs: Sequence[Value | None]) -> Value:
    """What another operator's converter makes of other inputs, with this node's attributes."""
    other = copy.copy(node)
    other.op, other.inputs = op_type, [_bound(node, value) for value in inputs]
    result = CONVERTERS[op_type](other)
    return _bound(node, result[0] if isinstance(result, list | tuple) else result)


def _bound(node: Node, value: Value | None) -> Value:
    return value if value is None or isinstance(value, np.ndarray) else node.emit(value)


def _tensor(value: Value) -> Expr:
    return constant(value) if isinstance(value, np.ndarray) else value


def _shape(value: Value) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray) else shape_of(value)


def _dtype(value: Value) -> str:
    return value.dtype.name if isinstance(value, np.ndarray) else dtype_of(value)


def _cast(value: Value, dtype: str) -> Expr:
    if isinstance(value, np.ndarray):
        return constant(value.astype(dtype))
    return value if dtype_of(value) == dtype else op.astype(value, dtype)


def _spread(node: Node, value: Value, shape: tuple[int, ...], axis: int, block: int = 0) -> Value:
    """A scale or a zero point, made to broadcast against the tensor that it belongs to."""
    own, is_known = _shape(value), isinstance(value, np.ndarray)
    if np.prod(own) == 1:
        wanted: tuple[int, ...] = ()
    elif block:
        axis = node.axis(axis, len(shape))
        if own != (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :]):
            raise Unsupported("scales that are not one for each block")
        blocks = np.arange(shape[axis]) // block
        return (
            value.take(blocks, axis) if is_known else node.emit(take(value, constant(blocks), axis))
        )
    elif len(own) > 1:
        wanted = own
    else:
        wanted = (*own, *[1] * (len(shape) - 1 - node.axis(axis, len(shape))))
    if broadcast_shape(wanted, shape) != shape:
        raise Misfit("scales or zero points that do not fit their tensor")
    if is_known:
        return value.reshape(wanted)
    return value if own == wanted else node.emit(op.reshape(value, wanted))


def _settings(
    node: Node, x: Value, scale: Value, zero_point: Value, axis: int, block: int
) -> tuple[Value, Value]:
    if node.op == "QLinearMatMul" and isinstance(scale, np.ndarray):
        scale = scale.astype("float32")  # It may be 16 bits, though no tensor is.
    if _dtype(scale) != "float32":
        raise Unsupported(f"a scale of the type {_dtype(scale)}")
    scale, zero_point = (_spread(node, v, _shape(x), axis, block) for v in (scale, zero_point))
    return scale, zero_point


def _is_grid(scale: Value, zero_point: Value) -> bool:
    return (
        all(isinstance(value, np.ndarray) and not value.shape for value in (scale, zero_point))
        and zero_point.dtype.name in _BYTES
        and _SMALLEST_SCALE < float(scale) < _LARGEST_SCALE
    )


def quantize(
    node: Node, x: Value, scale: Value, zero_point: Value, axis: int = 1, block: int = 0
) -> Value:
    """The zero point gives the result its type."""
    scale, zero_point = _settings(node, x, scale, zero_point, axis, block)
    if (dtype := _dtype(zero_point)) not in _STORED:
        raise Unsupported(f"quantizing to {dtype}")
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if all(isinstance(value, np.ndarray) for value in (x, scale, zero_point)):
        steps = np.rint(x.astype("float32") / scale) + zero_point
        return np.asarray(steps.clip(low, high), dtype)
    x = _cast(x, "float32")
    if _is_grid(scale, zero_point):
        return op.quantize(x, constant(scale), constant(zero_point), out_dtype=dtype)
    steps = op.add(op.round(op.divide(x, _tensor(scale))), _cast(zero_point, "float32"))
    return op.astype(op.minimum(op.maximum(steps, _number(low)), _number(high)), dtype)


def dequantize(
    node: Node, x: Value, scale: Value, zero_point: Value | None, axis: int = 1, block: int = 0
) -> Value:
    if zero_point is None:
        zero_point = np.zeros((), x.dtype if isinstance(x, np.ndarray) else dtype_of(x))
    if _dtype(zero_point) != _dtype(x):
        raise Unsupported("a zero point of another type than its tensor")
    scale, zero_point = _settings(node, x, scale, zero_point, axis, block)
    if all(isinstance(value, np.ndarray) for value in (x, scale, zero_point)):
        if x.ndim > 1 and x.size and x.dtype.name in _WEIGHT_TYPES:
            return Dequantized.of(_weight(x, scale, zero_point, axis % x.ndim, block))
        return np.asarray((x.astype("float32") - zero_point.astype("float32")) * scale)
    if _is_grid(scale, zero_point):
        return op.dequantize(x, constant(scale), constant(zero_point))
    steps = op.subtract(_cast(x, "float32"), _cast(zero_point, "float32"))
    return op.multiply(steps, _tensor(scale))


def _weight(
    x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, axis: int, block: int
) -> QuantizedWeight:
    """The scale and the zero point are as `_spread` gives them."""
    shape = np.broadcast_shapes(scale.shape, zero_point.shape, (1,) * x.ndim)
    group = [1 if n > 1 else extent for n, extent in zip(shape, x.shape, strict=True)]
    scales, zeros = (
        np.broadcast_to(scale, shape),
        np.broadcast_to(zero_point.astype("int32"), shape),
    )
    if block and shape[axis] > 1:
        group[axis], firsts = block, range(0, shape[axis], block)
        scales, zeros = scales.take(firsts, axis), zeros.take(firsts, axis)
    stored, bits = _WEIGHT_TYPES[x.dtype.name]
    return QuantizedWeight(x.astype(stored, copy=False), scales, zeros, tuple(group), bits)


def _number(value: float) -> Expr:
    return constant(value, "float32")


def optional(node: Node, position: int) -> Value | None:
    return node.inputs[position] if node.has(position) else None


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(node: Node) -> Value:
    node.ignore("saturate")  # It is for 8-bit floats.
    node.require("precision", 0, TensorProto.FLOAT)
    code = node.attribute("output_dtype", 0) or TensorProto.UINT8
    if not node.has(2) and code not in DTYPES:
        raise Unsupported(f"quantizing to {TensorProto.DataType.Name(code).lower()}")
    zero_point = node.inputs[2] if node.has(2) else np.zeros((), DTYPES[code])
    layout = node.attribute("axis", 1), node.attribute("block_size", 0)
    return quantize(node, node.inputs[0], node.inputs[1], zero_point, *layout)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(node: Node) -> Value:
    node.require("output_dtype", 0, TensorProto.FLOAT)
    layout = node.attribute("axis", 1), node.attribute("block_size", 0)
    return dequantize(node, node.inputs[0], node.inputs[1], optional(node, 2), *layout)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Node) -> list[Expr]:
    def extreme(reduce: Callable[..., Expr], pick: Callable[..., Expr]) -> Expr:
        # Rows come first, because the kernel that writes them can reduce them too.
        x = node.tensor()
        x = reduce(reduce(x, [-1], True)) if len(node.shape()) > 1 else reduce(x)
        return pick(x, _number(0))

    def whole(steps: Expr) -> Expr:
        return op.quantize(steps, _number(1), constant(0, "uint8"), out_dtype="uint8")

    low = node.emit(extreme(op.min, op.minimum))
    extent = op.subtract(extreme(op.max, op.maximum), low)
    step = op.divide(extent, _number(255))
    scale = node.emit(op.where(op.greater(extent, _number(0)), step, _number(1)))
    zero_point = node.emit(whole(op.divide(op.negative(low), scale)))
    shift = op.dequantize(zero_point, _number(1), constant(0, "uint8"))
    return [whole(op.add(op.round(op.divide(node.tensor(), scale)), shift)), scale, zero_point]


def _centred(node: Node, x: Value, zero_point: Value | None, axis: int) -> Value:
    zero_point = np.zeros((), "int32") if zero_point is None else zero_point
    zero_point = _spread(node, zero_point, _shape(x), axis)
    if isinstance(x, np.ndarray) and isinstance(zero_point, np.ndarray):
        return x.astype("int32") - zero_point.astype("int32")
    return op.subtract(_cast(x, "int32"), _cast(zero_point, "int32"))


def integer_product(node: Node, op_type: str, inputs: Sequence[Value | None]) -> Value:
    """Of two tensors, then their zero points."""
    axes = (1, 0) if op_type == "Conv" else (-2, -1)
    return convert_as(
        node, op_type, [_centred(node, inputs[n], inputs[n + 2], axes[n]) for n in (0, 1)]
    )


@converts("ConvInteger", "MatMulInteger")
def _integer_product(node: Node) -> Value:
    inputs = [optional(node, position) for position in range(4)]
    return integer_product(node, node.op.removesuffix("Integer"), inputs)
