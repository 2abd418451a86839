"""Operators that cut a tensor, or pad it."""

import itertools

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.extents import Size, choose, clamped, is_fixed, maximum, minimum, settled
from ...ir.graph import Expr, constant, shape_of
from ...ir.operators import padded, pick, sliced
from ..node import Node, Value, converts, take
from ..refusals import Invalid, Misfit
from ..tensors import check_table, load, positions, replaced, reshape

_Sides = dict[int, tuple[Size, Size]]


def _picked(node: Node, x: Value, axis: int, first: Size, count: Size, step: int = 1) -> Value:
    """An empty result of fixed shape is a constant, which a Concat can drop."""
    shape = x.shape if isinstance(x, np.ndarray) else shape_of(x)
    result = replaced(shape, axis, count)
    if 0 in result and is_fixed(*result):
        return np.empty(result, node.dtype())
    if 0 in result:
        return node.emit(op.broadcast_to(node.number(0), result))
    step = 1 if count == 1 else step
    if (first, count, step) == (0, shape[axis], 1):
        return x
    if step > 0:
        return node.emit(sliced(x, axis, first, first + (count - 1) * step + 1, step))
    if not is_fixed(first, count):
        return node.emit(pick(x, positions(node, count, lambda at: first + at * step), axis))
    check_table(count)
    return node.emit(take(x, constant(first + step * np.arange(count), "int64"), axis))


def _span(extent: Size, start: Size, end: Size, step: int) -> tuple[Size, Size]:
    """A slice's first position, and its length."""
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    # Unlike Python, ONNX clamps an early start to the first element when going backwards too.
    first = clamped(choose(start, start, start + extent), 0, high)
    last = clamped(choose(end, end, end + extent), low, high)
    count = maximum(-((first - last) // step), 0)
    if is_fixed(window := end - start) and not is_fixed(start) and window * step >= 0:
        count = minimum(count, -(-window // step))
    return settled(first), settled(count)


@converts("Slice")
def _slice(node: Node) -> Value:
    for position in filter(node.has, range(1, 5)):
        node.check_rank(position, 1)
    x, starts, ends = node.tensor(), node.size_setting("starts", 1), node.size_setting("ends", 2)
    axes, steps = (
        node.setting("axes", 3, range(len(starts))),
        node.setting("steps", 4, [1] * len(starts)),
    )
    for axis, start, end, step in zip(map(node.axis, axes), starts, ends, steps, strict=True):
        x = _picked(node, x, axis, *_span(node.shape()[axis], start, end, step), step)
    return x


@converts("Split")
def _split(node: Node) -> list[Value]:
    axis = node.axis(node.attribute("axis", 0))
    extent, count = node.shape()[axis], node.attribute("num_outputs", node.output_count)
    sizes = node.size_setting("split", 1)
    if sizes is None:
        ends = [minimum(-(-extent // count) * at, extent) for at in range(count + 1)]
        sizes = [settled(b - a) for a, b in itertools.pairwise(ends)]
    elif len(sizes) != count:
        raise Invalid(f"it has {len(sizes)} sizes for {count} outputs")
    node.emitter.require_equal(sum(sizes), extent, "lengths of its parts and its input")
    parts = []
    for first, size in zip(itertools.accumulate([0, *sizes]), sizes, strict=False):
        node.emitter.require(-size, "it gives an axis of {}", size)
        parts.append(
            _picked(
                node,
                node.tensor(),
                axis,
                first,
                size if is_fixed(size) else clamped(size, 0, extent),
            )
        )
    return parts


@converts("Pad")
def _pad(node: Node) -> Expr:
    node.require("mode", "constant", "edge", "reflect", "wrap")
    rank, mode = len(node.shape()), node.attribute("mode", "constant")
    pads, axes = node.size_setting("pads", 1), node.setting("axes", 3, range(rank))
    sides = {axis: (pads[at], pads[at + len(axes)]) for at, axis in enumerate(map(node.axis, axes))}
    is_given = node.has(2) and not node.is_known(2)
    value = 0 if is_given else np.asarray(node.setting("value", 2, 0)).reshape(-1).sum().item()
    cuts = {a: (maximum(0, -b), maximum(0, -c)) for a, (b, c) in sides.items()}
    kept = {a: node.shape()[a] - sum(cut) for a, cut in cuts.items()}
    is_plain = is_fixed(*pads) and all(
        n > 0 if is_fixed(n) else cuts[a] == (0, 0) for a, n in kept.items()
    )
    if mode == "constant" and (is_given or float(value) != value or not is_plain):
        return _padded_with(node, sides, node.tensor(2) if is_given else node.number(value))
    x, widths = node.tensor(), [0] * 2 * rank
    for axis, (before, after) in sides.items():
        if is_fixed(kept[axis]) and kept[axis] < 1:
            raise Misfit("cropping a whole axis away")
        added = (maximum(0, before), maximum(0, after))
        if mode == "constant" or not any(added):
            x, widths[2 * axis : 2 * axis + 2] = (
                _picked(node, x, axis, cuts[axis][0], kept[axis]),
                added,
            )
        elif is_fixed(kept[axis], *added):
            check_table(kept[axis] + sum(added))
            inside = cuts[axis][0] + np.arange(kept[axis])
            x = node.emit(take(x, constant(np.pad(inside, added, mode)), axis))
        else:
            length = node.emitter.length(node.shape()[axis] + before + after)
            x = node.emit(
                pick(x, _continued(node, cuts[axis][0], kept[axis], added[0], length), axis)
            )
    return op.nn.pad(x, widths, "constant", float(value)) if any(widths) else x


def _continued(node: Node, first: Size, kept: Size, before: Size, length: Size) -> Expr:
    """The positions that an axis is padded from."""
    node.emitter.require(1 - kept, "it pads from an axis of {}", kept)
    mode, period = node.attribute("mode"), maximum(2 * kept - 2, 1)

    def position(at: Expr) -> Expr:
        if mode == "edge":
            return first + tirx.min(tirx.max(at - before, 0), kept - 1)
        turn = (at - before) % (kept if mode == "wrap" else period)
        return first + (turn if mode == "wrap" else tirx.min(turn, period - turn))

    return positions(node, length, position)


def _padded_with(node: Node, sides: _Sides, value: Expr) -> Expr:
    """For what Relax's own padding cannot do."""
    widths = [sides.get(axis, (0, 0)) for axis in range(len(node.shape()))]
    shape = [n + sum(added) for n, added in zip(node.shape(), widths, strict=True)]
    starts, fill = [before for before, _ in widths], reshape(node, value, ())
    if not is_fixed(*shape, *starts, *node.shape()):
        pairs = zip(shape, node.shape(), strict=True)
        return padded(
            node.tensor(),
            fill,
            starts,
            [n if n == old else node.emitter.length(n) for n, old in pairs],
        )

    def element(x: Expr, fill: Expr, *at: Expr) -> Expr:
        place = [i - before for i, before in zip(at, starts, strict=True)]
        inside = [tirx.And(i >= 0, i < n) for i, n in zip(place, node.shape(), strict=True)]
        return tirx.if_then_else(tirx.all(*inside), x(*place), load(fill, at))

    return node.compute(shape, element, node.tensor(), fill)
