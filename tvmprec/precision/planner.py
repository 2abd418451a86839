"""Decides each layer's precision."""

from collections.abc import Mapping

import numpy as np

from ..errors import Error
from ..passes import kinds
from ..passes.graph import array_of
from .layers import Layer, Layers, Role
from .plan import LayerPlan, Plan
from .ranges import choose_range
from .statistics import TensorStatistics

# 255 x 127 x this many products still fit in an int32.
_LONGEST_INT8_SUM = 65536
_LARGEST_FP16 = float(np.finfo("float16").max)


def make_plan(
    layers: Layers,
    precision: str,
    pinned: Mapping[str, str],
    statistics: Mapping[str, TensorStatistics],
) -> Plan:
    decided = {}
    for name, layer in layers.items():
        wanted = pinned.get(name, precision)
        obstacle = _obstacle(layers, layer, wanted, statistics)
        if obstacle and name in pinned and layer.operands:
            raise Error(f"Node {name!r} cannot run in {wanted}: {obstacle}. Change its override.")
        reason = obstacle or (None if name in pinned else _caution(layers, layer, wanted))
        decided[name] = LayerPlan("fp32", reason) if reason else LayerPlan(wanted)
    _follow_neighbours(layers, decided, pinned)
    ranges = {name: choose_range(seen) for name, seen in statistics.items() if seen.is_finite}
    return Plan(precision, decided, ranges)


def _obstacle(
    layers: Layers, layer: Layer, wanted: str, statistics: Mapping[str, TensorStatistics]
) -> str | None:
    """Why the layer would be wrong in this precision."""
    if wanted == "fp32":
        return None
    if not layer.operands:
        return "it reads no float32 activation"
    for tensor in layer.operands:
        if seen := statistics.get(tensor.name):
            if wanted == "int8" and not seen.is_finite:
                return f"{tensor.name!r} holds infinities or NaN"
            if wanted == "fp16" and max(-seen.low, seen.high) > _LARGEST_FP16:
                return f"{tensor.name!r} exceeds the range of fp16"
    if layer.product is None:
        return None
    weights = array_of(layers.graph.operands(layer.product)[1])
    if not np.abs(weights).max() <= (_LARGEST_FP16 if wanted == "fp16" else 3e38):
        return f"its weights exceed the range of {wanted}"
    is_matmul = layers.graph.op(layer.product) == "matmul"
    if wanted == "int8" and (len(weights) if is_matmul else weights[0].size) > _LONGEST_INT8_SUM:
        return f"a sum of over {_LONGEST_INT8_SUM} products could overflow int32"
    return None


def _caution(layers: Layers, layer: Layer, wanted: str) -> str | None:
    """Why the layer is left alone unless an override says otherwise."""
    if wanted == "fp32" or layer.role is not Role.SENSITIVE:
        return None
    if any(layers.graph.op(var) in {*kinds.CONVOLUTIONS, "matmul"} for var in layer.members):
        return "it has no constant weights to pack"
    return "its operators are sensitive to rounding"


def _follow_neighbours(
    layers: Layers, decided: dict[str, LayerPlan], pinned: Mapping[str, str]
) -> None:
    """A layer without weights gains only memory traffic, so it is lowered only between others."""

    def differs(name: str | None, precision: str) -> bool:
        return name is None or decided[name].precision != precision

    waiting = list(layers)
    while waiting:
        layer = layers[waiting.pop()]
        precision = decided[layer.name].precision
        if layer.name in pinned or layer.role is Role.WEIGHTED or precision == "fp32":
            continue
        readers = [name for result in layer.results for name in layers.readers[result]]
        producers = [layers.producer(tensor) for tensor in layer.operands]
        if layers.outputs & set(layer.results) or any(differs(n, precision) for n in readers):
            reason = "its result is needed in another precision"
        elif layer.role is Role.GENTLE and any(differs(n, precision) for n in producers):
            reason = "its operands arrive in another precision"
        else:
            continue
        decided[layer.name] = LayerPlan("fp32", reason)
        waiting += [name for name in (*readers, *producers) if name]
