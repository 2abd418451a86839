"""Operators that rearrange or pick elements."""

import math
from collections.abc import Sequence

import numpy as np
from tvm.relax import op

from ..passes.graph import Expr, constant, shape_of
from .node import Node, Unsupported, Value, converts, take


def _reshaped(node: Node, shape: Sequence[int]) -> Expr:
    shape = np.broadcast_to(False, node.shape()).reshape(shape).shape
    return node.tensor() if shape == node.shape() else op.reshape(node.tensor(), shape)


@converts("Reshape")
def _reshape(node: Node) -> Expr:
    copies_zero = not node.attribute("allowzero", 0)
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
    return _reshaped(node, blank.squeeze(tuple(axes) if axes else None).shape)


@converts("Transpose")
def _transpose(node: Node) -> Expr:
    rank = len(node.shape())
    axes = node.attribute("perm") or list(reversed(range(rank)))
    return node.tensor() if axes == list(range(rank)) else op.permute_dims(node.tensor(), axes)


@converts("Concat")
def _concat(node: Node) -> Expr:
    parts = [node.tensor(at) for at in range(len(node.inputs)) if math.prod(node.shape(at))]
    axis = node.axis(node.attribute("axis"))
    return op.concat(parts, axis) if len(parts) > 1 else parts[0]


def _picked(node: Node, x: Value, axis: int, positions: range) -> Value:
    """An empty result is a constant, which a Concat can drop."""
    if isinstance(x, np.ndarray) or not positions:
        shape = x.shape if isinstance(x, np.ndarray) else shape_of(x)
        return np.empty((*shape[:axis], len(positions), *shape[axis + 1 :]), node.dtype())
    if positions == range(shape_of(x)[axis]):
        return x
    if positions.step < 0:
        return node.emit(take(x, constant(positions, "int64"), axis))
    step = positions.step if len(positions) > 1 else 1
    return node.emit(op.strided_slice(x, [axis], [positions[0]], [positions[-1] + 1], [step]))


@converts("Slice")
def _slice(node: Node) -> Value:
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


def _in_range(indices: np.ndarray, extent: int | np.ndarray) -> np.ndarray:
    if ((indices < -extent) | (indices >= extent)).any():
        raise Unsupported("a constant index that is out of range")
    return (indices % extent).astype("int64")


@converts("Gather")
def _gather(node: Node) -> Expr:
    axis = node.axis(node.attribute("axis", 0))
    if node.is_known(1):
        return take(node.tensor(), constant(_in_range(node.array(1), node.shape()[axis])), axis)
    return take(node.tensor(), node.tensor(1), axis)


def _gather_flat(node: Node, coordinates: Sequence[np.ndarray]) -> Expr:
    """Index the leading axes."""
    leading, rest = node.shape()[: len(coordinates)], node.shape()[len(coordinates) :]
    rows = np.ravel_multi_index(tuple(coordinates), leading)
    return take(op.reshape(node.tensor(), (math.prod(leading), *rest)), constant(rows, "int64"), 0)


@converts("GatherND")
def _gather_nd(node: Node) -> Expr:
    indices, batch_axes = node.array(1), node.attribute("batch_dims", 0)
    extents = np.array(node.shape()[batch_axes : batch_axes + indices.shape[-1]])
    batches = np.indices(indices.shape[:-1])[:batch_axes]
    return _gather_flat(node, [*batches, *np.moveaxis(_in_range(indices, extents), -1, 0)])


@converts("GatherElements")
def _gather_elements(node: Node) -> Expr:
    axis, coordinates = node.axis(node.attribute("axis", 0)), list(np.indices(node.shape(1)))
    coordinates[axis] = _in_range(node.array(1), node.shape()[axis])
    return _gather_flat(node, coordinates)


@converts("Expand")
def _expand(node: Node) -> Expr:
    shape = np.broadcast_shapes(node.shape(), node.array(1).tolist())
    return node.tensor() if shape == node.shape() else op.broadcast_to(node.tensor(), shape)


@converts("Tile")
def _tile(node: Node) -> Expr:
    return op.tile(node.tensor(), node.array(1).tolist())


@converts("Trilu")
def _trilu(node: Node) -> Expr:
    half = np.triu if node.attribute("upper", 1) else np.tril
    kept = half(np.ones(node.shape()[-2:], bool), node.array(1).item() if node.has(1) else 0)
    return op.where(constant(kept), node.tensor(), node.number(0))


@converts("Pad")
def _pad(node: Node) -> Expr:
    node.require("mode", "constant", "edge", "reflect", "wrap")
    x, rank, mode = node.tensor(), len(node.shape()), node.attribute("mode", "constant")
    pads, axes = node.setting("pads", 1), node.setting("axes", 3, range(rank))
    value = np.asarray(node.setting("value", 2, 0)).reshape(-1).sum().item()
    widths = [0] * 2 * rank
    for at, axis in enumerate(map(node.axis, axes)):
        before, after = pads[at], pads[at + len(axes)]
        kept = range(max(0, -before), node.shape()[axis] + min(0, after))
        if not kept:
            raise Unsupported("cropping a whole axis away")
        added = (max(0, before), max(0, after))
        if mode == "constant" or not any(added):
            x, widths[2 * axis : 2 * axis + 2] = _picked(node, x, axis, kept), added
        else:
            x = node.emit(take(x, constant(np.pad(np.array(kept), added, mode)), axis))
    if float(value) != value:
        raise Unsupported(f"the padding value {value}")
    return op.nn.pad(x, widths, "constant", float(value)) if any(widths) else x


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
    if node.is_known(0):
        return [node.tensor(1 + at + (0 if node.array(0).all() else count)) for at in range(count)]
    flag = node.emit(_reshaped(node, ()))
    if any(node.shape(1 + at) != node.shape(1 + count + at) for at in range(count)):
        raise Unsupported("branches whose results differ in shape")
    return [op.where(flag, node.tensor(1 + at), node.tensor(1 + count + at)) for at in range(count)]
