"""ONNX Runtime GenAI's attention, in the plain operators that other exporters write for it."""

import math

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.extents import Size, is_fixed, maximum, most
from ...ir.graph import Expr, constant, shape_of
from ...ir.operators import pick, sliced
from ..node import Node, converts, microsoft
from ..plain import inputs_of, shaped
from ..refusals import Invalid, Unsupported
from ..tensors import concat, positions, reshape, transpose


@converts(*microsoft("GroupQueryAttention"))
def _group_query_attention(node: Node) -> list[Expr]:
    node.require("smooth_softmax", -1, 0)
    node.require("qk_output", 0)
    node.require("rotary_interleaved", 0)
    if any(map(node.has, range(9, len(node.inputs)))):
        raise Unsupported("position ids, a bias, sinks or a quantized cache among its inputs")
    inputs_of(node, (0, 5, 6), 9)
    node.check_rank(0, 3)
    queries, keys, values = _heads(node)
    (batch, heads, rows, depth), groups = shape_of(queries), shape_of(keys)[1]
    if node.has(3) != node.has(4):
        raise Invalid("it takes both past keys and values, or neither")
    past = node.shape(3)[2] if node.has(3) else 0
    for last in node.sizes(5):
        problem = "its mask counts {} tokens, but there are {}, and it takes no padding"
        excess = maximum(last + 1 - past - rows, past + rows - last - 1)
        node.emitter.require(excess, problem, last + 1, past + rows)
    if node.attribute("do_rotary", 0):
        tables = [_rows_of_table(node, at, past, rows) for at in (7, 8)]
        queries, keys = (_rotated(node, x, *tables) for x in (queries, keys))
    if past != 0:
        keys, values = (
            node.emit(op.concat([shaped(node, at, (batch, groups, past, depth)), x], 2))
            for at, x in ((3, keys), (4, values))
        )
    shared = (batch, groups, 1, past + rows, depth)
    grouped = reshape(node, queries, (batch, groups, heads // groups, rows, depth))
    scores = op.matmul(grouped, transpose(node, reshape(node, keys, shared), [0, 1, 2, 4, 3]))
    scores = op.multiply(scores, node.number(node.attribute("scale", 0) or 1 / math.sqrt(depth)))
    if (cap := node.attribute("softcap", 0)) > 0:
        scores = op.multiply(op.tanh(op.multiply(scores, node.number(1 / cap))), node.number(cap))
    weights = op.nn.softmax(op.add(scores, _causal_mask(node, past, rows)), -1)
    result = node.emit(op.matmul(weights, reshape(node, values, shared)))
    merged = transpose(node, result, [0, 3, 1, 2, 4])
    return [reshape(node, merged, (batch, rows, heads * depth)), keys, values]


def _heads(node: Node) -> list[Expr]:
    """Queries, keys and values as [batch, head, token, channel]."""
    heads, groups = node.attribute("num_heads", 0), node.attribute("kv_num_heads", 0)
    counts, (batch, rows, channels) = (heads, groups, groups), node.shape()
    is_packed = not node.has(1)
    if min(counts) < 1 or heads % groups or node.has(1) != node.has(2):
        raise Invalid("its queries, keys and values do not fit each other")
    depth, rest = divmod(channels, sum(counts) if is_packed else heads)
    if rest:
        raise Invalid(f"its {channels} channels do not divide into heads")
    ends = np.cumsum([0, *counts]).tolist()

    def part(at: int) -> Expr:
        if is_packed:
            return sliced(node.tensor(), 2, ends[at] * depth, ends[at + 1] * depth)
        return shaped(node, at, (batch, rows, counts[at] * depth))

    split = (reshape(node, part(at), (batch, rows, n, depth)) for at, n in enumerate(counts))
    return [transpose(node, x, [0, 2, 1, 3]) for x in split]


def _rows_of_table(node: Node, position: int, past: Size, rows: Size) -> Expr:
    """Each number twice, for both halves of the channels that rotate."""
    if not node.has(position):
        raise Invalid("it rotates, but has no tables")
    node.check_rank(position, 2)
    table = np.tile(node.array(position), 2)
    problem = f"it needs {{}} positions, and its tables have {len(table)}"
    node.emitter.require(past + rows - len(table), problem, past + rows)
    if is_fixed(past, rows):
        return constant(table[past : past + rows])
    table = table[: most(past + rows)]
    return node.emit(pick(constant(table), positions(node, rows, lambda at: at + past), 0))


def _rotated(node: Node, x: Expr, cosines: Expr, sines: Expr) -> Expr:
    width, depth = shape_of(cosines)[-1], shape_of(x)[-1]
    if width > depth or shape_of(sines) != shape_of(cosines):
        raise Invalid("its tables do not fit its heads")
    turning = x if width == depth else node.emit(sliced(x, 3, 0, width))
    halves = op.negative(sliced(turning, 3, width // 2, width)), sliced(turning, 3, 0, width // 2)
    turned = op.add(op.multiply(turning, cosines), op.multiply(op.concat(list(halves), 3), sines))
    rest = [node.emit(sliced(x, 3, width, depth))] if width < depth else []
    return node.emit(concat(node, [node.emit(turned), *rest], 3))


def _causal_mask(node: Node, past: Size, rows: Size) -> Expr:
    window, dtype = node.attribute("local_window_size", -1), node.dtype()
    if window == 0:
        raise Unsupported("local_window_size=0")

    def element(row: Expr, column: Expr) -> Expr:
        allowed = [column <= row + past, *[column > row + past - window] * (window > 0)]
        return tirx.Select(tirx.all(*allowed), tirx.const(0, dtype), tirx.const(-math.inf, dtype))

    return node.compute((rows, past + rows), element)
