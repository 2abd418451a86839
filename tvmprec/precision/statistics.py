"""What calibration remembers. Its size does not depend on the number of samples."""

import json
import math
import os
import zipfile
from dataclasses import dataclass, field

import numpy as np

from ..support.digests import same_model
from ..support.errors import Error
from ..support.files import DAMAGED_FILE, PathLike, replacing

FORMAT_VERSION = 1
_HEADER = "tvmprec_statistics"
# A bin is all the floats that share their top bits: sign, exponent and six bits of fraction.
# Bins are therefore fixed, so histograms simply add, and each spans at most 1.6% of its value.
_DROPPED_BITS = 17
_BINS = 1 << (32 - _DROPPED_BITS)


@dataclass
class TensorStatistics:
    """Infinities and NaN are noted, and otherwise left out."""

    low: float = math.inf
    high: float = -math.inf
    is_finite: bool = True
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_BINS, "int64"))
    # Each channel's lowest value, highest value and sum.
    channels: np.ndarray | None = None

    def add(self, values: np.ndarray, channel_axis: int | None = None) -> None:
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            self.is_finite = False
            if (finite := values[np.isfinite(values)]).size:
                self.add(finite)
            return
        counts = np.bincount(values.reshape(-1).view("uint32") >> _DROPPED_BITS, minlength=_BINS)
        channels = None
        if channel_axis is not None:
            rest = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
            channels = np.array([values.min(rest), values.max(rest), values.sum(rest, "float64")])
        self.absorb(TensorStatistics(low, high, True, counts, channels))

    def absorb(self, other: "TensorStatistics") -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.is_finite &= other.is_finite
        self.counts += other.counts
        if self.channels is None or other.channels is None:
            self.channels = other.channels if self.channels is None else self.channels
        else:
            (a, b, c), (x, y, z) = self.channels, other.channels
            self.channels = np.array([np.minimum(a, x), np.maximum(b, y), c + z])

    def histogram(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lower edge, upper edge and count of each bin in use, in ascending order."""
        bins = np.flatnonzero(self.counts)
        ends = np.array([bins << _DROPPED_BITS, (bins + 1 << _DROPPED_BITS) - 1], "uint32")
        lower, upper = np.sort(ends.view("float32").astype("float64").clip(self.low, self.high), 0)
        order = np.lexsort((upper, lower))
        return lower[order], upper[order], self.counts[bins][order]


@dataclass(frozen=True)
class Statistics:
    """Calibration's result. It stands in for the data in later compiles of the same model."""

    model: str  # a digest of the ONNX model
    samples: int
    tensors: dict[str, TensorStatistics] = field(repr=False)

    def merge(self, other: "Statistics") -> "Statistics":
        """What calibrating on the samples of both would have given."""
        if not isinstance(other, Statistics):
            raise Error(f"{other!r} cannot be merged. Read a file with Statistics.load first.")
        if not same_model(self.model, other.model) or set(self.tensors) != set(other.tensors):
            raise Error(
                "These statistics cannot be merged. Calibrate one model, with the same overrides."
            )
        merged = {name: TensorStatistics() for name in self.tensors}
        for name, total in merged.items():
            total.absorb(self.tensors[name])
            total.absorb(other.tensors[name])
        return Statistics(max(self.model, other.model), self.samples + other.samples, merged)

    def save(self, path: PathLike) -> None:
        rows = [[name, seen.low, seen.high, seen.is_finite] for name, seen in self.tensors.items()]
        header = {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "samples": self.samples,
            "tensors": rows,
        }
        arrays = {_HEADER: np.array(json.dumps(header))}
        for at, seen in enumerate(self.tensors.values()):
            arrays[f"counts{at}"] = seen.counts
            if seen.channels is not None:
                arrays[f"channels{at}"] = seen.channels
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)

    @staticmethod
    def load(path: PathLike) -> "Statistics":
        try:
            with np.load(path) as arrays:
                header = json.loads(arrays[_HEADER].item())
                if header["format_version"] > FORMAT_VERSION:
                    raise Error(
                        f"The statistics in {os.fspath(path)!r} are newer. Upgrade tvmprec."
                    )
                tensors = {
                    name: TensorStatistics(
                        low,
                        high,
                        finite,
                        arrays[f"counts{at}"].reshape(_BINS),
                        arrays.get(f"channels{at}"),
                    )
                    for at, (name, low, high, finite) in enumerate(header["tensors"])
                }
                return Statistics(header["model"], header["samples"], tensors)
        except DAMAGED_FILE:
            raise Error(
                f"{os.fspath(path)!r} is missing or holds no statistics. Calibrate again."
            ) from None


def holds_statistics(path: PathLike) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except DAMAGED_FILE:
        return False
