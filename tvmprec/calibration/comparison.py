"""Where a library's error comes from."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..data.samples import Sample
from ..pipeline.model import LayeredModel
from ..precision.error import PooledError
from ..precision.plan import Plan
from ..precision.statistics import TensorStatistics
from ..runtime.info import LibraryInfo
from ..runtime.loader import load
from ..schedules.targets import find_target, runs_on_host
from ..support.files import PathLike
from .host import on_host, probing
from .probe import in_memory_order, side_by_side
from .switchboard import switchboard

_MOST_FOR_RANKING = 8
_MOST_OF_IT = 0.5


@dataclass(frozen=True)
class LayerError:
    name: str
    precision: str
    error: float  # of its result, with all that the layers before it passed on
    share: float  # of the outputs' squared error that it causes by itself


@dataclass(frozen=True)
class Comparison:
    """Errors are relative L2 errors against fp32, pooled over the samples."""

    samples: int
    outputs: dict[str, float]
    layers: list[LayerError]
    culprits: list[str]  # the fewest layers that cause most of the error, worst first
    simulated: bool  # This CPU cannot run the library, so its plan was rebuilt for the host.


def measure(
    model: LayeredModel, plan: Plan, info: LibraryInfo, library: PathLike, stream: Iterable[Sample]
) -> tuple[Comparison, dict[str, TensorStatistics]]:
    """Also gives the statistics of the fp32 tensors on these samples."""
    target, layers = find_target(info.target), model.layers
    shared = set.intersection(*(set(each.layers.graph.by_name()) for each in model.variants))
    results = {
        n: [x.name for x in layer.results if x.name in shared] for n, layer in layers.items()
    }
    observed = {x.name: TensorStatistics() for x in layers.observed() if x.name in shared}
    inner = list(dict.fromkeys([*itertools.chain(*results.values()), *observed]))
    outputs, tensors, kept, count = PooledError(), PooledError(), [], 0
    with (
        load(library) if runs_on_host(target) else on_host(model, plan, rounded_for=target) as real,
        probing(model, inner) as exact,
        probing(model, inner, plan, target) as lowered,
    ):
        for count, sample in enumerate(model.progress.track(stream, "Comparing samples"), 1):
            with lowered.running(sample) as first, exact.running(sample) as second:
                for name, got, want in side_by_side(first, second):
                    tensors.add({name: got}, {name: want})
                    if name in observed:
                        observed[name].add(*in_memory_order(want, None))
                outputs.add(real.run(sample), second.outputs())
            if count <= _MOST_FOR_RANKING:
                kept.append({name: array.copy() for name, array in sample.items()})

    shares, errors = _shares(model, plan, info, kept), tensors.relative()
    rows = [
        LayerError(
            x.name,
            x.precision,
            max(
                (errors[n] for node in {x.name, *x.nodes} for n in results.get(node, ())),
                default=0.0,
            ),
            sum(shares.get(node, 0.0) for node in {x.name, *x.nodes}),
        )
        for x in info.layers
    ]
    return Comparison(
        count, outputs.relative(), rows, _culprits(shares), not runs_on_host(target)
    ), observed


def _shares(
    model: LayeredModel, plan: Plan, info: LibraryInfo, kept: list[Sample]
) -> dict[str, float]:
    lowered = {(name, e.precision): e for name, e in plan.layers.items() if e.precision != "fp32"}
    if not lowered:
        return {}
    with switchboard(model, plan, lowered, find_target(info.target)) as board:
        alone = board.sensitivities(kept)
    squares = {
        name: sum(min(e, 1e6) ** 2 for e in errors.values()) for (name, _), errors in alone.items()
    }
    return {name: square / sum(squares.values()) for name, square in squares.items() if square}


def _culprits(shares: Mapping[str, float]) -> list[str]:
    worst = sorted(shares, key=lambda name: -shares[name])
    before = itertools.accumulate((shares[name] for name in worst), initial=0.0)
    return [name for name, total in zip(worst, before, strict=False) if total <= _MOST_OF_IT]
