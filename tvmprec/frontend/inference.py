"""ONNX's own check of a node, and its opinion of the outputs."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..ir.extents import is_fixed
from ..ir.tensor import Tensor
from .node import ONNX_DOMAINS
from .optimized import defining_opset, is_fused, result_types
from .refusals import judged_by_onnx
from .values import Expected, ImportedTensor

_SHAPE_LIKE_ELEMENTS = 64


def type_proto(tensor: Tensor) -> onnx.TypeProto:
    code = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return helper.make_tensor_type_proto(code, [n if is_fixed(n) else None for n in tensor.shape])


def infer(
    node: onnx.NodeProto, opset: int, operands: Sequence[ImportedTensor | None], longer: int = 0
) -> dict[str, Expected]:
    """`longer` is added to each axis whose length is known only at run time."""
    if is_fused(node):
        dtypes = zip(node.output, result_types(node, operands), strict=True)
        return {name: Expected(dtype) for name, dtype in dtypes if name}
    opset = defining_opset(node, opset)
    if node.domain not in ONNX_DOMAINS:
        return {name: Expected() for name in node.output if name}
    types, data = {"": onnx.TypeProto()}, {}
    for name, imported in zip(node.input, operands, strict=True):
        if imported is None:
            continue
        tensor = imported.declared
        shape = list(tensor.shape)
        if imported.length:
            shape[imported.length.axis] += longer
        types[name] = type_proto(Tensor(tuple(shape), tensor.dtype))
        if imported.is_known and tensor.size <= _SHAPE_LIKE_ELEMENTS:
            data[name] = numpy_helper.from_array(imported.value)
    with judged_by_onnx():
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            node,
            types,
            data,
            opset_imports=[helper.make_opsetid("", opset)],
        )
    return {name: _expected(inferred.get(name)) for name in node.output if name}


def _expected(kind: onnx.TypeProto | None) -> Expected:
    if kind is None or not kind.tensor_type.elem_type:
        return Expected()
    tensor = kind.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in tensor.shape.dim):
        return Expected(dtype)
    return Expected(dtype, tuple(dim.dim_value for dim in tensor.shape.dim))
