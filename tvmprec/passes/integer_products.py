"""Turns MatMulInteger and ConvInteger into float32 products of tensors that lie on a grid.

That is done where only floats are wanted of them, as in a dynamically quantized model. Otherwise
they stay in int32, which alone is exact past 2**24.
"""

import numpy as np
from tvm import ir
from tvm.relax import op

from ..ir import kinds
from ..ir.graph import Expr, Graph, Var, array_of, constant, dtype_of, is_constant, shape_of
from ..ir.grids import Grid
from ..ir.rewriting import Rewriter
from ..ir.weights import QuantizedWeight, channel_axis


class IntegerProducts(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._casts: set[Expr] = set()  # of the products that are float32 by now

    def rewrite(self, var: Var) -> Expr:
        graph = self.graph
        if graph.op(var) in {*kinds.CONVOLUTIONS, "matmul"} and dtype_of(var) == "int32":
            casts = [graph.op(x) == "astype" and dtype_of(x) == "float32" for x in graph.users[var]]
            parts = self._parts(graph.operands(var)[0])
            if all(casts) and var not in graph.outputs and parts:
                self._casts.update(graph.users[var])
                return self._in_float(var, *parts)
        if var in self._casts:
            return self.new(graph.operands(var)[0])
        if graph.op(var) == "multiply" and graph.operands(var)[0] in self._casts:
            return self._scaled(var)
        return super().rewrite(var)

    def _scaled(self, var: Var) -> Expr:
        """The product of a run-time scale and the weights' scales would need a kernel."""
        sums, scales = self.graph.operands(var)
        if self.graph.op(scales) == "multiply":
            own, known = self.graph.operands(scales)
            if is_constant(known):
                return op.multiply(op.multiply(self.new(sums), known), self.new(own))
        return super().rewrite(var)

    def _parts(self, operand: Expr) -> tuple[Expr, Expr] | None:
        """The 8-bit tensor and the zero point in `astype(stored) - zero_point`."""
        graph = self.graph
        if graph.op(operand) != "subtract":
            return None
        wide, zero_point = graph.operands(operand)
        if graph.op(wide) != "astype" or dtype_of(graph.operands(wide)[0]) not in ("int8", "uint8"):
            return None
        return graph.operands(wide)[0], zero_point

    def _in_float(self, var: Var, stored: Expr, zero_point: Expr) -> Expr:
        graph, call = self.graph, self.graph.values[var]
        operand, weights = graph.operands(var)
        is_matmul = graph.op(var) == "matmul"
        is_packed = is_constant(weights) and (not is_matmul or len(shape_of(weights)) == 2)
        if not is_packed or shape_of(zero_point) or _exceeds(zero_point, dtype_of(stored)):
            sides = [op.astype(self.new(x), "float32") for x in (operand, weights)]
            return ir.Call(call.op, sides, call.attrs)
        steps, dtype = array_of(weights), dtype_of(stored)
        axis = channel_axis(graph, var)
        whole = QuantizedWeight.in_int8(steps, np.ones(steps.shape[axis]), axis)
        wide_weights = self.weights(whole.call(), var.name) if whole else constant(steps, "float32")
        if is_constant(zero_point):
            x = _steps(self.new(stored), constant(array_of(zero_point), dtype))
            return ir.Call(call.op, [x, wide_weights], call.attrs)

        # The zero point comes at run time, so its share is taken off the sums.
        x, zero = _steps(self.new(stored), constant(0, dtype)), self._zero_point(zero_point)
        if is_matmul:
            product, sums = op.matmul(x, wide_weights), steps.sum(0)
        else:
            product = self._padded_with(zero, call, x, wide_weights, dtype)
            sums = steps.reshape(len(steps), -1).sum(1).reshape(-1, *[1] * (steps.ndim - 2))
        return op.add(op.multiply(zero, constant(-sums, "float32")), product)

    def _zero_point(self, wide: Expr) -> Expr:
        graph = self.graph
        source = graph.operands(wide)[0] if graph.op(wide) == "astype" else wide
        if graph.op(source) == "quantize":
            return _steps(self.new(source), constant(0, dtype_of(source)))
        return op.astype(self.new(source), "float32")

    def _padded_with(self, zero: Expr, conv: ir.Call, x: Expr, weights: Expr, dtype: str) -> Expr:
        attrs = conv.attrs
        padding, rank = list(map(int, attrs.padding)), len(attrs.strides)
        if any(padding):
            widths = [0, 0, 0, 0, *(padding[a + end] for a in range(rank) for end in (0, rank))]
            padded = op.add(op.nn.pad(op.subtract(x, zero), widths), zero)
            x = Grid(1, 128 if dtype == "int8" else 0).fake_quantize(padded)
        return getattr(op.nn, f"conv{rank}d")(
            x, weights, strides=attrs.strides, dilation=attrs.dilation, groups=attrs.groups
        )


def _exceeds(zero_point: Expr, dtype: str) -> bool:
    """A Cast and a Sub look like a zero point too, but may subtract any number."""
    limits = np.iinfo(dtype)
    return is_constant(zero_point) and not limits.min <= array_of(zero_point).item() <= limits.max


def _steps(stored: Expr, zero_point: Expr) -> Expr:
    return op.dequantize(stored, constant(1, "float32"), zero_point)
