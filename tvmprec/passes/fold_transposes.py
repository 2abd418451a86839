"""Merges transposes that follow each other, and lets a product's weights take one over."""

import math

import numpy as np
from tvm import ir, relax

from ..ir import kinds
from ..ir.extents import is_fixed
from ..ir.graph import Expr, Graph, Var, array_of, constant, shape_of, substitute
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..ir.strides import Places
from ..ir.weights import quantized_weight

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
            source, steps = self._traced(var)
            widening = None
            if self._transposes(steps) and kinds.only_moves(graph, source):  # as within a shuffle
                stored, earlier = self._traced(graph.operands(source)[0])
                if earlier and graph.op(earlier[-1]) == "reshape" and self._transposes(earlier):
                    source, steps, widening = stored, earlier + steps, graph.values[source]
            places: Places | None = Places.dense(shape_of(source))
            for step in steps:
                places = places.after(graph, step) if places else None
            if self._transposes(steps) >= 2 and places and (merged := places.as_transposition()):
                shape, axes = merged
                x = self.new(source)
                if axes != sorted(axes):
                    x = relax.op.permute_dims(relax.op.reshape(x, shape), axes)
                x = relax.op.reshape(x, shape_of(var))
                return (
                    ir.Call(widening.op, [x, *widening.args[1:]], widening.attrs)
                    if widening is not None
                    else x
                )
        is_product = graph.op(var) == "matmul" and kinds.has_weights(graph, var)
        folded = self._with_reordered_weights(var) if is_product else None
        return super().rewrite(var) if folded is None else folded

    def _traced(self, value: Expr) -> tuple[Expr, list[Var]]:
        """The tensor that a value only rearranges, and the steps that lead from it."""
        steps: list[Var] = []
        while self.graph.op(value) in ("permute_dims", "reshape"):
            steps.insert(0, value)
            value = self.graph.operands(value)[0]
        return value, steps

    def _transposes(self, steps: list[Var]) -> int:
        return sum(self.graph.op(step) == "permute_dims" for step in steps)

    def _order(self, source: Expr, steps: list[Var]) -> np.ndarray | None:
        """Where each element lies in the source. A batch that varies is followed as one of 2."""
        graph, shapes = self.graph, list(map(shape_of, (source, *steps)))
        if not is_fixed(*shapes[0]) and len({shape[:1] for shape in shapes}) == 1:
            shapes = [(2, *shape[1:]) for shape in shapes]
        size = math.prod(shapes[0])
        if not all(is_fixed(*shape) for shape in shapes) or not 0 < size <= _MOST_ELEMENTS:
            return None
        order = np.arange(size, dtype="int32").reshape(shapes[0])
        for step, shape in zip(steps, shapes[1:], strict=True):
            if graph.op(step) == "reshape":
                order = order.reshape(shape)
            else:
                axes = graph.values[step].attrs.axes
                order = order.transpose(axes and [int(axis) for axis in axes])
        return order

    def _with_reordered_weights(self, product: Var) -> Expr | None:
        """As after flattening a feature map, whose channels are now last."""
        graph, sides = self.graph, self.graph.operands(product)
        read, weights = (kinds.stored(graph, side) for side in sides)
        source, steps = self._traced(read)
        order = self._order(source, steps) if self._transposes(steps) else None
        weight = quantized_weight(graph, sides[1])
        if order is None or (weight and (not self._int8_weights or len(weight.scales) > 1)):
            return None
        rows = order.reshape(-1, order.shape[-1])
        within = rows - np.arange(0, order.size, rows.shape[1])[:, None]
        if rows[0].max() >= rows.shape[1] or (within != rows[0]).any():
            return None
        stored = {
            read: relax.op.reshape(self.new(source), shape_of(read)),
            weights: constant(array_of(weights)[np.argsort(rows[0])]),
        }

        def side(value: Expr) -> Expr:
            if value in stored:
                return stored[value]
            return substitute(graph.values[value], lambda x: stored.get(x, self.new(x)))

        return substitute(graph.values[product], side)
