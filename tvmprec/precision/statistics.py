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
from ..support.names import IN_LOOP

FORMAT_VERSION = 1
_HEADER = "tvmprec_statistics"
# A bin is all the floats that share their top bits: sign, exponent and six bits of fraction.
# Bins are therefore fixed, so histograms simply add, and each spans at most 1.6% of its value.
_DROPPED_BITS = 17
_BINS = 1 << (32 - _DROPPED_BITS)
_OF_PRODUCTS = (
    "channels",
    "squares",
    "loudness",
    "quiet",
)  # kept for the tensors that products read
_FAINTEST = 1e-30
LOUDNESS_BINS = 256  # one for each exponent of a float32


@dataclass
class TensorStatistics:
    """Infinities and NaN are noted, and otherwise left out."""

    low: float = math.inf
    high: float = -math.inf
    is_finite: bool = True
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_BINS, "int64"))
    # Each channel's lowest value, highest value and sum.
    channels: np.ndarray | None = None
    squares: np.ndarray | None = None  # each channel's sum of them
    # How many positions have each mean square over the channels. The first bin is silence.
    loudness: np.ndarray | None = None
    # Each channel's sum with each position weighted by 1 / its mean square; then the weights' sum.
    quiet: np.ndarray | None = None

    def add(self, values: np.ndarray, channel_axis: int | None = None) -> None:
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            self.is_finite = False
            if (finite := values[np.isfinite(values)]).size:
                self.add(finite)
            return
        counts = np.bincount(values.reshape(-1).view("uint32") >> _DROPPED_BITS, minlength=_BINS)
        seen = TensorStatistics(low, high, True, counts)
        if channel_axis is not None:
            rest = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
            extremes = values.min(rest), values.max(rest)
            seen.channels = np.array([*extremes, values.sum(rest, "float64")])
            seen.squares, seen.loudness, seen.quiet = _energy(values, channel_axis)
        self.absorb(seen)

    def absorb(self, other: "TensorStatistics") -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.is_finite &= other.is_finite
        self.counts += other.counts
        if self.channels is None:
            for name in _OF_PRODUCTS:
                setattr(self, name, getattr(other, name))
        elif other.channels is not None:
            (a, b, c), (x, y, z) = self.channels, other.channels
            self.channels = np.array([np.minimum(a, x), np.maximum(b, y), c + z])
            self.squares = _sum(self.squares, other.squares)
            self.loudness = _sum(self.loudness, other.loudness)
            self.quiet = _sum(self.quiet, other.quiet)

    def nonzero_share(self) -> float:
        zeros = self.counts[0] + self.counts[_BINS // 2]  # of either sign
        return float(1 - zeros / self.counts.sum())

    def histogram(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lower edge, upper edge and count of each bin in use, in ascending order."""
        bins = np.flatnonzero(self.counts)
        ends = np.array([bins << _DROPPED_BITS, (bins + 1 << _DROPPED_BITS) - 1], "uint32")
        lower, upper = np.sort(ends.view("float32").astype("float64").clip(self.low, self.high), 0)
        order = np.lexsort((upper, lower))
        return lower[order], upper[order], self.counts[bins][order]


def _energy(values: np.ndarray, channel_axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`squares`, `loudness` and `quiet`. None of them copies the tensor."""
    before, channels = math.prod(values.shape[:channel_axis]), values.shape[channel_axis]
    cube = values.reshape(before, channels, -1)
    by_position = np.einsum("icj,icj->ij", cube, cube).ravel() / np.float32(channels)
    loudness = np.bincount(by_position.view("uint32") >> 23, minlength=LOUDNESS_BINS)
    weights = (by_position > _FAINTEST) / np.maximum(by_position, _FAINTEST)
    quiet = np.einsum("icj,ij->c", cube, weights.reshape(before, -1))
    squares = np.einsum("icj,icj->c", cube, cube).astype("float64")
    return squares, loudness, np.append(quiet, weights.sum(dtype="float64"))


def _sum(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """Unknown if either part is, as a stored file may lack it."""
    return None if first is None or second is None else first + second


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
        apart = self.tensors.keys() ^ other.tensors.keys()
        if any(IN_LOOP in name for name in apart):  # Stored statistics may be of unrolled loops.
            apart = {name for name in apart if "#" not in name}
        if not same_model(self.model, other.model) or apart:
            raise Error(
                "These statistics cannot be merged. Calibrate one model, with the same overrides."
            )
        merged = {name: TensorStatistics() for name in self.tensors if name in other.tensors}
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
            known = {name: getattr(seen, name) for name in _OF_PRODUCTS}
            arrays |= {f"{name}{at}": x for name, x in known.items() if x is not None}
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
                        *(arrays.get(f"{name}{at}") for name in _OF_PRODUCTS),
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
