"""Products, activations and normalizations as ONNX Runtime's optimizer joins them."""

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.extents import (
    is_fixed,
)
from ...ir.graph import Expr, constant, shape_of
from ..node import Node, Value, converts, microsoft
from ..plain import apply, apply_all, attributes_of, inputs_of, shaped, with_bias
from ..refusals import Invalid, Unsupported
from ..tensors import broadcast, filled, number, transpose
from ..values import Dequantized, integers_of

# Each one's parameters, in the order that FusedConv lists them.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activation_parameters(node: Node) -> tuple[str, ...]:
    node.require("activation", "", *_ACTIVATIONS)
    return _ACTIVATIONS.get(node.attribute("activation"), ())


def _activated(node: Node, x: Expr, parameters: dict[str, float | None]) -> Expr:
    if (kind := node.attribute("activation")) == "Clip":
        return apply(node, kind, x, *(node.number(bound) for bound in parameters.values()))
    return apply(node, kind, x, **parameters) if kind else x


@converts(*microsoft("FusedConv"))
def _conv(node: Node) -> Expr:
    window = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    x = apply(node, "Conv", *inputs_of(node, (0, 1), 4)[:3], **attributes_of(node, *window))
    if node.has(3):
        x = apply(node, "Add", x := node.emit(x), shaped(node, 3, shape_of(x)))
    names, values = _activation_parameters(node), node.attribute("activation_params", [])
    if names and len(values) != len(names):
        raise Invalid(f"its activation takes {len(names)} activation_params")
    return _activated(node, x, dict(zip(names, values, strict=False)))


@converts(*microsoft("FusedGemm"))
def _gemm(node: Node) -> Expr:
    settings = attributes_of(node, "alpha", "beta", "transA", "transB")
    x = apply(node, "Gemm", *inputs_of(node, (0, 1), 3), **settings)
    if node.attribute("activation") == "Clip":
        raise Unsupported("activation='Clip'")
    names = _activation_parameters(node)
    return _activated(node, x, {name: node.attribute(f"activation_{name}") for name in names})


@converts(*microsoft("FusedMatMul"))
def _matmul(node: Node) -> Expr:
    inputs_of(node, (0, 1), 2)

    def side(position: int, letter: str) -> Value:
        axes, value = list(range(len(node.shape(position)))), node.inputs[position]
        if node.attribute(f"transBatch{letter}", 0):
            if not len(node.shape(0)) == len(node.shape(1)) >= 3:
                raise Invalid("transposing a batch needs inputs of one rank, and at least 3")
            axes = [*axes[1:-1], 0, axes[-1]]
        if node.attribute(f"trans{letter}", 0):
            axes[-2:] = axes[-2:][::-1]
        if weight := integers_of(value):
            return Dequantized.of(weight.transposed(tuple(axes)))
        if isinstance(value, np.ndarray):
            return value.transpose(axes)
        return transpose(node, value, axes)

    product, alpha = apply(node, "MatMul", side(0, "A"), side(1, "B")), node.attribute("alpha", 1)
    return product if alpha == 1 else op.multiply(product, node.number(alpha))


@converts(*microsoft("BiasGelu", "FastGelu", "Gelu"))
def _gelu(node: Node) -> Expr:
    inputs_of(node, (0, 1) if node.op == "BiasGelu" else (0,), 1 if node.op == "Gelu" else 2)
    form = "tanh" if node.op == "FastGelu" else "none"
    return apply(node, "Gelu", with_bias(node, node.tensor(), 1), approximate=form)


@converts(*microsoft("QuickGelu"))
def _quick_gelu(node: Node) -> Expr:
    (x,), alpha = inputs_of(node, (0,), 1), node.attribute("alpha", 1.702)
    scaled = x if alpha == 1 else op.multiply(node.tensor(), node.number(alpha))
    return op.multiply(node.tensor(), apply(node, "Sigmoid", scaled))


@converts("SimplifiedLayerNormalization")
def _simplified_norm(node: Node) -> list[Expr]:
    settings = attributes_of(node, "axis", "epsilon", "stash_type")
    result, _, inverse = apply_all(
        node, "RMSNormalization", *inputs_of(node, (0, 1), 2), **settings
    )
    return [result, inverse]


def _normalized(node: Node, kind: str, x: Expr, *positions: int) -> Expr:
    weights = [shaped(node, at, shape_of(x)[-1:]) for at in positions if node.has(at)]
    return apply(node, kind, x, *weights, epsilon=node.attribute("epsilon", 1e-12))


@converts(*microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def _skip_norm(node: Node) -> list[Expr | None]:
    kind, bias = ("RMSNormalization", 3) if "Simplified" in node.op else ("LayerNormalization", 4)
    inputs_of(node, (0, 1, 2), bias + 1)
    shape = node.shape()
    skip = shaped(node, 1, shape, shape[-2:], (1, *shape[-2:]))
    # The bias comes first, where the product before it takes it as its own.
    total = node.emit(apply(node, "Add", with_bias(node, node.tensor(), bias), skip))
    if shape_of(total) != shape:
        raise Invalid("its second input has more axes than its first")
    # The two moments are for training, and ONNX Runtime need not fill them in.
    return [_normalized(node, kind, total, *range(2, bias)), None, None, total]


def _looked_up(node: Node, part: str, table: int, ids: int) -> Expr:
    """Unlike in Gather, a negative index is out of range."""
    rows = node.shape(table)[0]
    if node.is_known(ids):
        indices = np.where(node.array(ids) < 0, rows, node.array(ids))
        if node.is_known(table) and indices.max() < rows:
            return constant(node.array(table)[indices])
    else:
        with node.serving(part):
            indices = broadcast(
                node, lambda x: tirx.Select(x < 0, number(x, rows), x), node.tensor(ids)
            )
    return node.emit_part(part, apply(node, "Gather", node.inputs[table], indices))


@converts(*microsoft("EmbedLayerNormalization"))
def _embed_norm(node: Node) -> list[Value]:
    inputs_of(node, (0, 2, 3, 5, 6), 9)
    node.ignore("mask_index_type")  # Only for shape inference.
    for at in filter(node.has, (0, 2, 3, 4)):
        node.check_rank(at, 2)
    (batch, length), width = node.shape(), node.shape(2)[1]
    if node.has(1) != node.has(4):
        raise Invalid("it takes both segments and their table, or neither")
    for at in filter(node.has, (1, 7)):
        shaped(node, at, (batch, length))
    for at in filter(node.has, (3, 4)):
        shaped(node, at, (node.shape(at)[0], width))
    if node.has(8):
        shaped(node, 8, (batch, length), (1, length))
    elif not is_fixed(length):
        counted = node.compute((1, length), lambda _, at: at.astype("int32"))
        node.inputs = [*inputs_of(node, (), 8), counted]
    elif length > node.shape(3)[0]:
        raise Invalid(f"it has {length} tokens, but only {node.shape(3)[0]} positions")
    else:
        node.inputs = [*inputs_of(node, (), 8), np.arange(length, dtype="int32")[None]]
    tables = [("words", 2, 0), ("positions", 3, 8), ("segments", 4, 1)][: 2 + node.has(1)]
    total, *others = [_looked_up(node, *table) for table in tables]
    for other in others:
        total = node.emit(apply(node, "Add", total, other))
    lengths = filled(node, np.zeros((), "int32"), [batch])
    if node.has(7):
        is_word = op.equal(node.tensor(7), constant(1, node.dtype(7)))
        lengths = op.sum(op.astype(is_word, "int32"), [1])
    return [_normalized(node, "LayerNormalization", total, 5, 6), lengths, total]
