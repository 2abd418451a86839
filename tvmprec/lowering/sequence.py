"""Gives a fused module's launches their buffers, and lists the calls."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import ir, relax

from ..export.program import Action, Buffer, Call, Guard, Routine, StatePort
from ..ir import control
from ..ir.control import size_in, symbol_in
from ..ir.extents import Symbol, is_fixed, most
from ..ir.graph import Expr, Graph, Var, array_of, dtype_of, is_constant, shape_of, tensor_of
from ..ir.state import State, first_state_output, state_of
from ..ir.tensor import Tensor
from ..schedules.specs import cache_capacity
from ..support.progress import Progress
from .assembler import Assembler
from .branches import Condition, branch_conditions
from .nesting import innermost_loops
from .sites import Site, naming_node
from .templates import copy_of


def add_routine(
    assembler: Assembler, module: tvm.IRModule, sites: Mapping[Var, Site], progress: Progress
) -> tuple[Routine, list[tuple[Buffer, tuple[Guard, ...]]]]:
    """The results that a probe shows are no outputs. Their buffers are given with the routine."""
    graph, conditions = Graph(module["main"]), branch_conditions(module)
    writer, bodies = _Writer(assembler, graph, sites, conditions), defaultdict(list)
    for var, loop in innermost_loops(module, graph, conditions).items():
        bodies[loop].append(var)
    for var in progress.track(bodies[None], "Scheduling kernels"):
        writer.add(var, bodies)
    routine, outputs = writer.routine, graph.outputs[: len(graph.outputs) - graph.observed]
    for output in outputs:
        buffer, size = writer.buffer_of(output), tensor_of(output).nbytes
        if not size:
            buffer = Buffer(0)
        elif buffer in routine.inputs or buffer.data is not None:  # Outputs own their memory.
            (buffer,) = assembler.add(copy_of(output, assembler.backend), {output: buffer})
        routine.outputs.append(buffer)
    shapes = list(map(shape_of, (*graph.params, *outputs)))
    routine.state = list(map(_state_port, state_of(graph), graph.params))
    for at, state in enumerate(state_of(graph)):
        if state.in_place:
            routine.outputs.insert(first_state_output(graph) + at, Buffer(0))
            grown = (*shapes[at][:-2], state.length, shapes[at][-1])
            shapes.insert(len(graph.params) + first_state_output(graph) + at, grown)
    routine.shapes = [] if all(is_fixed(*shape) for shape in shapes) else shapes
    routine.bounded, routine.requirements = graph.bounded, control.requirements_of(graph)
    return routine, [(writer.buffer_of(x), writer.guards(x)) for x in graph.outputs[len(outputs) :]]


def _state_port(state: State, param: Var) -> StatePort:
    room = largest = tuple(map(most, shape_of(param)))
    if state.in_place:
        room = (*largest[:-2], cache_capacity(largest[-2]), largest[-1])
    nbytes = Tensor(room, dtype_of(param)).nbytes
    return StatePort(
        state.input, dtype_of(param), largest, state.axis, state.growth, state.in_place, nbytes
    )


class _Writer:
    def __init__(
        self,
        assembler: Assembler,
        graph: Graph,
        sites: Mapping[Var, Site],
        conditions: Mapping[Var, list[Condition]],
    ) -> None:
        self._assembler, self._graph, self._sites = assembler, graph, sites
        self._conditions = conditions
        self._buffers: dict[Expr, Buffer] = {x: Buffer(tensor_of(x).nbytes) for x in graph.params}
        for state, param in zip(state_of(graph), graph.params, strict=False):
            if state.in_place:  # It never lies in the arena.
                self._buffers[param] = Buffer(0)
        self._results: dict[Expr, list[Buffer]] = {}
        self.routine = assembler.start_routine(list(self._buffers.values()))

    def buffer_of(self, value: Expr) -> Buffer:
        is_known = is_constant(value)
        return self._assembler.constant(array_of(value)) if is_known else self._buffers[value]

    def _results_of(self, var: Var) -> list[Buffer]:
        if var not in self._results:
            site = self._sites[var]
            places = {at: (self._results_of(x)[0], start) for at, (x, start) in site.into.items()}
            self._results[var] = [
                Buffer(x.nbytes, part_of=places.get(at)) for at, x in enumerate(site.launch.results)
            ]
        return self._results[var]

    def add(self, var: Var, bodies: Mapping[Symbol | None, list[Var]]) -> None:
        graph, buffers, value = self._graph, self._buffers, self._graph.values[var]
        op, operands = graph.op(var), graph.operands(var)
        if isinstance(value, ir.TupleGetItem):
            buffers[var] = self._results[value.tuple_value][value.index]
        elif op == "reshape" and self._is_absorbed(graph.viewed(var)):
            return
        elif op in ("final", "reshape"):
            buffers[var] = self.buffer_of(operands[-1])
        elif op == "checked":
            buffers[var] = self.buffer_of(operands[-1])
            self._control(var, Action.CHECK, check=size_in(value, "number"))
        elif op == "define":
            element = Buffer(
                8, part_of=(self.buffer_of(operands[0]), 8 * size_in(value, "element"))
            )
            self._control(var, Action.DEFINE, element, symbol=symbol_in(value, "symbol"))
        elif op == "draw":
            buffers[var] = Buffer(8)
            self._control(var, Action.DRAW, buffers[var])
        elif op == "loop":
            self._loop(var, bodies)
        elif site := self._sites.get(var):
            bound = {operand: self.buffer_of(x) for operand, x in site.arguments.items()}
            guards = self.guards(var)
            with naming_node(site.layer):
                self._assembler.add(site.launch, bound, site.layer, guards, self._results_of(var))
            buffers[var] = self._results[var][0]

    def _is_absorbed(self, value: Expr) -> bool:
        """Whether it exists only within its reader's kernel."""
        return value in self._graph.values and value not in self._buffers

    def guards(self, value: Expr) -> tuple[Guard, ...]:
        return tuple((self._buffers[x], taken) for x, taken in self._conditions.get(value, ()))

    def _control(self, var: Var, action: Action, *arguments: Buffer, **fields: Any) -> None:
        # Every draw is made, so that a probe, which computes more, sees the same numbers.
        layer, guards = self._graph.layer(var), () if action is Action.DRAW else self.guards(var)
        call = Call(None, arguments, layer, "", 0, guards, action=action, **fields)
        self.routine.calls.append(call)

    def _copy(self, var: Var, value: Expr, source: Buffer, target: Buffer) -> None:
        if not tensor_of(value).nbytes:
            return
        copy = copy_of(relax.Var("copied", value.ty), self._assembler.backend)
        bound = dict.fromkeys(copy.operands, source)
        self._assembler.add(copy, bound, self._graph.layer(var), self.guards(var), [target])

    def _loop(self, end: Var, bodies: Mapping[Symbol | None, list[Var]]) -> None:
        graph, call = self._graph, self._graph.values[end]
        trip, count = symbol_in(call, "trip"), symbol_in(call, "count")
        paired = graph.operands(end)[: 2 * size_in(call, "pairs")]
        pairs = list(zip(paired[::2], paired[1::2], strict=True))
        for carried, _ in pairs:
            (first,) = graph.operands(carried)
            self._buffers[carried] = Buffer(tensor_of(carried).nbytes)
            self._copy(end, first, self.buffer_of(first), self._buffers[carried])
        states = [self._buffers[carried] for carried, _ in pairs]
        self._control(end, Action.ENTER, symbol=trip)
        self._control(
            end, Action.TEST, *states[: bool(count)], symbol=trip, count=size_in(call, "limit")
        )
        for var in bodies[trip]:
            self.add(var, bodies)
        sources = [self.buffer_of(following) for _, following in pairs]
        for at, (_, following) in enumerate(pairs):
            if sources[at] in states[:at]:  # That one is about to be overwritten.
                self._copy(end, following, sources[at], aside := Buffer(sources[at].nbytes))
                sources[at] = aside
        for (_, following), source, state in zip(pairs, sources, states, strict=True):
            if source is not state:
                self._copy(end, following, source, state)
        self._control(end, Action.AGAIN, symbol=trip)
        if trip and count:
            self._control(end, Action.COUNT, symbol=count, count=trip.size)
