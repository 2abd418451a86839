"""The options that describe a model and its precision, checked before TVM is imported."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.samples import Data, check_exists
from ..frontend.source import ModelSource, Shapes, Streaming, check_max_length, check_source
from ..precision.options import Quantization
from ..precision.plan import Plan, check_overrides, check_precision
from ..precision.statistics import Statistics
from ..support.errors import Error
from ..support.files import PathLike

Metric = Callable[[Any], float]


@dataclass(frozen=True)
class Bound:
    """Either `max_error`, or a metric with the drop that it is allowed."""

    max_error: float | None
    metric: Metric | None
    max_drop: float | None

    def __post_init__(self) -> None:
        if (self.metric is None) != (self.max_drop is None) or (self.metric is None) == (
            self.max_error is None
        ):
            raise Error(
                "precision='auto' needs one bound: max_error (--max-error), such as 0.03, or "
                "both metric and max_drop."
            )
        limit = self.max_drop if self.metric else self.max_error
        if not isinstance(limit, int | float) or not 0 <= limit < math.inf:
            raise Error(
                f"The bound for precision='auto' is {limit!r}. Give a number from 0 upwards."
            )
        if self.metric is not None and not callable(self.metric):
            raise Error("`metric` must be a function from a loaded model to a score.")


@dataclass(frozen=True)
class ModelOptions:
    """What `compile` and `tune` share. See `compile`."""

    model: ModelSource
    precision: str
    calibration: Data | Statistics | None
    shapes: Shapes | Sequence[Shapes] | None
    overrides: Mapping[str, str] | None
    bound: Bound | None  # for `auto`
    plan: Plan | None
    quantization: Quantization | None
    outputs: list[str] | None
    max_length: int
    streaming: Streaming


def checked_options(
    model: ModelSource,
    precision: str,
    calibration: Data | Statistics | None,
    shapes: Shapes | Sequence[Shapes] | None,
    overrides: Mapping[str, str] | None,
    limits: tuple[float | None, Metric | None, float | None],
    plan: Plan | PathLike | None,
    quantization: Quantization | None,
    outputs: Sequence[str] | None,
    max_length: int,
    streaming: Streaming,
) -> ModelOptions:
    """Refuses all that can be refused without reading the model. `limits` are those of `Bound`."""
    check_precision(precision, "The precision", ("auto",))
    bound = Bound(*limits) if precision == "auto" else None
    if bound is None and limits != (None, None, None):
        raise Error("max_error, metric and max_drop need precision='auto'. Use it, or drop them.")
    saved, names = _saved_plan(plan, precision, quantization), _output_names(outputs)
    check_source(model)
    check_overrides(overrides)
    check_max_length(max_length)
    if not isinstance(calibration, Statistics | None):
        check_exists(calibration)
    return ModelOptions(
        model,
        precision,
        calibration,
        shapes,
        overrides,
        bound,
        saved,
        quantization,
        names,
        int(max_length),
        streaming,
    )


def _saved_plan(
    plan: Plan | PathLike | None, precision: str, options: Quantization | None
) -> Plan | None:
    if not isinstance(options, Quantization | None):
        raise Error("`quantization` must be a tvmprec.Quantization.")
    if plan is None:
        return None
    if not isinstance(plan, Plan | str | os.PathLike):
        raise Error(f"`plan` must be a tvmprec.Plan or the path of one, not {type(plan).__name__}.")
    saved = Plan.from_json(plan.to_json()) if isinstance(plan, Plan) else Plan.load(plan)
    if precision not in ("fp32", saved.precision) or precision == "auto" or options is not None:
        raise Error(
            "A plan has settled the precision and the ranges. Give the plan, or those options."
        )
    return saved


def _output_names(outputs: Sequence[str] | None) -> list[str] | None:
    if outputs is None:
        return None
    names: list[Any] = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if not names or not all(isinstance(x, str) for x in names) or len(set(names)) < len(names):
        raise Error(f"`outputs` is {outputs!r}. Give a list of distinct tensor names.")
    return names
