"""From layers and a plan to a library."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tvm

from ..export.program import Routine
from ..ir.graph import Graph
from ..lowering.sequence import add_routine
from ..lowering.sites import lower_sites
from ..precision.plan import Plan
from ..runtime.info import Layer, LibraryInfo, Variant
from ..schedules.space import Chooser, by_rule
from ..schedules.targets import Target
from ..support.progress import Progress
from .library import Library
from .model import LayeredModel, port_of
from .phases import Phase, Settings, run_phases
from .summaries import describe_layers


@dataclass(frozen=True)
class Fused:
    """One shape of a model with its plan applied, and a function for each kernel."""

    model: LayeredModel
    plan: Plan
    module: tvm.IRModule
    exposed: Sequence[str]

    def add_to(self, library: Library) -> None:
        model, outputs = self.model, self.exposed or self.model.outputs
        describe = partial(describe_layers, model.layers, self.plan)
        routine = _add_variant(library, self.module, outputs, model.progress, describe)
        routine.bounded = [] if self.exposed else Graph(self.module["main"]).bounded


def fuse(
    model: LayeredModel, plan: Plan, target: Target, exposed: Sequence[str] = ()
) -> Iterator[Fused]:
    """One shape at a time, since each may hold its own copy of the weights."""
    for variant, own in model.planned(plan):
        settings = Settings(plan=own, avoid_saturation=target.limits_pairs, exposed=exposed)
        with model.progress.step("Rewriting the graph"):
            module = run_phases(variant.module, settings, Phase.APPLY, Phase.LAYOUT, Phase.FUSE)
        yield Fused(variant, own, module, exposed)


def build_library(
    model: LayeredModel,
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
    for fused in fuse(model, plan, rounded_for or target, exposed):
        fused.add_to(library)
    return _link(library, plan, model.progress, prefix)


def build_module(
    module: tvm.IRModule, outputs: Sequence[str], target: Target, folder: Path, progress: Progress
) -> Path:
    """For a fused module that has no plan and no layers to report, such as a step of training."""
    library = Library(target, by_rule, folder)
    _add_variant(library, module, outputs, progress, lambda _: [])
    return _link(library, Plan("fp32", {}), progress)[0]


def _add_variant(
    library: Library,
    module: tvm.IRModule,
    outputs: Sequence[str],
    progress: Progress,
    describe: Callable[[Routine], list[Layer]],
) -> Routine:
    graph, sites = Graph(module["main"]), lower_sites(module, library.backend, progress)
    routine = add_routine(library.assembler, graph, sites, progress)
    inputs = [port_of(param.name, param) for param in graph.params]
    results = list(map(port_of, outputs, graph.outputs))
    library.variants.append(Variant(inputs, results, describe(routine)))
    return routine


def _link(
    library: Library, plan: Plan, progress: Progress, prefix: str = "tvmprec"
) -> tuple[Path, LibraryInfo]:
    with progress.step("Generating code and linking"):
        return library.link(plan.precision, plan.to_json(), prefix)
