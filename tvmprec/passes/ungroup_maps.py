"""Keeps a feature map in its own shape through a group norm, so its channels can stay last."""

import numpy as np
from tvm import relax

from ..ir import kinds
from ..ir.extents import Shape, is_fixed
from ..ir.graph import (
    Expr,
    Graph,
    Var,
    array_of,
    constant,
    dtype_of,
    is_constant,
    shape_of,
    substitute,
    typed,
)
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from .channels_last import FEWEST_CHANNELS


def UngroupMaps() -> Pass:
    """A map that is viewed as [batch, groups, rest] has its means taken by channel first."""

    def run(graph: Graph) -> relax.Function:
        has_maps = any(graph.op(var) in kinds.CONVOLUTIONS for var in graph.values)
        return _Ungrouper(graph).run() if has_maps else graph.func

    return function_pass("UngroupMaps", run)


class _Ungrouper(Rewriter):
    """Gives each value in its grouped shape too. What nothing reads is dropped."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._maps: dict[Expr, Expr] = {}

    def rewrite(self, var: Var) -> Expr:
        graph, op = self.graph, self.graph.op(var)
        grouped = [x for x in graph.operands(var) if x in self._maps]
        if self._is_grouping(var):
            self._maps[var] = self.new(graph.operands(var)[0])
        elif grouped:
            source = self._maps[grouped[0]]
            shape = shape_of(source)
            if op == "reshape" and shape_of(var) == shape:
                return source
            if self._is_mean(var):
                means = relax.op.mean(source, list(range(2, len(shape))), True)
                groups = shape_of(var)[1]
                by_group = relax.op.reshape(means, (shape[0], groups, shape[1] // groups))
                return relax.op.mean(by_group, [2], True)
            if op in kinds.ELEMENTWISE and all(
                self._fits(x, grouped[0]) for x in graph.operands(var)
            ):
                call = substitute(graph.values[var], lambda x: self._as_map(x, shape, var.name))
                self._maps[var] = self.helper(typed(call, shape, dtype_of(var)), var.name)
        return super().rewrite(var)

    def _is_mean(self, var: Var) -> bool:
        attributes = self.graph.values[var].attrs if self.graph.op(var) == "mean" else None
        return bool(attributes and attributes.keepdims and list(attributes.axis or ()) == [2])

    def _is_grouping(self, var: Var) -> bool:
        if self.graph.op(var) != "reshape" or not any(map(self._is_mean, self.graph.users[var])):
            return False
        old, new = shape_of(self.graph.operands(var)[0]), shape_of(var)
        if len(old) < 4 or len(new) != 3 or old[0] != new[0] or not is_fixed(old[1], new[1]):
            return False
        return old[1] >= FEWEST_CHANNELS and new[1] > 0 and old[1] % new[1] == 0

    def _fits(self, operand: Expr, grouped: Expr) -> bool:
        """Whether it is the same map, or has at most one number for each group."""
        if operand in self._maps:
            shapes = ((shape_of(x), shape_of(self._maps[x])) for x in (operand, grouped))
            return len(set(shapes)) == 1
        own, whole = shape_of(operand), (*shape_of(grouped)[:2], 1)
        return len(own) <= 3 and all(
            a in (1, b) for a, b in zip(own[::-1], whole[::-1], strict=False)
        )

    def _as_map(self, operand: Expr, shape: Shape, serves: str) -> Expr:
        if operand in self._maps or not shape_of(operand):
            return self._maps.get(operand, self.new(operand))
        if is_constant(operand) and np.unique(array_of(operand)).size == 1:
            return constant(array_of(operand).flat[0])
        batch, groups, _ = (1, 1, *shape_of(operand))[-3:]
        x = relax.op.reshape(self.new(operand), (batch, groups, 1))
        x = relax.op.broadcast_to(x, (batch, groups, shape[1] // groups))
        return self.helper(relax.op.reshape(x, (batch, shape[1], *[1] * len(shape[2:]))), serves)
