"""Finds the kernels and loops whose results only one side of a branch needs."""

from collections import defaultdict

import tvm

from ..ir import kinds
from ..ir.control import requirements_of, symbol_in
from ..ir.extents import Symbol, symbols_in
from ..ir.graph import DEFINITIONS, Expr, Graph, Var
from ..ir.variables import extents_in

Condition = tuple[Expr, bool]


def branch_conditions(module: tvm.IRModule) -> dict[Var, list[Condition]]:
    """For each value of a fused `main`: the flags that lead to it, of those computed before it."""
    graph = Graph(module["main"])
    position = {var: at for at, var in enumerate([*graph.params, *graph.values])}
    # A probe computes both sides, unless a branch guards sizes that only some samples have.
    unasked = graph.observed if any(graph.op(var) == "checked" for var in graph.values) else 0
    asked = graph.outputs[: len(graph.outputs) - unasked]
    needed_if: dict[Expr, set[Condition]] = {output: set() for output in asked}
    definitions = _definitions_read(module, graph)

    def need(value: Expr, conditions: set[Condition]) -> None:
        needed_if[value] = needed_if.get(value, conditions) & conditions

    for var in reversed(graph.values):
        if graph.op(var) in DEFINITIONS:
            needed_if.setdefault(var, set())
        if var not in needed_if:
            continue
        sides = _sides(module, graph, var)
        for operand in graph.operands(var):
            need(operand, needed_if[var] | sides.get(operand, set()))
        if graph.op(var) == "checked":
            flags = set(map(graph.viewed, graph.operands(var)[:-1]))
            needed_if[var] = {x for x in needed_if[var] if x[0] in flags}
        for definition in definitions[var]:
            need(definition, needed_if[var])
    found: dict[Expr, list[Condition]] = defaultdict(list)
    for var in graph.values:
        # What only a probe shows is computed whenever its operands are.
        inherited = {c for x in (*graph.operands(var), *definitions[var]) for c in found[x]}
        found[var] = sorted(
            (c for c in needed_if.get(var, inherited) if position[c[0]] < position[var]),
            key=lambda condition: (position[condition[0]], condition[1]),
        )
    return found


def symbols_of(module: tvm.IRModule, graph: Graph, var: Var) -> frozenset[Symbol]:
    """Those in its type, its attributes and its kernel."""
    parts = [var, value := graph.values[var]]
    if isinstance(value, tvm.ir.Call) and isinstance(value.op, tvm.ir.GlobalVar):
        parts.append(module[value.op])
    return symbols_in(extent for part in parts for extent in extents_in(part))


def _definitions_read(module: tvm.IRModule, graph: Graph) -> dict[Var, set[Var]]:
    """For each value, the earlier ones that set the symbols which it uses or checks."""
    found: dict[Var, set[Var]] = defaultdict(set)
    if not graph.has_definitions:
        return found
    setters = {
        symbol_in(call, name): var
        for var, call in graph.values.items()
        for name in {"define": ["symbol"], "loop": ["trip", "count"]}.get(graph.op(var), ())
    }
    for var in graph.values:
        own = (setters[x] for x in symbols_of(module, graph, var) if x in setters)
        found[var] = {x for x in own if graph.position[x] < graph.position[var]}
    for requirement in requirements_of(graph):
        symbols = symbols_in([requirement.excess, *requirement.shown])
        if not requirement.check and (involved := {setters[x] for x in symbols if x in setters}):
            last = max(involved, key=graph.position.__getitem__)
            found[last] |= involved - {last}
    return found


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
