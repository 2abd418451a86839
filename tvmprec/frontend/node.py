"""One ONNX node, as a converter sees it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from tvm import relax

from ..errors import quoted
from ..passes.graph import Emitter, Expr, constant, dtype_of, shape_of
from .model import ONNX_DOMAINS

Value: TypeAlias = Expr | np.ndarray
Converter = Callable[["Node"], Value | Sequence[Value]]

CONVERTERS: dict[str, Converter] = {}


class Unsupported(Exception):
    """A form of an operator that has no correct converter. The importer names the node."""


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def convert(
    proto: onnx.NodeProto, opset: int, inputs: list[Value | None], emitter: Emitter
) -> dict[str, Value]:
    """The outputs that the node's converter gives, by name."""
    node = Node(proto, opset, inputs, emitter)
    results = CONVERTERS[operator_of(proto)](node)
    if node.unread:
        raise Unsupported(f"the attribute {quoted(sorted(node.unread))}")
    listed = results if isinstance(results, list | tuple) else [results]
    return {
        name: result if isinstance(result, np.ndarray) else emitter.bind(result, name)
        for name, result in zip(proto.output, listed, strict=False)
        if name
    }


def take(x: Expr, indices: Expr, axis: int) -> Expr:
    """Constant indices are checked here and others at run time, but TVM warns of its fast mode."""
    return relax.op.take(x, indices, axis, "clip")


def operator_of(node: onnx.NodeProto) -> str:
    """With its domain, unless that is ONNX's own."""
    return node.op_type if node.domain in ONNX_DOMAINS else f"{node.domain}.{node.op_type}"


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


class Node:
    def __init__(
        self, proto: onnx.NodeProto, opset: int, inputs: list[Value | None], emitter: Emitter
    ) -> None:
        self.op, self.opset, self.inputs = proto.op_type, opset, inputs
        self.output_count = len(proto.output)
        self._serves, self._emitter = next(filter(None, proto.output)), emitter
        self._attributes = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}
        # An attribute that no converter looked at could change the result, so it is refused.
        self.unread = set(self._attributes)

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        self.unread -= set(names)

    def require(self, name: str, *allowed: object) -> None:
        """The first allowed value is the default."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            raise Unsupported(f"{name}={value!r}")

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def is_known(self, position: int) -> bool:
        return self.has(position) and isinstance(self.inputs[position], np.ndarray)

    def tensor(self, position: int = 0) -> Expr:
        value = self.inputs[position]
        return constant(value) if isinstance(value, np.ndarray) else value

    def tensors(self) -> list[Expr]:
        return [self.tensor(position) for position in range(len(self.inputs))]

    def array(self, position: int) -> np.ndarray:
        value = self.inputs[position]
        if not isinstance(value, np.ndarray):
            raise Unsupported(f"input {position} is known only at run time, and must be a constant")
        return value

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """What old opsets give as an attribute, and new ones as a constant input."""
        return (
            self.array(position).tolist() if self.has(position) else self.attribute(name, default)
        )

    def shape(self, position: int = 0) -> tuple[int, ...]:
        value = self.inputs[position]
        return value.shape if isinstance(value, np.ndarray) else shape_of(value)

    def dtype(self, position: int = 0) -> str:
        value = self.inputs[position]
        return value.dtype.name if isinstance(value, np.ndarray) else dtype_of(value)

    def axis(self, axis: int, rank: int | None = None) -> int:
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise Unsupported(f"axis {axis} of a tensor with {rank} axes")
        return axis % rank

    def number(self, value: object) -> Expr:
        """A constant of the first input's type."""
        return constant(value, self.dtype())

    def emit(self, value: Expr) -> Expr:
        """Bind an inner value, which gives it a shape."""
        return self._emitter.helper(value, self._serves)
