"""Weights in int8, with a scale for each output channel."""

import numpy as np

_LARGEST = 127
_SMALLEST_SCALE = 1e-37


def quantize_weights(rows: np.ndarray, limit_pairs: bool) -> tuple[np.ndarray, np.ndarray]:
    """`rows` is [output channels, taps, input channels].

    With `limit_pairs`, two adjacent weights never sum past 128, so that an instruction that adds
    their products in int16 cannot saturate. That costs about a third of a bit; halving all the
    weights would cost a whole one.
    """
    flat = rows.reshape(len(rows), -1)
    reach = np.abs(flat).max(1)
    if limit_pairs and flat.shape[1] > 1:
        # With an odd number of channels, packing decides which neighbours are paired.
        step = 1 if rows.shape[-1] % 2 else 2
        reach = np.maximum(reach, np.abs(flat[:, :-1:step] + flat[:, 1::step]).max(1))
    scales = np.maximum(reach / _LARGEST, _SMALLEST_SCALE).astype("float32")
    return np.rint(rows / scales[:, None, None]).astype("int8"), scales
