"""Brings a training step to the operations that the compiler's kernels run well."""

import math
from collections.abc import Sequence

from tvm.relax import op

from ..ir import kinds
from ..ir.graph import (
    Expr,
    Graph,
    Var,
    array_of,
    constant,
    dtype_of,
    is_constant,
    shape_of,
    tensor_of,
)
from ..ir.operators import sequential
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..lowering.backend import Backend
from .convolutions import Convolutions

_MOST_TERMS_AT_ONCE = 1024


def LowerTraining(backend: Backend) -> Pass:
    """Afterwards, no operator is left that only training has."""
    return function_pass("LowerTraining", lambda graph: _Lowerer(graph, backend).run())


class _Lowerer(Rewriter):
    def __init__(self, graph: Graph, backend: Backend) -> None:
        super().__init__(graph)
        self._backend = backend

    def rewrite(self, var: Var) -> Expr:
        graph, call, name = self.graph, super().rewrite(var), self.graph.op(var)
        if name in kinds.CONVOLUTIONS and not kinds.has_weights(graph, var):
            convolutions = Convolutions(self._backend, lambda x: self.helper(x, var.name))
            return convolutions.forward(call, shape_of(var))
        if name == "straight_through_round":
            return op.round(call.args[0])
        if name == "sum_over_ranks":
            return sequential("call_back", tensor_of(var), *call.args)
        # A weight that is not trained is turned round for the backward pass once, here.
        if name == "reshape" and is_constant(call.args[0]):
            return constant(array_of(call.args[0]).reshape(shape_of(var)).copy())
        if name == "permute_dims" and is_constant(call.args[0]):
            axes = call.attrs.axes and list(map(int, call.attrs.axes))
            return constant(array_of(call.args[0]).transpose(axes).copy())
        if name in ("expand_dims", "squeeze"):
            return op.reshape(call.args[0], shape_of(var))
        if name == "collapse_sum_to":
            source, shape = shape_of(call.args[0]), shape_of(var)
            kept = (1,) * (len(source) - len(shape)) + shape
            axes = [axis for axis, n in enumerate(kept) if n == 1]
            return self._sum(call.args[0], axes, shape)
        if name == "sum" and dtype_of(var) == "float32" and not kinds.is_row_reduction(graph, var):
            rank = len(shape_of(call.args[0]))
            axes = [int(axis) % rank for axis in call.attrs.axis or range(rank)]
            return self._sum(call.args[0], axes, shape_of(var))
        return call

    def _sum(self, x: Expr, axes: Sequence[int], result: tuple[int, ...]) -> Expr:
        """In float64, so that it does not matter how the batch is shared out.

        A long sum first adds along its last axis, which reads memory in order and on all cores.
        """
        shape = shape_of(x)
        axes = sorted(axis for axis in axes if shape[axis] > 1)
        if axes[1:] and math.prod(shape[axis] for axis in axes) > _MOST_TERMS_AT_ONCE:
            x = op.sum(x, [axes.pop()], True)
        if axes:
            x = op.astype(op.sum(op.astype(x, "float64"), axes, True), "float32")
        return op.reshape(x, result)
