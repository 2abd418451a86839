"""Operators that rearrange or pick elements."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.graph import Expr, constant, shape_of
from ..node import Invalid, Misfit, Node, Value, broadcast_shape, converts, take
from ..tensors import check_table, concat, load, reshape, reshaped


def _reshaped(node: Node, shape: Sequence[int]) -> Expr:
    shape = reshaped(node.shape(), shape)
    return node.tensor() if shape == node.shape() else op.reshape(node.tensor(), shape)


@converts("Reshape")
def _reshape(node: Node) -> Expr:
    copies_zero = not node.attribute("allowzero", 0)
    node.check_rank(1, 1)
    shape = node.array(1).tolist()
    return _reshaped(
        node, [node.shape()[at] if n == 0 and copies_zero else n for at, n in enumerate(shape)]
    )


@converts("Flatten")
def _flatten(node: Node) -> Expr:
    return _reshaped(node, (math.prod(node.shape()[: node.attribute("axis", 1)]), -1))


@converts("Squeeze", "Unsqueeze")
def _squeeze(node: Node) -> Expr:
    axes, blank = node.setting("axes", 1), np.broadcast_to(False, node.shape())
    if node.op == "Unsqueeze":
        return _reshaped(node, np.expand_dims(blank, axes).shape)
    if node.has(1):
        node.check_rank(1, 1)
    if axes and len(set(map(node.axis, axes))) < len(axes):
        raise Invalid("it repeats an axis")
    return _reshaped(node, blank.squeeze(tuple(axes) if axes else None).shape)


@converts("Transpose")
def _transpose(node: Node) -> Expr:
    rank = len(node.shape())
    axes = node.attribute("perm") or list(reversed(range(rank)))
    node.check_rank(0, len(axes))
    return node.tensor() if axes == list(range(rank)) else op.permute_dims(node.tensor(), axes)


@converts("Concat")
def _concat(node: Node) -> Expr:
    parts = [node.tensor(at) for at in range(len(node.inputs)) if math.prod(node.shape(at))]
    axis = node.axis(node.attribute("axis"))
    return concat(node, parts, axis)


def _picked(node: Node, x: Value, axis: int, positions: range) -> Value:
    """An empty result is a constant, which a Concat can drop."""
    if isinstance(x, np.ndarray) or not positions:
        shape = x.shape if isinstance(x, np.ndarray) else shape_of(x)
        return np.empty((*shape[:axis], len(positions), *shape[axis + 1 :]), node.dtype())
    if positions == range(shape_of(x)[axis]):
        return x
    if positions.step < 0:
        check_table(len(positions))
        return node.emit(take(x, constant(positions, "int64"), axis))
    step = positions.step if len(positions) > 1 else 1
    return node.emit(op.strided_slice(x, [axis], [positions[0]], [positions[-1] + 1], [step]))


@converts("Slice")
def _slice(node: Node) -> Value:
    for position in filter(node.has, range(1, 5)):
        node.check_rank(position, 1)
    x, starts, ends = node.tensor(), node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = (
        node.setting("axes", 3, range(len(starts))),
        node.setting("steps", 4, [1] * len(starts)),
    )
    for axis, start, end, step in zip(map(node.axis, axes), starts, ends, steps, strict=True):
        extent = node.shape()[axis]
        # Unlike Python, ONNX clamps an early start to the first element when going backwards too.
        x = _picked(node, x, axis, range(extent)[max(start, -extent) : end : step])
    return x


@converts("Split")
def _split(node: Node) -> list[Value]:
    axis = node.axis(node.attribute("axis", 0))
    extent, count = node.shape()[axis], node.attribute("num_outputs", node.output_count)
    starts = np.cumsum([0, *node.setting("split", 1, [math.ceil(extent / count)] * count)])
    parts = [range(extent)[starts[at] : starts[at + 1]] for at in range(count)]
    return [_picked(node, node.tensor(), axis, part) for part in parts]


@converts("Expand")
def _expand(node: Node) -> Expr:
    node.check_rank(1, 1)
    shape = broadcast_shape(node.shape(), node.array(1).tolist())
    return node.tensor() if shape == node.shape() else op.broadcast_to(node.tensor(), shape)


@converts("Tile")
def _tile(node: Node) -> Expr:
    return op.tile(node.tensor(), node.array(1).tolist())


@converts("Trilu")
def _trilu(node: Node) -> Expr:
    sign, (*_, rows, columns) = 1 if node.attribute("upper", 1) else -1, node.shape()
    offset = reshape(node, node.tensor(1), ()) if node.has(1) else constant(0, "int64")
    kept = node.compute(
        (rows, columns), lambda k, i, j: j - i >= k() if sign > 0 else j - i <= k(), offset
    )
    return op.where(kept, node.tensor(), node.number(0))


@converts("Pad")
def _pad(node: Node) -> Expr:
    node.require("mode", "constant", "edge", "reflect", "wrap")
    rank, mode = len(node.shape()), node.attribute("mode", "constant")
    pads, axes = node.setting("pads", 1), node.setting("axes", 3, range(rank))
    sides = {axis: (pads[at], pads[at + len(axes)]) for at, axis in enumerate(map(node.axis, axes))}
    is_given = node.has(2) and not node.is_known(2)
    value = 0 if is_given else np.asarray(node.setting("value", 2, 0)).reshape(-1).sum().item()
    kept = {a: range(max(0, -b), node.shape()[a] + min(0, c)) for a, (b, c) in sides.items()}
    if mode == "constant" and (is_given or float(value) != value or not all(kept.values())):
        return _padded_with(node, sides, node.tensor(2) if is_given else node.number(value))
    x, widths = node.tensor(), [0] * 2 * rank
    for axis, (before, after) in sides.items():
        if not kept[axis]:
            raise Misfit("cropping a whole axis away")
        added = (max(0, before), max(0, after))
        if mode == "constant" or not any(added):
            x, widths[2 * axis : 2 * axis + 2] = _picked(node, x, axis, kept[axis]), added
        else:
            check_table(len(kept[axis]) + sum(added))
            x = node.emit(take(x, constant(np.pad(np.array(kept[axis]), added, mode)), axis))
    return op.nn.pad(x, widths, "constant", float(value)) if any(widths) else x


def _padded_with(node: Node, sides: dict[int, tuple[int, int]], value: Expr) -> Expr:
    """For what Relax's own padding cannot do."""
    widths = [sides.get(axis, (0, 0)) for axis in range(len(node.shape()))]

    def element(x: Expr, fill: Expr, *at: Expr) -> Expr:
        place = [i - before for i, (before, _) in zip(at, widths, strict=True)]
        inside = [tirx.And(i >= 0, i < n) for i, n in zip(place, node.shape(), strict=True)]
        return tirx.if_then_else(tirx.all(*inside), x(*place), load(fill, at))

    shape = [n + sum(added) for n, added in zip(node.shape(), widths, strict=True)]
    return node.compute(shape, element, node.tensor(), reshape(node, value, ()))


@converts("DepthToSpace", "SpaceToDepth")
def _depth_and_space(node: Node) -> Expr:
    node.require("mode", "DCR", "CRD")
    (n, c, h, w), b = node.shape(), node.attribute("blocksize")
    depth_first = node.attribute("mode", "DCR") == "DCR"
    if node.op == "SpaceToDepth":
        split, result = (n, c, h // b, b, w // b, b), (n, c * b * b, h // b, w // b)
        order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
    else:
        split = (n, b, b, c // b**2, h, w) if depth_first else (n, c // b**2, b, b, h, w)
        order = (0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3)
        result = (n, c // b**2, h * b, w * b)
    return op.reshape(op.permute_dims(op.reshape(node.tensor(), split), order), result)


@converts("If")
def _if(node: Node) -> list[Expr]:
    """Both branches are converted. The program later skips the one that is not taken."""
    count = node.output_count
    flag = node.emit(_reshaped(node, ()))
    return [op.where(flag, node.tensor(1 + at), node.tensor(1 + count + at)) for at in range(count)]
