"""Resize, one axis at a time: each output is a weighted sum of inputs that are picked here."""

import functools
from collections.abc import Callable

import numpy as np
from tvm.relax import op

from ..passes.graph import Expr, constant
from .node import Node, Unsupported, converts, take

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners")


@converts("Resize", "Upsample")
def _resize(node: Node) -> Expr:
    node.require("mode", "nearest", "linear", "cubic")
    node.require("antialias", 0)
    node.require("keep_aspect_ratio_policy", "stretch")
    node.require("nearest_mode", *_ROUNDINGS)
    node.require(
        "coordinate_transformation_mode", *_COORDINATES, "asymmetric", "tf_half_pixel_for_nn"
    )
    node.ignore("extrapolation_value", "cubic_coeff_a", "exclude_outside")
    if node.attribute("mode", "nearest") != "nearest" and "float" not in node.dtype():
        raise Unsupported("interpolating integers")
    x, shape = node.tensor(), node.shape()
    axes = [node.axis(axis) for axis in node.attribute("axes", range(len(shape)))]
    extents = np.array([shape[axis] for axis in axes], "float32")
    if node.has(3) and node.array(3).size:
        sizes = node.array(3)
        scales = sizes.astype("float32") / extents
    else:
        scales = np.array(node.setting("scales", 1 if node.opset < 11 else 2), "float32")
        sizes = (scales * extents).astype("int64")
    for axis, scale, size in zip(axes, scales, sizes.tolist(), strict=True):
        if scale != 1:
            x = _along(node, x, axis, _sources(node, shape[axis], size, scale), scale)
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
    taps = np.floor(sources) + np.array([0, 1] if mode == "linear" else [-1, 0, 1, 2])[:, None]
    d, a = np.abs(taps - sources), node.attribute("cubic_coeff_a", -0.75)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    weights = 1 - d if mode == "linear" else np.where(d <= 1, near, far)
    if node.attribute("exclude_outside", 0):
        weights = weights * ((taps >= 0) & (taps < extent))
        weights /= weights.sum(0)
    column = (-1, *[1] * (len(node.shape()) - axis - 1))
    terms = [
        op.multiply(picked(t), node.number(w.reshape(column)))
        for t, w in zip(taps, weights, strict=True)
    ]
    return node.emit(functools.reduce(op.add, terms))
