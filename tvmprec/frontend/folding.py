"""Computes a node whose inputs are all constant."""

import warnings

import numpy as np
import onnx
import tvm
from onnx import helper
from onnx.reference import ReferenceEvaluator
from tvm import relax

from ..passes.graph import Emitter, array_of, is_constant
from .flatten import is_branch
from .model import ONNX_DOMAINS
from .node import CONVERTERS, Value, convert

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
# ONNX's reference evaluator gets forms of these wrong, so their converters compute them.
_MISEVALUATED = {
    *("AveragePool", "LpPool", "MaxPool", "ConvTranspose", "Resize", "Upsample"),
    *("BatchNormalization", "GroupNormalization", "LpNormalization", "LRN"),
    *("Hardmax", "LogSoftmax", "Softmax"),
    *("DequantizeLinear", "QuantizeLinear"),
}


def can_fold(node: onnx.NodeProto) -> bool:
    has_subgraph = is_branch(node) or any(attribute.HasField("g") for attribute in node.attribute)
    is_standard = node.domain in ONNX_DOMAINS and onnx.defs.has(node.op_type)
    is_trusted = node.op_type not in _MISEVALUATED or node.op_type in CONVERTERS
    return is_standard and is_trusted and not has_subgraph and not node.op_type.startswith(_RANDOM)


def fold(node: onnx.NodeProto, opset: int, operands: list[Value | None]) -> dict[str, np.ndarray]:
    if node.op_type in _MISEVALUATED:
        emitter = Emitter()
        results = convert(node, opset, operands, emitter)
        return {name: _computed(emitter, value) for name, value in results.items()}
    feeds = {name: value for name, value in zip(node.input, operands, strict=True) if name}
    names = list(filter(None, node.output))
    inputs, outputs = (
        list(map(helper.make_empty_tensor_value_info, side)) for side in (feeds, names)
    )
    graph = helper.make_graph([node], "constant", inputs, outputs)
    with warnings.catch_warnings(action="ignore"):
        arrays = ReferenceEvaluator(graph, opsets={node.domain: opset}).run(None, feeds)
    return dict(zip(names, map(np.asarray, arrays), strict=True))


def _computed(emitter: Emitter, value: Value) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    if is_constant(value):
        return array_of(value)
    module = tvm.IRModule({"main": emitter.function([], value, {"global_symbol": "main"})})
    executable = tvm.compile(module, "llvm")
    return relax.VirtualMachine(executable, tvm.cpu())["main"]().numpy()
