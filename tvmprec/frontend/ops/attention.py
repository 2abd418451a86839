"""Attention, in the form that RecognizeAttention finds, and rotary embeddings."""

import functools
import math

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.extents import (
    Shape,
    is_fixed,
    least,
)
from ...ir.graph import Expr, array_of, constant, is_constant, shape_of
from ..broadcasting import broadcast_shape, within
from ..node import Node, converts, take
from ..refusals import Invalid, Unsupported
from ..tensors import concat, filled, in_range, load, reshape, transpose


def _heads(node: Node, position: int, count: int | None) -> Expr:
    """As [batch, head, token, channel]."""
    shape = node.shape(position)
    if len(shape) == 4:
        return node.tensor(position)
    if not count:
        raise Invalid("inputs of three axes need the number of heads")
    split = reshape(node, node.tensor(position), [*shape[:2], count, -1])
    return transpose(node, split, [0, 2, 1, 3])


def _with_past(node: Node, position: int, new: Expr) -> Expr:
    if not node.has(position) or 0 in node.shape(position):
        return new
    past, own = node.shape(position), shape_of(new)
    if not node.fit(position, (*own[:2], *past[2:3], *own[3:])):
        raise Invalid("its past keys or values do not fit the new ones")
    return node.emit(concat(node, [node.tensor(position), new], 2))


