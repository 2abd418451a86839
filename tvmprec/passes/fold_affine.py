"""Folds batch norm, and any other per-channel scale and shift, into the weights before it."""

import numpy as np
from tvm import ir, relax

from ..ir import kinds
from ..ir.graph import Expr, Graph, Var, array_of, constant, is_constant, shape_of
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..ir.weights import channel_axis, is_weight, quantized_weight


def FoldAffine() -> Pass:
    return function_pass("FoldAffine", lambda graph: _Folder(graph).run())


class _Folder(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # The last operation of each folded run, with the layer that it follows and the total shift.
        self._shifts: dict[Var, tuple[Var, np.ndarray]] = {}

    def rewrite(self, var: Var) -> Expr:
        if var in self._shifts:
            product, shift = self._shifts[var]
            return relax.op.add(self.new(product), constant(shift, "float32"))
        call = super().rewrite(var)
        if not kinds.has_weights(self.graph, var) or not is_weight(
            self.graph, self.graph.operands(var)[1]
        ):
            return call
        is_matmul = self.graph.op(var) == "matmul"
        if not is_matmul and (call.attrs.kernel_layout[0], call.attrs.out_layout[1]) != ("O", "C"):
            return call
        shape = shape_of(var)
        channels = shape[-1:] if is_matmul else (shape[1], *[1] * (len(shape) - 2))
        scale, shift, last = np.ones(channels), np.zeros(channels), var
        while step := self._next_step(last, channels):
            last, factor, term = step
            scale, shift = scale * factor, shift * factor + term
        if last == var:
            return call
        self._shifts[last] = var, shift
        if (scale == 1).all():
            return call
        if quantized := quantized_weight(self.graph, self.graph.operands(var)[1]):
            scaled = quantized.scaled(scale.ravel(), channel_axis(self.graph, var)).call()
            return ir.Call(call.op, [call.args[0], self.weights(scaled, var.name)], call.attrs)
        weights = array_of(call.args[1]) * (scale if is_matmul else scale[..., None])
        return ir.Call(call.op, [call.args[0], constant(weights, "float32")], call.attrs)

    def _next_step(
        self, var: Var, channels: tuple[int, ...]
    ) -> tuple[Var, np.ndarray | float, np.ndarray | float] | None:
        graph, user = self.graph, self.graph.sole_user(var)
        if user is None or graph.op(user) not in ("add", "subtract", "multiply", "divide"):
            return None
        first, second = graph.operands(user)
        if graph.op(user) in ("add", "multiply") and second == var:
            first, second = second, first
        if first != var or not is_constant(second) or graph.layer(user) != graph.layer(var):
            return None
        padded = (1,) * (len(shape_of(var)) - len(channels)) + channels
        if (
            shape_of(user) != shape_of(var)
            or np.broadcast_shapes(shape_of(second), padded) != padded
        ):
            return None
        value = np.broadcast_to(array_of(second), padded).reshape(channels).astype("float64")
        if not np.isfinite(value).all() or (graph.op(user) == "divide" and not value.all()):
            return None
        if graph.op(user) in ("add", "subtract"):
            return user, 1.0, value if graph.op(user) == "add" else -value
        return user, value if graph.op(user) == "multiply" else 1 / value, 0.0
