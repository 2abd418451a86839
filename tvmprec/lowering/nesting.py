"""Finds the loop that each value of a fused `main` is computed in."""

from collections.abc import Mapping

import tvm
from tvm import ir

from ..ir.control import symbol_in
from ..ir.extents import Symbol, symbols_in
from ..ir.graph import Graph, Var
from ..ir.variables import extents_in


def innermost_loops(module: tvm.IRModule, graph: Graph) -> Mapping[Var, Symbol | None]:
    """A loop goes by the symbol of its trips. What does not depend on it is computed before."""
    if not any(graph.op(var) == "loop" for var in graph.values):
        return dict.fromkeys(graph.values)
    ends = [call for var, call in graph.values.items() if graph.op(var) == "loop"]
    loops: dict[object, set[Symbol]] = {x: {x} for call in ends if (x := symbol_in(call, "trip"))}
    for var, value in graph.values.items():
        operands = graph.operands(var)[:1] if graph.op(var) == "final" else graph.operands(var)
        own = set().union(*(loops.get(x, ()) for x in (*operands, *_symbols(module, var, value))))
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


def _symbols(module: tvm.IRModule, var: Var, value: ir.Expr) -> frozenset[Symbol]:
    parts = [var, value]
    if isinstance(value, ir.Call) and isinstance(value.op, ir.GlobalVar):
        parts.append(module[value.op])
    return symbols_in(extent for part in parts for extent in extents_in(part))
