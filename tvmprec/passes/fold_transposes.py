"""Removes transposes that undo each other, or that a product's weights can take over."""

import math

import numpy as np
from tvm import relax

from ..ir import kinds
from ..ir.graph import Expr, Graph, Var, array_of, constant, shape_of, substitute
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter

_MOST_ELEMENTS = 1 << 24


def FoldTransposes(int8_weights: bool) -> Pass:
    """int8 weights that were scaled not to saturate beside their neighbours must keep them."""
    return function_pass("FoldTransposes", lambda graph: _Folder(graph, int8_weights).run())


class _Folder(Rewriter):
    def __init__(self, graph: Graph, int8_weights: bool) -> None:
        super().__init__(graph)
        self._int8_weights = int8_weights

    def rewrite(self, var: Var) -> Expr:
        graph = self.graph
        if graph.op(var) == "permute_dims":
            source, order = self._traced(var, least_transposes=2)
            if order is not None and np.array_equal(order.ravel(), np.arange(order.size)):
                return relax.op.reshape(self.new(source), order.shape)
        is_product = graph.op(var) == "matmul" and kinds.has_weights(graph, var)
        folded = self._with_reordered_weights(var) if is_product else None
        return super().rewrite(var) if folded is None else folded

    def _traced(self, value: Expr, least_transposes: int) -> tuple[Expr, np.ndarray | None]:
        """The tensor that a value only rearranges, and where each element lies in it."""
        graph, steps = self.graph, []
        while graph.op(value) in ("permute_dims", "reshape"):
            steps.append(value)
            value = graph.operands(value)[0]
        size = math.prod(shape_of(value))
        transposes = sum(graph.op(step) == "permute_dims" for step in steps)
        if transposes < least_transposes or not 0 < size <= _MOST_ELEMENTS:
            return value, None
        order = np.arange(size, dtype="int32").reshape(shape_of(value))
        for step in reversed(steps):
            if graph.op(step) == "reshape":
                order = order.reshape(shape_of(step))
            else:
                axes = graph.values[step].attrs.axes
                order = order.transpose(axes and [int(axis) for axis in axes])
        return value, order

    def _with_reordered_weights(self, product: Var) -> Expr | None:
        """As after flattening a feature map, whose channels are now last."""
        graph, sides = self.graph, self.graph.operands(product)
        read, weights = (kinds.stored(graph, side) for side in sides)
        source, order = self._traced(read, least_transposes=1)
        if order is None or (graph.op(sides[1]) == "quantized_weight" and not self._int8_weights):
            return None
        rows = order.reshape(-1, order.shape[-1])
        within = rows - np.arange(0, order.size, rows.shape[1])[:, None]
        if rows[0].max() >= rows.shape[1] or (within != rows[0]).any():
            return None
        stored = {
            read: relax.op.reshape(self.new(source), order.shape),
            weights: constant(array_of(weights)[np.argsort(rows[0])]),
        }

        def side(value: Expr) -> Expr:
            if value in stored:
                return stored[value]
            return substitute(graph.values[value], lambda x: stored.get(x, self.new(x)))

        return substitute(graph.values[product], side)
