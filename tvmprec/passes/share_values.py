"""Computes once what each layer of a decoder computes anew, such as its mask."""

import tvm_ffi
from tvm import relax

from ..ir import kinds
from ..ir.graph import Expr, Graph, Var, is_constant, tensor_of
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..ir.state import has_cache
from ..ir.variables import extents_in

_MOST_HASHED = 1 << 20


def ShareValues() -> Pass:
    """Only beside a cache: stored plans of other models name the layers that it would merge."""

    def share(graph: Graph) -> relax.Function:
        return _Sharer(graph).run() if has_cache(graph) and runs_straight(graph) else graph.func

    return function_pass("ShareValues", share)


def runs_straight(graph: Graph) -> bool:
    """Whether each run computes each value once."""
    return not any(kinds.is_branch(graph, x) or graph.op(x) == "loop" for x in graph.values)


class _Sharer(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._first: dict[object, Var] = {}

    def rewrite(self, var: Var) -> Expr:
        graph, value = self.graph, super().rewrite(var)
        constants = filter(is_constant, graph.operands(var))
        if (
            graph.op(var) in (*kinds.CONTROL, *kinds.PRODUCTS, "quantized_weight", "")
            or var in graph.returned
            or any(tensor_of(x).size > _MOST_HASHED for x in constants)
        ):
            return value
        # To TVM, one extent may look like another.
        key = tvm_ffi.StructuralKey(value), tensor_of(var), tuple(extents_in(value))
        first = self._first.setdefault(key, var)
        return value if first is var else self.new(first)
