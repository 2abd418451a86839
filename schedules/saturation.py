"""When sums of int8 products fit in the int16 that AVX2 and NEON add them in."""

import numpy as np

INT16_LIMIT = 128  # 255 times as much still fits.
MOST_INT16_STEPS = 2  # More would leave the tile too few registers.
_BLOCK = 1 << 16  # weights that stay in the cache together


def int16_reach(weights: np.ndarray, steps: int) -> np.ndarray:
    """For weights as [filters, steps, 4]: each filter's largest sum of one sign in an int16."""
    if spare := -weights.shape[1] % steps:
        weights = np.pad(weights, [(0, 0), (0, spare), (0, 0)])
    reach, block = np.empty(len(weights), "float32"), max(1, _BLOCK // weights[0].size)
    for start in range(0, len(weights), block):
        filters = weights[start : start + block]
        # The weights that meet in one int16 come first, so that NumPy adds contiguous arrays.
        terms = filters.reshape(len(filters), -1, steps, 2, 2).transpose(2, 4, 0, 3, 1)
        terms = np.ascontiguousarray(terms, "float32").reshape(2 * steps, len(filters), -1)
        reach[start : start + block] = (sum(np.abs(terms)) + np.abs(sum(terms))).max(1) / 2
    return reach
