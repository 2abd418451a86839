"""ONNX Runtime's two attention operators, in the form that RecognizeAttention finds.

Unlike in ONNX's Attention, their masks add a finite number, so no row is ever without keys.
"""

import math

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.extents import (
    Shape,
    is_fixed,
    most,
)
from ...ir.graph import Expr, array_of, constant, is_constant, shape_of
from ...support.errors import shape_text
from ..node import Node, converts, microsoft
from ..plain import apply, inputs_of, shaped
from ..refusals import Invalid, Unsupported
from ..tensors import concat, filled, reshape, transpose


def _heads(node: Node, x: Expr) -> Expr:
    """From [batch, token, channel] to [batch, head, token, channel]."""
    x, heads = node.emit(x), node.attribute("num_heads", 0)
    if heads < 1 or shape_of(x)[2] % heads:
        raise Invalid(f"its {shape_of(x)[2]} channels do not divide into {heads} heads")
    return transpose(node, reshape(node, x, [*shape_of(x)[:2], heads, -1]), [0, 2, 1, 3])


def _cut(x: Expr, axis: int, start: int, stop: int) -> Expr:
    if is_constant(x):
        return constant(array_of(x).take(range(start, stop), axis))
    return op.strided_slice(x, [axis], [start], [stop], [1])


def _mask_term(node: Node, position: int, full: Shape) -> Expr | None:
    """What the mask and the order of the tokens add to the scores."""
    (batch, _, rows, length), dtype = full, node.dtype()
    hidden = tirx.const(node.attribute("mask_filter_value", -10000.0), dtype)
    is_causal = node.attribute("unidirectional", 0) and rows != 1
    if not (node.has(position) or is_causal):
        return None
    mask = (
        node.tensor(position)
        if node.has(position)
        else filled(node, np.array(most(length), "int32"), [batch])
    )
    form = shape_of(mask)
    if node.has(position) and "int" not in node.dtype(position):
        raise Invalid("its mask is not of integers")
    if len(form) == 4 or form == (3 * batch + 2,):
        raise Unsupported(f"a mask of the shape {shape_text(form)}")
    if node.has(position):
        mask = shaped(
            node, position, (batch,), (2 * batch,), (batch, length), (batch, rows, length)
        )
        form = shape_of(mask)

    def element(given: Expr, sample: Expr, _: Expr, row: Expr, column: Expr) -> Expr:
        if len(form) > 1:
            is_kept = given(sample, *[row] * (len(form) - 2), column) > 0
        else:  # The ends, and then perhaps the starts.
            is_kept = column < given(sample)
            if form != (batch,):
                is_kept = tirx.And(is_kept, column >= given(batch + sample))
        term = tirx.Select(is_kept, tirx.const(0, dtype), hidden)
        lowest = tirx.const(float(np.finfo(dtype).min), dtype)
        return tirx.Select(column > row + length - rows, lowest, term) if is_causal else term

    return node.compute(
        (batch, 1, rows if is_causal or len(form) == 3 else 1, length), element, mask
    )


def _attend(node: Node, queries: Expr, keys: Expr, values: Expr, mask: int) -> Expr:
    """The heads go in apart, and come out side by side. `mask` is the position of that input."""
    (batch, heads, rows, depth), (*_, length, width) = shape_of(queries), shape_of(values)
    if not is_fixed(*shape_of(keys), *shape_of(values), batch):
        keys = node.emitter.fitted(keys, (batch, heads, length, depth), node.serves)
        values = node.emitter.fitted(values, (batch, heads, length, width), node.serves)
    if shape_of(keys) != (batch, heads, length, depth) or shape_of(values)[:2] != (batch, heads):
        raise Invalid("its queries, keys and values do not fit each other")
    products = apply(node, "MatMul", queries, transpose(node, keys, [0, 1, 3, 2]))
    scores = op.multiply(products, node.number(node.attribute("scale", 0) or 1 / math.sqrt(depth)))
    if (term := _mask_term(node, mask, (batch, heads, rows, length))) is not None:
        scores = op.add(scores, term)
    if node.has(5):
        shapes = [(outer, own, rows, length) for outer in (batch, 1) for own in (heads, 1)]
        scores = apply(node, "Add", scores, shaped(node, 5, *shapes))
    result = apply(node, "MatMul", apply(node, "Softmax", scores), values)
    merged = transpose(node, result, [0, 2, 1, 3])
    return op.reshape(merged, [batch, rows, heads * width])


