"""Finds attention: a product, a softmax among elementwise operations, and another product."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import kinds
from .graph import Expr, Graph, Var, array_of, dtype_of, is_constant, shape_of

_MOST_WEIGHTING = 16


@dataclass(frozen=True)
class View:
    """An operand as strides into the tensor that it was cut from, times a number."""

    source: Expr
    members: tuple[Var, ...]  # the operations that it stands for
    offset: int
    strides: tuple[int, ...]  # 0 for an axis of one element
    scale: float


@dataclass(frozen=True)
class Attention:
    queries: View
    keys: View
    values: View
    weighting: list[Var]  # from the scores to the weights
    product: Var
    merge: Var | None  # the transposition that puts the heads side by side

    @property
    def members(self) -> list[Var]:
        views = [*self.queries.members, *self.keys.members, *self.values.members]
        return [
            *views,
            *self.weighting,
            self.product,
            *([] if self.merge is None else [self.merge]),
        ]


def find_attention(
    graph: Graph, scores: Var, may_join: Callable[[Var, Var], bool]
) -> Attention | None:
    """`may_join(producer, user)` can forbid an edge."""
    if not _is_product(graph, scores) or not (weighting := _weighting(graph, scores, may_join)):
        return None
    product = graph.users[weighting[-1]][0]
    merge = graph.sole_user(product)
    axes = graph.values[merge].attrs.axes if graph.op(merge) == "permute_dims" else None
    if not axes or axes[-1] != len(axes) - 1 or not may_join(product, merge):
        merge = None
    (queries, keys), values = graph.operands(scores), graph.operands(product)[1]
    views = [
        _view(graph, operand, user, may_join, contiguous, scaled=user == scores)
        for operand, user, contiguous in (
            (queries, scores, [-1]),
            (keys, scores, [-2, -1]),
            (values, product, [-1]),
        )
    ]
    return Attention(views[0], views[1], views[2], weighting, product, merge)


def _is_product(graph: Graph, var: Var) -> bool:
    return (
        graph.op(var) == "matmul"
        and kinds.is_anchor(graph, var)
        and not kinds.has_weights(graph, var)
    )


def _weighting(graph: Graph, scores: Var, may_join: Callable[[Var, Var], bool]) -> list[Var] | None:
    chain, shape = [scores], shape_of(scores)
    while len(chain) < _MOST_WEIGHTING and graph.returned.isdisjoint(chain):
        edges = [(var, user) for var in chain for user in graph.users[var] if user not in chain]
        if not edges or not all(may_join(*edge) for edge in edges):
            return None
        user = min((user for _, user in edges), key=graph.position.__getitem__)
        if _is_product(graph, user):
            left, right = graph.operands(user)
            is_whole = edges == [(chain[-1], user)] and left == chain[-1] != right
            reduces = any(kinds.is_row_reduction(graph, var) for var in chain)
            keeps_shape = shape_of(left) == shape and shape_of(user)[:-1] == shape[:-1]
            return chain if is_whole and reduces and keeps_shape else None
        if not kinds.fits_rows(graph, user, shape) or dtype_of(user) not in ("float32", "bool"):
            return None
        chain.append(user)
    return None


def _scale(graph: Graph, var: Var) -> float | None:
    if graph.op(var) not in ("multiply", "divide"):
        return None
    x, number = graph.operands(var)
    if not is_constant(number) or array_of(number).size != 1 or shape_of(x) != shape_of(var):
        return None
    value = float(array_of(number).item())
    return (
        None if not 1e-6 < abs(value) < 1e6 else value if graph.op(var) == "multiply" else 1 / value
    )


def _view(
    graph: Graph,
    operand: Expr,
    user: Var,
    may_join: Callable[[Var, Var], bool],
    contiguous: list[int],
    scaled: bool,
) -> View:
    """The longest run of operations before an operand that leaves one of these axes contiguous."""
    chain, source = [], operand
    while graph.sole_user(source) == user and graph.operands(user).count(source) == 1:
        moves = graph.op(source) in ("permute_dims", "reshape", "strided_slice")
        if not (moves or (scaled and _scale(graph, source))) or not may_join(source, user):
            break
        chain.append(source)
        source, user = graph.operands(source)[0], source
    while True:
        view = _follow(graph, graph.operands(chain[-1])[0] if chain else operand, chain[::-1])
        if view and any(1 in (view.strides[axis], shape_of(operand)[axis]) for axis in contiguous):
            return view
        chain.pop()


def _follow(graph: Graph, source: Expr, chain: list[Var]) -> View | None:
    """Moves each element's position through the chain, and sees whether strides describe them."""
    places, scale = (
        np.arange(math.prod(shape_of(source)), dtype="int32").reshape(shape_of(source)),
        1.0,
    )
    for var in chain:
        call = graph.values[var]
        if graph.op(var) == "permute_dims":
            places = places.transpose(call.attrs.axes and list(map(int, call.attrs.axes)))
        elif graph.op(var) == "strided_slice":
            for axis, *bounds in zip(
                *(map(int, part.fields) for part in call.args[1:]), strict=True
            ):
                places = places[(slice(None),) * (axis % places.ndim) + (slice(*bounds),)]
        elif graph.op(var) == "reshape":
            places = places.reshape(shape_of(var))
        else:
            scale *= _scale(graph, var) or 1
    steps = [np.diff(places, axis=axis) for axis in range(places.ndim)]
    if any(step.size and step.min() != step.max() for step in steps):
        return None
    strides = tuple(int(step.flat[0]) if step.size else 0 for step in steps)
    return View(source, tuple(chain), int(places.flat[0]), strides, scale)
