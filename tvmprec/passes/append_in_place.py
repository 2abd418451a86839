"""Finds attention over caches that grow by concatenation, and has it append to them in place."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from tvm import ir, relax

from ..ir.attention import final_softmax, scale_of, weighting_of
from ..ir.cached_attention import OPAQUE, CachedAttention, Rotation
from ..ir.extents import Shape, is_fixed
from ..ir.graph import Expr, Graph, Var, array_of, dtype_of, is_constant, shape_of, substitute
from ..ir.operators import is_recast
from ..ir.passes import Pass, function_pass
from ..ir.provenance import Source
from ..ir.rewriting import Rewriter
from ..ir.state import first_state_output, has_cache, state_of, with_state
from ..ir.strides import Places
from .share_values import runs_straight

_HIDING = -1e30  # From here down, adding a number to a score equals replacing the score with it.
_SOME_TOKENS = 5


def AppendInPlace() -> Pass:
    """A cache that anything else reads stays dense, and the handle copies it after each run."""

    def run(graph: Graph) -> relax.Function:
        return _Appender(graph).done() if has_cache(graph) and runs_straight(graph) else graph.func

    return function_pass("AppendInPlace", run)


@dataclass(frozen=True)
class _Side:
    """How attention's keys or values come from a cache."""

    state: int
    joined: Var
    scale: float
    steps: list[Var]


