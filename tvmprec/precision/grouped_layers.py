"""Which layers can keep their weights in groups, with a scale for each."""

import functools

import numpy as np

from ..ir.graph import Expr, Var, array_of, is_constant, shape_of
from ..ir.state import has_cache
from ..ir.weights import GROUP, quantized_weight, weight_values
from .layers import GraphLayer, Layers, Role


class GroupedLayers:
    def __init__(self, layers: Layers) -> None:
        self._layers, self._graph = layers, layers.graph
        self.is_decoder = has_cache(layers.graph)

    def obstacle(self, layer: GraphLayer) -> str | None:
        graph = self._graph
        if layer.role is Role.TABLE and self._lookup(layer) is not None:
            weights = array_of(layer.weights[0]).T
        elif graph.op(layer.product) == "matmul":
            weights = weight_values(graph, layer.weights[0])
        else:
            return "only matrix products with constant weights have groups"
        if len(weights) % GROUP:
            return f"its sums of {len(weights)} products do not divide into groups of {GROUP}"
        return None if np.isfinite(weights).all() else "its weights hold infinities or NaN"

    def given_bits(self, layer: GraphLayer) -> int | None:
        """Of weights that the model itself has in groups which a kernel can use."""
        graph = self._graph
        for var in (x for x in layer.members if graph.op(x) == "quantized_rows"):
            return int(graph.values[var].attrs["bits"])
        if graph.op(layer.product) != "matmul" or self._layers.own_weights(layer):
            return None
        weight = quantized_weight(graph, layer.weights[0])
        return weight.bits if weight and weight.is_in_groups else None

    def keeps_8_bits(self, layer: GraphLayer) -> bool:
        """A vocabulary's embeddings lose far more in 4 bits than other weights of their size."""
        gives_output = not self._layers.outputs.isdisjoint(layer.results)
        return layer.name in self.tied or (self.is_decoder and gives_output)

    @functools.cached_property
    def tied(self) -> set[str]:
        """The tables that are also a product's weights, and those products."""
        found, graph = set(), self._graph
        tables = [x for x in self._layers.values() if x.role is Role.TABLE and self._lookup(x)]
        for layer in self._layers.values():
            weights = layer.weights[0] if graph.op(layer.product) == "matmul" else None
            for table in tables if weights is not None and is_constant(weights) else ():
                if _are_transposes(table.weights[0], weights):
                    found |= {table.name, layer.name}
        return found

    def _lookup(self, layer: GraphLayer) -> list[Var] | None:
        """Its one operation, if that takes whole rows of a matrix."""
        graph = self._graph
        working = [var for var in layer.members if graph.op(var) != "reshape"]
        if list(map(graph.op, working)) != ["take"] or graph.values[working[0]].attrs.axis != 0:
            return None
        table = graph.operands(working[0])[0]
        return working if is_constant(table) and len(shape_of(table)) == 2 else None


def _are_transposes(first: Expr, second: Expr) -> bool:
    is_alike = shape_of(first) == shape_of(second)[::-1]
    return is_alike and np.array_equal(array_of(first), array_of(second).T)
