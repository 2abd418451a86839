"""Converts an ONNX graph to Relax, node by node. Whatever is constant is computed here."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper
from tvm import ir, relax

from ..errors import Error, nearest, quoted, shape_text
from ..passes.graph import Emitter, Expr, array_of, constant, is_constant, tensor_of
from ..passes.origins import ORIGINS_ATTRIBUTE, Origin, Origins
from ..runtime.tensors import DTYPE_CODES, DTYPES, TensorInfo
from ..schedules.kernel import Tensor
from . import ops_elementwise, ops_linear, ops_qlinear, ops_reduce, ops_resize, ops_shape  # noqa: F401
from .flatten import FlatGraph, FlatNode, is_branch
from .folding import can_fold, fold
from .model import MOST_ELEMENTS, ONNX_DOMAINS, opset_of
from .node import CONVERTERS, Unsupported, Value, convert, name_of, operator_of

_READ_ONLY_SHAPES = ("Shape", "Size")
# For these ONNX's shape inference rounds differently from its specification, in some opsets.
_INFERRED_LOOSELY = ("AveragePool", "MaxPool", "Resize", "Upsample")
_SHAPE_LIKE_ELEMENTS = 64


def import_model(
    model: onnx.ModelProto, inputs: Sequence[TensorInfo], outputs: Sequence[str]
) -> tvm.IRModule:
    """`outputs` may name any tensors."""
    return tvm.IRModule({"main": _Importer(model, outputs).convert(inputs)})


def inner_tensors(
    model: onnx.ModelProto, inputs: Sequence[TensorInfo], outputs: Sequence[str]
) -> list[TensorInfo]:
    """Every tensor that depends on an input, with its inferred type."""
    importer = _Importer(model, outputs)
    importer.convert(inputs)
    types = {name: tensor_of(x) for name, x in importer.values.items() if isinstance(x, ir.Expr)}
    return [TensorInfo(name, tensor.dtype, tensor.shape) for name, tensor in types.items()]


def unsupported_operators(
    nodes: Sequence[FlatNode], weights: Iterable[str]
) -> dict[str, list[str]]:
    """Each operator that can be neither converted nor folded, with its nodes."""
    known, found = {*weights, ""}, defaultdict(list)
    for node in (flat.proto for flat in nodes):
        if can_fold(node) and (node.op_type in _READ_ONLY_SHAPES or known >= set(node.input)):
            known.update(node.output)
        elif operator_of(node) not in CONVERTERS:
            found[operator_of(node)].append(name_of(node))
    return dict(found)


@contextlib.contextmanager
def _blaming(node: onnx.NodeProto) -> Iterator[None]:
    label = f"Node {name_of(node)!r} ({node.op_type})"
    try:
        yield
    except Unsupported as cause:
        raise Error(f"{label} is not supported: {cause}. Export the model without that.") from None
    except Error:
        raise
    except Exception as cause:  # ONNX and TVM reject an ill-formed node with errors of any type.
        detail = " ".join(str(cause).split())[:400].rstrip(".")
        raise Error(
            f"{label} is not valid: {detail}. Check the input shapes and the export."
        ) from cause


def _type_of(value: Value) -> Tensor:
    return (
        Tensor(value.shape, value.dtype.name) if isinstance(value, np.ndarray) else tensor_of(value)
    )


class _Importer:
    def __init__(self, model: onnx.ModelProto, outputs: Sequence[str]) -> None:
        self.opset, self.graph, self.outputs = opset_of(model), FlatGraph(model), outputs
        self.output_types = {x.name: x.type.tensor_type.elem_type for x in model.graph.output}
        self.nodes, self.weights = self.graph.needed(outputs), self.graph.weights
        self.read = {*outputs, *(name for node in self.nodes for name in node.proto.input)}
        self.emitter = Emitter(self.graph.names)
        self.values: dict[str, Value | None] = {}

    def convert(self, inputs: Sequence[TensorInfo]) -> relax.Function:
        if unsupported := unsupported_operators(self.nodes, self.weights):
            listed = "; ".join(
                f"{op} (node {quoted(names, 2)})" for op, names in unsupported.items()
            )
            raise Error(
                f"The model has unsupported operators: {listed}. Export it without them, or cut it "
                "before them with onnx.utils.extract_model."
            )
        params = [relax.Var(x.name, relax.TensorType(x.shape, x.dtype)) for x in inputs]
        self.values.update((param.name, param) for param in params)
        for flat in self.nodes:
            node, reader = flat.proto, f"Node {name_of(flat.proto)!r}"
            if any(self._rules_out(*condition) for condition in flat.conditions):
                self.values.update(dict.fromkeys(node.output))
                continue
            operands = [self._value(name, reader) if name else None for name in node.input]
            with _blaming(node):
                self._add(node, operands)
        origins = Origins([Origin.of(x.proto, name_of(x.proto)) for x in self.graph.nodes])
        attributes = {"global_symbol": "main", ORIGINS_ATTRIBUTE: origins.to_json()}
        return self.emitter.function(
            params, ir.Tuple(list(map(self._output, self.outputs))), attributes
        )

    def _rules_out(self, condition: str, taken: bool) -> bool:
        value = self._value(condition, "An If")
        return isinstance(value, np.ndarray) and bool(value.all()) != taken

    def _value(self, name: str, reader: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        if name not in self.weights:
            raise Error(f"{reader} reads {name!r}, which nothing defines. Export the model again.")
        if onnx.external_data_helper.uses_external_data(self.weights[name]):
            raise Error(
                f"The weight {name!r} is in an external file. Pass the model's path instead."
            )
        try:
            return numpy_helper.to_array(self.weights[name])
        except (ValueError, TypeError, KeyError) as cause:
            raise Error(
                f"The weight {name!r} is damaged ({cause}). Export the model again."
            ) from None

    def _output(self, name: str) -> Expr:
        if name not in self.graph.names and name not in self.output_types:
            raise Error(
                f"There is no tensor {name!r}. The nearest are {nearest(name, self.graph.names)}."
            )
        if (value := self._value(name, "The model's output")) is None:
            raise Error(f"The tensor {name!r} is in a branch that never runs. Choose another.")
        tensor, code = _type_of(value), self.output_types.get(name, 0)
        if not tensor.size:
            raise Error(f"Output {name!r} is empty. Export the model without it.")
        if tensor.dtype not in DTYPE_CODES or code not in (0, DTYPE_CODES[tensor.dtype]):
            raise Error(
                f"Output {name!r} is computed as {tensor.dtype}, which is not its declared "
                "type or not a supported one. Export the model again."
            )
        return constant(value) if isinstance(value, np.ndarray) else value

    def _add(self, proto: onnx.NodeProto, operands: list[Value | None]) -> None:
        if proto.op_type in _READ_ONLY_SHAPES:
            operands = [np.broadcast_to(np.float32(0), _type_of(operands[0]).shape)]
        has_schema = proto.domain in ONNX_DOMAINS and not is_branch(proto)
        expected = self._infer(proto, operands) if has_schema else {}
        is_folded = can_fold(proto) and not any(isinstance(x, ir.Expr) for x in operands)
        results = (
            fold(proto, self.opset, operands)
            if is_folded
            else convert(proto, self.opset, operands, self.emitter)
        )
        for name in filter(None, proto.output):
            if name in self.read and name not in results:
                raise Unsupported(f"its output {name!r}")
        for name, value in results.items():
            if is_folded and name in expected and expected[name].dtype:  # NumPy may widen.
                value = value.astype(expected[name].dtype, copy=False)
            self.values[name] = value = array_of(value) if is_constant(value) else value
            self._check(proto, value, expected.get(name))

    def _infer(self, proto: onnx.NodeProto, operands: list[Value | None]) -> dict[str, Tensor]:
        """ONNX's own check of the node, and its opinion of the outputs where it has one."""
        types, data = {"": onnx.TypeProto()}, {}
        for name, value in zip(proto.input, operands, strict=True):
            if value is not None:
                tensor = _type_of(value)
                dtype = value.dtype if isinstance(value, np.ndarray) else np.dtype(tensor.dtype)
                types[name] = helper.make_tensor_type_proto(
                    helper.np_dtype_to_tensor_dtype(dtype), tensor.shape
                )
                if isinstance(value, np.ndarray) and tensor.size <= _SHAPE_LIKE_ELEMENTS:
                    data[name] = numpy_helper.from_array(value)
        schema = onnx.defs.get_schema(proto.op_type, self.opset)
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, data, opset_imports=[helper.make_opsetid("", self.opset)]
        )
        expected = {}
        for name, value in inferred.items():
            dims = value.tensor_type.shape.dim
            if value.tensor_type.HasField("shape") and all(
                dim.HasField("dim_value") for dim in dims
            ):
                shape = tuple(dim.dim_value for dim in dims)
                expected[name] = Tensor(shape, DTYPES.get(value.tensor_type.elem_type, ""))
                if expected[name].size > MOST_ELEMENTS:
                    raise Unsupported(
                        f"a result of over {MOST_ELEMENTS} elements, {shape_text(shape)}"
                    )
        return expected

    def _check(self, proto: onnx.NodeProto, value: Value, expected: Tensor | None) -> None:
        """Only what is computed at run time is limited in type and size."""
        got = _type_of(value)
        if not isinstance(value, np.ndarray):
            if got.dtype not in DTYPE_CODES:
                raise Unsupported(f"the type {got.dtype}")
            if got.size > MOST_ELEMENTS or min(got.shape, default=1) < 1:
                raise Unsupported(f"a result of the shape {shape_text(got.shape)}")
        if expected is None or proto.op_type in _INFERRED_LOOSELY:
            return
        if got.shape != expected.shape or expected.dtype not in ("", got.dtype):
            raise Unsupported(f"ONNX expects {expected}, but the conversion gives {got}")
