"""How far a library's outputs are from fp32's, and which are too far. It imports no TVM."""

import math
from collections import Counter

import numpy as np

from ..data.samples import Sample
from ..precision.error import PooledError


class OutputErrors:
    def __init__(self) -> None:
        self.samples, self._pooled = 0, PooledError()
        # By output: the samples with another length, or with new NaN or infinities.
        self._resized: Counter[str] = Counter()
        self._overflowed: Counter[str] = Counter()
        # Wide integers are labels or positions, and one that is near the right one is wrong too.
        self._labels: Counter[str] = Counter()
        self._changed: Counter[str] = Counter()

    def add(self, got: Sample, want: Sample) -> float:
        """Gives the largest relative error of this sample alone."""
        own = PooledError()
        own.add(got, want)
        self._pooled.absorb(own)
        self.samples += 1
        errors = own.relative()
        for name, exact in want.items():
            if got[name].shape != exact.shape:
                self._resized[name] += 1
            elif exact.dtype.kind in "iu" and exact.itemsize >= 4:
                self._labels[name] += exact.size
                self._changed[name] += int(np.count_nonzero(got[name] != exact))
            elif math.isinf(errors[name]):
                self._overflowed[name] += bool((np.isfinite(exact) > np.isfinite(got[name])).any())
        return max(errors.values(), default=0.0)

    def relative(self) -> dict[str, float]:
        return self._pooled.relative()

    def faults(self, limit: float) -> list[str]:
        """A clause for each output that is past the limit, worst first."""
        errors, found = self.relative(), []
        for name in sorted(errors, key=lambda name: -errors[name]):
            changed = self._changed[name] / max(self._labels[name], 1)
            if count := self._overflowed[name]:
                found.append(
                    f"{name!r} has NaN or infinities that fp32 does not, in {count} of them"
                )
            elif count := self._resized[name]:
                found.append(f"{name!r} has another length than in fp32, in {count} of them")
            elif errors[name] > limit or changed > limit:
                differing = f", and {changed:.0%} of its integers differ" if changed else ""
                found.append(f"{name!r} has an error of {errors[name]:.2g}{differing}")
        return found
