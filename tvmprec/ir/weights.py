"""A product's constant weights, as floats or as the operator `quantized_weight`.

That operator has one reader: the convolution or matrix product whose second operand it is.
"""

import json
from dataclasses import dataclass, replace

import numpy as np
from tvm import ir, relax

from .graph import Expr, Graph, Var, array_of, constant, is_constant, shape_of, typed

GROUP = 32  # weights along the reduction that share a scale in the kernels for groups
_OPERATOR, _ROWS = "relax.quantized_weight", "relax.quantized_rows"

ir.register_op_attr(_OPERATOR, "FPurity", True)
ir.register_op_attr(
    _OPERATOR, "FInferType", lambda call, _: relax.TensorType(shape_of(call.args[0]), "float32")
)
ir.register_op_attr(
    _OPERATOR, "FLegalize", lambda _, call: constant(QuantizedWeight.of(call).values())
)
ir.Op.get(_OPERATOR).set_num_inputs(3)
ir.register_op_attr(_ROWS, "FPurity", True)
ir.register_op_attr(_ROWS, "FInferType", lambda call, *_: call.ty_args[0])
ir.register_op_attr(
    _ROWS,
    "FLegalize",
    lambda _, call: relax.op.take(constant(QuantizedWeight.of(call).values().T), call.args[3], 0),
)
ir.Op.get(_ROWS).set_num_inputs(4)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """The float32 values `(steps - zeros) * scales`, with a scale and a zero for each group."""

    steps: np.ndarray  # integers
    scales: np.ndarray  # float32, of the same rank
    zeros: np.ndarray  # int32, of the scales' shape
    group: tuple[int, ...]  # its extent on each axis; the last group may be short
    bits: int  # that a step needs

    @staticmethod
    def of(call: ir.Call) -> "QuantizedWeight":
        steps, scales, zeros = map(array_of, call.args[:3])
        group = tuple(json.loads(call.attrs["group"]))
        return QuantizedWeight(steps, scales, zeros, group, int(call.attrs["bits"]))

    @staticmethod
    def per_channel(steps: np.ndarray, scales: np.ndarray, axis: int) -> "QuantizedWeight":
        """With no zero point."""
        shape = [n if at == axis else 1 for at, n in enumerate(steps.shape)]
        group = tuple(1 if at == axis else n for at, n in enumerate(steps.shape))
        scales, zeros = scales.astype("float32").reshape(shape), np.zeros(shape, "int32")
        return QuantizedWeight(steps, scales, zeros, group, 8 * steps.itemsize)

    @staticmethod
    def in_int8(whole: np.ndarray, scales: np.ndarray, axis: int) -> "QuantizedWeight | None":
        """Of `whole * scales`, if each channel spans at most 256 steps.

        A channel gets a zero point only if it needs one.
        """
        others = tuple(at for at in range(whole.ndim) if at != axis)
        low, high = (end(whole, others, keepdims=True).astype("int64") for end in (np.min, np.max))
        if (high - low).max() > 255 or max(-low.min(), high.max()) > 255:
            return None
        zeros = -(np.maximum(high - 127, 0) + np.minimum(low + 128, 0)).astype("int16")
        weight = QuantizedWeight.per_channel((whole + zeros).astype("int8"), scales, axis)
        return replace(weight, zeros=zeros.astype("int32"))

    def call(self) -> Expr:
        operands = [constant(x) for x in (self.steps, self.scales, self.zeros)]
        call = ir.Call(_OPERATOR, operands, {"group": json.dumps(self.group), "bits": self.bits})
        return typed(call, self.steps.shape, "float32")

    def rows(self, indices: Expr) -> Expr:
        """The operator `quantized_rows`: the transposed matrix as a table that is looked up."""
        call, kind = self.call(), relax.TensorType((*shape_of(indices), len(self.steps)), "float32")
        return ir.Call(_ROWS, [*call.args, indices], call.attrs, [kind])

    @property
    def is_in_groups(self) -> bool:
        """Whether it is a matrix for the kernels for groups. 8 bits by channel have others."""
        if self.steps.ndim != 2 or self.group[1] != 1 or not np.isfinite(self.scales).all():
            return False
        depth, lowest = len(self.steps), -(1 << self.bits - 1) * (self.steps.dtype == "int8")
        has_zeros = lowest <= self.zeros.min() and self.zeros.max() < lowest + 2**self.bits
        has_bits = self.bits == 4 or (self.bits == 8 and self.group[0] < max(depth, GROUP + 1))
        return has_zeros and has_bits and depth % GROUP == self.group[0] % GROUP == 0

    def values(self) -> np.ndarray:
        zeros = self._spread(self.zeros).astype("float32")
        return (self.steps.astype("float32") - zeros) * self._spread(self.scales)

    def centred(self) -> np.ndarray:
        """The steps less their zeros, for at most 8 bits."""
        return self.steps.astype("int16") - self._spread(self.zeros).astype("int16")

    def channel_scales(self, axis: int) -> np.ndarray | None:
        """If it has at most 8 bits, and one scale for each index on this axis."""
        if self.bits > 8 or self.scales.size != self.scales.shape[axis]:
            return None
        return np.broadcast_to(self._spread(self.scales).ravel(), self.steps.shape[axis])

    def transposed(self, axes: tuple[int, ...]) -> "QuantizedWeight":
        steps, scales, zeros = (x.transpose(axes) for x in (self.steps, self.scales, self.zeros))
        return QuantizedWeight(steps, scales, zeros, tuple(self.group[a] for a in axes), self.bits)

    def scaled(self, factors: np.ndarray, axis: int) -> "QuantizedWeight":
        """With each index on an axis multiplied by its factor."""
        groups = np.arange(len(factors)) // self.group[axis]
        along = factors.reshape(-1, *[1] * (self.steps.ndim - 1 - axis))
        return replace(
            self,
            scales=(self.scales.take(groups, axis) * along).astype("float32"),
            zeros=self.zeros.take(groups, axis),
            group=(*self.group[:axis], 1, *self.group[axis + 1 :]),
        )

    def _spread(self, by_group: np.ndarray) -> np.ndarray:
        """So that it broadcasts against the steps."""
        for axis, (extent, group) in enumerate(zip(self.steps.shape, self.group, strict=True)):
            if 1 < group < extent:
                by_group = by_group.take(np.arange(extent) // group, axis)
        return by_group


def quantized_weight(graph: Graph, weights: Expr) -> QuantizedWeight | None:
    is_quantized = graph.op(weights) == "quantized_weight"
    return QuantizedWeight.of(graph.values[weights]) if is_quantized else None


def weight_values(graph: Graph, weights: Expr) -> np.ndarray:
    return (
        array_of(weights)
        if is_constant(weights)
        else QuantizedWeight.of(graph.values[weights]).values()
    )


def is_weight(graph: Graph, value: Expr) -> bool:
    """Whether `weight_values` takes it."""
    return is_constant(value) or graph.op(value) == "quantized_weight"


def channel_axis(graph: Graph, product: Var) -> int:
    """The axis of a product's weights that runs along its output channels."""
    return int(graph.op(product) == "matmul")


def bias_of(graph: Graph, product: Var) -> np.ndarray:
    """What is added to each of a product's output channels straight away."""
    filters = shape_of(graph.operands(product)[1])[channel_axis(graph, product)]
    user = graph.sole_user(product)
    for term in graph.operands(user) if graph.op(user) == "add" else ():
        if is_constant(term) and array_of(term).size in (1, filters):
            return np.broadcast_to(array_of(term).ravel(), filters)
    return np.zeros(filters, "float32")
