"""The order of the passes. This is the only file that knows it."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import tvm

from ..ir.graph import Expr
from ..ir.passes import Pass
from ..passes.append_in_place import AppendInPlace
from ..passes.assign_layers import AssignLayers
from ..passes.channels_last import ChannelsLast
from ..passes.drop_unread_rows import DropUnreadRows
from ..passes.fold_affine import FoldAffine
from ..passes.fold_transposes import FoldTransposes
from ..passes.fuse_layers import FuseLayers
from ..passes.lower_precision import LowerPrecision
from ..passes.merge_projections import MergeProjections
from ..passes.observe_tensors import ObserveTensors
from ..passes.pad_thin_inputs import PadThinInputs
from ..passes.recognize_attention import RecognizeAttention
from ..passes.recognize_gelu import RecognizeGelu
from ..passes.recognize_quantization import RecognizeQuantization
from ..passes.share_constants import ShareConstants
from ..passes.share_values import ShareValues
from ..passes.ungroup_maps import UngroupMaps
from ..precision.plan import Plan


class Phase(Enum):
    """Between two phases, something that is no pass takes place."""

    DIVIDE = auto()  # From the imported graph to float32 layers. Then all shapes are compared.
    MERGE = auto()  # Joins the layers that every shape can join. Then the plan is made.
    APPLY = auto()  # Applies the plan. `adapt` has passes of its own up to here.
    LAYOUT = auto()  # Moves channels last. Then `adapt` adds the backward pass.
    OBSERVE = auto()  # Only for a probe, which shows its inner tensors to the host.
    FUSE = auto()  # Gives each kernel a function. Then they are scheduled.


@dataclass(frozen=True)
class Settings:
    """What the passes are told."""

    precision: str = "fp32"
    pinned: Mapping[str, str] = field(default_factory=dict)  # by overrides, for each node
    plan: Plan | None = None  # Before APPLY, only one that was saved.
    mergeable: Container[tuple[str, ...]] | None = None  # if there are several shapes
    constants: dict[Hashable, Expr] | None = None  # that the shapes share, if there are several
    avoid_saturation: bool = False  # The target adds int8 products in int16.
    observed: Sequence[str] = ()  # inner tensors that a probe shows to the host
    packs_at_run_time: bool = False  # Convolutions with run-time weights will get a template too.


PASSES: list[tuple[Phase, Callable[[Settings], Pass]]] = [
    (Phase.DIVIDE, lambda s: RecognizeQuantization()),
    (Phase.DIVIDE, lambda s: DropUnreadRows()),
    (Phase.DIVIDE, lambda s: ShareValues()),
    (Phase.DIVIDE, lambda s: RecognizeAttention()),
    (Phase.DIVIDE, lambda s: AppendInPlace()),
    (Phase.DIVIDE, lambda s: AssignLayers(s.precision, s.pinned, s.plan)),
    (Phase.DIVIDE, lambda s: FoldAffine()),
    (Phase.DIVIDE, lambda s: RecognizeGelu()),
    (Phase.DIVIDE, lambda s: ShareConstants(s.constants)),
    (Phase.MERGE, lambda s: MergeProjections(s.precision, s.pinned, s.plan, s.mergeable)),
    (Phase.MERGE, lambda s: ShareConstants(s.constants)),
    (Phase.APPLY, lambda s: _lower_precision(s)),
    (Phase.APPLY, lambda s: UngroupMaps()),
    (Phase.LAYOUT, lambda s: ChannelsLast(any_weights=s.packs_at_run_time)),
    (Phase.LAYOUT, lambda s: FoldTransposes(int8_weights=not s.avoid_saturation)),
    (Phase.LAYOUT, lambda s: PadThinInputs()),
    (Phase.OBSERVE, lambda s: ObserveTensors(s.observed)),
    (Phase.FUSE, lambda s: FuseLayers()),
]


def run_phases(module: tvm.IRModule, settings: Settings, *phases: Phase) -> tvm.IRModule:
    for phase, make in PASSES:
        if phase in phases:
            module = make(settings)(module)
    return module


def _lower_precision(settings: Settings) -> Pass:
    plan = settings.plan or Plan("fp32", {})
    return LowerPrecision(
        plan, settings.avoid_saturation, outputs=settings.observed, keep_outputs=True
    )
