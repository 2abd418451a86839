"""When sums of int8 products fit in the int16 that AVX2 and NEON add them in."""

import numpy as np

INT16_LIMIT = 128  # 255 times as much still fits.
MOST_INT16_STEPS = 2  # More would leave the tile too few registers.


def int16_reach(weights: np.ndarray, steps: int) -> np.ndarray:
    """For weights as [filters, steps, 4]: each filter's largest sum of one sign in an int16."""
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % steps), (0, 0)]).astype("float32")
    parts = [padded[:, step::steps, at::2] for step in range(steps) for at in range(2)]
    return np.max((sum(map(np.abs, parts)) + np.abs(sum(parts))) / 2, (1, 2))
