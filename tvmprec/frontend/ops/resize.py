"""Resize, one axis at a time: each output is a weighted sum of inputs that are picked here."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import ir, te
from tvm.relax import op

from ...ir.extents import is_fixed, minimum, typical
from ...ir.graph import Expr, constant, shape_of
from ...schedules.builder import index
from ..node import Node, converts, take
from ..refusals import Invalid, Unsupported
from ..tensors import check_table, replaced
from .resize_varying import resized, sizes_and_scales

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners")
_CROP = "tf_crop_and_resize"
_MOST_UNROLLED_TAPS = 4


@converts("Resize", "Upsample")
def _resize(node: Node) -> Expr:
    node.require("mode", "nearest", "linear", "cubic")
    node.require("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    node.require("nearest_mode", *_ROUNDINGS)
    node.require(
        "coordinate_transformation_mode", *_COORDINATES, "asymmetric", "tf_half_pixel_for_nn", _CROP
    )
    node.ignore("extrapolation_value", "cubic_coeff_a", "exclude_outside", "antialias")
    if node.attribute("mode", "nearest") != "nearest" and "float" not in node.dtype():
        raise Unsupported("interpolating integers")
    x, shape = node.tensor(), node.shape()
    axes = [node.axis(axis) for axis in node.attribute("axes", range(len(shape)))]
    is_given = all(node.is_known(at) for at in range(1, len(node.inputs)) if node.has(at))
    if not (is_given and is_fixed(*shape)):
        return _with_varying_axes(node, axes)
    extents = np.array([shape[axis] for axis in axes], "float32")
    if node.has(3) and node.array(3).size:
        sizes = node.array(3)
        scales = sizes.astype("float32") / extents
        if (policy := node.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = np.floor(scales * extents + 0.5).astype("int64")
    else:
        scales = np.array(node.setting("scales", 1 if node.opset < 11 else 2), "float32")
        check_table(np.nan_to_num(np.abs(scales * extents.astype("float64"))).max())
        sizes = (scales * extents).astype("int64")
    crops = node.attribute("coordinate_transformation_mode") == _CROP
    roi = node.array(1) if crops else np.repeat([0, 1], len(axes))
    if roi.size != 2 * len(axes):
        raise Invalid("its roi does not have two ends for each axis")
    regions = roi.astype("float32").reshape(2, -1).T
    outside = {}
    steps = zip(axes, scales, sizes.tolist(), regions, strict=True)
    for axis, scale, size, (start, end) in sorted(steps, key=lambda x: _turn(x[0], x[1] > 1)):
        if (scale, start, end) == (1, 0, 1):
            continue
        if size < 1:
            raise Invalid(f"it leaves axis {axis} with {size} elements")
        check_table(size, 4)
        if crops:
            last, at = np.float32(shape[axis] - 1), np.arange(size, dtype="float32")
            middle = (start + end) / 2 * last + at
            sources = start * last + at * (end - start) * last / (size - 1) if size > 1 else middle
            outside[axis] = (sources < 0) | (sources > last)
        else:
            sources = _sources(node, shape[axis], size, scale)
        x = _along(node, x, axis, sources, scale)
    for axis, flags in outside.items():
        if flags.any():
            column = constant(flags.reshape(-1, *[1] * (len(shape) - axis - 1)))
            x = op.where(column, node.number(node.attribute("extrapolation_value", 0)), x)
    return x


def _turn(axis: int, grows: bool) -> tuple[bool, int]:
    """The last axis is gathered element by element, so its turn is when the tensor is smallest."""
    return grows, -axis if grows else axis


def _with_varying_axes(node: Node, axes: list[int]) -> Expr:
    node.require("keep_aspect_ratio_policy", "stretch")
    if node.attribute("coordinate_transformation_mode") == _CROP:
        raise Unsupported("cropping where a size varies")
    x, shape = node.tensor(), node.shape()
    sizes = dict(zip(axes, sizes_and_scales(node, axes), strict=True))
    for axis in sorted(sizes, key=lambda a: _turn(a, typical(sizes[a][0]) > typical(shape[a]))):
        extent, (size, scale) = shape[axis], sizes[axis]
        if size == extent and (scale is None or (isinstance(scale, np.floating) and scale == 1)):
            continue
        node.emitter.require(
            1 - minimum(size, extent), "it resizes an axis of {} to {}", extent, size
        )
        if is_fixed(size, extent) and not isinstance(scale, ir.Expr):
            check_table(size, 4)
            scale = np.float32(size) / np.float32(extent) if scale is None else scale
            x = _along(node, x, axis, _sources(node, extent, size, scale), scale)
        else:
            x = resized(node, x, axis, size, scale)
    return x


def _sources(node: Node, extent: int, size: int, scale: np.float32) -> np.ndarray:
    """Where each output lies among the inputs. Ties depend on this being float32."""
    at = np.arange(size, dtype="float32")
    mode = node.attribute("coordinate_transformation_mode", "half_pixel")
    if node.opset < 11 or mode == "asymmetric":
        return at / scale
    if mode == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    if size == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return at
    if mode == "align_corners":
        return at * (extent - 1) / (size - 1)
    offset = extent / 2 * (1 - size / (scale * extent)) if mode == "half_pixel_symmetric" else 0
    return offset + (at + 0.5) / scale - 0.5


def _along(node: Node, x: Expr, axis: int, sources: np.ndarray, scale: np.float32) -> Expr:
    extent, mode = node.shape()[axis], node.attribute("mode", "nearest")

    def picked(positions: np.ndarray) -> Expr:
        return take(x, constant(positions.clip(0, extent - 1), "int64"), axis)

    if mode == "nearest":
        old_rounding = "floor" if scale > 1 else "ceil"
        rounding = node.attribute(
            "nearest_mode", old_rounding if node.opset < 11 else "round_prefer_floor"
        )
        return node.emit(picked(_ROUNDINGS[rounding](sources)))
    # Antialiasing stretches the filter over all the inputs that an output covers.
    squeeze = min(scale, np.float32(1)) if node.attribute("antialias", 0) else 1
    reach = math.ceil((1 if mode == "linear" else 2) / squeeze)
    check_table(reach, len(sources))
    taps = np.floor(sources) + np.arange(1 - reach, 1 + reach)[:, None]
    d, a = np.abs(taps - sources) * squeeze, node.attribute("cubic_coeff_a", -0.75)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    weights = (1 - d).clip(0) if mode == "linear" else np.where(d <= 1, near, far * (d < 2))
    if excludes := node.attribute("exclude_outside", 0):
        weights = weights * ((taps >= 0) & (taps < extent))
    if excludes or squeeze < 1:
        totals = weights.sum(0)
        weights /= np.where(totals == 0, 1, totals)
    if len(taps) > _MOST_UNROLLED_TAPS:

        def element(source: Expr, places: Expr, shares: Expr, *at: Expr) -> Expr:
            tap = te.reduce_axis((index(0), index(len(taps))))
            value = source(*replaced(at, axis, places(tap, at[axis])))
            return te.sum(value * shares(tap, at[axis]), tap)

        tables = constant(taps.clip(0, extent - 1), "int64"), node.number(weights)
        return node.compute(replaced(shape_of(x), axis, len(sources)), element, x, *tables)
    column = (-1, *[1] * (len(node.shape()) - axis - 1))
    terms = [
        op.multiply(picked(t), node.number(w.reshape(column)))
        for t, w in zip(taps, weights, strict=True)
    ]
    return node.emit(functools.reduce(op.add, terms))
