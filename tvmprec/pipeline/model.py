"""The path of a model. This is the only file that knows the order of the passes."""

import tempfile
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import tvm

from ..data.samples import Data, Sample, samples
from ..frontend.importer import import_model
from ..frontend.model import ModelSource, Shapes, digest_of, read_model
from ..frontend.shapes import Examples, resolve_variants
from ..ir.graph import Expr, Graph, dtype_of, shape_of
from ..ir.provenance import Origins
from ..lowering.sequence import add_routine
from ..lowering.sites import lower_sites
from ..passes.assign_layers import AssignLayers
from ..passes.channels_last import ChannelsLast
from ..passes.drop_unread_rows import DropUnreadRows
from ..passes.fold_affine import FoldAffine
from ..passes.fold_transposes import FoldTransposes
from ..passes.fuse_layers import FuseLayers
from ..passes.lower_precision import LowerPrecision
from ..passes.merge_projections import MergeProjections, mergeable
from ..passes.pad_thin_inputs import PadThinInputs
from ..passes.recognize_gelu import RecognizeGelu
from ..passes.recognize_quantization import RecognizeQuantization
from ..passes.share_constants import ShareConstants
from ..precision.layers import Layers
from ..precision.overrides import resolve_overrides
from ..precision.plan import LayerPlan, Plan
from ..runtime.info import LibraryInfo, TensorInfo, Variant
from ..runtime.loader import Model, load
from ..schedules.space import Chooser, by_rule
from ..schedules.targets import Target, host_target
from ..support.progress import Progress
from .library import Library
from .summaries import describe_layers


def simplify(
    source: ModelSource,
    progress: Progress,
    *,
    shapes: Shapes | Sequence[Shapes] | None = None,
    examples: Examples | None = None,
    outputs: Sequence[str] | None = None,
    precision: str = "fp32",
    overrides: Mapping[str, str] | None = None,
    plan: Plan | None = None,
) -> "Simplified":
    """Everything that comes before precisions are decided."""
    with progress.step("Reading the model"):
        model = read_model(source)
        digest, outputs = digest_of(model), outputs or [value.name for value in model.graph.output]
        if plan is not None:
            plan.check_model(digest)
        variants = resolve_variants(model, shapes, examples)
        constants: dict[Hashable, Expr] = {}
        modules, pins = [], []
        for inputs in variants:
            module = import_model(model, inputs, outputs)
            if inputs is variants[-1]:
                del model  # The passes need its memory.
            pins.append(resolve_overrides(overrides, Origins.of(Graph(module["main"]))))
            module = _layered(module, precision, pins[-1], plan)
            modules.append(ShareConstants(constants)(module) if variants[1:] else module)
        del module
        # One plan serves all shapes, so they must agree on which layers become one.
        shared = set.intersection(*map(mergeable, modules)) if variants[1:] else None
        for at, pinned in enumerate(pins):
            modules[at] = _merged(modules[at], precision, pinned, plan, shared)
            modules[at] = ShareConstants(constants)(modules[at]) if variants[1:] else modules[at]
    first, *others = (
        Simplified(module, list(outputs), digest, pinned, progress)
        for module, pinned in zip(modules, pins, strict=True)
    )
    first.others = others
    return first


def simplified_layers(
    module: tvm.IRModule, precision: str, pinned: Mapping[str, str], plan: Plan | None
) -> tvm.IRModule:
    return _merged(_layered(module, precision, pinned, plan), precision, pinned, plan)


def _layered(
    module: tvm.IRModule, precision: str, pinned: Mapping[str, str], plan: Plan | None
) -> tvm.IRModule:
    module = RecognizeQuantization()(module)
    module = DropUnreadRows()(module)
    splits: list[str] = []
    if plan is not None:
        # An entry that was added by hand may name a node that would have been fused.
        known = set(Graph(AssignLayers(splits=plan.splits)(module)["main"]).layers.values())
        precision, splits = plan.precision, [*plan.splits, *(plan.layers.keys() - known)]
    module = AssignLayers(precision, pinned, splits)(module)
    module = FoldAffine()(module)
    return RecognizeGelu()(module)


