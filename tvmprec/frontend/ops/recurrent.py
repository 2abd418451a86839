"""LSTM, GRU and RNN: one product projects every input, and then a loop takes the steps.

Where steps are unrolled, each reads its number from a constant, so that all share their kernels.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx
from tvm.relax import op

from ...ir.extents import (
    Size,
    is_fixed,
)
from ...ir.graph import Expr, array_of, constant, is_constant
from ...ir.operators import Element, compute, with_operands
from ..node import Node, converts
from ..refusals import Invalid, Unsupported
from ..repetition import FEW_TRIPS, Repetition
from ..tensors import concat, filled, matmul, number, reshape, transpose
from .index import lengths_within

MOST_STEPS = 2048  # when unrolled

_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
_USUAL = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": ["tanh"]}


def _clipped(x: Expr, low: float, high: float) -> Expr:
    """Keeps NaN."""
    low_x, high_x = number(x, low), number(x, high)
    return tirx.Select(x < low_x, low_x, tirx.Select(x > high_x, high_x, x))


def _below_zero(x: Expr, value: Expr) -> Expr:
    return tirx.Select(x < number(x, 0), value, x)


# Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "elu": (lambda x, a: _below_zero(x, a * (tirx.exp(x) - 1)), (1,)),
    "hardsigmoid": (lambda x, a, b: _clipped(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, a: _below_zero(x, a * x), (0.01,)),
    "relu": (lambda x: _below_zero(x, number(x, 0)), ()),
    "scaledtanh": (lambda x, a, b: a * tirx.tanh(b * x), (1, 1)),
    "sigmoid": (tirx.sigmoid, ()),
    "softplus": (lambda x: _below_zero(x, number(x, 0)) + tirx.log(tirx.exp(-tirx.abs(x)) + 1), ()),
    "softsign": (lambda x: x / (tirx.abs(x) + 1), ()),
    "tanh": (tirx.tanh, ()),
    "thresholdedrelu": (lambda x, a: tirx.Select(x > a, x, number(x, 0)), (1,)),
}


def _activations(node: Node, directions: int) -> list[Callable[[Expr], Expr]]:
    usual = _USUAL[node.op] * directions
    names = [name.decode().lower() for name in node.attribute("activations", [])] or usual
    if len(names) < len(usual) or not set(names) <= set(_ACTIVATIONS):
        raise Unsupported(f"the activations {names}")
    given = [iter(node.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")]

    def bound(name: str) -> Callable[[Expr], Expr]:
        function, defaults = _ACTIVATIONS[name]
        values = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        return lambda x: function(x, *(number(x, value) for value in values))

    return list(map(bound, names))


@converts(*_GATES)
def _recurrent(node: Node) -> list[Expr | None]:
    node.require("direction", "forward", "reverse", "bidirectional")
    node.require("layout", 0, 1)
    layer = _Layer(node)
    if layer.is_rolled:
        node.serves = node.emitter.loop_name(whole := node.serves)
    rows, finals = zip(
        *(_Direction(layer, at).run() for at in range(layer.directions)), strict=True
    )
    states = [layer.final(list(column)) for column in zip(*finals, strict=True)]
    results = [layer.sequence(rows) if node.wants(0) else None, *states]
    if layer.is_rolled:
        node.serves = whole
    return results


class _Layer:
    """What the directions share."""

    def __init__(self, node: Node) -> None:
        self.node, self.batch_first = node, node.attribute("layout", 0)
        self.directions = 2 if node.attribute("direction") == "bidirectional" else 1
        self.steps, self.batch = node.shape()[1::-1] if self.batch_first else node.shape()[:2]
        self.hidden = node.attribute("hidden_size", node.shape(2)[-1])
        self.width = _GATES[node.op] * self.hidden
        is_short = is_fixed(self.steps) and self.steps <= FEW_TRIPS
        self.is_rolled = node.emitter.is_dynamic and not is_short
        self._check()
        self.activations = _activations(node, self.directions)
        self.has_lengths = node.has(4) and not (
            node.is_known(4) and is_fixed(self.steps) and (node.array(4) == self.steps).all()
        )
        unread = constant([0], "int64")
        self.lengths = lengths_within(node, 4, self.steps) if self.has_lengths else unread
        self.resets_late = node.op == "GRU" and bool(node.attribute("linear_before_reset", 0))
        self.projected = node.emit_part("input", self._projection())

    def _check(self) -> None:
        node, hidden = self.node, self.hidden
        if not self.is_rolled and self.steps > MOST_STEPS:
            raise Unsupported(f"over {MOST_STEPS} steps")
        state = (self.batch, self.directions) if self.batch_first else (self.directions, self.batch)
        shapes = {
            1: (self.directions, self.width, node.shape()[2]),
            2: (self.directions, self.width, hidden),
            3: (self.directions, 2 * self.width),
            4: (self.batch,),
            5: (*state, hidden),
            6: (*state, hidden),
            7: (self.directions, 3 * hidden),
        }
        for position, shape in shapes.items():
            if node.has(position) and not node.fit(position, shape):
                raise Invalid(f"input {position} has the shape {node.shape(position)}, not {shape}")

    def _projection(self) -> Expr:
        """With every bias that is not multiplied by a gate."""
        node = self.node
        weights = transpose(node, reshape(node, node.tensor(1), [-1, node.shape()[2]]), [1, 0])
        product = matmul(node.tensor(), weights)
        if not node.has(3):
            return product
        added = np.ones((2, self.width), node.dtype())
        added[1, 2 * self.hidden :] = not self.resets_late
        if node.is_known(3):
            bias = constant((node.array(3).reshape(-1, *added.shape) * added).sum(1).ravel())
        else:
            halves = op.multiply(reshape(node, node.tensor(3), [-1, *added.shape]), constant(added))
            bias = reshape(node, op.sum(halves, [1]), [-1])
        return op.add(product, bias)

    def is_backward(self, direction: int) -> bool:
        return direction == 1 or self.node.attribute("direction") == "reverse"

    def final(self, states: list[Expr]) -> Expr:
        """From each direction's [batch, hidden]."""
        joined = concat(self.node, states, self.batch_first)
        leading = [self.batch, -1] if self.batch_first else [-1, self.batch]
        return reshape(self.node, joined, [*leading, self.hidden])

    def sequence(self, rows: Sequence[list[Expr]]) -> Expr:
        """From each direction's [batch, hidden] of each step, or its one tensor of all steps."""
        node, parts = self.node, [x for step in zip(*rows, strict=True) for x in step]
        leading = [self.batch, self.steps, -1] if self.batch_first else [self.steps, -1, self.batch]
        if not self.is_rolled:
            joined = concat(node, parts, self.batch_first)
        else:
            shape = [self.steps, 1, self.batch, self.hidden]
            joined = concat(node, [reshape(node, x, shape) for x in parts], 1)
            joined = transpose(node, joined, [2, 0, 1, 3]) if self.batch_first else joined
        result = reshape(node, joined, [*leading, self.hidden])
        if not self.has_lengths:
            return result
        time, batch = (1, 0) if self.batch_first else (0, 2)
        return node.compute(
            [self.directions if n == -1 else n for n in [*leading, self.hidden]],
            lambda y, lengths, *at: tirx.Select(
                at[time] < lengths(at[batch]), y(*at), number(y(*at), 0)
            ),
            result,
            self.lengths,
        )


