"""Lets the converter of a fused operator call those of the plain operators that it stands for."""

from onnx import helper

from ..ir.extents import Shape
from ..ir.graph import Expr, array_of, is_constant, shape_of
from ..support.errors import shape_text
from .inference import infer
from .node import Node
from .refusals import Invalid
from .values import ImportedTensor, Value

_OPSET = 23


def apply_all(node: Node, op_type: str, *inputs: Value | None, **attributes: object) -> list[Expr]:
    """ONNX checks the call. An attribute that is None or an empty list is left out."""
    operands = [None if x is None else ImportedTensor(_bound(node, x)) for x in inputs]
    names = ["" if x is None else f"input {at}" for at, x in enumerate(inputs)]
    given = {name: value for name, value in attributes.items() if value not in (None, [])}
    proto = helper.make_node(op_type, names, ["output"], **given)  # type: ignore[arg-type]
    infer(proto, _OPSET, operands)
    return node.inner_results(proto, _OPSET, operands)


def apply(node: Node, op_type: str, *inputs: Value | None, **attributes: object) -> Expr:
    return apply_all(node, op_type, *inputs, **attributes)[0]


def _bound(node: Node, value: Value) -> Value:
    if ImportedTensor(value).is_known:
        return value
    return array_of(value) if is_constant(value) else node.emit(value)


def inputs_of(node: Node, needed: tuple[int, ...], count: int) -> list[Value | None]:
    """All `count` of them, with None for those that are left out."""
    if not all(map(node.has, needed)) or any(map(node.has, range(count, len(node.inputs)))):
        raise Invalid("it lacks an input, or has too many")
    return [*node.inputs, *[None] * count][:count]


def attributes_of(node: Node, *names: str) -> dict[str, object]:
    return {name: node.attribute(name) for name in names}


def shaped(node: Node, position: int, *shapes: Shape) -> Expr:
    """An input that must have one of these shapes."""
    if node.shape(position) not in shapes and not any(node.fit(position, x) for x in shapes):
        wanted = " or ".join(dict.fromkeys(map(shape_text, shapes)))
        raise Invalid(f"input {position} is {shape_text(node.shape(position))}, not {wanted}")
    return node.tensor(position)


def with_bias(node: Node, x: Expr, position: int) -> Expr:
    """If the node has one, along the last axis."""
    if not node.has(position):
        return x
    return apply(node, "Add", x := node.emit(x), shaped(node, position, shape_of(x)[-1:]))
