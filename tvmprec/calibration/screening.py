"""Keeps faulty samples from setting the ranges, and warns of samples that say nothing."""

import itertools
import statistics
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..data.samples import Sample, byte_size, copied
from ..precision.options import Quantization
from ..support.errors import Error, quoted

Screen = Callable[[Iterable[Sample]], Iterator[Sample]]

# A value is stray if it is this many times as large as a typical sample's largest, and rare both in
# its own sample and among the samples. Otherwise it is part of the data.
_STRAY_FACTOR, _SHARE_OF_VALUES, _SHARE_OF_SAMPLES = 30, 0.1, 0.15
_LOOKAHEAD, _REMEMBERED = 9, 101  # samples that show what is typical
_MOST_HELD_BYTES = 1 << 26
_SPIKE_FACTOR = 500  # One scale then leaves most of a sample less than one step.
_FEWEST_VALUES = 16  # A smaller input may well be a setting that never changes.


def without_nan(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Infinities pass, since a mask may hold them."""
    for number, sample in enumerate(samples):
        for name, array in sample.items():
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise Error(f"Sample {number} has NaN in {name!r}. Remove or repair that sample.")
        yield sample


def screened(samples: Iterable[Sample], options: Quantization | None = None) -> Iterator[Sample]:
    """The samples to calibrate int8 on."""
    stream = without_nan(samples)
    return _with_warnings(
        stream if options and options.ranges == "minmax" else _without_strays(stream)
    )


def _without_strays(samples: Iterator[Sample]) -> Iterator[Sample]:
    """Such as a sensor's code for no data. Suspects wait until it is known how many there are."""
    peaks: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def noted(sample: Sample) -> Sample:
        for name, array in _floats(sample).items():
            peaks[name].append(float(_magnitudes(array).max(initial=0)))
        return sample

    stream, first, held = map(noted, samples), deque[Sample](), 0
    for sample in stream:
        first.append(copied(sample))
        if (held := held + byte_size(sample)) > _MOST_HELD_BYTES or len(first) == _LOOKAHEAD:
            break
    suspects: list[tuple[str, Sample]] = []
    count, held, are_common = 0, 0, False
    for sample in itertools.chain((first.popleft() for _ in range(len(first))), stream):
        found = (_stray(name, sample[name], seen) for name, seen in peaks.items())
        if not are_common and (stray := next(filter(None, found), None)):
            suspects.append((f"sample {count} {stray}", copied(sample)))
            held += byte_size(sample)
            are_common = held > 4 * _MOST_HELD_BYTES
        else:
            yield sample
        count += 1
    if are_common or len(suspects) > max(1, _SHARE_OF_SAMPLES * count):
        _warn(
            f"Several calibration samples have values far beyond the others': {suspects[0][0]}. "
            "The ranges cover them, at the others' cost. Remove them if they are faults."
        )
        yield from (sample for _, sample in suspects)
    elif suspects:
        _warn(
            f"Calibration left out {len(suspects)} of {count} samples for stray values: "
            f"{suspects[0][0]}. If such values are real, cover them with --ranges minmax."
        )


def _stray(name: str, array: np.ndarray, peaks: Iterable[float]) -> str | None:
    typical = statistics.median_high(peaks)
    beyond = array[np.isfinite(array) & (np.abs(array, dtype="float64") > _STRAY_FACTOR * typical)]
    if not typical or not 0 < beyond.size <= max(1, _SHARE_OF_VALUES * array.size) < array.size:
        return None
    return f"has {beyond[0]:.4g} in {name!r}, where most stay within {typical:.4g}"


def _with_warnings(samples: Iterator[Sample]) -> Iterator[Sample]:
    first: Sample = {}
    blank, spiked = Counter[str](), Counter[str]()
    count = all_blank = repeats = 0
    for sample in samples:
        first, count = first or copied(sample), count + 1
        repeats += all(np.array_equal(x, first[name]) for name, x in sample.items())
        flags = {name: _is_blank(x) for name, x in sample.items() if x.size > 1}
        all_blank += bool(flags) and all(flags.values())
        blank.update(n for n, x in _floats(sample).items() if x.size >= _FEWEST_VALUES and flags[n])
        spiked.update(name for name, x in _floats(sample).items() if _has_spike(x))
        yield sample
    advice = "Ranges and errors come from the samples, so use real, typical ones."
    if all_blank:
        _warn(f"{all_blank} of the {count} calibration samples are blank. {advice}")
    elif names := [name for name, times in blank.items() if times == count]:
        _warn(f"In every calibration sample, {quoted(names)} is blank. {advice}")
    elif 1 < repeats == count:
        _warn(f"All {count} calibration samples are the same. {advice}")
    if names := [name for name, times in spiked.items() if times > count / 2]:
        _warn(
            f"In most calibration samples a few values of {quoted(names)} are over {_SPIKE_FACTOR} "
            "times as large as the rest, which int8 may lose. Replace them if they mean no data."
        )


def _is_blank(array: np.ndarray) -> bool:
    """One value throughout, or one for each channel, as a blank photo has once it is normalized."""
    axes = [None, (2, 3), (1, 2)] if array.ndim == 4 and min(array.shape[1:]) > 1 else [None]
    return any((array.min(each) == array.max(each)).all() for each in axes)


def _has_spike(array: np.ndarray) -> bool:
    sizes = _magnitudes(array)
    return bool(sizes.size) and 0 < np.quantile(sizes, 0.9) < float(sizes.max()) / _SPIKE_FACTOR


def _floats(sample: Sample) -> Sample:
    return {name: array for name, array in sample.items() if array.dtype.kind == "f"}


def _magnitudes(array: np.ndarray) -> np.ndarray:
    return np.abs(array[np.isfinite(array)])


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)
