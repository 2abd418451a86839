"""`precision="auto"`: the fastest mix of int8, bf16 and fp32 that meets the user's bound."""

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..data.samples import Sample, copied
from ..data.sequences import repeatable_run
from ..passes.switch_layers import LayerChoice
from ..pipeline.model import LayeredModel
from ..precision.error import PooledError
from ..precision.layers import Role
from ..precision.options import Quantization
from ..precision.plan import STORAGE, LayerPlan, Plan
from ..precision.planner import Planner
from ..precision.statistics import Statistics
from ..schedules.targets import Target, host_target
from ..support.errors import Error
from .collection import collect_statistics
from .compensation import compensated
from .host import on_host
from .options import Bound
from .references import References
from .switchboard import Switchboard, switchboard

_LOWERED = ("int4", "int8", "bf16")
_BITS = {"int4": 4.75, "int8": 8.5, "bf16": 16, "fp32": 32}  # for each weight, with its scales
_HELD_OUT_EVERY, _MOST_HELD_OUT, _MOST_FOR_RANKING = 3, 64, 16
# The bound should hold on samples that were never seen, not only on the held-out ones.
_STANDARD_ERRORS = 1.0


@dataclass(frozen=True)
class SearchResult:
    plan: Plan
    statistics: Statistics
    summary: str


class _Judge:
    def __init__(self, bound: Bound, exact: Any, held_out: Sequence[Sample]) -> None:
        self._bound, self._samples = bound, held_out
        self.references = (
            [] if bound.metric else [repeatable_run(exact, sample) for sample in held_out]
        )
        self._score = self._scored(exact) if bound.metric else 0.0
        if not math.isfinite(self._score):
            raise Error(f"The metric is {self._score} in fp32. It must return a finite number.")

    def __call__(self, model: Any) -> tuple[bool, str]:
        """Whether the model meets the bound, and what was measured."""
        if self._bound.max_drop is not None:
            score = self._scored(model)
            measured = f"the metric is {score:.4g}, against {self._score:.4g} in fp32"
            return self._score - score <= self._bound.max_drop, measured
        error = PooledError()
        for sample, reference in zip(self._samples, self.references, strict=True):
            error.add(repeatable_run(model, sample), reference)
        worst = max(error.relative().values())
        measured = f"the error is {worst:.3g} on {len(self._samples)} held-out samples"
        return max(error.relative(_STANDARD_ERRORS).values()) <= (
            self._bound.max_error or 0
        ), measured

    def _scored(self, model: Any) -> float:
        score = self._bound.metric(model) if self._bound.metric else None
        try:
            return float(score)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise Error(
                f"The metric returned {score!r}. It must return a number; higher is better."
            ) from None


def search(
    model: LayeredModel,
    samples: Iterable[Sample],
    bound: Bound,
    options: Quantization | None,
    target: Target,
    references: References,
) -> SearchResult:
    """`references` is offered the samples that are held out, or all if none are."""
    ranking: list[Sample] = []
    held_out: list[Sample] = []
    statistics = collect_statistics(
        model,
        _holding_out(samples, ranking, None if bound.metric else held_out),
        references if bound.metric else None,
    )
    if not held_out and not bound.metric:
        raise Error(
            "precision='auto' holds samples out of calibration. Give at least two, and better 100."
        )
    options = replace(options or Quantization(), fallback=False)  # It measures instead.
    planner = Planner(model.layers, model.pinned, statistics.tensors, options, keep_halves=False)
    pins = model.layers.pins(model.pinned)
    weighted = [name for name, layer in model.layers.items() if layer.role is Role.WEIGHTED]
    free = [name for name in weighted if name not in pins and not planner.is_given(name)]
    attention = (
        n for n, x in model.layers.items() if model.layers.integer_attention(x) is not None
    )
    heads = [x for x in attention if x not in pins and planner.decide(x, "int8").scales_heads]
    chosen = [*free, *heads] if target.has_integer_attention else free
    is_decoder = planner.grouped.is_decoder  # Its steps take as long as reading the weights does.
    entries = {
        (name, p): planner.decide(name, p)
        for name in chosen
        for p in _LOWERED
        if is_decoder or (p != "int4" and _is_faster(target, p))
    }
    variants = {
        variant: entry for variant, entry in entries.items() if entry.precision == variant[1]
    }

    rounded = compensated(model, [name for name, p in variants if p == "int4"], ranking)

    with switchboard(
        model, replace(planner.plan("fp32"), rounded=rounded), variants, target
    ) as board:
        judge = _Judge(bound, board.mix(), held_out)
        for sample, outputs in zip(held_out, judge.references, strict=True):
            references.offer(sample, outputs)
        ladder = _ladder(_costs(board, ranking, variants, target, is_decoder), chosen)
        with model.progress.step("Searching"):
            rung = bisect.bisect_left(
                ladder[:-1], True, key=lambda mix: judge(board.mix(mix.items()))[0]
            )

    # Neighbours share their stored tensors in the real library, so it can differ a little.
    stride = 1
    while True:
        plan = replace(_plan(planner, ladder[rung], chosen, variants), rounded=rounded)
        with model.progress.step("Confirming"), on_host(model, plan, rounded_for=target) as real:
            meets, measured = judge(real)
        if meets or not ladder[rung]:
            break
        rung, stride = min(rung + stride, len(ladder) - 1), 2 * stride
    if not meets and set(model.pinned.values()) - {"fp32"}:
        raise Error(f"The overrides alone break the bound: {measured}. Loosen it, or drop them.")
    if not variants:
        summary = (
            f"There is nothing to choose: no free layer is faster below fp32 on {target.name}."
        )
        return SearchResult(plan, statistics, summary)
    return SearchResult(plan, statistics, _summary(ladder[rung], free, measured))


