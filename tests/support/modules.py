"""Relax modules at each stage of the pipeline, for tests of single passes."""

import numpy as np
import tvm
from tvm import relax

from tests.support import graphs
from tvmprec.frontend.importer import import_model
from tvmprec.frontend.shapes import resolve_variants
from tvmprec.ir.graph import Graph
from tvmprec.passes.plain_relax import InlineAttention


def imported(model, *passes):
    (inputs,) = resolve_variants(model, None, None)
    module = import_model(model, inputs, [value.name for value in model.graph.output])
    for step in passes:
        module = step(module)
    return module


def graph_of(module):
    return Graph(module["main"])


def operators(module):
    graph = graph_of(module)
    return [graph.op(var) for var in graph.values]


def layers(module):
    """Each layer with its operators."""
    graph, found = graph_of(module), {}
    for var in graph.values:
        found.setdefault(graph.layer(var), []).append(graph.op(var))
    return found


def check_results(module, model, tolerance=1e-5):
    """The module, built by TVM alone, against ONNX Runtime."""
    (sample,) = graphs.random_samples(model, 1)
    machine = relax.VirtualMachine(tvm.compile(InlineAttention()(module), "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, sample.values()))
    for got, (want,) in zip(results, graphs.reference(model, [sample]), strict=True):
        assert graphs.relative_error(np.asarray(got.numpy()), want) <= tolerance
