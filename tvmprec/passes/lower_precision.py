"""Applies a plan. Tensors are narrowed where they are written and widened where they are read.

The result is plain Relax that computes in float32. Kernels later absorb the conversions, and
the type that a product's operands are stored in picks its instruction.
"""

import ml_dtypes  # noqa: F401  Teaches NumPy "bfloat16".
import numpy as np
import tvm
from tvm import ir, relax

from ..errors import Error
from ..precision.layers import Layer, Layers, Role
from ..precision.plan import STORAGE, Plan, Range
from ..precision.ranges import scale_and_zero_point
from ..precision.weights import quantize_weights
from .graph import (
    Expr,
    Graph,
    Rewriter,
    Var,
    array_of,
    constant,
    dtype_of,
    function_pass,
    shape_of,
    substitute,
)


def LowerPrecision(plan: Plan, limit_pairs: bool = False) -> tvm.transform.Pass:
    """`limit_pairs` is for targets whose int8 instruction saturates; see `quantize_weights`."""
    return function_pass("LowerPrecision", lambda graph: _Lowerer(graph, plan, limit_pairs).run())


class _Lowerer(Rewriter):
    def __init__(self, graph: Graph, plan: Plan, limit_pairs: bool) -> None:
        super().__init__(graph)
        self._plan, self._limit_pairs, self._layers = plan, limit_pairs, Layers(graph)
        self._narrowed: dict[tuple[Expr, str], Expr] = {}
        # Tensors that must share a scale share one of these sets.
        self._tied: dict[Expr, set[Expr]] = {}
        for layer in self._layers.values():
            if layer.role is Role.SELECTION and self._precision(layer.name) == "int8":
                tensors = [*layer.operands, *layer.members]
                merged = set(tensors).union(*(self._tied.get(tensor, ()) for tensor in tensors))
                self._tied.update(dict.fromkeys(merged, merged))

    def _precision(self, layer: str | None) -> str:
        return self._plan.layers[layer].precision if layer in self._plan.layers else "fp32"

    def rewrite(self, var: Var) -> Expr:
        graph, call = self.graph, self.graph.values[var]
        layer, precision = self._layers[graph.layer(var) or ""], self._precision(graph.layer(var))
        if precision == "fp32" or graph.op(var) == "reshape":
            return super().rewrite(var)
        if layer.role is Role.SELECTION:
            picked = substitute(
                call,
                lambda x: self._narrow(x, precision) if dtype_of(x) == "float32" else self.new(x),
            )
            self._narrowed[var, precision] = self.helper(picked, var.name)
            return self._widen(var, precision)
        if var == layer.product:
            operands = [self._widen(call.args[0], precision), self._weights(var, precision)]
            return ir.Call(call.op, operands, call.attrs)
        return substitute(
            call,
            lambda x: (
                self._widen(x, precision) if self._reads_low(layer, x, precision) else self.new(x)
            ),
        )

    def _reads_low(self, layer: Layer, operand: Expr, precision: str) -> bool:
        tensor = self.graph.viewed(operand)
        if layer.product is None:
            return tensor in layer.operands
        if tensor not in layer.operands and tensor not in layer.side_operands:
            return False
        # A residual is read small only where that spares its producer from writing float32.
        neighbours = [self._layers.producer(tensor), *self._layers.readers[tensor]]
        return (
            all(self._precision(name) == precision for name in neighbours)
            and tensor not in self._layers.outputs
            and (precision != "int8" or tensor.name in self._plan.ranges)
        )

    def _narrow(self, old: Expr, precision: str) -> Expr:
        if (old, precision) not in self._narrowed:
            if self.graph.op(old) == "reshape":
                value = relax.op.reshape(
                    self._narrow(self.graph.operands(old)[0], precision), shape_of(old)
                )
            elif precision == "int8":
                value = relax.op.quantize(self.new(old), *self._scale(old), out_dtype="uint8")
            else:
                value = relax.op.astype(self.new(old), STORAGE[precision])
            self._narrowed[old, precision] = self.helper(value, old.name)
        return self._narrowed[old, precision]

    def _widen(self, old: Expr, precision: str) -> Expr:
        """A new call each time, so that each reader can absorb its own."""
        if precision == "int8":
            return relax.op.dequantize(self._narrow(old, precision), *self._scale(old))
        return relax.op.astype(self._narrow(old, precision), "float32")

    def _scale(self, old: Expr) -> tuple[Expr, Expr]:
        scale, zero_point = scale_and_zero_point(*self._range(self.graph.viewed(old)))
        return constant(scale, "float32"), constant(zero_point, "uint8")

    def _range(self, tensor: Expr) -> Range:
        known = self._plan.ranges
        ranges = [known[t.name] for t in self._tied.get(tensor, [tensor]) if t.name in known]
        if not ranges:
            raise Error(f"The plan has no range for {tensor.name!r}. Calibrate again for int8.")
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    def _weights(self, product: Var, precision: str) -> Expr:
        weights = array_of(self.graph.operands(product)[1])
        if precision != "int8":
            return relax.op.astype(constant(weights, STORAGE[precision]), "float32")
        is_matmul = self.graph.op(product) == "matmul"
        rows = (
            weights.T[:, None]
            if is_matmul
            else weights.reshape(*weights.shape[:2], -1).swapaxes(1, 2)
        )
        is_depthwise = not is_matmul and self.graph.values[product].attrs.groups == len(rows) > 1
        steps, scales = quantize_weights(
            rows, self._limit_pairs and not (is_depthwise and rows.shape[2] == 1)
        )
        steps = steps[:, 0].T if is_matmul else steps.swapaxes(1, 2).reshape(weights.shape)
        zeros = constant(np.zeros(len(scales), "int8"))
        return relax.op.dequantize(constant(steps), constant(scales), zeros, axis=int(is_matmul))
