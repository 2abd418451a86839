"""Computes or converts one node on tensors, and keeps what all of a model's graphs share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx

from ..ir.extents import is_fixed, most
from ..runtime.tensors import DTYPE_CODES
from ..support.errors import quoted, shape_text
from . import bounded
from .branches import Choice
from .emitter import SizedEmitter
from .folding import FoldingBudget, fold
from .node import Converter, Node, operator_of
from .refusals import Misfit, TooLarge, Unsupported
from .values import HALVES, MOST_ELEMENTS, Expected, ImportedTensor, type_of

# They have no kernel, since their inputs set their result's size.
SIZED_BY_INPUTS = ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix")
# For these ONNX's shape inference rounds differently from its specification, in some opsets.
_INFERRED_LOOSELY = ("AveragePool", "LpPool", "MaxPool", "Resize", "STFT", "Upsample")


@dataclass
class Conversion:
    emitter: SizedEmitter
    converters: Mapping[str, Converter]
    budget: FoldingBudget = field(default_factory=FoldingBudget)
    unrolled_nodes: int = 0
    failed_attempts: int = 0  # to convert a loop in one form, before another is tried
    # By the first output of a node: the names of its parts, and the precision of its weights.
    parts: dict[str, dict[str, str]] = field(default_factory=dict)
    stored: dict[str, str] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)  # that lead to the node at hand
    notices: dict[str, str] = field(default_factory=dict)  # of branches that do not fit

    def folded(
        self,
        node: onnx.NodeProto,
        opset: int,
        operands: list[ImportedTensor | None],
        expected: dict[str, Expected],
    ) -> dict[str, ImportedTensor]:
        budget, made = self.budget, sum(math.prod(x.shape or ()) for x in expected.values())
        if is_literal(node):
            arrays = fold(node, opset, operands)
            budget.allow_for(made)
        else:
            budget.take(made)
            arrays = fold(node, opset, operands)
            budget.take(sum(array.size for array in arrays.values()) - made)  # ONNX did not know.
        return {  # NumPy may widen.
            name: ImportedTensor(array.astype(expected[name].dtype or array.dtype, copy=False))
            for name, array in arrays.items()
        }

    def converted(
        self,
        proto: onnx.NodeProto,
        opset: int,
        operands: Sequence[ImportedTensor | None],
        expected: dict[str, Expected],
        readers: Mapping[str, set[str]],
        serves: str | None,
    ) -> dict[str, ImportedTensor]:
        if operator_of(proto) in SIZED_BY_INPUTS:
            pairs = zip(proto.input, operands, strict=True)
            sizes = quoted(name for name, x in pairs if x and not x.is_known)
            raise Unsupported(f"a length that depends on {sizes}, and so is known only at run time")
        if operator_of(proto) not in self.converters:
            raise Unsupported("the operator, on inputs that are known only at run time")
        node = Node(proto, opset, operands, self.emitter, serves, self.converters)
        node.readers = [readers.get(name, set()) for name in proto.output]
        node.result_dtype = expected[next(filter(None, proto.output))].dtype
        has_lengths = any(x and x.length for x in operands)
        results = bounded.convert(node, proto, operands) if has_lengths else node.convert()
        self.parts.setdefault(node.serves, {}).update(node.parts)
        for name, imported in results.items():
            if (dtype := expected[name].dtype) in HALVES:
                results[name] = (
                    ImportedTensor(imported.value.astype(dtype))
                    if imported.is_known
                    else replace(imported, half=dtype)
                )
                self.stored[node.serves] = HALVES[dtype]
        return results


def check_result(node: onnx.NodeProto, imported: ImportedTensor, expected: Expected) -> None:
    """Only what is computed at run time is limited in type and size."""
    got = imported.declared
    if not imported.is_known:
        if type_of(imported.value).dtype not in DTYPE_CODES:
            raise Unsupported(f"the type {got.dtype}")
        if not is_fixed(*got.shape):
            if (size := most(got.size)) > MOST_ELEMENTS:
                raise TooLarge(f"a result of up to {size} elements, which is over {MOST_ELEMENTS}")
        elif got.size > MOST_ELEMENTS or min(got.shape, default=1) < 1:
            raise Misfit(f"a result of the shape {shape_text(got.shape)}")
    shape = (
        None if node.op_type in _INFERRED_LOOSELY or not is_fixed(*got.shape) else expected.shape
    )
    if shape not in (None, got.shape) or expected.dtype not in (None, got.dtype):
        raise Unsupported(f"ONNX expects {expected}, but the conversion gives {got}")


def is_literal(node: onnx.NodeProto) -> bool:
    """Its value is in the file, like a weight's."""
    return node.op_type == "Constant" and node.attribute[0].name != "sparse_value"
