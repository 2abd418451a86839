"""Makes one product of the query, key and value products that feed an attention layer."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..ir import kinds
from ..ir.attention import layout_of
from ..ir.graph import Expr, Graph, Var, array_of, constant, is_constant, shape_of, substitute
from ..ir.passes import Pass, function_pass
from ..ir.provenance import Source
from ..ir.rewriting import Rewriter
from ..ir.weights import QuantizedWeight, quantized_weight, weight_values
from ..precision.plan import Plan


def MergeProjections(
    precision: str = "fp32",
    pinned: Mapping[str, str] | None = None,
    plan: Plan | None = None,
    only: Container[tuple[str, ...]] | None = None,
) -> Pass:
    """Layers stay apart if their precisions differ, or if a saved `plan` lists them apart.

    Otherwise the first of them gives its name. `only` limits it to some of the `mergeable` sets.
    """

    def may_merge(layers: Sequence[str]) -> bool:
        if plan is not None and any(name in plan.layers for name in layers[1:]):
            return False
        wanted = {(pinned or {}).get(x, plan.precision if plan else precision) for x in layers}
        return len(wanted) == 1 and (only is None or tuple(layers) in only)

    return function_pass("MergeProjections", lambda graph: _Merger(graph, may_merge).merged())


def mergeable(module: tvm.IRModule) -> set[tuple[str, ...]]:
    """The sets of layers that the pass would ask about."""
    found: set[tuple[str, ...]] = set()

    def note(layers: Sequence[str]) -> bool:
        found.add(tuple(layers))
        return False

    _Merger(Graph(module["main"]), note)
    return found


class _Merger(Rewriter):
    def __init__(self, graph: Graph, may_merge: Callable[[Sequence[str]], bool]) -> None:
        super().__init__(graph)
        self._siblings: dict[Expr, list[Var]] = {}  # by the result of each projection
        self._merged: dict[Expr, Expr] = {}
        self._renamed: dict[str, str] = {}
        for var in graph.values:
            if graph.op(var) in kinds.ATTENTIONS:
                found = layout_of(graph, var, lambda a, b: graph.layer(a) == graph.layer(b))
                by_operand = defaultdict(list)
                for view in (found.queries, found.keys, found.values):
                    if view.members and (product := self._product(view.source)) is not None:
                        by_operand[graph.operands(product)[0]].append(view.source)
                for results in by_operand.values():
                    results.sort(key=graph.position.__getitem__)
                    layers = [graph.layer(result) or "" for result in results]
                    if len(set(layers)) > 1 and may_merge(layers):
                        self._siblings.update(dict.fromkeys(results, results))
                        self._renamed.update(dict.fromkeys(layers, layers[0]))

    def merged(self) -> relax.Function:
        for name, source in self.sources.items():
            if source.layer in self._renamed:
                self.sources[name] = source._replace(layer=self._renamed[source.layer])
        return self.run()

    def _product(self, result: Expr) -> Var | None:
        """The matrix product that gives a result, with at most a bias in between."""
        graph, product = self.graph, result
        if graph.op(result) == "add":
            product, bias = graph.operands(result)
            if not is_constant(bias) or shape_of(bias) != shape_of(result)[-1:]:
                return None
        is_private = all(graph.sole_user(var) is not None for var in (product, result))
        is_plain = graph.op(product) == "matmul" and kinds.has_weights(graph, product)
        return (
            product
            if is_private and is_plain and graph.layer(product) == graph.layer(result)
            else None
        )

    def rewrite(self, var: Var) -> Expr:
        return substitute(
            self.graph.values[var],
            lambda x: self._cut(x, var) if x in self._siblings else self.new(x),
        )

    def _cut(self, result: Var, reader: Var) -> Expr:
        graph, siblings = self.graph, self._siblings[result]
        widths = [shape_of(sibling)[-1] for sibling in siblings]
        if siblings[0] not in self._merged:
            operands = [graph.operands(self._product(sibling)) for sibling in siblings]
            weights = self._side_by_side([own for _, own in operands], siblings[0].name)
            biases = [
                array_of(graph.operands(x)[1]) if graph.op(x) == "add" else np.zeros(n, "float32")
                for x, n in zip(siblings, widths, strict=True)
            ]
            product = relax.op.matmul(self.new(operands[0][0]), weights)
            total = relax.op.add(product, constant(np.hstack(biases)))
            self._merged[siblings[0]] = self.helper(total, siblings[0].name)
        at, axis = siblings.index(result), len(shape_of(result)) - 1
        start = sum(widths[:at])
        part = relax.op.strided_slice(
            self._merged[siblings[0]], [axis], [start], [start + widths[at]], [1]
        )
        part = self.helper(part, reader.name)
        # It is no part of its reader's node, so an override on that node does not reach it.
        self.sources[part.name] = Source(layer=graph.layer(reader))
        return part

    def _side_by_side(self, parts: list[Expr], serves: str) -> Expr:
        """Quantized weights stay so if each column has one scale, or if their groups are alike."""
        given = [
            x for part in parts if (x := quantized_weight(self.graph, part)) and x.is_in_groups
        ]
        if len(given) == len(parts) and len({(x.group, x.bits, x.steps.dtype) for x in given}) == 1:
            names = ("steps", "scales", "zeros")
            arrays: dict[str, Any] = {k: np.hstack([getattr(x, k) for x in given]) for k in names}
            return self.weights(replace(given[0], **arrays).call(), serves)
        steps, scales = [], []
        for part in parts:
            weight = quantized_weight(self.graph, part)
            if weight and (own := weight.channel_scales(1)) is not None:
                steps.append(weight.centred())
                scales.append(own)
        if len(steps) == len(parts) and (
            whole := QuantizedWeight.in_int8(np.hstack(steps), np.hstack(scales), 1)
        ):
            return self.weights(whole.call(), serves)
        return constant(np.hstack([weight_values(self.graph, part) for part in parts]))
