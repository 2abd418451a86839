"""`compile` and `calibrate`: check the request, settle the plan, and write the results."""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .comparison import measure
from .data import Data, Sample, samples, started
from .errors import Error
from .export.source import header
from .files import PathLike, check_writable, replacing
from .frontend.model import ModelSource, Shapes
from .pipeline import Simplified, simplify
from .precision.calibration import check_needs_no_data, collect_statistics, without_nan
from .precision.options import Quantization
from .precision.plan import Plan, check_precision
from .precision.planner import Planner, replay
from .precision.prequantized import is_quantized
from .precision.search import Bound, Metric, search
from .precision.statistics import Statistics, holds_statistics
from .progress import show_progress
from .reporting.document import check_report_path, write_report
from .runtime.info import Layer
from .target import Target, find_target

_SAMPLES_FOR_REPORT = 16


@dataclass(frozen=True)
class Report:
    library: Path
    header: Path
    target: str
    size: int  # of the library, in bytes
    layers: list[Layer]
    plan: Plan = field(repr=False)
    summary: str | None = None  # what `auto` found


def compile(
    model: ModelSource,
    output: PathLike,
    *,
    precision: str = "fp32",
    calibration: Data | Statistics | None = None,
    shapes: Shapes | None = None,
    target: str = "native",
    overrides: Mapping[str, str] | None = None,
    max_error: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    plan: Plan | PathLike | None = None,
    quantization: Quantization | None = None,
    outputs: Sequence[str] | None = None,
    report: PathLike | None = None,
    prefix: str = "tvmprec",
) -> Report:
    """Compile an ONNX model to the library `output`, and write its header beside it."""
    check_precision(precision, "The precision", ("auto",))
    bound = Bound(max_error, metric, max_drop) if precision == "auto" else None
    if bound is None and (max_error, metric, max_drop) != (None, None, None):
        raise Error("max_error, metric and max_drop need precision='auto'. Use it, or drop them.")
    machine, library = find_target(target), Path(output)
    _check_destinations(library, report, prefix, (model, calibration, plan))
    saved = _saved_plan(plan, precision, quantization)
    with show_progress() as progress, tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
        simplified = simplify(
            model, progress, shapes=shapes, outputs=_output_names(outputs),
            precision=precision, overrides=overrides, plan=saved,
        )  # fmt: skip
        evidence = _Evidence(simplified, calibration, _SAMPLES_FOR_REPORT if report else 0)
        if saved is not None:
            chosen, summary = replay(simplified.layers, saved, simplified.pinned), None
        else:
            chosen, summary = _decide(simplified, evidence, precision, bound, quantization, machine)
        chosen = replace(chosen, model=simplified.digest)
        built, info = simplified.build(chosen, machine, Path(scratch), prefix=prefix)
        if report is not None:
            measured = (
                measure(simplified, chosen, info, built, evidence.first)
                if evidence.first
                else (None, {})
            )
            statistics = evidence.statistics.tensors if evidence.statistics else measured[1]
            write_report(
                report, built, chosen, simplified.layers, measured[0], statistics, library.name
            )
        with replacing(library) as library_draft, replacing(_header_of(library)) as header_draft:
            shutil.copy(built, library_draft)
            header_draft.write_text(header(info))
        size = built.stat().st_size
    return Report(library, _header_of(library), machine.name, size, info.layers, chosen, summary)


def calibrate(
    model: ModelSource,
    data: Data,
    *,
    shapes: Shapes | None = None,
    overrides: Mapping[str, str] | None = None,
) -> Statistics:
    """Statistics to save, merge, or pass to `compile` as its calibration.

    An override that splits a layer needs more of them, so give the same ones here.
    """
    with show_progress() as progress:
        simplified = simplify(model, progress, shapes=shapes, precision="int8", overrides=overrides)
        return collect_statistics(
            simplified, started(without_nan(samples(data, simplified.inputs)))
        )


class _Evidence:
    """The `calibration` argument: samples that stream past once, or their statistics."""

    def __init__(self, model: Simplified, source: Data | Statistics | None, keep: int) -> None:
        self.statistics: Statistics | None = None
        self.stream: Iterator[Sample] | None = None
        self.first: list[Sample] = []
        if isinstance(source, str | os.PathLike) and holds_statistics(source):
            source = Statistics.load(source)
        if isinstance(source, Statistics):
            if source.model != model.digest:
                raise Error("The calibration statistics are of another model. Calibrate this one.")
            self.statistics = source
        elif source is not None:
            stream = started(without_nan(samples(source, model.inputs)))
            self.first = [
                {k: v.copy() for k, v in x.items()} for x in itertools.islice(stream, keep)
            ]
            self.stream = itertools.chain(self.first, stream)


def _decide(
    model: Simplified,
    evidence: _Evidence,
    precision: str,
    bound: Bound | None,
    options: Quantization | None,
    target: Target,
) -> tuple[Plan, str | None]:
    if bound is not None:
        if evidence.stream is None:
            raise Error(
                "precision='auto' needs samples to try. Pass calibration=... or --calibration DATA."
            )
        outcome = search(model, evidence.stream, bound, options, target)
        evidence.statistics = outcome.statistics
        return outcome.plan, outcome.summary
    wanted = {precision, *model.pinned.values()}
    if evidence.stream is not None and wanted & {"int8", "fp16"}:
        evidence.statistics = collect_statistics(model, evidence.stream)
    if evidence.statistics is None and not is_quantized(model.layers):
        check_needs_no_data(wanted)
    tensors = evidence.statistics.tensors if evidence.statistics else {}
    return Planner(model.layers, model.pinned, tensors, options).plan(precision), None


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


def _header_of(library: Path) -> Path:
    return library.with_suffix(".h")


def _check_destinations(
    library: Path, report: PathLike | None, prefix: str, inputs: tuple[object, ...]
) -> None:
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise Error(f"The prefix {prefix!r} is not a C name. Use letters, digits and underscores.")
    check_writable(library, inputs)
    if library.suffix in (".h", ".onnx"):
        raise Error(f"The output {str(library)!r} is the library. Name it NAME.so.")
    check_writable(_header_of(library), inputs)
    if report is not None:
        check_report_path(report, (*inputs, library))
