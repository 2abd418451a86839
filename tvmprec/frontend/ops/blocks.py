"""ONNX Runtime's operators on weights that are quantized in blocks."""

import numpy as np
from tvm.relax import op

from ...ir.graph import Expr, constant
from ...ir.weights import QuantizedWeight
from ..node import Node, converts, microsoft
from ..plain import apply, inputs_of, with_bias
from ..refusals import Invalid, Unsupported


def _unpacked(packed: np.ndarray, bits: int, rows: int, count: int) -> np.ndarray:
    """As [rows, count]. In each byte the lowest bits come first."""
    if packed.dtype != "uint8":
        raise Unsupported(f"zero points or weights of the type {packed.dtype}")
    if rows < 1 or packed.size % rows or packed.size // rows * 8 // bits < count:
        raise Invalid("its weights or zero points do not fit its sizes")
    shifts = np.arange(0, 8, bits, dtype="uint8")
    return (packed.reshape(rows, -1, 1) >> shifts & (1 << bits) - 1).reshape(rows, -1)[:, :count]


def _weight(node: Node, steps: np.ndarray, bits: int, default_zero: int) -> QuantizedWeight:
    """Of [outputs, inputs] steps, with the scales and zero points in inputs 2 and 3."""
    block = node.attribute("block_size", 128)
    if block < 1 or node.array(2).size != len(steps) * -(-steps.shape[1] // block):
        raise Invalid("it does not have one scale for each block")
    scales = node.array(2).astype("float32").reshape(len(steps), -1)
    if not node.has(3):
        zeros = np.full(scales.shape, default_zero)
    elif node.dtype(3) in ("int4", "uint4") and node.array(3).size == scales.size:
        zeros = node.array(3).reshape(scales.shape)
    else:
        zeros = _unpacked(node.array(3), bits, *scales.shape)
    parts = steps.T, scales.T, zeros.astype("int32").T
    return QuantizedWeight(*parts, (block, 1), max(bits, 4))


@converts(*microsoft("MatMulNBits"))
def _matmul(node: Node) -> Expr:
    node.ignore("accuracy_level")
    node.require("bits", 4, 2, 8)
    node.require("weight_prepacked", 0)
    inputs_of(node, (0, 1, 2), 6)
    if node.has(4):
        raise Unsupported("reordered groups (g_idx)")
    inputs, outputs, bits = (
        node.attribute("K", 0),
        node.attribute("N", 0),
        node.attribute("bits", 4),
    )
    if not node.fit(0, (*node.shape()[:-1], inputs)):
        raise Invalid(f"its input does not have {inputs} channels")
    weight = _weight(node, _unpacked(node.array(1), bits, outputs, inputs), bits, 1 << bits - 1)
    product = op.matmul(node.tensor(), node.emitter.weights(weight.call(), node.serves))
    return with_bias(node, product, 5)


@converts(*microsoft("GatherBlockQuantized"))
def _gather(node: Node) -> Expr:
    node.require("bits", 4, 2, 8)
    inputs_of(node, (0, 1, 2), 4)
    table, bits = node.array(0), node.attribute("bits", 4)
    axes = (node.axis(node.attribute(*x)) for x in (("gather_axis", 0), ("quantize_axis", 1)))
    if table.ndim != 2 or list(axes) != [0, 1]:
        raise Unsupported("anything but rows of a matrix, with blocks along each")
    if table.dtype.name in ("int4", "uint4"):
        steps = table.astype(table.dtype.name.replace("4", "8"))
    else:
        steps = _unpacked(table, bits, len(table), table.shape[1] * 8 // bits)
    weight = _weight(node, steps, bits, 1 << bits - 1 if table.dtype == "uint8" else 0)
    if node.emitter.is_dynamic and weight.is_in_groups and not node.is_known(1):
        return weight.rows(node.tensor(1))
    return apply(node, "Gather", constant(weight.values().T), node.tensor(1))
