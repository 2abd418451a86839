"""Measures what single layers, and mixes of them, do to the outputs and to the time."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..data.samples import Sample
from ..data.sequences import repeatable_run
from ..passes.switch_layers import LayerChoice, SwitchLayers, switch_name, variant_name
from ..pipeline.model import LayeredModel
from ..precision.error import PooledError
from ..precision.plan import LayerPlan, Plan
from ..runtime.loader import Model
from ..schedules.targets import Target
from ..support.progress import Progress
from .host import on_host

# Large models use fewer samples, so that ranking their layers takes about this long.
_RANKING_SECONDS = 100
_FEWEST_SAMPLES = 2


class Mix:
    """Runs like a loaded model in which some layers are lowered."""

    def __init__(
        self, model: Model, variants: Iterable[LayerChoice], lowered: Collection[LayerChoice]
    ) -> None:
        self._model = model
        self._switches = {switch_name(v): np.array(v in lowered) for v in variants}
        self.inputs = [tensor for tensor in model.inputs if tensor.name not in self._switches]
        self.outputs = model.outputs

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        return self._model.run({**inputs, **self._switches})

    def reset(self) -> None:
        self._model.reset()

    def truncate(self, length: int) -> None:
        self._model.truncate(length)

    def seed(self, seed: int) -> None:
        self._model.seed(seed)


class Switchboard:
    def __init__(self, model: Model, variants: Sequence[LayerChoice], progress: Progress) -> None:
        self._model, self._variants, self.progress = model, variants, progress

    def mix(self, lowered: Collection[LayerChoice] = ()) -> Mix:
        return Mix(self._model, self._variants, lowered)

    def sensitivities(self, samples: Sequence[Sample]) -> dict[LayerChoice, dict[str, float]]:
        """Each output's relative error when one layer alone is lowered."""
        exact, start = self.mix(), time.perf_counter()
        references = [repeatable_run(exact, sample) for sample in samples]
        each = (time.perf_counter() - start) / len(samples) * len(self._variants)
        affordable = max(_FEWEST_SAMPLES, int(_RANKING_SECONDS / max(each, 1e-9)))
        pairs, errors = list(zip(samples, references, strict=True))[:affordable], {}
        for variant in self.progress.track(self._variants, "Measuring each layer"):
            mix, error = self.mix([variant]), PooledError()
            for sample, reference in pairs:
                error.add(repeatable_run(mix, sample), reference)
            errors[variant] = error.relative()
        return errors

    def seconds(self, sample: Sample, rounds: int = 5) -> dict[LayerChoice, float]:
        """Each variant's least time, and that of its layer in fp32."""
        precisions = ["fp32", *dict.fromkeys(precision for _, precision in self._variants)]
        times: dict[LayerChoice, float] = {}
        for precision in precisions * rounds:
            lowered = {variant for variant in self._variants if variant[1] == precision}
            repeatable_run(self.mix(lowered), sample)
            names = (layer.name for layer in self._model.layers)
            taken = dict(zip(names, self._model.layer_seconds(), strict=True))
            for variant in lowered or {(layer, "fp32") for layer, _ in self._variants}:
                seconds = taken.get(variant_name(*variant), 0.0)
                times[variant] = min(times.get(variant, seconds), seconds)
        return times


@contextmanager
def switchboard(
    model: LayeredModel, plan: Plan, variants: Mapping[LayerChoice, LayerPlan], rounded_for: Target
) -> Iterator[Switchboard]:
    """`plan` supplies the ranges."""
    switched = model.transformed(SwitchLayers(variants))
    copies = {
        variant_name(t, p): entry
        for p in ("bf16", "fp16", "int8")
        for t, entry in plan.tensors.items()
    }
    layers = {variant_name(*variant): entry for variant, entry in variants.items()}
    rounded = {variant_name(name, "int4"): x for name, x in plan.rounded.items()}
    with on_host(
        switched,
        replace(plan, layers=layers, rounded=rounded, tensors=plan.tensors | copies),
        rounded_for=rounded_for,
    ) as loaded:
        yield Switchboard(loaded, list(variants), model.progress)
