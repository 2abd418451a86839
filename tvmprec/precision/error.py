"""Relative L2 error, pooled over samples."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

_PIECE = 1 << 14


class PooledError:
    def __init__(self) -> None:
        # For each tensor: the count and sums of noise, signal, noise², noise x signal and signal².
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(6))

    def add(self, got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> None:
        for name, reference in want.items():
            noise, signal = _squares(got[name], reference)
            self._sums[name] += (1, noise, signal, noise * noise, noise * signal, signal * signal)

    def absorb(self, other: "PooledError") -> None:
        for name, sums in other._sums.items():
            self._sums[name] += sums

    def relative(self, standard_errors: float = 0) -> dict[str, float]:
        """With `standard_errors`, a bound that allows for the luck of the samples."""
        errors = {}
        for name, (count, noise, signal, nn, ns, ss) in self._sums.items():
            if not math.isfinite(noise) or not signal:
                errors[name] = math.inf if noise else 0.0
                continue
            ratio = noise / signal
            spread = max(nn - 2 * ratio * ns + ratio * ratio * ss, 0) * count / max(count - 1, 1)
            errors[name] = math.sqrt(ratio + standard_errors * math.sqrt(spread) / signal)
        return errors


def _squares(got: np.ndarray, want: np.ndarray) -> tuple[float, float]:
    """The sums of the squared differences and of the squared references. It copies neither."""
    if got.shape != want.shape:  # A run-time length differs.
        return math.inf, 0.0
    noise, signal = 0.0, 0.0
    pieces = np.nditer(
        [got, want], ["external_loop", "buffered", "zerosize_ok"], op_dtypes=["float64"] * 2,
        casting="unsafe", buffersize=_PIECE,
    )  # fmt: skip
    with np.errstate(invalid="ignore", over="ignore"):
        for a, b in pieces:
            if not (finite := np.isfinite(b)).all():  # A mask is right if it is the same.
                if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                    return math.inf, 0.0
                a, b = a[finite], b[finite]
            noise += float(np.square(a - b).sum())
            signal += float(np.square(b).sum())
    return noise, signal


def decibels(relative_error: float) -> float:
    """The signal-to-noise ratio."""
    return -20 * math.log10(relative_error) if relative_error else math.inf
