"""Gives layers copies in other precisions, which extra inputs switch in at run time.

One library can then show what any mix of precisions does, on the real kernels.
"""

from collections.abc import Iterable

from tvm import relax

from ..ir.graph import Expr, Graph, Var, substitute
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter

LayerChoice = tuple[str, str]  # a layer and a precision


def variant_name(name: str, precision: str) -> str:
    """Of the copy of a layer or variable, and of the input that switches a layer's copy in."""
    return f"{name}\x1f{precision}"


def switch_name(variant: LayerChoice) -> str:
    return variant_name(*variant) + "?"


def SwitchLayers(variants: Iterable[LayerChoice]) -> Pass:
    return function_pass("SwitchLayers", lambda graph: _Switcher(graph, list(variants)).switched())


class _Switcher(Rewriter):
    def __init__(self, graph: Graph, variants: list[LayerChoice]) -> None:
        super().__init__(graph)
        self._switches = {
            v: relax.Var(switch_name(v), relax.TensorType((), "bool")) for v in variants
        }
        self._precisions: dict[str | None, list[str]] = {}
        for layer, precision in variants:
            self._precisions.setdefault(layer, []).append(precision)
        self._copies: dict[tuple[Expr, str], Expr] = {}
        self._leaving = set(graph.returned)  # read outside their layers, perhaps through a view
        for var in reversed(graph.values):
            is_view = graph.op(var) == "reshape" and var in self._leaving
            inner = (x for x in graph.operands(var) if x in graph.values)
            self._leaving.update(x for x in inner if is_view or graph.layer(x) != graph.layer(var))

    def switched(self) -> relax.Function:
        func = self.run()
        params = [*func.params, *self._switches.values()]
        return relax.Function(params, func.body, func.ret_ty, attrs=func.attrs)

    def rewrite(self, var: Var) -> Expr:
        graph, layer = self.graph, self.graph.layer(var) or ""
        if layer not in self._precisions:
            return super().rewrite(var)
        if graph.op(var) == "define":  # A symbol has one value, whichever copies run.
            return substitute(
                graph.values[var], lambda x: self._copies.get((x, "fp32"), self.new(x))
            )
        copies = [self._copy(var, layer, p) for p in ("fp32", *self._precisions[layer])]
        result = copies[0]
        if var not in self._leaving:
            return result
        self._place(var.name, var, variant_name(layer, "switch"))
        if graph.op(var) == "reshape":  # It stays a view, since only what it views has a range.
            return super().rewrite(var)
        for precision, copy in zip(self._precisions[layer], copies[1:], strict=True):
            result = relax.op.where(self._switches[layer, precision], copy, result)
        return result

    def _copy(self, var: Var, layer: str, precision: str) -> Expr:
        name = variant_name(var.name, precision)
        value = substitute(
            self.graph.values[var],
            lambda x: (
                self._copies[x, precision]
                if x in self.graph.values and self.graph.layer(x) == layer
                else self.new(x)
            ),
        )
        self._copies[var, precision] = self.bind(value, name)
        self._place(name, var, variant_name(layer, precision))
        return self._copies[var, precision]

    def _place(self, name: str, original: Var, layer: str) -> None:
        self.sources[name] = self.graph.sources[original.name]._replace(layer=layer)
