"""The operator `cached_attention`: appends keys and values to their caches, and attends to those.

It computes `softmax(scale * queries @ keys.T + bias) @ values` over the caches' entries and the new
ones. Neighbouring heads of the queries share a head of the caches. Only its kernel knows their
layout, so their parameters have the type `OPAQUE`, which no precision applies to.
"""

from dataclasses import dataclass

from tvm import ir, relax

from .extents import Shape
from .graph import Expr, Graph, Var

OPAQUE = "int32"  # as wide as float32
_OPERATOR = "relax.cached_attention"

ir.register_op_attr(_OPERATOR, "FPurity", True)
ir.register_op_attr(_OPERATOR, "FInferType", lambda call, *_: call.ty_args[0])

Rotation = tuple[Expr, Expr]  # x * cosines + concat(-second half, first half) * sines


@dataclass(frozen=True)
class CachedAttention:
    """Queries, keys and values are [..., tokens, channels]."""

    queries: Expr
    keys: Expr
    values: Expr
    caches: tuple[Expr, Expr]
    bias: Expr | None
    rotations: tuple[Rotation | None, Rotation | None]  # of the queries and of the new keys
    scale: float
    clears_nan: bool  # A row that is masked whole then gives zeros.

    def call(self, shape: Shape) -> Expr:
        optional = [[] if self.bias is None else [self.bias], *(x or () for x in self.rotations)]
        operands = [self.queries, self.keys, self.values, *self.caches]
        operands += [x for part in optional for x in part]
        attributes = {
            "scale": self.scale.hex(),
            "clears_nan": self.clears_nan,
            "present": [len(part) for part in optional],
        }
        kind = relax.TensorType(shape, "float32")
        return ir.Call(_OPERATOR, [ir.Tuple(operands)], attributes, [kind])

    @staticmethod
    def of(graph: Graph, var: Var) -> "CachedAttention":
        (queries, keys, values, *rest), attributes = graph.operands(var), graph.values[var].attrs
        left = iter(rest[2:])
        bias, *tables = ([next(left) for _ in range(int(n))] for n in attributes["present"])
        first, second = ((x[0], x[1]) if x else None for x in tables)
        return CachedAttention(
            queries, keys, values, (rest[0], rest[1]), bias[0] if bias else None, (first, second),
            float.fromhex(str(attributes["scale"])), bool(attributes["clears_nan"]),
        )  # fmt: skip
