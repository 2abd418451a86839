"""Where a library's error comes from."""

import itertools
from collections.abc import Iterable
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
from .blame import WorstSamples, culprits, suspects
from .host import on_host, probing
from .output_errors import OutputErrors
from .probe import in_memory_order, side_by_side

_MOST_FOR_RANKING = 8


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
    outputs, tensors, worst = OutputErrors(), PooledError(), WorstSamples(_MOST_FOR_RANKING)
    with (
        load(library) if runs_on_host(target) else on_host(model, plan, rounded_for=target) as real,
        probing(model, inner) as exact,
        probing(model, inner, plan, target) as lowered,
    ):
        for sample in model.progress.track(stream, "Comparing samples"):
            with lowered.running(sample) as first, exact.running(sample) as second:
                for name, got, want in side_by_side(first, second):
                    tensors.add({name: got}, {name: want})
                    if name in observed:
                        observed[name].add(*in_memory_order(want, None))
                worst.offer(sample, outputs.add(real.run(sample), second.outputs()))

    with suspects(model, plan, info, worst.samples) as found:
        shares, errors = found.shares() if found else {}, tensors.relative()
    rows = [
        LayerError(
            x.name,
            x.precision,
            max(
                (errors[n] for node in {x.name, *x.nodes} for n in results.get(node, ())),
                default=0.0,
            ),
            sum(shares[node].part for node in {x.name, *x.nodes} if node in shares),
        )
        for x in info.layers
    ]
    return Comparison(
        outputs.samples, outputs.relative(), rows, culprits(shares), not runs_on_host(target)
    ), observed
