"""The 8-bit grids that an already quantized model puts its tensors on.

Such a model is kept in float32, like any other. Where it quantizes and dequantizes, `fake_quantize`
rounds to the grid. A tensor on a grid can be stored in uint8 with no loss, so a plan changes only
speed.
"""

from dataclasses import dataclass

import numpy as np
from tvm import ir

from ..support.errors import Error
from . import kinds
from .graph import Expr, Graph, Var, array_of, constant, dtype_of, is_constant

ir.register_op_attr("relax.fake_quantize", "FInferType", lambda call, _: call.args[0].ty)
ir.register_op_attr("relax.fake_quantize", "FPurity", True)
_FAKE_QUANTIZE = ir.Op.get("relax.fake_quantize")
_FAKE_QUANTIZE.set_num_inputs(3)

# Each element of the result is one of the operands', or zero.
_KEEP_GRID = kinds.SELECTIONS | {"maximum", "minimum", "pad", "relu", "tile", "where"}


@dataclass(frozen=True)
class Grid:
    """The values `(step - zero_point) * scale` for the steps 0 to 255."""

    scale: float
    zero_point: int

    @staticmethod
    def of(graph: Graph, var: Var) -> "Grid":
        """Of a `quantize`, `dequantize` or `fake_quantize`. int8 is uint8 with 128 added."""
        _, scale, zero_point = graph.operands(var)
        if not all(is_constant(x) and array_of(x).size == 1 for x in (scale, zero_point)) or (
            dtype_of(zero_point) not in ("int8", "uint8", "float32")
        ):  # The frontend writes none such, but a Relax module of the user's may have one.
            raise Error(f"{var.name!r} needs one constant scale and an 8-bit zero point.")
        shift = 128 if dtype_of(zero_point) == "int8" else 0
        return Grid(array_of(scale).item(), int(array_of(zero_point).item()) + shift)

    def values(self, stored: np.ndarray) -> np.ndarray:
        zero_point = self.zero_point - (128 if stored.dtype == "int8" else 0)
        return (stored.astype("float32") - zero_point) * np.float32(self.scale)

    def nearest(self, values: np.ndarray) -> np.ndarray:
        steps = np.rint(values / np.float32(self.scale)) + self.zero_point
        return self.values(steps.clip(0, 255))

    def fake_quantize(self, x: Expr) -> Expr:
        if is_constant(x):
            return constant(self.nearest(array_of(x)))
        numbers = (constant(number, "float32") for number in (self.scale, self.zero_point))
        return ir.Call(_FAKE_QUANTIZE, [x, *numbers])


def find_grids(graph: Graph) -> dict[Expr, Grid]:
    """Every tensor that is known to lie on a grid."""
    grids: dict[Expr, Grid] = {}
    for var, call in graph.values.items():
        if graph.op(var) == "fake_quantize":
            grids[var] = Grid.of(graph, var)
        elif grids and graph.op(var) in _KEEP_GRID and dtype_of(var) == "float32":
            floats = [x for x in graph.operands(var) if dtype_of(x) == "float32"]
            found = {grids.get(x) for x in floats if not is_constant(x)}
            numbers = [array_of(x) for x in floats if is_constant(x)]
            numbers += [np.array(call.attrs.pad_value, "float32")] if graph.op(var) == "pad" else []
            grid = found.pop() if len(found) == 1 else None
            if grid and all((grid.nearest(x) == x).all() for x in numbers):
                grids[var] = grid
    return grids