class _Direction:
    def __init__(self, layer: _Layer, number: int) -> None:
        self.layer, self.node, self.number, self.hidden = layer, layer.node, number, layer.hidden
        count = len(_USUAL[self.node.op])
        self.activations = layer.activations[number * count :][:count]
        self.limit = self.node.attribute("clip")
        self.couples = self.node.op == "LSTM" and self.node.attribute("input_forget", 0)
        self.kernels: dict[str, Expr] = {}

    def run(self) -> tuple[list[Expr], list[Expr]]:
        """Its part of the sequence in the order of time, and its final states."""
        node, layer, hidden = self.node, self.layer, self.hidden
        split = 2 * hidden if node.op == "GRU" and not layer.resets_late else layer.width
        parts = [(0, split), (split, layer.width)][: 1 + (split < layer.width)]
        self.weights = [transpose(node, self._rows(2, *part), [1, 0]) for part in parts]
        if node.op == "LSTM":
            self.extra = self._rows(7, 0, 3 * hidden)
        else:
            self.extra = self._rows(3, 2 * layer.width - hidden, 2 * layer.width)
        states = [self._initial(at) for at in (5, 6)[: 1 + (node.op == "LSTM")]]
        is_backward, history = layer.is_backward(self.number), {}
        if not layer.is_rolled:
            for time in range(layer.steps)[:: -1 if is_backward else 1]:
                states = self._step(constant(time, "int64"), 0, states)
                history[time] = states[0]
            return [history[time] for time in sorted(history)], states
        loop = Repetition(node.emitter, node.serves, layer.steps)
        carried, time = (
            list(map(loop.carried, states)),
            layer.steps - 1 - loop.trip if is_backward else loop.trip,
        )
        states = self._step(constant(0, "int64"), time, carried)
        rooms = [loop.collect(states[0], time)] if node.wants(0) else []
        loop.end(list(zip(carried, states, strict=True)))
        return list(map(loop.final, rooms)), list(map(loop.final, carried))

    def _step(self, time: Expr, later: Size, states: list[Expr]) -> list[Expr]:
        """Its number is the sum of a constant and an extent."""
        self.time, self.later = time, later
        sums = self.node.emit(matmul(states[0], self.weights[0]))
        return getattr(self, f"_{self.node.op.lower()}")(sums, *states)

    def _rows(self, position: int, start: int, stop: int) -> Expr:
        """Of this direction's part of an input."""
        node = self.node
        if not node.has(position):
            return node.number(np.zeros(stop - start))
        if node.is_known(position):
            return constant(node.array(position)[self.number, start:stop])
        ranges = [self.number, start], [self.number + 1, stop], [1, 1]
        part = op.strided_slice(node.tensor(position), [0, 1], *ranges)
        return reshape(node, part, [stop - start, *node.shape(position)[2:]])

    def _initial(self, position: int) -> Expr:
        node, layer = self.node, self.layer
        if not node.has(position):
            return filled(node, np.zeros((), node.dtype()), (layer.batch, self.hidden))
        state = node.tensor(position)
        if is_constant(state):
            return constant(array_of(state).take(self.number, layer.batch_first))
        if layer.directions > 1:
            state = op.strided_slice(
                state, [layer.batch_first], [self.number], [self.number + 1], [1]
            )
        return reshape(node, state, [layer.batch, self.hidden])

    def _update(self, name: str, rule: Element, old: Expr, *others: Expr) -> Expr:
        """`rule(gate, extra, old, *others)` sees one element. Past a sequence's end, `old` stays.

        `gate(n, more)` is gate n of the projected input plus `more`, clipped. All the other
        arguments are functions that give part n of their row.
        """
        layer = self.layer

        def element(projected: Expr, time: Expr, lengths: Expr, extra: Expr, *rest: Expr) -> Expr:
            *tensors, row, column = rest
            now = time() + self.later
            place = (row, now) if layer.batch_first else (now, row)

            def gate(n: int, more: Expr) -> Expr:
                x = projected(*place, self.number * layer.width + n * self.hidden + column) + more
                return x if self.limit is None else _clipped(x, -self.limit, self.limit)

            def parts(x: Expr, *leading: Expr) -> Callable[..., Expr]:
                return lambda n=0: x(*leading, n * self.hidden + column)

            new = rule(gate, parts(extra), *(parts(x, row) for x in tensors))
            kept = tensors[0](row, column)
            return tirx.Select(now < lengths(row), new, kept) if layer.has_lengths else new

        operands = [layer.projected, self.time, layer.lengths, self.extra, old, *others]
        if name not in self.kernels:
            self.kernels[name] = compute((layer.batch, self.hidden), element, *operands)
        return self.node.emit(with_operands(self.kernels[name], *operands))

    def _rnn(self, sums: Expr, state: Expr) -> list[Expr]:
        (f,) = self.activations
        return [self._update("state", lambda gate, _, __, s: f(gate(0, s())), state, sums)]

    def _gru(self, sums: Expr, state: Expr) -> list[Expr]:
        f, g = self.activations
        late = sums
        if not self.layer.resets_late:
            reset = self._update("reset", lambda gate, _, h, s: f(gate(1, s(1))) * h(), state, sums)
            late = self.node.emit(matmul(reset, self.weights[1]))

        def rule(gate: Element, bias: Element, h: Element, s: Element, t: Element) -> Expr:
            update = f(gate(0, s(0)))
            more = f(gate(1, s(1))) * (s(2) + bias()) if self.layer.resets_late else t()
            return (1 - update) * g(gate(2, more)) + update * h()

        return [self._update("state", rule, state, sums, late)]

    def _lstm(self, sums: Expr, state: Expr, cell: Expr) -> list[Expr]:
        f, g, h = self.activations

        def opening(n: int, gate: Element, peephole: Element, c: Element, s: Element) -> Expr:
            """The gates are input, output, forget."""
            return f(gate(n, s(n) + peephole(n) * c() if self.node.has(7) else s(n)))

        def new_cell(gate: Element, peephole: Element, c: Element, s: Element) -> Expr:
            taken = opening(0, gate, peephole, c, s)
            kept = 1 - taken if self.couples else opening(2, gate, peephole, c, s)
            return kept * c() + taken * g(gate(3, s(3)))

        def new_state(gate: Element, peephole: Element, _: Element, c: Element, s: Element) -> Expr:
            return opening(1, gate, peephole, c, s) * h(c())

        cell = self._update("cell", new_cell, cell, sums)
        return [self._update("state", new_state, state, cell, sums), cell]
