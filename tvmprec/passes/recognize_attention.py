"""Finds attention: a product, a softmax among elementwise operations, and another product."""

from tvm import relax

from ..ir import kinds
from ..ir.attention import fused_attention
from ..ir.extents import is_fixed
from ..ir.graph import Expr, Graph, Var, dtype_of, is_constant, shape_of, substitute
from ..ir.passes import Pass, function_pass
from ..ir.provenance import Source
from ..ir.rewriting import Emitter, Rewriter

_MOST_WEIGHTING = 16


def RecognizeAttention() -> Pass:
    """Makes one `fused_attention` of each. Nothing else may read the values inside it."""
    return function_pass("RecognizeAttention", lambda graph: _Recognizer(graph).run())


class _Recognizer(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._chains: dict[Var, list[Var]] = {}  # by the second product
        self._claimed: set[Var] = set()
        for var in graph.values:
            if _is_product(graph, var) and var not in self._claimed and (chain := self._chain(var)):
                product = graph.users[chain[-1]][0]
                self._chains[product] = chain
                self._claimed.update([*chain, product])
                for inner in chain:
                    source = self.sources.get(inner.name, Source())
                    self.sources[inner.name] = source._replace(absorbed_by=product.name)

    def _chain(self, scores: Var) -> list[Var] | None:
        """From the scores to the weights."""
        graph, chain, shape = self.graph, [scores], shape_of(scores)
        while len(chain) < _MOST_WEIGHTING and graph.returned.isdisjoint(chain):
            edges = [(var, x) for var in chain for x in graph.users[var] if x not in chain]
            users = [user for _, user in edges]
            if not users or not all(self._may_join(scores, user) for user in users):
                return None
            user = min(users, key=graph.position.__getitem__)
            if _is_product(graph, user):
                left, right = graph.operands(user)
                is_whole = edges == [(chain[-1], user)] and left == chain[-1] != right
                reduces = any(kinds.is_row_reduction(graph, var) for var in chain)
                keeps_shape = shape_of(left) == shape and shape_of(user)[:-1] == shape[:-1]
                has_fixed_heads = is_fixed(
                    shape_of(graph.operands(scores)[0])[-1], shape_of(user)[-1]
                )
                return chain if is_whole and reduces and keeps_shape and has_fixed_heads else None
            if not kinds.fits_rows(graph, user, shape) or dtype_of(user) not in ("float32", "bool"):
                return None
            chain.append(user)
        return None

    def _may_join(self, scores: Var, user: Var) -> bool:
        return user not in self._claimed and self.graph.layer(user) == self.graph.layer(scores)

    def rewrite(self, var: Var) -> Expr:
        if var not in self._chains:
            return super().rewrite(var)
        graph, chain = self.graph, self._chains[var]
        read = dict.fromkeys(x for step in chain[1:] for x in graph.operands(step))
        others = [x for x in read if x not in chain and not is_constant(x)]
        inner: dict[Expr, Expr] = {x: relax.Var(x.name, x.ty) for x in (chain[0], *others)}
        params, emitter = list(inner.values()), Emitter()
        for step in chain[1:]:
            value = substitute(graph.values[step], lambda x: inner.get(x, x))
            inner[step] = emitter.bind(value, step.name)
        operands = [*graph.operands(chain[0]), graph.operands(var)[1], *others]
        return fused_attention(
            list(map(self.new, operands)), emitter.function(params, inner[chain[-1]])
        )


def _is_product(graph: Graph, var: Var) -> bool:
    return (
        graph.op(var) == "matmul"
        and kinds.is_anchor(graph, var)
        and not kinds.has_weights(graph, var)
    )
