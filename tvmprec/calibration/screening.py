"""Keeps faulty samples from setting the ranges."""

import itertools
import statistics
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np

from ..data.samples import Sample
from ..support.errors import Error

# A value is stray if it is this many times as large as a typical sample's largest, and rare even in
# its own sample. Where many are that large, the sample is only a loud one.
_STRAY_FACTOR, _STRAY_SHARE = 30, 0.02
_LOOKAHEAD, _REMEMBERED = 5, 101  # samples that show what is typical


def without_nan(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Infinities pass, since a mask may hold them."""
    for number, sample in enumerate(samples):
        for name, array in sample.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise Error(f"Sample {number} has NaN in {name!r}. Remove or repair that sample.")
        yield sample


def screened(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Leaves out those with a stray value, such as a sensor's code for no data. Warns of blanks."""
    peaks: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def noted(sample: Sample) -> Sample:
        for name, array in sample.items():
            if array.dtype.kind == "f":
                peaks[name].append(float(_magnitudes(array).max(initial=0)))
        return sample

    stream = map(noted, without_nan(samples))
    # Copies, since a loader may fill the same arrays again.
    first = deque({k: x.copy() for k, x in s.items()} for s in itertools.islice(stream, _LOOKAHEAD))
    strays, blanks, count = [], 0, 0
    for count, sample in enumerate(
        itertools.chain((first.popleft() for _ in range(len(first))), stream), 1
    ):
        found = (_stray(name, sample[name], seen) for name, seen in peaks.items())
        if stray := next(filter(None, found), None):
            strays.append(f"sample {count - 1} {stray}")
            continue
        blanks += _is_blank(sample)
        yield sample
    if strays:
        warnings.warn(
            f"Calibration left out {len(strays)} of {count} samples for stray values: {strays[0]}. "
            "If the model must handle such values, keep the layers that read them in fp32.",
            stacklevel=1,
        )
    if blanks:
        warnings.warn(
            f"{blanks} of the {count} calibration samples are blank: each input is one value "
            "throughout. Ranges and errors come from the samples, so use real, typical ones.",
            stacklevel=1,
        )


def _magnitudes(array: np.ndarray) -> np.ndarray:
    return np.abs(array[np.isfinite(array)])


def _stray(name: str, array: np.ndarray, peaks: Iterable[float]) -> str | None:
    typical = statistics.median_high(peaks)
    beyond = array[np.isfinite(array) & (np.abs(array, dtype="float64") > _STRAY_FACTOR * typical)]
    if not typical or not 0 < beyond.size <= _STRAY_SHARE * array.size:
        return None
    return f"has {beyond[0]:.4g} in {name!r}, where most stay within {typical:.4g}"


def _is_blank(sample: Sample) -> bool:
    tensors = [array for array in sample.values() if array.size > 1]
    return bool(tensors) and all(array.min() == array.max() for array in tensors)
