"""Weights in the order that a kernel reads them, and the convolution that takes them so."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir, relax
from tvm.relax import op

from .graph import Expr

ir.register_op_attr("relax.packed_conv", "FPurity", True)
ir.register_op_attr("relax.packed_conv", "FInferType", lambda call, *_: call.ty_args[0])


@dataclass(frozen=True)
class Packing:
    """Reshape to `shape`, append zeros up to `padded`, reshape to `blocks`, and transpose."""

    shape: tuple[int, ...]
    padded: tuple[int, ...]
    blocks: tuple[int, ...]
    order: tuple[int, ...]

    def of_array(self, weights: np.ndarray) -> np.ndarray:
        padded = np.pad(weights.reshape(self.shape), self._widths)
        return np.ascontiguousarray(padded.reshape(self.blocks).transpose(self.order))

    def of_value(self, weights: Expr) -> Expr:
        """The same steps as operations of the graph, for weights known only at run time."""
        if self.padded != self.shape:
            widths = [width for ends in self._widths for width in ends]
            weights = op.nn.pad(op.reshape(weights, self.shape), widths)
        return op.permute_dims(op.reshape(weights, self.blocks), list(self.order))

    @property
    def _widths(self) -> list[tuple[int, int]]:
        return [(0, full - own) for own, full in zip(self.shape, self.padded, strict=True)]


def packed_conv(
    source: Expr, packed: Expr, window: Sequence[Sequence[int]], groups: int, shape: Sequence[int]
) -> Expr:
    """In float32, channels last. `window` is its size, strides, dilations and padding before."""
    attributes = {"window": json.dumps(window), "groups": groups}
    kind = relax.TensorType(shape, "float32")
    return ir.Call("relax.packed_conv", [source, packed], attributes, [kind])


def window_and_groups(call: ir.Call) -> tuple[list[tuple[int, ...]], int]:
    """Of a `packed_conv`."""
    return list(map(tuple, json.loads(call.attrs["window"]))), int(call.attrs["groups"])
