"""What a model that is quantized already has settled of its plan."""

import functools
import re

from ..ir import kinds
from ..ir.graph import dtype_of
from .layers import GraphLayer, Layers, Role

_QUANTIZED_OPERATOR = re.compile("[Qq]uantize|^QLinear|^QGemm|Integer|NBits")


def is_quantized(layers: Layers) -> bool:
    return any(_QUANTIZED_OPERATOR.search(x.op) for x in layers.graph.origins.values())


class Prequantized:
    def __init__(self, layers: Layers) -> None:
        self._layers, self.applies = layers, is_quantized(layers)
        self.is_int8 = functools.cache(self._is_int8)

    def _is_int8(self, name: str) -> bool:
        """Whether the layer runs in int8 with no rounding but the model's own."""
        layer, grids = self._layers[name], self._layers.grids
        if layer.role is Role.WEIGHTED:
            return self._layers.own_weights(layer) is not None
        return (
            layer.role in (Role.GENTLE, Role.SELECTION)
            and bool(layer.operands)
            and all(tensor in grids for tensor in (*layer.operands, *layer.results))
        )

    def has_scales(self, layer: GraphLayer) -> bool:
        """Whether it can run in int8 without calibration, if need be by rounding its weights."""
        return all(tensor in self._layers.grids for tensor in layer.operands)

    def mixes_scales(self, layer: GraphLayer) -> bool:
        """A selection cannot store in one scale what the model has in several."""
        tensors = (*layer.operands, *layer.members) if layer.role is Role.SELECTION else ()
        return len(set(map(self._layers.grids.get, tensors))) > 1

    def why_not_int8(self, layer: GraphLayer) -> str | None:
        """For a layer that one would expect in int8."""
        graph, is_on_grid = self._layers.graph, self.has_scales(layer) and bool(layer.operands)
        products = [x for x in layer.members if graph.op(x) in kinds.PRODUCTS]
        if not self.applies or not (products or is_on_grid):
            return None
        if layer.product is not None:
            side = "its weights" if is_on_grid else "its input"
            return f"the model does not have {side} in 8 bits, with a scale that a kernel can use"
        if any(dtype_of(var) == "int32" for var in products):
            return "the model reads its sums as integers, which the int8 kernels do not give"
        if products:
            return "it has no constant weights to pack"
        if layer.role is Role.SENSITIVE:
            return "its operators have no int8 form"
        return "the model does not quantize its result"
