"""Finds the loop that each value of a fused `main` is computed in."""

from collections.abc import Mapping

import tvm

from ..ir.control import symbol_in
from ..ir.extents import Symbol
from ..ir.graph import Graph, Var
from .branches import Condition, symbols_of


def innermost_loops(
    module: tvm.IRModule, graph: Graph, conditions: Mapping[Var, list[Condition]]
) -> Mapping[Var, Symbol | None]:
    """A loop goes by the symbol of its trips. What does not depend on it is computed before.

    A value depends on the flags that guard it too.
    """
    if not any(graph.op(var) == "loop" for var in graph.values):
        return dict.fromkeys(graph.values)
    ends = [call for var, call in graph.values.items() if graph.op(var) == "loop"]
    loops: dict[object, set[Symbol]] = {x: {x} for call in ends if (x := symbol_in(call, "trip"))}
    for var, value in graph.values.items():
        operands = graph.operands(var)[:1] if graph.op(var) == "final" else graph.operands(var)
        read = [*operands, *symbols_of(module, graph, var), *(x for x, _ in conditions[var])]
        own = set().union(*(loops.get(x, ()) for x in read))
        if graph.op(var) == "loop":
            trip = symbol_in(value, "trip")
            # It lies in every outer loop that its body depends on.
            own = own.union(*(x for x in loops.values() if _inner(x) == trip)) - {trip}
            loops[symbol_in(value, "count")] = own
        elif graph.op(var) == "define":
            loops[symbol_in(value, "symbol")] = own
        loops[var] = own
    return {var: _inner(loops[var]) for var in graph.values}


def _inner(trips: set[Symbol]) -> Symbol | None:
    return max(trips, key=lambda trip: trip.number, default=None)
