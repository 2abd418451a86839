"""Random operators. Each draws a key from the handle's generator, and hashes it with positions."""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.relax import op

from ...ir.control import draw
from ...ir.extents import Shape
from ...ir.graph import Expr, shape_of
from ...ir.operators import running_sum, sliced
from ...schedules.builder import ravel
from ..node import Node, converts
from ..refusals import Unsupported
from ..tensors import reshape
from ..values import HALVES

_BITS = 24  # A float32 holds so many exactly.


def _word(value: int) -> Expr:
    """TVM's constants end at 2**63."""
    if value < 2**63:
        return tirx.const(value, "uint64")
    return tirx.reinterpret("uint64", tirx.const(value - 2**64, "int64"))


def _hashed(key: Expr, position: Expr) -> Expr:
    """SplitMix64's output at that position of the key's stream."""
    x = key.astype("uint64") + position.astype("uint64") * _word(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> _word(shift))) * _word(factor)
    return x ^ (x >> _word(31))


def _drawn(node: Node, shape: Shape, of_uniforms: Callable[[Expr, Expr], Expr]) -> Expr:
    """Each element is a function of two independent floats from 0 up to, but without, 1."""
    node.ignore("seed", "dtype")  # The handle has the seed, and ONNX infers the type.
    if not node.emitter.is_dynamic:
        raise Unsupported("a random operator, which only a library for a CPU can have")

    def element(key: Expr, *at: Expr) -> Expr:
        bits = _hashed(key(), ravel(at, shape) + tirx.const(1, "int64"))
        parts = ((bits >> _word(shift)) & _word(2**_BITS - 1) for shift in (64 - _BITS, 0))
        return of_uniforms(*(x.astype("int32").astype("float32") * 2.0**-_BITS for x in parts))

    return node.compute(shape, element, draw(node.emitter.trip))


def _typed(node: Node, x: Expr) -> Expr:
    return x if node.result_dtype in ("float32", *HALVES) else op.astype(x, node.result_dtype)


def _shape(node: Node) -> Shape:
    return node.shape() if node.op.endswith("Like") else tuple(node.attribute("shape"))


@converts("RandomUniform", "RandomUniformLike")
def _uniform(node: Node) -> Expr:
    low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
    return _typed(node, _drawn(node, _shape(node), lambda u, _: u * (high - low) + low))


@converts("RandomNormal", "RandomNormalLike")
def _normal(node: Node) -> Expr:
    mean, scale = node.attribute("mean", 0.0), node.attribute("scale", 1.0)

    def box_muller(u: Expr, v: Expr) -> Expr:
        return tirx.sqrt(tirx.log(1 - u) * -2) * tirx.cos(v * (2 * math.pi)) * scale + mean

    return _typed(node, _drawn(node, _shape(node), box_muller))


@converts("Bernoulli")
def _bernoulli(node: Node) -> Expr:
    uniform = op.astype(_drawn(node, node.shape(), lambda u, _: u), node.dtype())
    return _typed(node, op.astype(op.less(uniform, node.tensor()), "float32"))


@converts("Multinomial")
def _multinomial(node: Node) -> Expr:
    """A sample's class is the number of running totals that its share of the whole has reached."""
    node.check_rank(0, 2)
    (batch, classes), count = node.shape(), node.attribute("sample_size", 1)
    chances = node.emit(op.nn.softmax(op.astype(node.tensor(), "float32"), 1))
    totals = reshape(node, running_sum(chances, 1), [batch, 1, classes])
    whole = sliced(totals, 2, classes - 1, shape_of(totals)[2])
    shares = op.multiply(_drawn(node, (batch, count, 1), lambda u, _: u), whole)
    found = op.sum(op.astype(op.less_equal(totals, shares), "int64"), [2])
    last = node.emitter.integers([classes - 1])
    return op.astype(op.minimum(found, last), node.result_dtype)
