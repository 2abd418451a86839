"""Finds the values whose rounding a later operation would magnify without bound.

A sine does so to a large angle. A logarithm and a division do so to a value near zero, whose error
is as large as that of the loudest value in its tensor.
"""

from ..ir import kinds
from ..ir.graph import Expr, Graph, Var, array_of, dtype_of, is_constant
from ..ir.weights import bias_of, is_weight, weight_values

_MOVES = kinds.SELECTIONS - kinds.MAX_POOLS
_KEEP_ANGLES = _MOVES | {"add", "cos", "divide", "multiply", "sin"}
# These give a small result for small operands.
_KEEP_SMALL = _MOVES | {
    "abs",
    "add",
    "divide",
    "maximum",
    "multiply",
    "pad",
    "power",
    "relu",
    "sqrt",
}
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
        if (x := _magnified_operand(graph, var)) is not None:
            small.setdefault(x, LOGARITHM if op == "log" else DIVISOR)
        if var in small and _is_far_from_zero(graph, var):
            del small[var]
        elif var in small and _may_stay_small(graph, var, small[var]):
            small |= {x: small[var] for x in operands if x not in small}
    return small | dict.fromkeys(angles, ANGLE)


def find_normalized(graph: Graph) -> set[Expr]:
    """The values whose exact zeros are still zeros where a logarithm or a division reads them."""
    found: set[Expr] = set()
    for var in reversed(graph.values):
        if dtype_of(var) == "float32" and (x := _magnified_operand(graph, var)) is not None:
            found.add(x)
        keeps_zeros = graph.op(var) in _KEEP_SMALL | _SUMS | {"gelu", "tanh"}
        if var in found and kinds.has_weights(graph, var):
            keeps_zeros = not bias_of(graph, var).any()
        if var in found and keeps_zeros and not _is_far_from_zero(graph, var):
            found.update(graph.operands(var))
    return found


def _magnified_operand(graph: Graph, var: Var) -> Expr | None:
    op, operands = graph.op(var), graph.operands(var)
    if op == "power":
        base, exponent = operands
        exponent = graph.operands(exponent)[0] if graph.op(exponent) == "astype" else exponent
        return base if is_constant(exponent) and array_of(exponent).min() < 0 else None
    return operands[-1] if op in ("log", "divide") else None


def _is_far_from_zero(graph: Graph, var: Var) -> bool:
    """An exponential counts too: however small, it keeps its relative accuracy."""
    operands = graph.operands(var)
    floors = (array_of(x).min() for x in operands if is_constant(x))
    has_floor = graph.op(var) in ("add", "maximum") and max(floors, default=0) >= _SAFE_FLOOR
    # A spectrum's energies are on no known scale, so no floor is known to be high.
    return (has_floor and not any(_is_filter_bank(graph, x) for x in operands)) or graph.op(
        var
    ) in _EXPONENTIALS


def _may_stay_small(graph: Graph, var: Var, reason: str) -> bool:
    """Whether a small result means small operands, rather than ones that cancel."""
    op = graph.op(var)
    return _is_filter_bank(graph, var) or op in _KEEP_SMALL or (op in _SUMS and reason == LOGARITHM)


def _is_filter_bank(graph: Graph, var: Expr) -> bool:
    """A product with no negative weight, so that nothing cancels."""
    if not kinds.has_weights(graph, var) or not is_weight(graph, weights := graph.operands(var)[1]):
        return False
    return bool(weight_values(graph, weights).min() >= 0)
