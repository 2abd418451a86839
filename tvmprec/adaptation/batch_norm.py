"""Writes batch norm out as the sums and products that have gradients."""

import math

from tvm import relax
from tvm.relax import op

from ..ir.graph import Expr, Graph, Var, constant, shape_of
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from . import worker
from .operators import sum_over_ranks
from .outputs import with_outputs


def ExpandBatchNorm(batch_statistics: bool, ranks: int) -> Pass:
    """With `batch_statistics`, those of all ranks replace the stored ones, and become outputs."""

    def expand(graph: Graph) -> relax.Function:
        expander = _Expander(graph, batch_statistics, ranks)
        expander.run()
        return with_outputs(expander, expander.statistics)

    return function_pass("ExpandBatchNorm", expand)


class _Expander(Rewriter):
    def __init__(self, graph: Graph, batch_statistics: bool, ranks: int) -> None:
        super().__init__(graph)
        self._batch_statistics, self._ranks = batch_statistics, ranks
        self._inputs = graph.by_name()
        self.statistics: dict[str, Expr] = {}

    def rewrite(self, var: Var) -> Expr:
        call = super().rewrite(var)
        if self.graph.op(var) != "trainable_batch_norm":
            return call
        (x, *weights), shape = call.args, shape_of(var)
        along = (1, shape[1], *[1] * (len(shape) - 2))
        scale, shift, mean, variance = (op.reshape(weight, along) for weight in weights)
        if self._batch_statistics:
            # In two passes, since the mean of squares loses a small variance beside a large mean.
            mean = self._batch_mean(x, var)
            x = self.helper(x - mean, var.name)
            variance = self._batch_mean(x * x, var)
            for stored, seen in zip(weights[2:], (mean, variance), strict=True):
                self.statistics[worker.STATISTIC + stored.name] = seen
        else:
            x = x - mean
        epsilon = constant(float(call.attrs["epsilon"]), "float32")
        return x * (scale / op.sqrt(variance + epsilon)) + shift

    def _batch_mean(self, x: Expr, norm: Var) -> Expr:
        """Of each channel, over the samples of all ranks."""
        shape = shape_of(norm)
        pixels = list(range(2, len(shape)))
        x = op.sum(x, [pixels.pop()], True) if pixels else x
        shares = op.reshape(self._inputs[worker.SHARES], (shape[0], *[1] * (len(shape) - 1)))
        total = op.sum(x * shares, [0, *pixels], True)
        if self._ranks > 1:
            total = sum_over_ranks(total, self._inputs[worker.HOOK])
        return self.helper(total / constant(math.prod(shape[2:]), "float32"), norm.name)