def _merged(
    module: tvm.IRModule,
    precision: str,
    pinned: Mapping[str, str],
    plan: Plan | None,
    only: Container[tuple[str, ...]] | None = None,
) -> tvm.IRModule:
    def may_merge(layers: Sequence[str]) -> bool:
        if plan is not None and any(name in plan.layers for name in layers[1:]):
            return False
        wanted = {pinned.get(name, plan.precision if plan else precision) for name in layers}
        return len(wanted) == 1 and (only is None or tuple(layers) in only)

    return MergeProjections(may_merge)(module)


@dataclass
class Simplified:
    """A float32 model, divided into layers."""

    module: tvm.IRModule
    outputs: list[str]
    digest: str
    pinned: dict[str, str]
    progress: Progress
    others: list["Simplified"] = field(default_factory=list)  # the same, for further shapes
    layers: Layers = field(init=False)

    def __post_init__(self) -> None:
        self.layers = Layers(Graph(self.module["main"]))

    @property
    def inputs(self) -> list[TensorInfo]:
        return [_port(param.name, param) for param in self.layers.graph.params]

    @property
    def variants(self) -> list["Simplified"]:
        return [self, *self.others]

    def samples(self, data: Data) -> Iterator[Sample]:
        return samples(data, *(variant.inputs for variant in self.variants))

    def transformed(self, step: tvm.transform.Pass) -> "Simplified":
        others = [other.transformed(step) for other in self.others]
        return replace(self, module=step(self.module), others=others)

    def planned(self, plan: Plan) -> Iterator[tuple["Simplified", Plan]]:
        """Each variant with its plan. Another shape can have simplified to other layers."""
        yield self, plan
        for other in self.others:
            own = {name: entry for name, entry in plan.layers.items() if name in other.layers}
            for name in other.layers.keys() - own.keys():
                own[name] = LayerPlan("fp32", "the first shape, which was planned, lacks it")
            yield other, replace(plan, layers=own)

    def build(
        self,
        plan: Plan,
        target: Target,
        folder: Path,
        *,
        prefix: str = "tvmprec",
        exposed: Sequence[str] = (),
        rounded_for: Target | None = None,
        choose: Chooser = by_rule,
    ) -> tuple[Path, LibraryInfo]:
        """`exposed` tensors replace the outputs. Weights are rounded as for `rounded_for`."""
        library = Library(target, choose, folder)
        for variant, own in self.planned(plan):
            variant.fused(own, (rounded_for or target).limits_pairs, exposed).add_to(library)
        with self.progress.step("Generating code and linking"):
            return library.link(plan.precision, plan.to_json(), prefix)

    def fused(self, plan: Plan, avoid_saturation: bool, exposed: Sequence[str] = ()) -> "Fused":
        with self.progress.step("Rewriting the graph"):
            module = LowerPrecision(plan, avoid_saturation=avoid_saturation, outputs=exposed)(
                self.module
            )
            module = ChannelsLast()(module)
            module = FoldTransposes(int8_weights=not avoid_saturation)(module)
            module = PadThinInputs()(module)
            return Fused(self, plan, FuseLayers()(module), exposed)

    @contextmanager
    def on_host(
        self,
        plan: Plan | None = None,
        *,
        exposed: Sequence[str] = (),
        rounded_for: Target | None = None,
    ) -> Iterator[Model]:
        """Our own library is the only engine: it calibrates, compares and searches too."""
        with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
            path, _ = self.build(
                plan or Plan("fp32", {}),
                host_target(),
                Path(scratch),
                exposed=exposed,
                rounded_for=rounded_for,
            )
            with load(path) as model:
                yield model


@dataclass(frozen=True)
class Fused:
    """A model with its plan applied, and a function for each kernel."""

    model: Simplified
    plan: Plan
    module: tvm.IRModule
    exposed: Sequence[str]

    def add_to(self, library: Library) -> None:
        model, graph = self.model, Graph(self.module["main"])
        sites = lower_sites(self.module, library.backend, model.progress)
        routine = add_routine(library.assembler, graph, sites, model.progress)
        routine.bounded = [] if self.exposed else graph.bounded
        outputs = list(map(_port, self.exposed or model.outputs, graph.outputs))
        layers = describe_layers(model.layers, self.plan, routine)
        library.variants.append(Variant(model.inputs, outputs, layers))


def _port(name: str, value: Expr) -> TensorInfo:
    return TensorInfo(name, dtype_of(value), shape_of(value))
