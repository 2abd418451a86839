"""Divides the graph into layers: the units that plans, overrides and reports speak of."""

import json
from collections.abc import Mapping

import tvm
from tvm import relax

from ..ir import kinds
from ..ir.graph import SPLITS_ATTRIBUTE, Graph, Var
from ..ir.grouping import find_groups
from ..ir.passes import function_pass
from ..ir.provenance import Source, sources_of, with_sources
from ..precision.plan import Plan


def AssignLayers(
    precision: str = "fp32", pinned: Mapping[str, str] | None = None, plan: Plan | None = None
) -> tvm.transform.Pass:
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
    node = {var: graph.origin(var.name).name for var in graph.values}

    def may_fuse(producer: Var, user: Var) -> bool:
        return node[user] not in starts or node[producer] == node[user]

    def head(group: list[Var]) -> Var:
        return next((var for var in group if kinds.is_anchor(graph, var)), group[0])

    while True:
        groups, known = find_groups(graph, may_fuse), len(starts)
        for group in groups:
            wanted = pinned.get(node[head(group)], precision)
            others = [node[var] for var in group if pinned.get(node[var], wanted) != wanted]
            starts.update([name for name in others if name not in starts][:1])
        if len(starts) == known:
            break

    layers = {var: node[head(group)] for group in groups for var in group}
    views = [group[0] for group in groups if graph.op(group[-1]) in ("reshape", "")]
    for view in reversed(views):
        if graph.users[view]:
            layers[view] = layers[graph.users[view][0]]
    for view in views:
        sources = [source for source in graph.operands(view) if source in layers]
        layers[view] = layers[sources[0] if sources else view]
    func = with_sources(graph.func, _sources(graph, {v.name: layers[v] for v in graph.values}))
    return func.with_attr(SPLITS_ATTRIBUTE, json.dumps(sorted(starts)))


def _sources(graph: Graph, layers: Mapping[str, str]) -> dict[str, Source]:
    """Of the variables in `layers`, and of those that they absorbed."""
    absorbed = {
        name: source._replace(layer=layers[source.absorbed_by])
        for name, source in graph.sources.items()
        if source.absorbed_by is not None and source.absorbed_by in layers
    }
    return absorbed | {
        name: graph.sources.get(name, Source())._replace(layer=layer, absorbed_by=None)
        for name, layer in layers.items()
    }
