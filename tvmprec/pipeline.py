"""The path of a model. This is the only file that knows the order of the passes."""

import itertools
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import tvm

from .data import Data, Sample, samples
from .errors import Error
from .export.link import link_library
from .export.memory import plan_memory
from .export.source import header
from .files import PathLike, check_writable, replacing
from .frontend.importer import import_model
from .frontend.model import ModelSource, Shapes, read_model, resolve_inputs
from .lowering.sequence import build_program
from .passes.assign_layers import AssignLayers
from .passes.channels_last import ChannelsLast
from .passes.expose import Expose
from .passes.fold_affine import FoldAffine
from .passes.fuse_layers import FuseLayers
from .passes.graph import Expr, Graph, dtype_of, shape_of
from .passes.lower_precision import LowerPrecision
from .passes.origins import Origins
from .passes.pad_thin_inputs import PadThinInputs
from .precision.calibration import collect_statistics, finite_samples, observed_tensors
from .precision.layers import Layers
from .precision.overrides import check_precision, resolve_overrides
from .precision.plan import Plan
from .precision.planner import make_plan
from .precision.statistics import TensorStatistics
from .progress import Progress, show_progress
from .report import Report, describe_layers
from .runtime.info import LibraryInfo
from .runtime.loader import load
from .runtime.tensors import TensorInfo
from .target import Target, find_target, host_target


def compile(
    model: ModelSource,
    output: PathLike,
    *,
    precision: str = "fp32",
    calibration: Data | None = None,
    shapes: Shapes | None = None,
    target: str = "native",
    overrides: Mapping[str, str] | None = None,
    prefix: str = "tvmprec",
) -> Report:
    """Compile an ONNX model to the library `output`, and write its header beside it."""
    check_precision(precision, "The precision")
    machine, library = find_target(target), Path(output)
    _check_outputs(library, prefix, (model, calibration))
    with show_progress() as progress, tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
        with progress.step("Reading the model"):
            proto = read_model(model)
            inputs, outputs = resolve_inputs(proto, shapes), [x.name for x in proto.graph.output]
            module = import_model(proto, inputs)
            del proto
            pinned = resolve_overrides(overrides, Origins.of(Graph(module["main"])))
            module = FoldAffine()(AssignLayers(precision, pinned)(module))

        needs_ranges, statistics = "int8" in (precision, *pinned.values()), {}
        if calibration is not None:
            stream = finite_samples(samples(calibration, inputs))
            first = next(stream)  # Bad data is refused before anything is built.
            if needs_ranges or "fp16" in (precision, *pinned.values()):
                statistics = _calibrate(module, itertools.chain([first], stream), progress)
        elif needs_ranges:
            raise Error(
                "int8 needs calibration data. Pass a hundred or so typical samples as "
                "calibration=... or --calibration DATA, or choose bf16."
            )
        plan = make_plan(Layers(Graph(module["main"])), precision, pinned, statistics)

        built, info = _build(module, plan, outputs, machine, prefix, Path(scratch), progress)
        with replacing(library) as library_draft, replacing(_header_of(library)) as header_draft:
            shutil.copy(built, library_draft)
            header_draft.write_text(header(info))
        return Report(library, _header_of(library), machine.name, built.stat().st_size, info.layers)


def _build(
    module: tvm.IRModule,
    plan: Plan,
    outputs: Sequence[str],
    target: Target,
    prefix: str,
    folder: Path,
    progress: Progress,
) -> tuple[Path, LibraryInfo]:
    graph = Graph(module["main"])
    with progress.step("Rewriting the graph"):
        module = LowerPrecision(plan, target.unit.dots["uint8"].adds_pairs_in_int16)(module)
        module = ChannelsLast()(module)
        module = PadThinInputs()(module)
        module = FuseLayers()(module)
    program = build_program(module, target.unit, progress)
    memory = plan_memory(program)
    info = LibraryInfo(
        target=target.name,
        features=list(target.features),
        precision=plan.precision,
        prefix=prefix,
        inputs=[_port(param.name, param) for param in graph.params],
        outputs=list(map(_port, outputs, graph.outputs)),
        layers=describe_layers(Layers(graph), plan, program),
        weight_bytes=memory.constant_bytes,
        arena_bytes=memory.arena_bytes,
    )
    with progress.step("Generating code and linking"):
        return link_library(program, memory, info, target, folder), info


def _calibrate(
    module: tvm.IRModule, stream: Iterable[Sample], progress: Progress
) -> dict[str, TensorStatistics]:
    """On our own float32 library for the host, with the inner tensors as its outputs."""
    layers = Layers(Graph(module["main"]))
    names = [tensor.name for tensor in observed_tensors(layers)]
    if not names:
        return {}
    plan = make_plan(layers, "fp32", {}, {})
    with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch, progress.step("Calibrating"):
        built, _ = _build(
            Expose(names)(module), plan, names, host_target(), "tvmprec", Path(scratch), progress
        )
        with load(built) as probe:
            return collect_statistics(probe, progress.track(stream, "Running samples"))


def _port(name: str, value: Expr) -> TensorInfo:
    return TensorInfo(name, dtype_of(value), shape_of(value))


def _header_of(library: Path) -> Path:
    return library.with_suffix(".h")


def _check_outputs(library: Path, prefix: str, inputs: tuple[object, ...]) -> None:
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise Error(f"The prefix {prefix!r} is not a C name. Use letters, digits and underscores.")
    check_writable(library, inputs)
    if library.suffix in (".h", ".onnx"):
        raise Error(f"The output {str(library)!r} is the library. Name it NAME.so.")
    check_writable(_header_of(library), inputs)
