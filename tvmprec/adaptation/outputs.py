"""The outputs of a step, by name. Passes add to them, and an attribute carries the names along."""

import json
from collections.abc import Mapping

from tvm import ir, relax

from ..ir.graph import BOUNDED_ATTRIBUTE, Expr, Graph
from ..ir.rewriting import Rewriter

_NAMES = "tvmprec.step_outputs"


def step_outputs(graph: Graph) -> dict[str, Expr]:
    """An imported graph has none: the model's own outputs are no outputs of the step."""
    return dict(zip(json.loads(graph.func.attrs.get(_NAMES, "[]")), graph.outputs, strict=False))


def with_outputs(rewriter: Rewriter, added: Mapping[str, Expr]) -> relax.Function:
    """The function of a rewriter that has run, with these outputs after the step's earlier ones."""
    graph = rewriter.graph
    outputs = {name: rewriter.new(x) for name, x in step_outputs(graph).items()} | dict(added)
    func = rewriter.function(graph.params, ir.Tuple(list(outputs.values())), graph.func.attrs)
    return func.with_attr({_NAMES: json.dumps(list(outputs)), BOUNDED_ATTRIBUTE: "[]"})
