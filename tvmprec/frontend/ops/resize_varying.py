"""Resize along an axis whose length varies. Each run computes its taps and their weights."""

import functools
from collections.abc import Sequence

import numpy as np
from tvm import ir, tirx
from tvm.relax import op

from ...ir.extents import Size, is_fixed, maximum
from ...ir.graph import Expr, constant, shape_of
from ...ir.operators import pick
from ...ir.variables import as_expr
from ..emitter import INT64_RANGE
from ..node import Node, take
from ..refusals import Invalid, Unsupported
from ..tabulated import Tabulated
from .sample import bounded

# A number, a float32 that a run computes, or None for the ratio of the lengths.
Scale = np.float32 | Expr | None


def sizes_and_scales(node: Node, axes: Sequence[int]) -> list[tuple[Size, Scale]]:
    extents = [node.shape()[axis] for axis in axes]
    if node.has(3) and 0 not in node.shape(3):
        sizes = zip(node.sizes(3), extents, strict=True)
        return [(n if n == old else node.emitter.length(n), None) for n, old in sizes]
    position = 1 if node.opset < 11 else 2
    if node.has(position) and node.shape(position) != (len(axes),):
        raise Invalid("it needs one scale for each axis")
    if not node.has(position) or node.is_known(position):
        scales = list(np.array(node.setting("scales", position), "float32"))
    else:
        known = node.known_sizes(position)
        scales = [
            np.float32(known[at])
            if known is not None and not isinstance(known[at], Tabulated)
            else node.emit(take(node.tensor(position), constant(at, "int64"), 0))
            for at in range(len(axes))
        ]
    return [(_scaled(node, n, scale), scale) for n, scale in zip(extents, scales, strict=True)]


def _scaled(node: Node, extent: Size, scale: np.float32 | Expr) -> Size:
    ends = INT64_RANGE
    if not isinstance(scale, ir.Expr):
        if is_fixed(extent):
            return int(scale * np.float32(extent))
        if table := Tabulated.of(extent, "float32"):
            values = table.values * scale
            if (size := Tabulated(extent, values).truncated()) is not None:
                return size
            ends = int(values.min()), int(values.max())
        scale = constant(scale)
    product = op.multiply(op.astype(node.emitter.integers([extent]), "float32"), scale)
    return node.emitter.length(node.emitter.define(product, node.serves, ends))


def _float(size: Size) -> Expr:
    return as_expr(size).astype("float32")


def _quotient(a: Expr, b: Expr) -> Expr:
    """Rounded as in float32. TVM may multiply by a reciprocal, which float64 hides."""
    return (a.astype("float64") / b.astype("float64")).astype("float32")


def _source(node: Node, at: Expr, extent: Size, size: Size, scale: Expr) -> Expr:
    """As `_sources` in resize.py."""
    x, mode = at.astype("float32"), node.attribute("coordinate_transformation_mode", "half_pixel")
    if node.opset < 11 or mode == "asymmetric":
        return _quotient(x, scale)
    if mode == "align_corners":
        return _quotient(x * _float(extent - 1), _float(maximum(size - 1, 1)))
    centre = _quotient(x + 0.5, scale)
    if mode == "tf_half_pixel_for_nn":
        return centre
    if mode == "half_pixel_symmetric":
        centre += _float(extent) * 0.5 * (1 - _quotient(_float(size), scale * _float(extent)))
    return (
        tirx.Select(as_expr(size) > 1, centre - 0.5, x)
        if mode == "pytorch_half_pixel"
        else centre - 0.5
    )


def resized(node: Node, x: Expr, axis: int, size: Size, scale: Scale) -> Expr:
    extent, mode = shape_of(x)[axis], node.attribute("mode", "nearest")
    if node.attribute("antialias", 0) and mode != "nearest":
        raise Unsupported("antialiasing along an axis whose length varies")
    if scale is None:
        factor = node.compute((), lambda: _quotient(_float(size), _float(extent)))
    else:
        factor = scale if isinstance(scale, ir.Expr) else constant(scale)
    sources = node.compute([size], lambda s, at: _source(node, at, extent, size, s()), factor)

    def picked(place: Expr) -> Expr:
        def inside(sources: Expr, scale: Expr, at: Expr) -> Expr:
            whole = bounded(place(sources(at), scale()), 0, 2.0**31).astype("int64")
            return tirx.min(whole, extent - 1)

        return pick(x, node.compute([size], inside, sources, factor), axis)

    if mode == "nearest":
        return node.emit(picked(functools.partial(_nearest, node)))
    taps = range(2) if mode == "linear" else range(-1, 3)

    def share(tap: int, sources: Expr, at: Expr, *_: Expr) -> Expr:
        weights = [_weight(node, sources(at), each, extent) for each in taps]
        own = weights[taps.index(tap)]
        return (own / sum(weights) if node.attribute("exclude_outside", 0) else own).astype(
            node.dtype()
        )

    column = (size, *[1] * (len(node.shape()) - axis - 1))
    terms = [
        op.multiply(
            picked(lambda source, _, tap=tap: tirx.floor(source) + tap),
            node.compute(column, functools.partial(share, tap), sources),
        )
        for tap in taps
    ]
    return node.emit(functools.reduce(op.add, terms))


def _nearest(node: Node, source: Expr, scale: Expr) -> Expr:
    if node.opset < 11:
        return tirx.Select(scale > 1, tirx.floor(source), tirx.ceil(source))
    return {
        "round_prefer_floor": tirx.ceil(source - 0.5),
        "round_prefer_ceil": tirx.floor(source + 0.5),
        "floor": tirx.floor(source),
        "ceil": tirx.ceil(source),
    }[node.attribute("nearest_mode", "round_prefer_floor")]


def _weight(node: Node, source: Expr, tap: int, extent: Size) -> Expr:
    place = tirx.floor(source) + tap
    d, a = tirx.abs(place - source), node.attribute("cubic_coeff_a", -0.75)
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    weight = 1 - d if node.attribute("mode") == "linear" else near if tap in (0, 1) else far
    if node.attribute("exclude_outside", 0):
        return weight * tirx.And(place >= 0, place < _float(extent)).astype("float32")
    return weight
