"""ONNX defines many operators as a graph of others. One without a converter is replaced by that."""

from collections.abc import Sequence

import onnx
from onnx import helper

from .inference import type_proto
from .node import CONVERTERS
from .refusals import Unsupported
from .values import ImportedTensor

# Their graphs need a length at compile time that is one of their inputs.
_NEVER = ("BlackmanWindow", "HammingWindow", "HannWindow", "SequenceMap")


def can_expand(op_type: str) -> bool:
    if op_type in CONVERTERS or op_type in _NEVER or not onnx.defs.has(op_type):
        return False
    schema = onnx.defs.get_schema(op_type)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def definition(
    node: onnx.NodeProto, opset: int, operands: Sequence[ImportedTensor | None]
) -> tuple[onnx.GraphProto, int]:
    """The graph and its opset. It has the inputs and outputs that the node does not leave out."""
    schema, function = onnx.defs.get_schema(node.op_type, opset), onnx.FunctionProto()
    if unknown := {attribute.name for attribute in node.attribute} - set(schema.attributes):
        raise Unsupported(f"the attribute {min(unknown)!r}")
    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [type_proto(x.declared) if x else onnx.TypeProto() for x in operands]
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions), node.SerializeToString(), [x.SerializeToString() for x in types]
        )
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    else:
        text = b""
    function.ParseFromString(text)
    if not function.node:
        raise Unsupported(f"this form of it in opset {opset}")
    values = {name: a.default_value for name, a in schema.attributes.items()}
    inputs = [name for name, x in zip(function.input, operands, strict=False) if x]
    _bind(
        function.node, values | {a.name: a for a in node.attribute}, {*function.input} - {*inputs}
    )
    outputs = [name for name, own in zip(function.output, node.output, strict=False) if own]
    given, taken = (
        list(map(helper.make_empty_tensor_value_info, side)) for side in (inputs, outputs)
    )
    inner_opset = max((x.version for x in function.opset_import if not x.domain), default=opset)
    return helper.make_graph(function.node, node.op_type, given, taken), inner_opset


def _bind(
    nodes: Sequence[onnx.NodeProto], values: dict[str, onnx.AttributeProto], absent: set[str]
) -> None:
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            name, value = attribute.name, values.get(attribute.ref_attr_name)
            if not attribute.ref_attr_name:
                _bind(attribute.g.node, values, absent)
            elif value is not None and value.type:
                attribute.CopyFrom(value)
                attribute.name = name
            else:
                node.attribute.remove(attribute)
