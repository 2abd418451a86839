"""What calibration remembers of a tensor. Its size does not depend on the number of samples."""

import math
from dataclasses import dataclass, field

import numpy as np

# A bin is all the floats that share their top bits: sign, exponent and six bits of fraction.
# Bins are therefore fixed, so histograms simply add, and each spans at most 1.6% of its value.
_DROPPED_BITS = 17
_BINS = 1 << (32 - _DROPPED_BITS)


@dataclass
class TensorStatistics:
    low: float = math.inf  # of the finite values
    high: float = -math.inf
    is_finite: bool = True
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_BINS, "int64"))

    def add(self, values: np.ndarray) -> None:
        values = values.reshape(-1)
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            self.is_finite = False
            if (finite := values[np.isfinite(values)]).size:
                self.add(finite)
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.counts += np.bincount(values.view("uint32") >> _DROPPED_BITS, minlength=_BINS)

    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each bin that is not empty, in ascending order, and its count."""
        bins = np.flatnonzero(self.counts)
        bits = (bins << _DROPPED_BITS | 1 << (_DROPPED_BITS - 1)).astype("uint32")
        values = bits.view("float32").astype("float64").clip(self.low, self.high)
        order = np.argsort(values)
        return values[order], self.counts[bins][order]
