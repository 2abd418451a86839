"""Gives each kernel a function of its own."""

import tvm
from tvm import ir, relax

from ..ir import kinds
from ..ir.graph import ROUGH_ATTRIBUTE, Expr, Graph, Var, is_constant, substitute
from ..ir.grouping import find_groups
from ..ir.passes import Pass
from ..ir.rewriting import Emitter


def FuseLayers() -> Pass:
    """Each convolution, product or pool takes its epilogue. Reshapes stay in `main` as views."""
    return Pass("FuseLayers", _fuse)


def _fuse(module: tvm.IRModule) -> tvm.IRModule:
    graph, builder, emitter = Graph(module["main"]), relax.BlockBuilder(module), Emitter()
    replaced: dict[Expr, Expr] = {}
    is_rough = graph.may_be_rough

    def new(old: Expr) -> Expr:
        return replaced.get(old, old)

    def same_layer(producer: Var, user: Var) -> bool:
        return graph.layer(producer) in (None, graph.layer(user))

    for number, group in enumerate(find_groups(graph, same_layer)):
        last = group[-1]
        if graph.op(last) in ("reshape", "", *kinds.CONTROL):
            replaced[last] = emitter.bind(substitute(graph.values[last], new), last.name)
            continue
        results = [v for v in group if v in graph.returned or not set(graph.users[v]) <= set(group)]
        func, arguments = _extract(graph, group, results)
        # The number spares TVM comparing it with each function that differs only in its weights.
        func = func.with_attr({"Primitive": True, "number": number, ROUGH_ATTRIBUTE: is_rough})
        kernel = builder.add_func(func, f"kernel{number}")
        # TVM would forget the extents that no parameter has.
        kind = ir.TupleType([var.ty for var in results]) if results[1:] else results[0].ty
        call = ir.Call(kernel, list(map(new, arguments)), None, None, None, kind)
        call = emitter.bind(call, last.name)
        for at, var in enumerate(results):
            replaced[var] = (
                emitter.bind(ir.TupleGetItem(call, at), var.name) if results[1:] else call
            )
    result = substitute(graph.func.body.body, new)
    fused = builder.get()
    fused["main"] = emitter.function(graph.params, result, graph.func.attrs)
    return fused


def _extract(
    graph: Graph, group: list[Var], results: list[Var]
) -> tuple[relax.Function, list[Expr]]:
    read = dict.fromkeys(x for var in group for x in graph.operands(var))
    arguments = [x for x in read if x not in group and not is_constant(x)]
    inner: dict[Expr, Expr] = {x: relax.Var(x.name, x.ty) for x in arguments}
    params, emitter = list(inner.values()), Emitter()
    for var in group:
        inner[var] = emitter.bind(
            substitute(graph.values[var], lambda x: inner.get(x, x), keep_type=True), var.name
        )
    result = ir.Tuple([inner[var] for var in results]) if results[1:] else inner[results[0]]
    return emitter.function(params, result), arguments
