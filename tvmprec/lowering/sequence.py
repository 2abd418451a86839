"""Schedules every kernel of a fused module, and lists the calls."""

import hashlib
from collections.abc import Hashable

import numpy as np
import tvm
from tvm import ir

from ..errors import Error
from ..export.program import Buffer, Call, Guard, Peak, Program
from ..passes.graph import Expr, Graph, Var, array_of, is_constant, tensor_of
from ..progress import Progress
from ..schedules.cpu.instructions import VectorUnit
from ..schedules.cpu.peak import peak
from ..schedules.kernel import Kernel
from .branches import branch_conditions
from .launch import Launch, Operand
from .templates import copy_of, lower


def build_program(module: tvm.IRModule, unit: VectorUnit, progress: Progress) -> Program:
    return _Sequencer(module, unit).run(progress)


class _Sequencer:
    def __init__(self, module: tvm.IRModule, unit: VectorUnit) -> None:
        self.module, self.unit, self.graph = module, unit, Graph(module["main"])
        self.program = Program()
        self.conditions = branch_conditions(module)
        self.guards: tuple[Guard, ...] = ()
        self.buffers: dict[Expr, Buffer] = {}
        self.results: dict[Expr, list[Buffer]] = {}
        self.constants: dict[bytes, Buffer] = {}
        self.peaks: dict[str, Peak] = {}
        self.kernels: dict[Hashable, tuple[int, Kernel]] = {}

    def run(self, progress: Progress) -> Program:
        graph, program = self.graph, self.program
        self.buffers = {param: Buffer(tensor_of(param).nbytes) for param in graph.params}
        program.inputs = list(self.buffers.values())
        for var in progress.track(graph.values, "Scheduling kernels"):
            value = graph.values[var]
            if isinstance(value, ir.TupleGetItem):
                self.buffers[var] = self.results[value.tuple_value][value.index]
                continue
            arguments = [self._buffer(operand) for operand in graph.operands(var)]
            self.guards = tuple((self.buffers[flag], taken) for flag, taken in self.conditions[var])
            self.results[var] = (
                arguments if graph.op(var) == "reshape" else self._call(var, arguments)
            )
            self.buffers[var] = self.results[var][0]
        self.guards = ()
        for output in graph.outputs:
            buffer = self._buffer(output)
            if buffer in program.inputs or buffer.data is not None:  # Outputs own their memory.
                (buffer,) = self._launch(copy_of(output, self.unit), {output: buffer}, None)
            program.outputs.append(buffer)
        return program

    def _buffer(self, value: Expr) -> Buffer:
        return self._constant(array_of(value)) if is_constant(value) else self.buffers[value]

    def _constant(self, array: np.ndarray) -> Buffer:
        data = np.ascontiguousarray(array).reshape(-1).view("uint8")
        return self.constants.setdefault(
            hashlib.sha256(data.data).digest(), Buffer(data.size, data)
        )

    def _layer(self, var: Var) -> str | None:
        """Converting an input counts towards the layer that reads it."""
        while self.graph.layer(var) is None and self.graph.users[var]:
            var = self.graph.users[var][0]
        return self.graph.layer(var)

    def _call(self, var: Var, arguments: list[Buffer]) -> list[Buffer]:
        func, layer = self.module[self.graph.values[var].op], self._layer(var)
        try:
            return self._launch(
                lower(func, self.unit), dict(zip(func.params, arguments, strict=True)), layer
            )
        except (RuntimeError, TypeError, ValueError) as cause:
            detail = " ".join(str(cause).split())[:300]
            raise Error(
                f"No kernel could be made for node {layer!r} ({detail}). "
                "Export the model without it."
            ) from cause

    def _launch(self, launch: Launch, bound: dict[Expr, Buffer], layer: str | None) -> list[Buffer]:
        def resolve(operand: Operand) -> Buffer:
            if isinstance(operand, Launch):
                return self._launch(operand, bound, layer)[0]
            return self._constant(operand) if isinstance(operand, np.ndarray) else bound[operand]

        operands = list(map(resolve, launch.operands))
        results = [Buffer(tensor.nbytes) for tensor in launch.results]
        if launch.key not in self.kernels:
            self.kernels[launch.key] = len(self.kernels), launch.build()
        number, kernel = self.kernels[launch.key]
        arguments = (*operands, *results, *(Buffer(tensor.nbytes) for tensor in kernel.scratch))
        for at, stage in enumerate(kernel.stages):
            name = f"kernel{number}_{at}"
            self.program.stages[name] = stage
            self.program.calls.append(
                Call(
                    name,
                    arguments,
                    layer,
                    kernel.label,
                    0 if at else launch.operations,
                    self.guards,
                )
            )
        if kernel.multiplies and layer is not None:
            self.program.peaks[layer] = self._peak(kernel.multiplies)
        return results

    def _peak(self, weight_type: str) -> Peak:
        if weight_type not in self.peaks:
            dot = next(dot for dot in self.unit.dots.values() if dot.weight == weight_type)
            self.program.stages[f"peak_{weight_type}"], operations = peak(dot, self.unit)
            self.peaks[weight_type] = Peak(f"peak_{weight_type}", operations)
        return self.peaks[weight_type]
