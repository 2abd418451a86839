"""Building blocks of converters. Most of them compute at once what is constant."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx
from tvm.relax import op

from ..ir.extents import Shape, Size, is_fixed, settled
from ..ir.graph import Expr, array_of, constant, dtype_of, is_constant, shape_of
from ..ir.operators import pick
from ..ir.variables import as_expr, size_of
from ..support.errors import shape_text
from .broadcasting import broadcast_shape
from .node import Node, take
from .refusals import Invalid, Misfit, Unsupported

# A kernel has an argument for each part, and all of them must be held until it runs.
_MOST_PARTS = 32
_MOST_TABLE_ELEMENTS = 2**26


def check_table(*shape: int) -> None:
    """Before making a constant whose size comes from the graph's dimensions."""
    if math.prod(map(int, shape)) > _MOST_TABLE_ELEMENTS:
        raise Unsupported(f"sizes that need a table of over {_MOST_TABLE_ELEMENTS} positions")


def reshaped(node: Node, old: Shape, new: Sequence[Size]) -> Shape:
    """`new`, with its -1 worked out."""
    misfit = Invalid(f"a tensor of {shape_text(old)} does not fit {shape_text(new)}")
    if is_fixed(*old, *new):
        try:
            return np.broadcast_to(False, old).reshape(tuple(map(int, new))).shape
        except ValueError:
            raise misfit from None
    sizes, total = [int(n) if is_fixed(n) else n for n in new], math.prod(old)
    rest = math.prod(n for n in sizes if n != -1)
    if sizes.count(-1) > 1 or any(is_fixed(n) and n < -1 for n in sizes) or rest == 0:
        raise misfit
    shape = tuple(settled(total // rest) if n == -1 else n for n in sizes)
    node.emitter.require_equal(total, math.prod(shape), "numbers of elements")
    return shape


def filled(node: Node, value: np.ndarray, shape: Sequence[Size]) -> Expr:
    """With one number everywhere."""
    if is_fixed(*shape):
        return constant(np.broadcast_to(value, shape))
    return node.emit(op.broadcast_to(constant(value), list(shape)))


def positions(node: Node, count: Size, position: Callable[[Expr], Expr]) -> Expr:
    """For `pick`, so each must lie within its axis."""
    return node.compute([count], lambda at: position(at).astype("int64"))


def reversed_along(node: Node, x: Expr, axis: int) -> Expr:
    if is_fixed(extent := shape_of(x)[axis]):
        check_table(extent)
        return take(x, constant(np.arange(extent)[::-1]), axis)
    return pick(x, positions(node, extent, lambda at: extent - 1 - at), axis)


def reshape(node: Node, x: Expr, shape: Sequence[Size]) -> Expr:
    x = node.emit(x)
    shape = reshaped(node, shape_of(x), shape)
    if is_constant(x) and is_fixed(*shape):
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
    operands = tuple(node.emitter.broadcastable(list(map(node.emit, operands)), node.serves))
    shapes = list(map(shape_of, operands))

    def element(*arguments: Expr) -> Expr:
        tensors, at = arguments[: len(shapes)], arguments[len(shapes) :]
        return function(*(load(x, at) for x in tensors))

    return node.compute(broadcast_shape(*shapes), element, *operands)


def load(x: Expr, at: Sequence[Expr]) -> Expr:
    """The element of a TE tensor that broadcasting puts at these coordinates."""
    trailing = at[len(at) - len(x.shape) :]
    return x(*(0 if size_of(n) == 1 else i for i, n in zip(trailing, x.shape, strict=True)))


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


def number(typed: Expr, value: float | Size) -> Expr:
    """A scalar of another's type."""
    if not is_fixed(value):
        return as_expr(value).astype(str(typed.ty.dtype))
    return tirx.const(value, str(typed.ty.dtype))
