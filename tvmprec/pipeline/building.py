"""From layers and a plan to a library."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm

from ..ir.graph import Graph
from ..lowering.sequence import add_routine
from ..lowering.sites import lower_sites
from ..precision.plan import Plan
from ..runtime.info import LibraryInfo, Variant
from ..schedules.space import Chooser, by_rule
from ..schedules.targets import Target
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
        model, graph = self.model, Graph(self.module["main"])
        sites = lower_sites(self.module, library.backend, model.progress)
        routine = add_routine(library.assembler, graph, sites, model.progress)
        routine.bounded = [] if self.exposed else graph.bounded
        outputs = list(map(port_of, self.exposed or model.outputs, graph.outputs))
        layers = describe_layers(model.layers, self.plan, routine)
        library.variants.append(Variant(model.inputs, outputs, layers))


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
    with model.progress.step("Generating code and linking"):
        return library.link(plan.precision, plan.to_json(), prefix)
