"""Divides the graph into layers: the units that plans, overrides and reports speak of."""

import json
from collections.abc import Mapping
from functools import partial

from tvm import relax

from ..ir import kinds
from ..ir.attention import inner_variables
from ..ir.graph import SPLITS_ATTRIBUTE, Graph, Var
from ..ir.grouping import find_groups
from ..ir.passes import Pass, function_pass
from ..ir.provenance import Source, sources_of, with_sources
from ..precision.plan import Plan
from .plain_relax import inline_attention


def AssignLayers(
    precision: str = "fp32", pinned: Mapping[str, str] | None = None, plan: Plan | None = None
) -> Pass:
    """A layer is named after its first node.

    A node starts a new one if it is pinned to another precision, or if a saved `plan` says so.
    """

    def assign(graph: Graph) -> relax.Function:
        if plan is None:
            return _assign(graph, precision, pinned or {}, set(graph.splits))
        # An entry that was added by hand may name a node that would have been fused.
        fused = sources_of(_assign(graph, "fp32", {}, set(plan.splits))).values()
        added = plan.layers.keys() - {source.layer for source in fused}
        return _assign(graph, plan.precision, pinned or {}, {*plan.splits, *added})

    return function_pass("AssignLayers", assign)


def _assign(
    graph: Graph, precision: str, pinned: Mapping[str, str], starts: set[str]
) -> relax.Function:
    while True:
        if cut := [var for var in graph.values if _is_cut(graph, var, starts)]:
            graph = Graph(inline_attention(graph, cut))
        groups, known = find_groups(graph, partial(_may_fuse, graph, starts)), len(starts)
        for group in groups:
            wanted = pinned.get(_head(graph, group), precision)
            nodes = (node for var in group for node in _nodes(graph, var))
            others = [node for node in nodes if pinned.get(node, wanted) != wanted]
            starts.update([name for name in others if name not in starts][:1])
        if len(starts) == known:
            break

    layers = {var: head for group in groups for head in [_head(graph, group)] for var in group}
    views = [group[0] for group in groups if graph.op(group[-1]) in ("reshape", "")]
    for view in reversed(views):
        if graph.users[view]:
            layers[view] = layers[graph.users[view][0]]
    for view in views:
        sources = [source for source in graph.operands(view) if source in layers]
        layers[view] = layers[sources[0] if sources else view]
    func = with_sources(graph.func, _sources(graph, {v.name: layers[v] for v in graph.values}))
    return func.with_attr(SPLITS_ATTRIBUTE, json.dumps(sorted(starts)))


def _nodes(graph: Graph, var: Var) -> list[str]:
    """That a variable does the work of, in order. Only attention has several."""
    inner = inner_variables(graph, var) if graph.op(var) == "fused_attention" else []
    return [graph.origin(x.name).name for x in (*inner, var)]


def _head(graph: Graph, group: list[Var]) -> str:
    return _nodes(graph, next((var for var in group if kinds.is_anchor(graph, var)), group[0]))[0]


def _may_fuse(graph: Graph, starts: set[str], producer: Var, user: Var) -> bool:
    # Attention's queries and keys go to its first product, and its values to its last.
    reader = _nodes(graph, user)[0 if producer in graph.operands(user)[:2] else -1]
    is_first = reader in starts or reader in graph.loops
    return not is_first or reader == graph.origin(producer.name).name


def _is_cut(graph: Graph, var: Var, starts: set[str]) -> bool:
    """Whether a layer must start inside attention."""
    first, *rest = _nodes(graph, var)
    return any(node in starts and node != first for node in rest)


def _sources(graph: Graph, layers: Mapping[str, str]) -> dict[str, Source]:
    """Of the variables in `layers`, and of those that they absorbed."""
    absorbed = {}
    for name in graph.sources:
        host: str | None = name
        while host not in layers and host in graph.sources:
            host = graph.sources[host].absorbed_by
        if host and host != name and host in layers:
            absorbed[name] = graph.sources[name]._replace(layer=layers[host])
    return absorbed | {
        name: graph.sources.get(name, Source())._replace(layer=layer, absorbed_by=None)
        for name, layer in layers.items()
    }
