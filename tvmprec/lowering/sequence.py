"""Schedules every kernel of a fused module, and lists the calls."""

import tvm
from tvm import ir

from ..errors import Error
from ..export.program import Buffer, Guard, Routine
from ..passes.graph import Expr, Graph, Var, array_of, is_constant, tensor_of
from ..progress import Progress
from .assembler import Assembler
from .branches import branch_conditions
from .templates import copy_of, lower


def add_routine(assembler: Assembler, module: tvm.IRModule, progress: Progress) -> Routine:
    return _Sequencer(assembler, module).run(progress)


class _Sequencer:
    def __init__(self, assembler: Assembler, module: tvm.IRModule) -> None:
        self.assembler, self.module, self.graph = assembler, module, Graph(module["main"])
        self.conditions = branch_conditions(module)
        self.buffers: dict[Expr, Buffer] = {}
        self.results: dict[Expr, list[Buffer]] = {}

    def run(self, progress: Progress) -> Routine:
        graph, assembler = self.graph, self.assembler
        self.buffers = {param: Buffer(tensor_of(param).nbytes) for param in graph.params}
        routine = assembler.start_routine(list(self.buffers.values()))
        for var in progress.track(graph.values, "Scheduling kernels"):
            value = graph.values[var]
            if isinstance(value, ir.TupleGetItem):
                self.buffers[var] = self.results[value.tuple_value][value.index]
                continue
            arguments = [self._buffer(operand) for operand in graph.operands(var)]
            self.results[var] = (
                arguments if graph.op(var) == "reshape" else self._call(var, arguments)
            )
            self.buffers[var] = self.results[var][0]
        for output in graph.outputs:
            buffer = self._buffer(output)
            if buffer in routine.inputs or buffer.data is not None:  # Outputs own their memory.
                (buffer,) = assembler.add(copy_of(output, assembler.backend), {output: buffer})
            routine.outputs.append(buffer)
        return routine

    def _buffer(self, value: Expr) -> Buffer:
        if is_constant(value):
            return self.assembler.constant(array_of(value))
        return self.buffers[value]

    def _layer(self, var: Var) -> str | None:
        """Converting an input counts towards the layer that reads it."""
        while self.graph.layer(var) is None and self.graph.users[var]:
            var = self.graph.users[var][0]
        return self.graph.layer(var)

    def _guards(self, var: Var) -> tuple[Guard, ...]:
        return tuple((self.buffers[flag], taken) for flag, taken in self.conditions[var])

    def _call(self, var: Var, arguments: list[Buffer]) -> list[Buffer]:
        func, layer = self.module[self.graph.values[var].op], self._layer(var)
        bound = dict(zip(func.params, arguments, strict=True))
        try:
            launch = lower(func, self.assembler.backend)
            return self.assembler.add(launch, bound, layer, self._guards(var))
        except (RuntimeError, TypeError, ValueError) as cause:
            detail = " ".join(str(cause).split())[:300]
            raise Error(
                f"No kernel could be made for node {layer!r} ({detail}). "
                "Export the model without it."
            ) from cause
