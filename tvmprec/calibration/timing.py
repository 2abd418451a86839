"""Times a compiled library. It imports no TVM."""

import time
from dataclasses import dataclass

import numpy as np

from ..data.samples import Data, Sample, samples
from ..runtime.info import Layer, TensorInfo
from ..runtime.loader import load
from ..support.files import PathLike

_FEWEST_RUNS, _MOST_RUNS = 3, 10_000
_QUICK_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    runs: int
    median: float
    fastest: float
    layers: list[tuple[Layer, float]]  # with each one's median
    # By layer name, the operations a second that its instruction reaches from L1 on this machine.
    # Empty unless `peaks` asks for it.
    peaks: dict[str, float]


def time_library(
    library: PathLike,
    threads: int = 0,
    seconds: float = 1.0,
    inputs: Data | None = None,
    peaks: bool = False,
) -> Timing:
    with load(library, threads) as model:
        default = {tensor.name: made_up(tensor) for tensor in model.inputs}
        choices = {tuple(x.shape for x in each.inputs): each for each in model.variants}
        sets = (variant.inputs for variant in model.variants)
        sample = default if inputs is None else next(samples(inputs, *sets))
        model.run(sample)  # Pages the weights in.
        totals, parts, end = [], [], time.perf_counter() + seconds
        for run in range(_MOST_RUNS):
            start = time.perf_counter()
            if start > end and run >= _FEWEST_RUNS:
                break
            model.run(sample)
            totals.append(time.perf_counter() - start)
            parts.append(model.layer_seconds())
        medians = dict(zip((x.name for x in model.layers), np.median(parts, 0), strict=True))
        ran = choices[tuple(sample[x.name].shape for x in model.inputs)]
        layers = [(layer, float(medians[layer.name])) for layer in ran.layers]
        rates = zip(model.layers, model.layer_peaks(), strict=True) if peaks else ()
        reached = {layer.name: rate for layer, rate in rates if rate}
    return Timing(len(totals), float(np.median(totals)), min(totals), layers, reached)


def least_seconds(library: PathLike, sample: Sample) -> float:
    """A quick look: two runs of a large model, of which the first pages the weights in."""
    times: list[float] = []
    with load(library) as model:
        while len(times) < 2 or (sum(times[1:]) < _QUICK_SECONDS and len(times) < _MOST_RUNS):
            start = time.perf_counter()
            model.run(sample)
            times.append(time.perf_counter() - start)
    return min(times)


def made_up(tensor: TensorInfo) -> np.ndarray:
    """Zero is a valid index into anything."""
    if np.dtype(tensor.dtype).kind != "f":
        return np.zeros(tensor.shape, tensor.dtype)
    return np.random.default_rng(0).standard_normal(tensor.shape).astype(tensor.dtype)
