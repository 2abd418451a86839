"""From an ONNX model to float32 layers, once for each set of shapes."""

from collections.abc import Hashable, Mapping, Sequence

from ..frontend.digest import digest_of
from ..frontend.importer import import_model
from ..frontend.model import read_model
from ..frontend.shapes import Examples, resolve_variants
from ..frontend.source import ModelSource, Shapes
from ..ir.graph import Expr, Graph
from ..passes.merge_projections import mergeable
from ..precision.overrides import resolve_overrides
from ..precision.plan import Plan
from ..support.progress import Progress
from .model import LayeredModel
from .phases import Phase, Settings, run_phases


def read_layers(
    source: ModelSource,
    progress: Progress,
    *,
    shapes: Shapes | Sequence[Shapes] | None = None,
    examples: Examples | None = None,
    outputs: Sequence[str] | None = None,
    precision: str = "fp32",
    overrides: Mapping[str, str] | None = None,
    plan: Plan | None = None,
) -> LayeredModel:
    """Everything that comes before precisions are decided."""
    with progress.step("Reading the model"):
        model = read_model(source)
        digest, outputs = digest_of(model), outputs or [value.name for value in model.graph.output]
        if plan is not None:
            plan.check_model(digest)
        variants = resolve_variants(model, shapes, examples)
        constants: dict[Hashable, Expr] | None = {} if variants[1:] else None
        modules, pins = [], []
        for inputs in variants:
            module = import_model(model, inputs, outputs)
            if inputs is variants[-1]:
                del model  # The passes need its memory.
            pins.append(resolve_overrides(overrides, Graph(module["main"]).origins))
            settings = Settings(precision, pins[-1], plan, constants=constants)
            modules.append(run_phases(module, settings, Phase.DIVIDE))
        del module
        # One plan serves all shapes, so they must agree on which layers become one.
        shared = set.intersection(*map(mergeable, modules)) if variants[1:] else None
        for at, pinned in enumerate(pins):
            settings = Settings(precision, pinned, plan, shared, constants)
            modules[at] = run_phases(modules[at], settings, Phase.MERGE)
    first, *others = (
        LayeredModel(module, list(outputs), digest, pinned, progress)
        for module, pinned in zip(modules, pins, strict=True)
    )
    first.others = others
    return first
