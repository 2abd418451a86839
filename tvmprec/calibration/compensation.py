"""What samples add to layers in groups: weights whose errors cancel, and centred inputs."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..data.samples import Sample
from ..ir.graph import Expr, shape_of
from ..ir.weights import QuantizedWeight, weight_values
from ..pipeline.model import LayeredModel
from ..precision.grouped_layers import GroupedLayers
from ..precision.groups import in_groups, shrunk
from ..precision.plan import Plan, TensorPlan, shortened
from ..precision.statistics import TensorStatistics
from .host import probing

MOST_SAMPLES, _MOST_FOR_MEANS = 256, 16
_MOST_BYTES = 1 << 30  # of the moments that one pass over the samples collects


def to_compensate(model: LayeredModel, plan: Plan) -> list[str]:
    """The layers whose weights are rounded to 4 bits here, not in the model."""
    grouped = GroupedLayers(model.layers)
    return [
        name
        for name, layer in model.layers.items()
        if name in plan.layers and plan.layers[name].precision == "int4"
        if layer.product is not None and grouped.given_bits(layer) != 4
    ]


def compensated(
    model: LayeredModel, names: Iterable[str], samples: Sequence[Sample]
) -> dict[str, QuantizedWeight]:
    graph, rounded = model.layers.graph, {}
    sources = {name: graph.operands(model.layers[name].product)[0] for name in names}
    shared = _in_all_shapes(model)
    widths = {x.name: shape_of(x)[-1] for x in sources.values() if x.name in shared}
    for batch in _batches(widths):
        moments = _moments(model, {name: widths[name] for name in batch}, samples)
        due = [name for name, x in sources.items() if x.name in moments]
        for name in model.progress.track(due, "Rounding weights"):
            weights = weight_values(graph, model.layers[name].weights[0])
            rounded[name] = in_groups(weights, 4, moments[sources[name].name])
    return rounded


def centred_inputs(
    model: LayeredModel, plan: Plan, samples: Sequence[Sample]
) -> dict[str, TensorPlan]:
    """Of the products with a vocabulary, whose inputs have large constants in some channels."""
    sources = [x.name for x in _to_centre(model, plan) if x.name in _in_all_shapes(model)]
    seen = {name: TensorStatistics() for name in sources}
    if sources:
        with probing(model, sources) as probe:
            for sample in model.progress.track(samples[:_MOST_FOR_MEANS], "Running samples"):
                with probe.running(sample) as run:
                    for name, values in ((name, x) for name, x in run if x.size):
                        seen[name].add(values, values.ndim - 1)
    return {
        name: TensorPlan((x.low, x.high), None, shortened(sums * len(sums) / x.counts.sum()))
        for name, x in seen.items()
        if x.channels is not None and x.is_finite
        for sums in [x.channels[2]]
    }


def _to_centre(model: LayeredModel, plan: Plan) -> Iterator[Expr]:
    grouped, graph = GroupedLayers(model.layers), model.layers.graph
    for name, layer in model.layers.items():
        entry = plan.layers.get(name)
        if entry and entry.group_scales and layer.product is not None:
            source = graph.operands(layer.product)[0]
            is_own = not grouped.given_bits(layer) and source.name not in plan.tensors
            if is_own and grouped.keeps_8_bits(layer):
                yield source


def _in_all_shapes(model: LayeredModel) -> set[str]:
    return set.intersection(*(set(each.layers.graph.by_name()) for each in model.variants))


def _batches(widths: dict[str, int]) -> Iterator[list[str]]:
    batch, total = list[str](), 0
    for name, width in widths.items():
        if batch and total + 4 * width**2 > _MOST_BYTES:
            yield batch
            batch, total = [], 0
        batch, total = [*batch, name], total + 4 * width**2
    if batch:
        yield batch


def _moments(
    model: LayeredModel, widths: dict[str, int], samples: Sequence[Sample]
) -> dict[str, np.ndarray]:
    """Of the tensors that some sample reached, and in which all stayed finite."""
    moments = {name: np.zeros((width, width), "float32") for name, width in widths.items()}
    counts = dict.fromkeys(widths, 0)
    with probing(model, list(widths)) as probe, np.errstate(all="ignore"):
        for sample in model.progress.track(samples, "Running samples"):
            with probe.running(sample) as run:
                for name, values in run:
                    rows = values.reshape(-1, widths[name])
                    moments[name] += rows.T @ rows
                    counts[name] += len(rows)
    usable = (name for name, x in moments.items() if x.any() and np.isfinite(x).all())
    return {name: shrunk(moments[name], counts[name]) for name in usable}
