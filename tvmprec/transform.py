"""tvmprec's graph steps as ordinary Relax passes, for a pipeline of your own.

`Simplify` comes first. All of them take and give plain Relax with static shapes.
"""

from collections.abc import Mapping

import tvm

from .data import Data, samples, started
from .errors import Error
from .passes.channels_last import ChannelsLast
from .passes.flatten import Flatten
from .passes.graph import Graph
from .passes.lower_precision import LowerPrecision
from .passes.origins import Origins
from .pipeline import Simplified, simplified_layers
from .precision.calibration import collect_statistics, without_nan
from .precision.options import Quantization
from .precision.overrides import resolve_overrides
from .precision.plan import Plan, check_precision
from .precision.planner import Planner
from .progress import Progress

__all__ = ["ChannelsLast", "LowerPrecision", "Simplify", "make_plan"]


def Simplify(
    precision: str = "fp32", overrides: Mapping[str, str] | None = None
) -> tvm.transform.Pass:
    """Flattens `main`, divides it into layers and folds batch norm.

    Overrides match variable names, or operators as in `op:conv2d`.
    """
    check_precision(precision, "The precision")

    def simplify(module: tvm.IRModule, _: object) -> tvm.IRModule:
        module = Flatten()(module)
        return simplified_layers(module, precision, _pinned(module, overrides), None)

    return tvm.transform.module_pass(simplify, 0, "Simplify")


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
    model = Simplified(module, [], "", _pinned(module, overrides), Progress())
    if not model.layers.graph.layers:
        raise Error("The module has no layers yet. Apply tvmprec.transform.Simplify first.")
    statistics = {}
    if calibration is not None:
        statistics = collect_statistics(
            model, started(without_nan(samples(calibration, model.inputs)))
        ).tensors
    return Planner(model.layers, model.pinned, statistics, quantization).plan(precision)


def _pinned(module: tvm.IRModule, overrides: Mapping[str, str] | None) -> dict[str, str]:
    return resolve_overrides(overrides, Origins.of(Graph(module["main"])))
