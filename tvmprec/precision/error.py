"""Relative L2 error, pooled over samples."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np


class PooledError:
    def __init__(self) -> None:
        # For each tensor: the count and sums of noise, signal, noise², noise x signal and signal².
        self._sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(6))

    def add(self, got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> None:
        for name, reference in want.items():
            a, b = got[name].astype("float64").ravel(), reference.astype("float64").ravel()
            if got[name].shape != reference.shape:  # A run-time length differs.
                a, b = np.full(1, np.inf), np.zeros(1)
            if not (finite := np.isfinite(b)).all():  # A mask is right if it is the same.
                same = np.array_equal(a[~finite], b[~finite], equal_nan=True)
                a, b = a[finite] if same else np.full(1, np.inf), b[finite] if same else np.zeros(1)
            with np.errstate(invalid="ignore", over="ignore"):
                noise, signal = np.square(a - b).sum(), np.square(b).sum()
                self._sums[name] += (
                    1,
                    noise,
                    signal,
                    noise * noise,
                    noise * signal,
                    signal * signal,
                )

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


def decibels(relative_error: float) -> float:
    """The signal-to-noise ratio."""
    return -20 * math.log10(relative_error) if relative_error else math.inf
