"""Divides the graph into layers: the units that plans, overrides and reports speak of."""

import json
from collections.abc import Iterable, Mapping

import tvm
from tvm import relax

from ..ir import kinds
from ..ir.graph import LAYERS_ATTRIBUTE, SPLITS_ATTRIBUTE, Graph, Var, function_pass
from ..ir.grouping import find_groups
from ..ir.provenance import Origins
from .recognize_quantization import ABSORBED_ATTRIBUTE


def AssignLayers(
    precision: str = "fp32", pinned: Mapping[str, str] | None = None, splits: Iterable[str] = ()
) -> tvm.transform.Pass:
    """A layer is named after its first node.

    A node starts a new one if it is among `splits`, or is pinned to another precision.
    """
    return function_pass(
        "AssignLayers", lambda graph: _assign(graph, precision, pinned or {}, set(splits))
    )


def _assign(
    graph: Graph, precision: str, pinned: Mapping[str, str], starts: set[str]
) -> relax.Function:
    origins = Origins.of(graph)
    node = {var: origins.of_variable(var.name).name for var in graph.values}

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
    names = {var.name: layers[var] for var in graph.values}
    absorbed = json.loads(graph.func.attrs.get(ABSORBED_ATTRIBUTE, "{}"))
    names = {name: names[host] for name, host in absorbed.items() if host in names} | names
    return graph.func.with_attr(
        {LAYERS_ATTRIBUTE: json.dumps(names), SPLITS_ATTRIBUTE: json.dumps(sorted(starts))}
    )
