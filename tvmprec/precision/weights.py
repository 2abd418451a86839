"""Weights in int8."""

from dataclasses import dataclass

import numpy as np
from tvm import ir

from ..passes.graph import array_of

_LARGEST = 127
_SMALLEST_SCALE = 1e-37


@dataclass(frozen=True)
class QuantizedWeights:
    steps: np.ndarray
    scales: np.ndarray  # for each output channel

    @property
    def values(self) -> np.ndarray:
        return self.steps * self.scales[:, None, None]


def groups_of(product: ir.Call) -> int:
    return int(getattr(product.attrs, "groups", 1))


def weight_rows(product: ir.Call) -> np.ndarray:
    """Of a convolution or matrix product, as [output channels, taps, input channels]."""
    weights = array_of(product.args[1])
    if weights.ndim == 2:
        return weights.T[:, None]
    return weights.reshape(*weights.shape[:2], -1).swapaxes(1, 2)


def quantize_weights(rows: np.ndarray, per_channel: bool, limit_pairs: bool) -> QuantizedWeights:
    """With `limit_pairs`, two adjacent weights never sum past 128, so that an instruction that adds
    their products in int16 cannot saturate. That costs a fraction of a bit; halving all the
    weights would cost a whole one.
    """
    flat = rows.reshape(len(rows), -1)
    reach = np.abs(flat).max(1)
    if limit_pairs and flat.shape[1] > 1:
        # With an odd number of channels, packing decides which neighbours are paired.
        step = 1 if rows.shape[-1] % 2 else 2
        reach = np.maximum(reach, np.abs(flat[:, :-1:step] + flat[:, 1::step]).max(1))
    if not per_channel:
        reach[:] = reach.max()
    scales = np.maximum(reach / _LARGEST, _SMALLEST_SCALE).astype("float32")
    return QuantizedWeights(np.rint(rows / scales[:, None, None]).astype("int8"), scales)
