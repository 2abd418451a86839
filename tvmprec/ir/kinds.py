"""Which Relax operations play which role. Every pass asks here."""

from .extents import is_fixed, least, most
from .graph import Expr, Graph, Var, array_of, dtype_of, is_constant, shape_of
from .operators import INSIDE
from .windows import channels_first

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
ATTENTIONS = {"cached_attention", "fused_attention"}
PRODUCTS = CONVOLUTIONS | ATTENTIONS | {"matmul"}
MAX_POOLS = {"max_pool1d", "max_pool2d", "max_pool3d"}
POOLS = MAX_POOLS | {"avg_pool1d", "avg_pool2d", "avg_pool3d"}
REDUCTIONS = {"max", "mean", "min", "prod", "sum"}
# These choose among their operands' elements, so they work on any stored type.
SELECTIONS = MAX_POOLS | {
    "broadcast_to",
    "concat",
    "permute_dims",
    "reshape",
    "strided_slice",
    "take",
}
# In float32 these have a vector form in schedules/elementwise.py, under the same name.
VECTORIZED = {
    *(
        "abs",
        "add",
        "divide",
        "erf",
        "exp",
        "gelu",
        "greater",
        "isnan",
        "less",
        "maximum",
        "minimum",
    ),
    *(
        "multiply",
        "negative",
        "relu",
        "round",
        "sigmoid",
        "fake_quantize",
        "softplus",
        "sqrt",
        "subtract",
        "tanh",
        "where",
    ),
}
ELEMENTWISE = VECTORIZED | {
    *("acos", "acosh", "asin", "asinh", "astype", "atan", "atanh", "ceil", "cos", "cosh"),
    *("dequantize", "equal", "floor", "greater_equal", "less_equal", "log", "power"),
    *("logical_and", "logical_not", "logical_or", "logical_xor", "not_equal", "quantize"),
    *("bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor"),
    *("sign", "sin", "sinh", "straight_through_round", "tan"),
}
# Each output element needs a bounded number of input elements.
INJECTIVE = (
    ELEMENTWISE | (SELECTIONS - MAX_POOLS) | {"pad", "padded", "sizes", "tile", "tril", "triu"}
)
# The engine carries these out itself. See `control.py`.
CONTROL = {"carried", "checked", "define", "draw", "final", "loop"}
# Anchors with no epilogue.
_SELF_CONTAINED = ("concat", "packed_conv", "quantized_rows", "sequential", *ATTENTIONS, *CONTROL)
_SHORTEST_ROW = 8
_HALVES = ("bfloat16", "float16")


def is_narrowing(graph: Graph, var: Expr) -> bool:
    """From float32 to a stored type."""
    if graph.op(var) == "astype" and dtype_of(var) in _HALVES:
        return dtype_of(graph.operands(var)[0]) == "float32"
    return graph.op(var) == "quantize"


def is_widening(graph: Graph, var: Expr) -> bool:
    if graph.op(var) == "astype" and dtype_of(var) == "float32":
        return dtype_of(graph.operands(var)[0]) in _HALVES
    return graph.op(var) in ("dequantize", "quantized_weight")


def only_moves(graph: Graph, var: Expr) -> bool:
    """It rearranges an activation's elements, or widens each of them alike."""
    if graph.op(var) in ("permute_dims", "reshape"):
        return True
    is_activation = is_widening(graph, var) and graph.op(var) != "quantized_weight"
    return is_activation and not any(map(shape_of, graph.operands(var)[1:]))


def stored(graph: Graph, value: Expr) -> Expr:
    """What a kernel reads from memory to get this value."""
    return graph.operands(value)[0] if is_widening(graph, value) else value


def is_vectorized(graph: Graph, var: Var) -> bool:
    if graph.op(var) not in VECTORIZED:
        return is_narrowing(graph, var) or is_widening(graph, var)
    numbers = graph.operands(var)[1:] if graph.op(var) == "where" else graph.operands(var)
    return all(dtype_of(operand) == "float32" for operand in numbers)


def is_row_reduction(graph: Graph, var: Var) -> bool:
    """A softmax or a reduction along a last axis that fills a vector."""
    op = graph.op(var)
    if op not in ("max", "mean", "min", "softmax", "sum") or dtype_of(var) != "float32":
        return False
    attributes, shape = graph.values[var].attrs, shape_of(graph.operands(var)[0])
    axes = [attributes.axis] if op == "softmax" else attributes.keepdims and attributes.axis
    return (
        bool(shape and axes)
        and most(shape[-1]) >= _SHORTEST_ROW
        and list(axes) in ([-1], [len(shape) - 1])
    )


def fits_rows(graph: Graph, var: Var, shape: tuple[int, ...]) -> bool:
    """Whether it can be computed along with the rows of a tensor of this shape."""
    if is_row_reduction(graph, var):
        return shape_of(graph.operands(var)[0]) == shape
    is_elementwise = is_vectorized(graph, var) and not is_branch(graph, var)
    return is_elementwise and shape_of(var) in (shape, (*shape[:-1], 1))


def has_weights(graph: Graph, var: Var) -> bool:
    """A float32 convolution or matrix product whose second operand can be packed."""
    if graph.op(var) not in {*CONVOLUTIONS, "matmul"} or dtype_of(var) != "float32":
        return False
    weights = graph.operands(var)[1]
    is_matrix = graph.op(var) != "matmul" or len(shape_of(weights)) == 2
    return is_matrix and is_constant(stored(graph, weights))


def is_branch(graph: Graph, var: Var) -> bool:
    """It picks one of two whole tensors, so the other need not be computed."""
    if graph.op(var) != "where":
        return False
    condition, *sides = graph.operands(var)
    return shape_of(condition) == () and all(
        shape_of(side) == shape_of(var) != () for side in sides
    )


def takes_inside(graph: Graph, var: Expr) -> bool:
    """It is a `take` with one index for each place along its axis, which needs no check."""
    if graph.op(var) != "take" or len(shape_of(indices := graph.operands(var)[1])) != 1:
        return False
    attributes = graph.values[var].attrs
    if not is_constant(indices):
        return attributes.mode == INSIDE
    places, extent = array_of(indices), shape_of(graph.operands(var)[0])[attributes.axis]
    return bool(((places >= 0) & (places < least(extent))).all())


def is_anchor(graph: Graph, var: Var) -> bool:
    """A template of its own runs it, or the engine does."""
    op = graph.op(var)
    if op == "take":
        return not is_constant(graph.operands(var)[1]) and graph.values[var].attrs.mode != INSIDE
    if op in POOLS:
        channels = shape_of(var)[1 if channels_first(graph.values[var]) else -1]
        return dtype_of(var) in ("float32", "uint8", *_HALVES) and is_fixed(channels)
    if op == "matmul" and dtype_of(var) == "float32":
        return all(len(shape_of(operand)) >= 2 for operand in graph.operands(var)) or has_weights(
            graph, var
        )
    return op in _SELF_CONTAINED or is_branch(graph, var) or has_weights(graph, var)


def takes_epilogue(graph: Graph, var: Var) -> bool:
    return (
        is_anchor(graph, var)
        and graph.op(var) not in (*_SELF_CONTAINED, "take", "where")
        and dtype_of(var) == "float32"
    )