def _after(node: Node, past: Expr, new: Expr) -> Expr:
    return node.emit(apply(node, "Concat", past, new, axis=2))


@converts(*microsoft("Attention"))
def _attention(node: Node) -> list[Expr | None]:
    node.require("do_rotary", 0)
    node.require("past_present_share_buffer", 0)
    node.ignore("rotary_embedding_dim")
    x, weights, *_ = inputs_of(node, (0, 1), 7)
    node.check_rank(0, 3)
    node.check_rank(1, 2)
    total = node.shape(1)[1]
    widths = node.attribute("qkv_hidden_sizes") or [total // 3] * 3
    if len(widths) != 3 or sum(widths) != total or min(widths) < 1:
        raise Invalid("its weights do not divide into queries, keys and values")
    product = apply(node, "MatMul", x, weights)
    if node.has(2):
        product = op.add(product, shaped(node, 2, (total,)))
    product, ends = node.emit_part("input", product), np.cumsum([0, *widths]).tolist()
    queries, *cache = (_heads(node, _cut(product, 2, *ends[at : at + 2])) for at in range(3))
    batch, heads, _, depth = shape_of(queries)
    if node.has(4) and 0 not in node.shape(4):
        node.check_rank(4, 5)
        past = shaped(node, 4, (2, batch, heads, node.shape(4)[3], depth))
        sides = (reshape(node, _cut(past, 0, at, at + 1), node.shape(4)[1:]) for at in (0, 1))
        cache = [_after(node, old, new) for old, new in zip(sides, cache, strict=True)]
    result = _attend(node, queries, cache[0], cache[1], mask=3)
    if not node.wants(1):
        return [result]
    if shape_of(cache[0]) != shape_of(cache[1]):
        raise Invalid("a cache needs keys and values of one width")
    return [result, concat(node, [reshape(node, x, [1, *shape_of(x)]) for x in cache], 0)]


@converts(*microsoft("MultiHeadAttention"))
def _multi_head(node: Node) -> list[Expr | None]:
    inputs_of(node, (0,), 10)
    if not (node.has(1) and node.has(2)):
        raise Unsupported("queries, keys or values that are packed into one input")
    if node.has(8) or node.has(9):
        raise Unsupported("a cache that is updated in place")
    node.check_rank(0, 3)
    is_split = len(node.shape(1)) == 4  # Then they are a cache, and have their bias already.
    for at in (1, 2):
        node.check_rank(at, 4 if is_split else 3)
    if node.has(6) != node.has(7) or (is_split and node.has(6)):
        raise Invalid("it takes both past keys and values, or neither")
    widths = [node.shape(at)[-1] * (node.shape(at)[1] if at and is_split else 1) for at in range(3)]
    ends = np.cumsum([0, *widths]).tolist()

    def operand(at: int) -> Expr:
        x = node.tensor(at)
        if at and is_split:
            return x
        if node.has(3):
            x = apply(node, "Add", x, _cut(shaped(node, 3, (ends[3],)), 0, *ends[at : at + 2]))
        x = _heads(node, x)
        has_past = at and node.has(5 + at) and 0 not in node.shape(5 + at)
        return _after(node, node.tensor(5 + at), x) if has_past else x

    rows = node.shape()[1]
    if node.attribute("unidirectional", 0) and rows not in (1, node.shape(1)[-2]):
        raise Unsupported("unidirectional=1 with queries and new keys of different lengths")
    queries, keys, values = map(operand, range(3))
    result = _attend(node, queries, keys, values, mask=4)
    return [result] if is_split else [result, keys, values]