def _holding_out(
    samples: Iterable[Sample], ranking: list[Sample], held_out: list[Sample] | None
) -> Iterator[Sample]:
    for number, sample in enumerate(samples):
        # A loader may reuse its arrays.
        copy = copied(sample)
        if (
            held_out is not None
            and number % _HELD_OUT_EVERY == 1
            and len(held_out) < _MOST_HELD_OUT
        ):
            held_out.append(copy)
            continue
        if len(ranking) < _MOST_FOR_RANKING:
            ranking.append(copy)
        yield sample


def _cycles_per_product(target: Target, precision: str) -> float:
    if target.gpu:
        return 1 / target.gpu.instruction(STORAGE[precision].replace("uint8", "int8")).rate
    dot = target.unit.dots[STORAGE[precision]]
    dot = target.unit.dots.get("int16", dot) if precision == "bf16" else dot
    return dot.interval / dot.depth


def _is_faster(target: Target, precision: str) -> bool:
    return _cycles_per_product(target, precision) < _cycles_per_product(target, "fp32")


def _costs(
    board: Switchboard,
    samples: Sequence[Sample],
    variants: Iterable[LayerChoice],
    target: Target,
    by_bytes: bool,
) -> dict[LayerChoice, tuple[float, float]]:
    """Each variant's squared error and the seconds that it saves."""
    errors, seconds, costs = board.sensitivities(samples), board.seconds(samples[0]), {}
    for layer, precision in variants:
        exact, lowered = seconds[layer, "fp32"], seconds[layer, precision]
        if by_bytes:
            lowered = exact * _BITS[precision] / _BITS["fp32"]
        elif target is not host_target():
            lowered = (
                exact * _cycles_per_product(target, precision) / _cycles_per_product(target, "fp32")
            )
        # Even a layer that gains nothing itself spares its neighbours a conversion.
        saved = max(exact - lowered, exact / 20, 1e-9)
        costs[layer, precision] = min(max(errors[layer, precision].values()), 1e6) ** 2, saved
    return costs


def _ladder(
    costs: Mapping[LayerChoice, tuple[float, float]], layers: Iterable[str]
) -> list[dict[str, str]]:
    """From the fastest mix to fp32. Each rung removes the most error for the time that it costs."""
    mix, steps = {}, []
    for layer in layers:
        options = {p: costs[layer, p] for p in _LOWERED if (layer, p) in costs} | {
            "fp32": (0.0, 0.0)
        }
        mix[layer] = current = max(options, key=lambda p: options[p][1])
        while current != "fp32":
            error, saved = options.pop(current)
            rates = {p: (error - e) / max(saved - s, 1e-12) for p, (e, s) in options.items()}
            current = max(rates, key=rates.__getitem__)
            steps.append((rates[current], layer, current))
    rungs = [mix]
    for _, layer, precision in sorted(steps, key=lambda step: -step[0]):
        if rungs[-1][layer] != "fp32":
            rungs.append(rungs[-1] | {layer: precision})
    return [{layer: p for layer, p in rung.items() if p != "fp32"} for rung in rungs]


def _plan(
    planner: Planner,
    mix: Mapping[str, str],
    free: Iterable[str],
    variants: Mapping[LayerChoice, LayerPlan],
) -> Plan:
    reason = "int8 here would cost too much accuracy for the time that it saves"
    chosen = {}
    for name in free:
        entry = planner.decide(name, mix.get(name, "fp32"))
        if entry.precision not in ("int4", "int8"):
            entry = replace(
                entry, reason=reason if (name, "int8") in variants else "int8 would not help here"
            )
        chosen[name] = entry
    prevailing = max(_LOWERED, key=list(mix.values()).count) if mix else "fp32"
    return replace(planner.plan(prevailing, chosen), precision="auto")


def _summary(mix: Mapping[str, str], free: Sequence[str], measured: str) -> str:
    if not mix:
        return "Only fp32 will do: no free layer could be lowered within the bound."
    own = [mix[name] for name in free if name in mix]
    counts = [f"{own.count(p)} in {p}" for p in _LOWERED if p in own] or ["none below fp32"]
    return f"Of {len(free)} layers with weights, auto put {' and '.join(counts)}; {measured}."
