"""Building blocks of converters. Most of them compute at once what is constant."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx
from tvm.relax import op

from ..ir.graph import Expr, array_of, constant, dtype_of, is_constant, shape_of
from ..support.errors import shape_text
from .node import Invalid, Misfit, Node, Unsupported, take

# A kernel has an argument for each part, and all of them must be held until it runs.
_MOST_PARTS = 32
_MOST_TABLE_ELEMENTS = 2**26


def check_table(*shape: int) -> None:
    """Before making a constant whose size comes from the graph's dimensions."""
    if math.prod(map(int, shape)) > _MOST_TABLE_ELEMENTS:
        raise Unsupported(f"sizes that need a table of over {_MOST_TABLE_ELEMENTS} positions")


def reshaped(old: Sequence[int], new: Sequence[int]) -> tuple[int, ...]:
    """`new`, with its -1 worked out."""
    try:
        return np.broadcast_to(False, old).reshape(tuple(map(int, new))).shape
    except ValueError:
        raise Invalid(f"a tensor of {shape_text(old)} does not fit {shape_text(new)}") from None


def reshape(node: Node, x: Expr, shape: Sequence[int]) -> Expr:
    x = node.emit(x)
    shape = reshaped(shape_of(x), shape)
    if is_constant(x):
        return constant(array_of(x).reshape(shape))
    return x if shape == shape_of(x) else node.emit(op.reshape(x, shape))


def transpose(node: Node, x: Expr, axes: Sequence[int]) -> Expr:
    if is_constant(x):
        return constant(array_of(x).transpose(axes))
    x = node.emit(x)
    moved = [axis for axis in axes if shape_of(x)[axis] != 1]
    if moved == sorted(moved):
        return reshape(node, x, [shape_of(x)[axis] for axis in axes])
    return node.emit(op.permute_dims(x, list(axes)))


def concat(node: Node, parts: Sequence[Expr], axis: int) -> Expr:
    if all(map(is_constant, parts)):
        return constant(np.concatenate(list(map(array_of, parts)), axis))
    if len(parts) > _MOST_PARTS:
        starts = range(0, len(parts), _MOST_PARTS)
        joined = [node.emit(concat(node, parts[at : at + _MOST_PARTS], axis)) for at in starts]
        return concat(node, joined, axis)
    return op.concat(list(parts), axis) if len(parts) > 1 else parts[0]


def matmul(left: Expr, right: Expr) -> Expr:
    if is_constant(left) and is_constant(right):
        return constant(array_of(left) @ array_of(right))
    return op.matmul(left, right)


def from_libm(name: str, *operands: Expr) -> Expr:
    dtype = str(operands[0].ty.dtype)
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)


def broadcast(node: Node, function: Callable[..., Expr], *operands: Expr) -> Expr:
    """Applies a function of scalars."""
    operands = tuple(map(node.emit, operands))
    shapes = list(map(shape_of, operands))

    def element(*arguments: Expr) -> Expr:
        tensors, at = arguments[: len(shapes)], arguments[len(shapes) :]
        return function(*(load(x, at) for x in tensors))

    return node.compute(np.broadcast_shapes(*shapes), element, *operands)


def load(x: Expr, at: Sequence[Expr]) -> Expr:
    """The element of a TE tensor that broadcasting puts at these coordinates."""
    trailing = at[len(at) - len(x.shape) :]
    return x(*(0 if int(n) == 1 else i for i, n in zip(trailing, x.shape, strict=True)))


def unravel(flat: Expr, shape: Sequence[int]) -> list[Expr]:
    """In the operators that TVM's analysis knows best."""
    return [flat // math.prod(shape[at + 1 :]) % n for at, n in enumerate(shape)]


def replaced(at: Sequence[Expr], axis: int, index: Expr) -> list[Expr]:
    return [*at[:axis], index, *at[axis + 1 :]]


def in_range(indices: np.ndarray, extent: int | np.ndarray) -> np.ndarray:
    if ((indices < -extent) | (indices >= extent)).any():
        raise Misfit("a constant index that is out of range")
    return (indices % extent).astype("int64")


def unless(node: Node, is_bad: Callable[[Expr], Expr], x: Expr) -> Expr:
    """The same integers, or a failed run if one of them is bad."""
    flags = broadcast(node, lambda value: is_bad(value).astype("int64"), x)
    return node.emit(op.add(x, take(constant([0], dtype_of(x)), flags, 0)))


def number(typed: Expr, value: float) -> Expr:
    """A scalar of another's type."""
    return tirx.const(value, str(typed.ty.dtype))
