"""Gives a fused module's launches their buffers, and lists the calls."""

from collections.abc import Mapping

from tvm import ir

from ..export.program import Buffer, Routine
from ..ir.graph import Expr, Graph, Var, array_of, is_constant, tensor_of
from ..support.progress import Progress
from .assembler import Assembler
from .sites import Site, naming_node
from .templates import copy_of


def add_routine(
    assembler: Assembler,
    graph: Graph,
    sites: Mapping[Var, Site],
    progress: Progress,
    observed: int = 0,
) -> tuple[Routine, list[Buffer]]:
    """The last `observed` results are no outputs. Their buffers are given with the routine."""
    buffers: dict[Expr, Buffer] = {x: Buffer(tensor_of(x).nbytes) for x in graph.params}
    results: dict[Expr, list[Buffer]] = {}
    routine = assembler.start_routine(list(buffers.values()))

    def buffer_of(value: Expr) -> Buffer:
        return assembler.constant(array_of(value)) if is_constant(value) else buffers[value]

    def results_of(var: Var) -> list[Buffer]:
        if var not in results:
            into = sites[var].into
            place = (results_of(into[0])[0], into[1]) if into else None
            results[var] = [Buffer(x.nbytes, part_of=place) for x in sites[var].launch.results]
        return results[var]

    for var, value in progress.track(graph.values.items(), "Scheduling kernels"):
        if isinstance(value, ir.TupleGetItem):
            buffers[var] = results[value.tuple_value][value.index]
        elif graph.op(var) == "reshape":
            buffers[var] = buffer_of(graph.operands(var)[0])
        elif site := sites.get(var):
            bound = {operand: buffer_of(x) for operand, x in site.arguments.items()}
            guards = tuple((buffers[flag], taken) for flag, taken in site.conditions)
            with naming_node(site.layer):
                assembler.add(site.launch, bound, site.layer, guards, results_of(var))
            buffers[var] = results[var][0]
    count = len(graph.outputs) - observed
    for output in graph.outputs[:count]:
        buffer = buffer_of(output)
        if not buffer.nbytes:
            buffer = Buffer(0)
        elif buffer in routine.inputs or buffer.data is not None:  # Outputs own their memory.
            (buffer,) = assembler.add(copy_of(output, assembler.backend), {output: buffer})
        routine.outputs.append(buffer)
    return routine, list(map(buffer_of, graph.outputs[count:]))
