"""Which shapes operands must have to meet in one operation."""

from collections.abc import Sequence

from ..ir.extents import Shape, Size, is_fixed, most
from ..support.errors import shape_text
from .refusals import Invalid


def common_axis(sizes: Sequence[Size]) -> Size:
    """Of axes that must be equal. A fixed one is kept, and else the first."""
    return next(filter(is_fixed, sizes), sizes[0])


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    """An axis that varies is not stretched in a run where it is 1, unless it is never longer."""
    result = []
    for back in range(max(map(len, shapes)), 0, -1):
        sizes = [shape[-back] for shape in shapes if len(shape) >= back and shape[-back] != 1]
        sizes = [n for n in sizes if is_fixed(n) or most(n) > 1] or sizes
        if len(set(filter(is_fixed, sizes))) > 1:
            raise Invalid(f"the shapes {' and '.join(map(shape_text, shapes))} do not match")
        result.append(common_axis(sizes) if sizes else 1)
    return tuple(result)


def within(shape: Shape, whole: Shape) -> Shape:
    """An operand's shape, written with the axes of the result that it is broadcast to."""
    pairs = zip(shape, whole[len(whole) - len(shape) :], strict=True)
    return tuple(1 if n == 1 or most(n) == 1 < most(other) else other for n, other in pairs)


def for_product(left: Shape, right: Shape) -> list[Shape]:
    depth = common_axis([left[-1], right[-min(2, len(right))]])
    batch = broadcast_shape(left[:-2], right[:-2])
    return [
        (*within(left[:-2], batch), *left[-2:-1], depth),
        (*within(right[:-2], batch), depth, *right[1:][-1:]),
    ]


def for_concat(shapes: Sequence[Shape], axis: int) -> list[Shape]:
    common = [common_axis(sizes) for sizes in zip(*shapes, strict=True)]
    return [(*common[:axis], shape[axis], *common[axis + 1 :]) for shape in shapes]
