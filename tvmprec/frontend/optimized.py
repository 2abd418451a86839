"""What is known of the operators that ONNX Runtime's optimizer writes, which ONNX cannot infer."""

from collections.abc import Sequence

import onnx

from .node import MICROSOFT, operator_of
from .values import ImportedTensor

# The plain operators that each stands for, and the input that has its result's type.
_FUSED = {
    f"{MICROSOFT}.Attention": (("MatMul",), 0),
    f"{MICROSOFT}.BiasGelu": (("Gelu",), 0),
    f"{MICROSOFT}.EmbedLayerNormalization": (("Gather", "LayerNormalization"), 2),
    f"{MICROSOFT}.FastGelu": (("Gelu",), 0),
    f"{MICROSOFT}.FusedConv": (("Conv",), 0),
    f"{MICROSOFT}.FusedGemm": (("Gemm",), 0),
    f"{MICROSOFT}.FusedMatMul": (("MatMul",), 0),
    f"{MICROSOFT}.GatherBlockQuantized": (("Gather",), 2),
    f"{MICROSOFT}.Gelu": ((), 0),
    f"{MICROSOFT}.GroupQueryAttention": (("MatMul",), 0),
    f"{MICROSOFT}.MatMulNBits": (("MatMul",), 0),
    f"{MICROSOFT}.MultiHeadAttention": (("MatMul",), 0),
    f"{MICROSOFT}.QuickGelu": ((), 0),
    f"{MICROSOFT}.SkipLayerNormalization": (("LayerNormalization",), 0),
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": (("RMSNormalization",), 0),
    "SimplifiedLayerNormalization": (("RMSNormalization",), 1),
}
_SECOND_RESULTS = {"EmbedLayerNormalization": "int32", "SimplifiedLayerNormalization": "float32"}
# Their tensors are laid out for the machine that optimized the file.
_FOR_ONE_MACHINE = (f"{MICROSOFT}.nchwc.", f"{MICROSOFT}.Nhwc", "com.ms.internal.nhwc.")


def is_fused(node: onnx.NodeProto) -> bool:
    return operator_of(node) in _FUSED


def plain_operators(node: onnx.NodeProto) -> tuple[str, ...]:
    return _FUSED[operator_of(node)][0] if is_fused(node) else ()


def result_types(
    node: onnx.NodeProto, operands: Sequence[ImportedTensor | None]
) -> list[str | None]:
    """Of a fused operator's outputs, as the model sees them."""
    at = _FUSED[operator_of(node)][1]
    dtype = x.declared.dtype if at < len(operands) and (x := operands[at]) else None
    second = _SECOND_RESULTS.get(node.op_type, dtype)
    return [second if output == 1 else dtype for output in range(len(node.output))]


def defining_opset(node: onnx.NodeProto, opset: int) -> int:
    """ONNX Runtime had LayerNormalization before ONNX adopted it."""
    return max(opset, 17) if operator_of(node) == "LayerNormalization" else opset


def is_for_one_machine(operator: str) -> bool:
    return operator.startswith(_FOR_ONE_MACHINE)