@converts("Attention")
def _attention(node: Node) -> list[Expr | None]:
    node.ignore("softmax_precision")  # It is never below float32.
    node.require("qk_matmul_output_mode", 0, 1, 2, 3)
    if node.has(4) != node.has(5) or (node.has(4) and node.has(6)):
        raise Invalid("it takes both past keys and values, or lengths, or neither")
    queries = _heads(node, 0, node.attribute("q_num_heads"))
    keys, values = (
        _with_past(node, at + 3, _heads(node, at, node.attribute("kv_num_heads"))) for at in (1, 2)
    )
    (batch, heads, rows, depth), (_, groups, length, width) = shape_of(queries), shape_of(values)
    if not is_fixed(*shape_of(keys), *shape_of(values), batch):
        fitted = functools.partial(node.emitter.fitted, serves=node.serves)
        keys, values = (
            fitted(keys, (batch, groups, length, depth)),
            fitted(values, (batch, groups, length, width)),
        )
    if (
        int(heads) % int(groups)
        or shape_of(values)[0] not in (1, batch)
        or shape_of(keys) != (batch, groups, length, depth)
    ):
        raise Invalid("its queries, keys and values do not fit each other")

    def grouped(x: Expr) -> Expr:
        """Heads that share their keys get an axis, along which the keys are broadcast."""
        outer, own, *rest = (1,) * (4 - len(shape_of(x))) + shape_of(x)
        split = [own] if heads == groups else [groups, own // groups] if own > 1 else [1, 1]
        return reshape(node, x, [outer, *split, *rest])

    order = [0, 1, 3, 2] if heads == groups else [0, 1, 2, 4, 3]
    products = op.matmul(grouped(queries), transpose(node, grouped(keys), order))
    scale = node.number(node.attribute("scale", 1 / math.sqrt(depth)))
    scores = capped = node.emit(op.multiply(products, scale))
    if (cap := node.attribute("softcap", 0)) > 0:
        squashed = op.tanh(op.multiply(scores, node.number(1 / cap)))
        capped = node.emit(op.multiply(squashed, node.number(cap)))
    bias, may_mask_rows = _bias(node, (batch, heads, rows, length))
    bias = None if bias is None else grouped(bias)
    biased = capped if bias is None else node.emit(op.add(capped, bias))
    weights = node.emit(op.nn.softmax(biased, -1))
    if may_mask_rows:  # A row with no key to attend to gives zeros.
        weights = _without_masked_rows(node, weights, bias)
    result = node.emit(op.matmul(weights, grouped(values)))
    if len(node.shape()) == 3:
        merged = transpose(node, result, [0, 2, 1, 3] if heads == groups else [0, 3, 1, 2, 4])
        result = reshape(node, merged, [batch, rows, heads * width])
    else:
        result = reshape(node, result, [batch, heads, rows, width])
    shown = (scores, capped, biased, weights)[node.attribute("qk_matmul_output_mode", 0)]
    shown = reshape(node, shown, [batch, heads, rows, length]) if node.wants(3) else None
    return [result, keys, values, shown]


def _without_masked_rows(node: Node, weights: Expr, bias: Expr) -> Expr:
    if is_constant(bias):
        masked = np.isneginf(array_of(bias)).all(-1, keepdims=True)
        return (
            node.emit(op.where(constant(masked), node.number(0), weights))
            if masked.any()
            else weights
        )
    lowest = node.number(np.finfo(node.dtype()).min)
    masked = node.emit(op.less(op.max(bias, [-1], True), lowest))
    return node.emit(op.where(masked, node.number(0), weights))


def _bias(node: Node, full: Shape) -> tuple[Expr | None, bool]:
    """Every mask as one term of the scores, and whether it may hide a whole row."""
    batch, _, rows, length = full
    left, right = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if node.attribute("is_causal", 0) else right
    is_banded = left >= 0 or right >= 0
    mask = node.tensor(3) if node.has(3) else filled(node, np.zeros((), node.dtype()), [length])
    if node.has(3) and not is_fixed(*shape_of(mask), *full):
        shape = (*within(node.shape(3)[:-1], full[:-1]), node.shape(3)[-1])
        node.emitter.require(shape[-1] - length, "its mask is longer than its keys")
        mask = node.emitter.fitted(mask, shape, node.serves)
    *leading, given = shape_of(mask)
    shape = (*leading, length)
    if least(given - length) > 0 or broadcast_shape(shape, full) != full:
        raise Invalid("its mask does not fit its scores")
    is_flags = node.has(3) and node.dtype(3) == "bool"
    if not (is_banded or is_flags or node.has(6) or given != length):
        if node.has(3) and node.dtype(3) != node.dtype():
            mask = node.emit(op.astype(mask, node.dtype()))
        return (mask, True) if node.has(3) else (None, False)
    shape = broadcast_shape(
        shape, (batch if node.has(6) else 1, 1, rows if is_banded else 1, length)
    )
    past = node.shape(4)[2] if node.has(4) else 0
    ends = (
        reshape(node, node.tensor(6), [batch])
        if node.has(6)
        else node.emitter.integers([length], [1])
    )

    def element(terms: Expr, valid: Expr, *at: Expr) -> Expr:
        end, column = load(valid, at[:1]), at[3]
        place = at[2] + (end - rows if node.has(6) else past)
        allowed = [column < end]
        allowed += [column >= place - left] if left >= 0 else []
        allowed += [column <= place + right] if right >= 0 else []
        hidden, zero = (tirx.const(x, node.dtype()) for x in (-math.inf, 0))
        term = load(terms, at)
        term = tirx.Select(term, zero, hidden) if is_flags else term.astype(node.dtype())
        term = tirx.if_then_else(column < given, term, hidden) if given != length else term
        return tirx.Select(tirx.all(*allowed), term, hidden)

    return node.compute(shape, element, mask, ends), node.has(3) or node.has(6) or left >= 0


@converts("RotaryEmbedding")
def _rotary(node: Node) -> Expr:
    shape, heads = node.shape(), node.attribute("num_heads")
    if len(shape) == 3 and not heads:
        raise Invalid("an input of three axes needs the number of heads")
    x = node.tensor() if len(shape) == 4 else reshape(node, node.tensor(), [*shape[:2], heads, -1])
    depth, token_axis = shape_of(x)[-1], len(shape) - 2
    turned = node.attribute("rotary_embedding_dim", 0) or depth
    half, is_interleaved = turned // 2, node.attribute("interleaved", 0)

    def table(position: int) -> Expr:
        if not node.has(3):
            return node.tensor(position)
        if not node.is_known(3):
            return node.emit(take(node.tensor(position), node.tensor(3), 0))
        rows = in_range(node.array(3), node.shape(position)[0])
        if node.is_known(position):
            return constant(node.array(position)[rows])
        return node.emit(take(node.tensor(position), constant(rows), 0))

    tables, wanted = [table(1), table(2)], (shape[0], shape[token_axis], half)
    for at, each in enumerate(tables):
        if not is_fixed(*wanted) and len(own := shape_of(each)) == 3:
            tables[at] = node.emitter.fitted(
                each, (*within(own[:1], wanted[:1]), *wanted[1:]), node.serves
            )
    if (
        turned % 2
        or turned > depth
        or any(shape_of(t) not in (wanted, (1, *wanted[1:])) for t in tables)
    ):
        raise Unsupported("tables that do not have half of the rotated channels for each token")
    # With an axis for the two members of a pair, the channels are read in order.
    paired = (*shape_of(x)[:3], *((half, 2) if is_interleaved else (2, half)))

    def element(source: Expr, cosines: Expr, sines: Expr, *at: Expr) -> Expr:
        pair, member = at[3:] if is_interleaved else at[:2:-1]
        own, other = (
            source(*at[:3], 2 * pair + m if is_interleaved else m * half + pair)
            for m in (member, 1 - member)
        )
        cosine, sine = (load(t, (at[0], at[token_axis], pair)) for t in (cosines, sines))
        return own * cosine + other * sine * (2 * member - 1).astype(node.dtype())

    result = reshape(node, node.compute(paired, element, x, *tables), [*paired[:3], turned])
    if turned < depth:
        result = concat(node, [result, op.strided_slice(x, [3], [turned], [depth], [1])], 3)
    return reshape(node, result, shape)
