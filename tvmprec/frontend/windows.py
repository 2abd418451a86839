"""The attributes that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm.relax import op

from ..ir.extents import Size, is_fixed, maximum, settled
from ..ir.graph import Expr, constant, dtype_of, shape_of
from ..ir.operators import padded
from .node import Node
from .refusals import Invalid, Misfit, Unsupported


@dataclass(frozen=True)
class Geometry:
    size: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Size]
    after: list[Size]

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * step + 1 for n, step in zip(self.size, self.dilations, strict=True)]

    def steps(self, extents: Sequence[Size]) -> list[Size]:
        """How many windows fit along each axis."""
        parts = zip(extents, self.before, self.after, self.spans, self.strides, strict=True)
        return [(n + a + b - span) // stride + 1 for n, a, b, span, stride in parts]

    def call(self, kind: str, *operands: Expr, **more: object) -> Expr:
        padding = [*self.before, *self.after]
        if not is_fixed(*padding):  # A kernel's own padding is fixed.
            x, leading = operands[0], shape_of(operands[0])[:2]
            extents = map(sum, zip(shape_of(x)[2:], self.before, self.after, strict=True))
            fill = constant(_lowest(dtype_of(x)) if kind == "max_pool" else 0, dtype_of(x))
            operands = padded(x, fill, [0, 0, *self.before], [*leading, *extents]), *operands[1:]
            padding = [0] * len(padding)
        function = getattr(op.nn, f"{kind}{len(self.size)}d")
        return function(
            *operands, strides=self.strides, padding=padding, dilation=self.dilations, **more
        )


def _lowest(dtype: str) -> float:
    return -np.inf if "float" in dtype else np.iinfo(dtype).min


def geometry(node: Node, size: list[int]) -> Geometry:
    """With the explicit padding only."""
    rank = len(size)
    if not 1 <= rank <= 3 or rank != len(node.shape()) - 2:
        raise Unsupported(f"a window of {rank} axes on a tensor of {len(node.shape())}")
    node.require("kernel_shape", size)
    node.require("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    pads = node.attribute("pads", [0] * 2 * rank)
    if min(pads) < 0 or (any(pads) and node.attribute("auto_pad") == "VALID"):
        raise Unsupported(f"pads={pads}")
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    if len(pads) != 2 * rank or min(*size, *strides, *dilations) < 1:
        raise Invalid("its window, strides, dilations or pads are malformed")
    return Geometry(size, strides, dilations, pads[:rank], pads[rank:])


def split_padding(node: Node, window: Geometry, axis: int, total: Size) -> None:
    smaller, larger = settled(total // 2), settled(total - total // 2)
    is_upper = node.attribute("auto_pad") == "SAME_UPPER"
    window.before[axis], window.after[axis] = (smaller, larger) if is_upper else (larger, smaller)


def sliding(node: Node, size: list[int]) -> Geometry:
    window = geometry(node, size)
    for axis, extent in enumerate(node.shape()[2:]):
        stride, span = window.strides[axis], window.spans[axis]
        if node.attribute("auto_pad", "").startswith("SAME"):
            split_padding(
                node, window, axis, maximum(0, (extent - 1) // stride * stride + span - extent)
            )
        room = extent + window.before[axis] + window.after[axis]
        if is_fixed(room) and room < span and not node.attribute("ceil_mode"):
            raise Misfit("a window that is larger than its padded input")
        if not is_fixed(extent):
            shortest = span - (stride - 1) * node.attribute("ceil_mode", 0) - (room - extent)
            problem = "its window needs an axis of at least {}, and gets {}"
            node.emitter.require(
                maximum(shortest, 1) - extent, problem, maximum(shortest, 1), extent
            )
    return window
