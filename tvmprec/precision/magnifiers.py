"""Finds the values whose rounding a later operation would magnify without bound.

A sine does so to a large angle. A logarithm and a division do so to a value near zero, whose error
is as large as that of the loudest value in its tensor.
"""

from ..ir import kinds
from ..ir.graph import Expr, Graph, Var, array_of, dtype_of, is_constant
from ..ir.weights import is_weight, weight_values

_MOVES = kinds.SELECTIONS - kinds.MAX_POOLS
_KEEP_ANGLES = _MOVES | {"add", "cos", "divide", "multiply", "sin"}
# These give a small result for small operands.
_KEEP_SMALL = _MOVES | {"abs", "add", "maximum", "multiply", "pad", "power", "relu", "sqrt"}
# An energy is a sum, and may be small. A divisor that is a sum is a norm, which keeps the whole
# result's relative error.
_SUMS = kinds.REDUCTIONS | kinds.POOLS
_EXPONENTIALS = ("exp", "sigmoid", "softmax", "softplus")
_SAFE_FLOOR = 0.1  # A value with this added is far enough from zero.

ANGLE = "its result is an angle, which rounding would spoil"
LOGARITHM = "a logarithm reads its result, and would magnify the rounding of small values"
DIVISOR = "its result is a divisor, which would magnify the rounding of small values"


def find_magnified(graph: Graph) -> dict[Expr, str]:
    """Each with the reason."""
    angles: set[Expr] = set()
    small: dict[Expr, str] = {}
    for var in reversed(graph.values):
        op, operands = graph.op(var), graph.operands(var)
        if op in ("sin", "cos") or (op in _KEEP_ANGLES and var in angles):
            angles.update([var, *operands])
        if dtype_of(var) != "float32":
            continue
        if op in ("log", "divide"):
            small.setdefault(operands[-1], LOGARITHM if op == "log" else DIVISOR)
        if var in small and _is_far_from_zero(graph, var):
            del small[var]
        elif var in small and _may_stay_small(graph, var, small[var]):
            small |= {x: small[var] for x in operands if x not in small}
    return small | dict.fromkeys(angles, ANGLE)


def _is_far_from_zero(graph: Graph, var: Var) -> bool:
    """An exponential counts too: however small, it keeps its relative accuracy."""
    floors = (array_of(x).min() for x in graph.operands(var) if is_constant(x))
    has_floor = graph.op(var) in ("add", "maximum") and max(floors, default=0) >= _SAFE_FLOOR
    return has_floor or graph.op(var) in _EXPONENTIALS


def _may_stay_small(graph: Graph, var: Var, reason: str) -> bool:
    """Whether a small result means small operands, rather than ones that cancel."""
    op, operands = graph.op(var), graph.operands(var)
    if kinds.has_weights(graph, var):  # As a bank of filters over a spectrum.
        return is_weight(graph, operands[1]) and weight_values(graph, operands[1]).min() >= 0
    return op in _KEEP_SMALL or (op in _SUMS and reason == LOGARITHM)
