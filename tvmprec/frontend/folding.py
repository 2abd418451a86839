"""Computes a node whose inputs are all constant."""

import numpy as np
import onnx
import tvm
from onnx import helper
from tvm import relax

from ..ir.graph import Expr
from ..ir.rewriting import Emitter
from .emitter import SizedEmitter
from .evaluation import evaluated
from .flatten import is_branch
from .node import CONVERTERS, ONNX_DOMAINS, Node
from .optimized import defining_opset, is_fused
from .refusals import Unsupported
from .values import MOST_ELEMENTS, Dequantized, ImportedTensor, integers_of
from .weights import read_weight

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
# ONNX's reference evaluator gets forms of these wrong, so their converters compute them.
_MISEVALUATED = {
    *("AveragePool", "LpPool", "MaxPool", "ConvTranspose", "Resize", "Upsample"),
    *("BatchNormalization", "GroupNormalization", "LpNormalization", "LRN"),
    *(
        "Hardmax",
        "LogSoftmax",
        "Softmax",
        "GlobalLpPool",
        "GridSample",
        "RoiAlign",
    ),
    *("DFT", "STFT", "LSTM", "GRU", "RNN", "DequantizeLinear", "QuantizeLinear"),
}

MOST_COMPUTED = 2**28


class FoldingBudget:
    """How many elements the computed constants may still have at once."""

    def __init__(self) -> None:
        self._left = MOST_COMPUTED

    def allow_for(self, weights: int) -> None:
        """The model's own weights may be transposed, cast or joined."""
        self._left += 4 * weights

    def take(self, elements: int) -> None:
        if elements > self._left:
            raise Unsupported(f"constants that grow by over {MOST_COMPUTED} elements when computed")
        self._left -= elements

    def free(self, elements: int) -> None:
        self._left += elements


def can_fold(node: onnx.NodeProto) -> bool:
    if is_fused(node):
        return True
    has_subgraph = is_branch(node) or any(attribute.HasField("g") for attribute in node.attribute)
    is_standard = node.domain in ONNX_DOMAINS and onnx.defs.has(node.op_type)
    is_trusted = node.op_type not in _MISEVALUATED or node.op_type in CONVERTERS
    return is_standard and is_trusted and not has_subgraph and not node.op_type.startswith(_RANDOM)


def fold(
    node: onnx.NodeProto, opset: int, operands: list[ImportedTensor | None]
) -> dict[str, np.ndarray]:
    if node.op_type == "Constant" and node.attribute[0].name in ("value", "sparse_value"):
        tensor = helper.get_attribute_value(node.attribute[0])
        return {node.output[0]: read_weight(tensor, MOST_ELEMENTS)}
    if node.op_type in _MISEVALUATED or is_fused(node):
        return _by_converter(node, opset, operands)
    if (
        node.op_type == "Transpose"
        and (data := operands[0])
        and (weight := integers_of(data.value))
    ):
        axes = node.attribute[0].ints if node.attribute else reversed(range(weight.steps.ndim))
        return {node.output[0]: Dequantized.of(weight.transposed(tuple(axes)))}
    arrays = evaluated(
        node, defining_opset(node, opset), [x.value if x else None for x in operands]
    )
    return dict(zip(filter(None, node.output), arrays, strict=True))


def _by_converter(
    proto: onnx.NodeProto, opset: int, operands: list[ImportedTensor | None]
) -> dict[str, np.ndarray]:
    emitter = SizedEmitter()
    results = Node(proto, opset, operands, emitter).convert()
    return {
        name: imported.value if imported.is_known else _computed(emitter, imported.value)
        for name, imported in results.items()
    }


def _computed(emitter: Emitter, value: Expr) -> np.ndarray:
    module = tvm.IRModule({"main": emitter.function([], value, {"global_symbol": "main"})})
    executable = tvm.compile(module, "llvm")
    return relax.VirtualMachine(executable, tvm.cpu())["main"]().numpy()
