"""Finds the kernels whose results only one side of a branch needs."""

import tvm

from ..ir import kinds
from ..ir.graph import DEFINITIONS, Expr, Graph, Var

Condition = tuple[Expr, bool]


def branch_conditions(module: tvm.IRModule) -> dict[Var, list[Condition]]:
    """For each value of a fused `main`: the flags that lead to it, of those computed before it."""
    graph = Graph(module["main"])
    position = {var: at for at, var in enumerate([*graph.params, *graph.values])}
    needed_if: dict[Expr, set[Condition]] = {output: set() for output in graph.outputs}
    needed_if |= {var: set() for var in graph.values if graph.op(var) in DEFINITIONS}
    for var in reversed(graph.values):
        sides = _sides(module, graph, var)
        for operand in graph.operands(var):
            conditions = needed_if[var] | sides.get(operand, set())
            needed_if[operand] = needed_if.get(operand, conditions) & conditions
    return {
        var: sorted(
            (condition for condition in needed_if[var] if position[condition[0]] < position[var]),
            key=lambda condition: (position[condition[0]], condition[1]),
        )
        for var in graph.values
    }


def _sides(module: tvm.IRModule, graph: Graph, var: Var) -> dict[Expr, set[Condition]]:
    if graph.op(var) or len(graph.operands(var)) < 2:
        return {}
    inner = Graph(module[graph.values[var].op])
    if not kinds.is_branch(inner, inner.outputs[0]):
        return {}
    outer = dict(zip(inner.params, graph.operands(var), strict=True))
    flag, *sides = map(outer.get, inner.operands(inner.outputs[0]))
    if flag is None or sides[0] == sides[1]:
        return {}
    return {
        side: {(graph.viewed(flag), taken)}
        for side, taken in zip(sides, (True, False), strict=True)
    }
