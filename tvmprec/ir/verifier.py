"""Checks what every pass may assume of a module. The tests run it after each."""

from collections import Counter
from collections.abc import Iterator

import tvm
from tvm import ir, relax

from ..support.errors import InternalError, error_text
from . import kinds
from .attention import weighting_of
from .graph import DEFINITIONS, Graph, Var, shape_of
from .variables import extents_in
from .weights import QuantizedWeight


def verify(name: str, module: tvm.IRModule) -> None:
    """A watcher of passes."""
    if problem := next(problems(module), None):
        raise InternalError(f"After {name}, {problem}. This is a bug in tvmprec. Please report it.")


def problems(module: tvm.IRModule) -> Iterator[str]:
    try:
        relax.analysis.well_formed(_with_extents_declared(module))
    except (RuntimeError, TypeError, ValueError) as cause:
        yield f"the module is not well-formed Relax: {error_text(cause)}"
        return
    if "main" in module:
        graph = Graph(module["main"])
        yield from _of_names(graph)
        for var in graph.values:
            yield from (f"{var.name!r} {problem}" for problem in _of_value(graph, var))


def _with_extents_declared(module: tvm.IRModule) -> tvm.IRModule:
    """TVM wants each symbol of a shape among a function's parameters."""
    if "main" not in module or not extents_in(module["main"]):
        return module
    func = Graph(module["main"]).func
    declared = relax.Var("extents", relax.ShapeType(extents_in(func)))
    module = module.clone()
    if len(module.functions) > 1:  # Kernels' functions were parts of `main`, and checked there.
        return tvm.IRModule()
    module["main"] = relax.Function([*func.params, declared], func.body, attrs=func.attrs)
    return module


def _of_names(graph: Graph) -> Iterator[str]:
    """Names are the keys of provenance. A fused function's results share the name of its call."""
    named = (v for v, value in graph.values.items() if not isinstance(value, ir.TupleGetItem))
    counts = Counter(var.name for var in (*graph.params, *named))
    yield from (f"{name!r} names {n} variables" for name, n in counts.items() if n > 1)
    for name, source in graph.sources.items():
        if source.node is not None and source.node not in graph.origins:
            yield f"{name!r} comes from {source.node!r}, which is no node"


def _of_value(graph: Graph, var: Var) -> Iterator[str]:
    if not graph.users[var] and var not in graph.returned and graph.op(var) not in DEFINITIONS:
        yield "is never read"
    if isinstance(var.ty, relax.TensorType):
        try:
            shape_of(var)
        except (AttributeError, TypeError):
            yield "has no known shape"
    # What only converts an input is in no layer, and so reads no layer's result.
    if graph.layer(var) is None and any(
        graph.layer(x) for x in graph.operands(var) if x in graph.values
    ):
        yield "is in no layer"
    if graph.op(var) == "quantized_weight":
        yield from _of_weight(graph, var)
    if graph.op(var) == "fused_attention":
        yield from _of_attention(graph, var)


def _of_weight(graph: Graph, var: Var) -> Iterator[str]:
    weight, user = QuantizedWeight.of(graph.values[var]), graph.sole_user(var)
    if user is None or not kinds.has_weights(graph, user) or graph.operands(user)[1] != var:
        yield "is not the weights of exactly one product"
    groups = tuple(
        -(-n // group) for n, group in zip(weight.steps.shape, weight.group, strict=True)
    )
    if not weight.scales.shape == weight.zeros.shape == groups:
        yield "does not have a scale and a zero for each group"
    if int(weight.steps.max()) - int(weight.steps.min()) >= 2**weight.bits:
        yield f"has steps of over {weight.bits} bits"


def _of_attention(graph: Graph, var: Var) -> Iterator[str]:
    weighting, (queries, keys, _, *others) = weighting_of(graph, var), graph.operands(var)
    scores, *params = map(shape_of, weighting.params)
    if scores[-2:] != (shape_of(queries)[-2], shape_of(keys)[-1]):
        yield "has a weighting for other queries or keys"
    if params != list(map(shape_of, others)):
        yield "has operands that its weighting does not take"
