"""Weights in int8."""

from dataclasses import dataclass

import numpy as np
from tvm import ir

from ..ir.weights import QuantizedWeight
from ..schedules.saturation import INT16_LIMIT, MOST_INT16_STEPS, int16_reach

_LARGEST = 127
_SMALLEST_SCALE = 1e-37
_MOST_STEPS = 255
_FLOAT32_NOISE = 1e-6  # A few roundings.


@dataclass(frozen=True)
class RoundedRows:
    """Weights in the form that `weight_rows` gives."""

    steps: np.ndarray
    scales: np.ndarray  # for each output channel

    @property
    def values(self) -> np.ndarray:
        return self.steps * self.scales[:, None, None]


def groups_of(product: ir.Call) -> int:
    return int(getattr(product.attrs, "groups", 1))


def weight_rows(weights: np.ndarray) -> np.ndarray:
    """Of a convolution or matrix product, as [output channels, taps, input channels]."""
    if weights.ndim == 2:
        return weights.T[:, None]
    return weights.reshape(*weights.shape[:2], -1).swapaxes(1, 2)


def recover_steps(weights: np.ndarray, axis: int) -> QuantizedWeight | None:
    """The integers behind floats that were rounded before, if each channel fits in 8 bits."""
    rows = np.moveaxis(weights, axis, 0)
    flat = rows.reshape(len(rows), -1)
    if not np.isfinite(flat).all():
        return None
    largest = np.maximum(np.abs(flat).max(1), np.float32(_SMALLEST_SCALE))
    ratios, counts = flat / largest[:, None], np.ones(len(flat), "float32")
    factors, unsettled = np.arange(2, _MOST_STEPS + 1, dtype="float32"), np.arange(len(flat))
    # `counts` steps reach the largest weight. One that falls between steps says how to refine them.
    while len(unsettled):
        steps = ratios[unsettled] * counts[unsettled, None]
        between = ~_is_whole(steps)
        odd = between.any(1)
        fits = _is_whole(steps[odd, between[odd].argmax(1), None] * factors)
        unsettled = unsettled[odd]
        counts[unsettled] *= factors[fits.argmax(1)]
        if not fits.any(1).all() or counts.max() > _MOST_STEPS:
            return None
    whole = np.rint(ratios * counts[:, None]).astype("int16").reshape(rows.shape)
    return QuantizedWeight.in_int8(np.moveaxis(whole, 0, axis), largest / counts, axis)


def _is_whole(values: np.ndarray) -> np.ndarray:
    return np.abs(values - np.rint(values)) <= np.abs(values) * _FLOAT32_NOISE


def quantize_weights(
    rows: np.ndarray, per_channel: bool, avoid_saturation: bool, least: np.ndarray | None = None
) -> RoundedRows:
    """`avoid_saturation` keeps an instruction that adds products in int16 from saturating.

    That costs a fraction of a bit; halving all the weights would cost a whole one.
    No channel's scale is below `least`.
    """
    flat, channels = rows.reshape(len(rows), -1), rows.shape[-1]
    steps = 1 if channels % (4 * MOST_INT16_STEPS) else MOST_INT16_STEPS

    def excess(values: np.ndarray) -> np.ndarray:
        """For each output channel, as a ratio to what is allowed."""
        largest = np.abs(values).max(1) / _LARGEST
        if not avoid_saturation or values.shape[1] == 1:
            return largest
        if channels % 4 == 0:
            return np.maximum(
                largest, int16_reach(values.reshape(len(values), -1, 4), steps) / INT16_LIMIT
            )
        # Packing decides which neighbours are paired.
        return np.maximum(largest, np.abs(values[:, :-1] + values[:, 1:]).max(1) / INT16_LIMIT)

    scales = np.maximum(excess(flat), _SMALLEST_SCALE if least is None else least).astype("float32")
    rounded, unsettled = np.empty(flat.shape, "int8"), np.arange(len(flat))
    while len(unsettled):
        if not per_channel:
            scales[:], unsettled = scales.max(), np.arange(len(flat))
        whole = np.rint(flat[unsettled] / scales[unsettled, None])
        rounded[unsettled] = whole.clip(-_LARGEST, _LARGEST)
        unsettled = unsettled[excess(whole) > 1]
        scales[unsettled] *= 1 + steps / _LARGEST  # Rounding pushed these past the limit.
    return RoundedRows(rounded.reshape(rows.shape), scales)
