"""tvmprec's graph steps as ordinary Relax passes, for a pipeline of your own.

`Simplify` comes first. All of them take and give plain Relax with static shapes.
"""

from collections.abc import Callable, Mapping, Sequence

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.transform import DecomposeOpsForInference, FoldConstant

from .calibration.collection import check_needs_no_data, collect_statistics
from .calibration.screening import screened
from .data.samples import Data, samples, started
from .ir.graph import Graph
from .passes import channels_last, lower_precision
from .passes.assign_layers import AssignLayers
from .passes.flatten import Flatten, check_static
from .passes.plain_relax import InlineAttention, WeightsAsDequantize
from .passes.recognize_attention import RecognizeAttention
from .pipeline.model import LayeredModel
from .pipeline.phases import Phase, Settings, run_phases
from .precision.options import Quantization
from .precision.overrides import resolve_overrides
from .precision.plan import Plan, check_precision
from .precision.planner import Planner
from .support.errors import Error, InternalError, quoted
from .support.progress import Progress

__all__ = ["ChannelsLast", "LowerPrecision", "Simplify", "make_plan"]

# Otherwise a refusal inside a pass comes back out of TVM as a RuntimeError.
tvm_ffi.register_error("tvmprec.Error", Error)
tvm_ffi.register_error("tvmprec.InternalError", InternalError)


def Simplify(
    precision: str = "fp32", overrides: Mapping[str, str] | None = None
) -> tvm.transform.Pass:
    """Flattens `main`, divides it into layers and folds constants and batch norm.

    Overrides match variable names, or operators as in `op:conv2d`.
    """
    check_precision(precision, "The precision")

    def simplify(module: tvm.IRModule) -> tvm.IRModule:
        # A second time, since TVM's passes leave tuples and repeat names.
        for tidy in (Flatten(), DecomposeOpsForInference(), FoldConstant(), Flatten()):
            module = tidy(module)
        settings = Settings(precision, _pinned(module, overrides))
        return InlineAttention()(run_phases(module, settings, Phase.DIVIDE, Phase.MERGE))

    return _for_tvm("Simplify", simplify)


def LowerPrecision(
    plan: Plan,
    *,
    avoid_saturation: bool = False,
    cast_weights: bool = False,
    outputs: Sequence[str] = (),
) -> tvm.transform.Pass:
    """Applies a plan. Tensors are narrowed where they are written and widened where they are read.

    `avoid_saturation` scales int8 weights so that `vpmaddubsw` can add their products in int16.
    With `cast_weights`, 16-bit layers keep their float32 weights and cast them in the graph.
    `outputs` names inner tensors to return instead, without changing how anything is stored.
    """
    if not isinstance(plan, Plan):
        raise Error(f"`plan` is {plan!r}. Give a tvmprec.Plan; Plan.load reads one from a file.")
    lower = lower_precision.LowerPrecision(plan, avoid_saturation, cast_weights, outputs)
    return _for_tvm(lower.name, lambda module: WeightsAsDequantize()(lower(module)))


def ChannelsLast(*, any_weights: bool = False) -> tvm.transform.Pass:
    """`any_weights` also converts the convolutions whose weights are known only at run time."""
    convert = channels_last.ChannelsLast(any_weights=any_weights)

    def checked(module: tvm.IRModule) -> tvm.IRModule:
        for param in module["main"].params if "main" in module else ():
            if isinstance(param.ty, relax.TensorType):
                check_static(param, param.name)
        return convert(module)

    return _for_tvm(convert.name, checked)


def make_plan(
    module: tvm.IRModule,
    precision: str,
    *,
    calibration: Data | None = None,
    overrides: Mapping[str, str] | None = None,
    quantization: Quantization | None = None,
) -> Plan:
    """For a module that `Simplify` has been through."""
    check_precision(precision, "The precision")
    outputs = [f"output {at}" for at in range(len(Graph(module["main"]).outputs))]
    model = LayeredModel(
        RecognizeAttention()(module), outputs, "", _pinned(module, overrides), Progress()
    )
    lower_precision.check_layers(model.layers.graph)
    _check_splits(model, precision)
    statistics = {}
    if calibration is None:
        check_needs_no_data({precision, *model.pinned.values()})
    else:
        statistics = collect_statistics(
            model, started(screened(samples(calibration, model.inputs), quantization))
        ).tensors
    return Planner(model.layers, model.pinned, statistics, quantization).plan(precision)


def _check_splits(model: LayeredModel, precision: str) -> None:
    made = model.layers.graph.splits
    needed = Graph(AssignLayers(precision, model.pinned)(model.module)["main"]).splits
    if missing := sorted(set(needed) - set(made)):
        raise Error(
            f"An override must split a layer at {quoted(missing)}. "
            "Give Simplify the same precision and overrides."
        )


def _pinned(module: tvm.IRModule, overrides: Mapping[str, str] | None) -> dict[str, str]:
    return resolve_overrides(overrides, Graph(module["main"]).origins)


def _for_tvm(name: str, transform: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.transform.Pass:
    return tvm.transform.module_pass(lambda module, _: transform(module), 0, name)