class _Appender(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._state, self._first = state_of(graph), first_state_output(graph)
        self._params = list(graph.params)

    def done(self) -> relax.Function:
        func = self.run()
        gone = {self._first + at for at, x in enumerate(self._state) if x.in_place}
        outputs = [self.new(x) for at, x in enumerate(self.graph.outputs) if at not in gone]
        return with_state(self.function(self._params, ir.Tuple(outputs), func.attrs), self._state)

    def rewrite(self, var: Var) -> Expr:
        graph = self.graph
        if graph.op(var) != "fused_attention":
            return super().rewrite(var)
        weighting, (queries, _, _, *others) = weighting_of(graph, var), graph.operands(var)
        batch = shape_of(weighting.params[0])[:-2]
        keys, values = (self._side(var, at, batch) for at in (1, 2))
        if keys is None or values is None or shape_of(queries)[:-2] != batch:
            return super().rewrite(var)
        is_alike = shape_of(keys.joined)[:-1] == shape_of(values.joined)[:-1]
        outer = dict(zip(weighting.params[1:], map(self.new, others), strict=True))
        form = _Weighting(weighting, outer, lambda x: self.helper(x, var.name))
        if not is_alike or not form.read():
            return super().rewrite(var)
        scale, absorbed = form.scale * keys.scale, [*keys.steps, *values.steps]
        while (factor := scale_of(graph, queries)) and graph.sole_user(queries) is not None:
            scale, absorbed = scale * factor, [*absorbed, queries]
            queries = graph.operands(queries)[0]
        queries, first = self._unrotated_queries(queries, absorbed)
        new_keys, second = self._unrotated(graph.operands(keys.joined)[1], absorbed)
        for inner in absorbed:
            source = self.sources.get(inner.name, Source())
            self.sources[inner.name] = source._replace(absorbed_by=var.name)
        call = CachedAttention(
            queries, new_keys, self.new(graph.operands(values.joined)[1]),
            (self._in_place(keys), self._in_place(values)), form.bias, (first, second), scale,
            form.clears_nan,
        ).call(shape_of(var))  # fmt: skip
        return call if form.cleared is None else relax.op.where(*form.cleared, call)

    def _in_place(self, side: _Side) -> Var:
        old, length = self.graph.params[side.state], shape_of(side.joined)[-2]
        self._state[side.state] = replace(self._state[side.state], length=length)
        self._params[side.state] = relax.Var(old.name, relax.TensorType(shape_of(old), OPAQUE))
        return self._params[side.state]

    def _side(self, attention: Var, position: int, batch: Shape) -> _Side | None:
        graph, steps, scale = self.graph, list[Var](), 1.0
        value = graph.operands(attention)[position]
        while graph.op(value) != "concat":
            factor = scale_of(graph, value) if position == 1 else None
            moves = graph.op(value) in ("broadcast_to", "permute_dims", "reshape")
            if not (factor or moves) or graph.sole_user(value) is None:
                return None
            steps, scale, value = [value, *steps], scale * (factor or 1), graph.operands(value)[0]
        cache, *new = graph.operands(value)
        while _is_private_recast(graph, cache):
            cache = graph.operands(cache)[0]
        at = next((at for at, x in enumerate(graph.params) if x == cache), len(self._state))
        if at >= len(self._state) or graph.sole_user(cache) is None or len(new) != 1:
            return None
        rank, outputs = len(shape_of(value)), graph.outputs
        is_fed_back = outputs[self._first + at] == value and outputs.count(value) == 1
        is_private = len(graph.users[value]) == 1 and graph.operands(attention).count(value) < 2
        grows = self._state[at].axis == graph.values[value].attrs.axis % rank == rank - 2
        if not (is_fed_back and is_private and grows and dtype_of(cache) == "float32"):
            return None
        shares = _shares_by_neighbours(graph, value, steps, batch, is_transposed=position == 1)
        return _Side(at, value, scale, [value, *steps]) if shares else None

    def _unrotated_queries(self, value: Expr, absorbed: list[Var]) -> tuple[Expr, Rotation | None]:
        """Their heads may have been split into groups after the rotation."""
        graph, shape = self.graph, shape_of(value)
        if graph.op(value) != "reshape" or graph.sole_user(value) is None:
            return self._unrotated(value, absorbed)
        (whole,), inner = graph.operands(value), list[Var]()
        x, tables = self._unrotated(whole, inner)
        is_split = shape_of(whole)[-2:] == shape[-2:] and shape_of(whole)[0] == shape[0]
        if not (tables and is_split and len(shape_of(whole)) == 4 < len(shape)):
            return self.new(value), None
        sizes = [(1, 1, 1, *shape_of(table))[-4:] for table in tables]
        if any(heads != 1 for _, heads, _, _ in sizes):
            return self.new(value), None
        absorbed += inner
        cosines, sines = (
            relax.op.reshape(table, (size[0], *[1] * len(shape[3:]), *size[2:]))
            for table, size in zip(tables, sizes, strict=True)
        )
        return relax.op.reshape(x, shape), (cosines, sines)

    def _unrotated(self, value: Expr, absorbed: list[Var]) -> tuple[Expr, Rotation | None]:
        """What a rotary embedding was applied to, and its tables."""
        graph = self.graph

        def parts(x: Expr, op: str) -> list[Expr]:
            return graph.operands(x) if graph.op(x) == op and graph.sole_user(x) is not None else []

        products = [parts(x, "multiply") for x in parts(value, "add")]
        if not products or not all(products):
            return self.new(value), None
        (x, cosines), (turned, sines) = products
        halves, depth = parts(turned, "concat"), shape_of(value)[-1]
        negated = parts(halves[0], "negative") if len(halves) == 2 else []
        is_rotation = (
            bool(negated)
            and shape_of(x) == shape_of(turned) == shape_of(value)
            and shape_of(cosines)[-1:] == shape_of(sines)[-1:] == (depth,)
            and _is_half(graph, negated[0], x, depth // 2)
            and _is_half(graph, halves[1], x, 0)
            and graph.values[turned].attrs.axis % len(shape_of(x)) == len(shape_of(x)) - 1
        )
        if not is_rotation:
            return self.new(value), None
        absorbed += [value, *graph.operands(value), turned, *halves, *negated]
        return self.new(x), (self.new(cosines), self.new(sines))


def _is_private_recast(graph: Graph, value: Expr) -> bool:
    is_private = graph.sole_user(value) is not None
    return graph.op(value) == "reshape" and is_private and is_recast(graph.values[value])


def _is_half(graph: Graph, value: Expr, whole: Expr, start: int) -> bool:
    if graph.op(value) != "strided_slice" or graph.operands(value) != [whole]:
        return False
    *leading, depth = shape_of(whole)
    places, dense = Places.dense(shape_of(whole)).after(graph, value), Places.dense(shape_of(whole))
    is_half = shape_of(value) == (*leading, depth // 2) and depth % 2 == 0
    return is_half and places == Places(start, (*dense.axes[:-1], ((depth // 2, 1),)))


def _shares_by_neighbours(
    graph: Graph, joined: Var, steps: list[Var], batch: Shape, is_transposed: bool
) -> bool:
    """Whether the steps give each head of the queries the cache's head that the kernel would."""
    shapes = list(map(shape_of, (joined, *steps)))
    if not is_fixed(*batch) or any(sum(not is_fixed(n) for n in x) != 1 for x in shapes):
        return False
    first, *later = ([n if is_fixed(n) else _SOME_TOKENS for n in x] for x in shapes)
    places = source = np.arange(math.prod(first)).reshape(first)
    try:
        for step, shape in zip(steps, later, strict=True):
            if graph.op(step) == "permute_dims":
                axes = graph.values[step].attrs.axes
                places = places.transpose(axes and list(map(int, axes)))
            elif graph.op(step) == "reshape":
                places = places.reshape(shape)
            places = np.broadcast_to(places, shape)
        places = places.swapaxes(-1, -2) if is_transposed else places
        got = np.broadcast_to(places, (*batch, *first[-2:])).reshape(-1, *first[-2:])
    except ValueError:
        return False
    heads = source.reshape(-1, *first[-2:])
    return np.array_equal(got, heads.repeat(len(got) // len(heads), 0))


class _Weighting:
    """Reads attention's weighting as `softmax(scale * scores + bias)`."""

    def __init__(self, graph: Graph, outer: dict[Var, Expr], emit: Callable[[Expr], Expr]) -> None:
        """`outer` has the values of `main` for all parameters but the scores."""
        self._graph, self._outer, self._emit = graph, outer, emit
        self.scale, self.clears_nan = 1.0, False
        self.bias: Expr | None = None
        self.cleared: tuple[Expr, Expr] | None = None  # the rows that a mask sets to zero, and zero

    def read(self) -> bool:
        graph, scores = self._graph, self._graph.params[0]
        softmax, last = final_softmax(graph), graph.outputs[0]
        self.clears_nan = softmax not in (None, last)
        for var, value in graph.values.items():
            operands = graph.operands(var)
            if all(x in self._outer or is_constant(x) for x in operands):
                self._outer[var] = self._emit(substitute(value, self._in_main))
            elif self.clears_nan and graph.position[var] > graph.position[softmax]:
                break
            elif operands.count(scores) != 1 or not self._apply(var, scores):
                return False
            else:
                scores = var
        return softmax is not None or self.cleared is not None

    def _has_whole_rows(self) -> bool:
        shape = () if self.bias is None else shape_of(self.bias)
        return self.bias is None or shape[-1:] == shape_of(self._graph.params[0])[-1:]

    def _in_main(self, x: Expr) -> Expr:
        return self._outer.get(x, x)

    def _apply(self, var: Var, scores: Expr) -> bool:
        graph, op, operands = self._graph, self._graph.op(var), self._graph.operands(var)
        others = [x for x in operands if x != scores]
        if any(x not in self._outer and not is_constant(x) for x in others):
            return False
        if graph.op(scores) == "softmax":
            is_zero = op == "where" and is_constant(others[1]) and not array_of(others[1]).any()
            by_row = is_zero and operands[2] == scores and shape_of(others[0])[-1:] == (1,)
            if by_row and var == graph.outputs[0]:
                self.cleared = self._in_main(others[0]), others[1]
            return self.cleared is not None
        if op == "softmax":
            return self._has_whole_rows()
        if (factor := scale_of(graph, var)) and self.bias is None:
            self.scale *= factor
            return True
        if op == "add":
            term = self._in_main(others[0])
            self.bias = term if self.bias is None else self._emit(relax.op.add(self.bias, term))
            return True
        if op != "where" or not is_constant(others[1]) or array_of(others[1]).max() > _HIDING:
            return False
        kept = relax.const(0, "float32") if self.bias is None else self.bias
        sides = (kept if x == scores else self._in_main(x) for x in operands)
        self.bias = self._emit(relax.op.where(*sides))
        return True
