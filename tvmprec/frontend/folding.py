"""Computes a node whose inputs are all constant."""

import warnings

import numpy as np
import onnx
import tvm
from onnx import helper
from onnx.reference import ReferenceEvaluator
from tvm import relax

from ..ir.graph import Expr
from ..ir.rewriting import Emitter
from .flatten import is_branch
from .node import CONVERTERS, ONNX_DOMAINS, Node, Unsupported, judged_by_onnx
from .optimized import defining_opset, is_fused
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
    if node.op_type == "Unsqueeze" and opset < 13 and (data := operands[0]):
        # The evaluator inserts the axes one by one, which is right only if they ascend from 0.
        return {node.output[0]: np.expand_dims(data.value, tuple(node.attribute[0].ints))}
    if (
        node.op_type == "Transpose"
        and (data := operands[0])
        and (weight := integers_of(data.value))
    ):
        axes = node.attribute[0].ints if node.attribute else reversed(range(weight.steps.ndim))
        return {node.output[0]: Dequantized.of(weight.transposed(tuple(axes)))}
    opset = defining_opset(node, opset)
    feeds = {name: x.value for name, x in zip(node.input, operands, strict=True) if x}
    names = list(filter(None, node.output))
    inputs, outputs = (
        list(map(helper.make_empty_tensor_value_info, side)) for side in (feeds, names)
    )
    graph = helper.make_graph([node], "constant", inputs, outputs)
    with warnings.catch_warnings(action="ignore"), judged_by_onnx():
        arrays = ReferenceEvaluator(graph, opsets={node.domain: opset}).run(None, feeds)
    return dict(zip(names, map(np.asarray, arrays), strict=True))


def _by_converter(
    proto: onnx.NodeProto, opset: int, operands: list[ImportedTensor | None]
) -> dict[str, np.ndarray]:
    emitter = Emitter()
    results = Node(proto, opset, operands, emitter).convert()
    return {
        name: imported.value if imported.is_known else _computed(emitter, imported.value)
        for name, imported in results.items()
    }


def _computed(emitter: Emitter, value: Expr) -> np.ndarray:
    module = tvm.IRModule({"main": emitter.function([], value, {"global_symbol": "main"})})
    executable = tvm.compile(module, "llvm")
    return relax.VirtualMachine(executable, tvm.cpu())["main"]().numpy()
