"""Writes our own operators in those of Relax."""

from collections.abc import Container

from tvm import relax

from ..ir.attention import weighting_of
from ..ir.graph import Expr, Graph, Var, constant, substitute
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..ir.weights import QuantizedWeight, channel_axis, quantized_weight


def InlineAttention() -> Pass:
    """Undoes RecognizeAttention. Each value gets its name and its layer back."""
    return function_pass("InlineAttention", lambda graph: inline_attention(graph, graph.values))


def inline_attention(graph: Graph, which: Container[Var]) -> relax.Function:
    class Inliner(Rewriter):
        def rewrite(self, var: Var) -> Expr:
            if graph.op(var) != "fused_attention" or var not in which:
                return super().rewrite(var)
            queries, keys, values, *others = map(self.new, graph.operands(var))
            weighting = weighting_of(graph, var)
            scores = self.bind(relax.op.matmul(queries, keys), weighting.params[0].name)
            new = dict(zip(weighting.params, [scores, *others], strict=True))
            for step, value in weighting.values.items():
                new[step] = self.bind(substitute(value, lambda x: new.get(x, x)), step.name)
            return relax.op.matmul(new[weighting.outputs[0]], values)

    return Inliner(graph).run()


def WeightsAsDequantize() -> Pass:
    """For after LowerPrecision. Relax has no groups, so weights in those become their values."""
    return function_pass("WeightsAsDequantize", lambda graph: _Dequantizer(graph).run())


class _Dequantizer(Rewriter):
    def rewrite(self, var: Var) -> Expr:
        if self.graph.op(var) == "quantized_rows":
            call = self.graph.values[var]
            return relax.op.take(
                constant(QuantizedWeight.of(call).values().T), self.new(call.args[3]), 0
            )
        if (weight := quantized_weight(self.graph, var)) is None:
            return super().rewrite(var)
        if weight.is_in_groups:
            return constant(weight.values())
        scales, zeros = constant(weight.scales.ravel()), constant(weight.zeros.ravel(), "int8")
        axis = channel_axis(self.graph, self.graph.users[var][0])
        return relax.op.dequantize(constant(weight.steps), scales, zeros, axis=axis)
