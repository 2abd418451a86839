"""Puts GELU back together where an exporter wrote it as `x * (1 + erf(x / sqrt 2)) / 2`."""

import math

from tvm import relax

from ..ir.graph import Expr, Var, array_of, dtype_of, is_constant, shape_of
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter


def RecognizeGelu() -> Pass:
    return function_pass("RecognizeGelu", lambda graph: _Recognizer(graph).run())


def _is(value: Expr, number: float) -> bool:
    return (
        is_constant(value)
        and array_of(value).size == 1
        and math.isclose(array_of(value).item(), number, rel_tol=1e-6)
    )


class _Recognizer(Rewriter):
    def rewrite(self, var: Var) -> Expr:
        x = self._argument(var) if self.graph.op(var) in ("multiply", "divide") else None
        return super().rewrite(var) if x is None else relax.op.nn.gelu(self.new(x))

    def _argument(self, var: Var) -> Expr | None:
        graph = self.graph
        scale, factors = self._factors(var)
        if len(factors) != 2 or not math.isclose(scale, 0.5) or dtype_of(var) != "float32":
            return None
        for x, total in (factors, factors[::-1]):
            terms = graph.operands(total) if graph.op(total) == "add" else []
            for erf, one in (terms, terms[::-1]) if terms else ():
                if graph.op(erf) == "erf" and _is(one, 1) and shape_of(x) == shape_of(var):
                    inner_scale, inner = self._factors(graph.operands(erf)[0])
                    same_layer = {graph.layer(erf), graph.layer(total)} == {graph.layer(var)}
                    if (
                        same_layer
                        and inner == [x]
                        and math.isclose(inner_scale, math.sqrt(0.5), rel_tol=1e-6)
                    ):
                        return x
        return None

    def _factors(self, value: Expr, depth: int = 0) -> tuple[float, list[Expr]]:
        """A product's constant factor, and its others. What has a second reader is one factor."""
        graph = self.graph
        if is_constant(value) and array_of(value).size == 1 and array_of(value).item():
            return float(array_of(value).item()), []
        is_inner = depth == 0 or (depth < 3 and graph.sole_user(value) is not None)
        if graph.op(value) not in ("multiply", "divide") or not is_inner:
            return 1, [value]
        (a, left), (b, right) = (self._factors(x, depth + 1) for x in graph.operands(value))
        if graph.op(value) == "multiply":
            return a * b, left + right
        return (1, [value]) if right or not b else (a / b, left)
