"""Makes inner tensors the outputs, so that calibration can read them from our own library."""

from collections.abc import Sequence

import tvm
from tvm import ir, relax

from .graph import Graph, Rewriter, function_pass


def Expose(names: Sequence[str]) -> tvm.transform.Pass:
    def expose(graph: Graph) -> relax.Function:
        by_name = graph.by_name()
        return Rewriter(graph).run(ir.Tuple([by_name[name] for name in names]))

    return function_pass("Expose", expose)
