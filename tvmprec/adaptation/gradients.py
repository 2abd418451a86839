"""Reverse-mode differentiation, on Relax's gradients and ours for what it lacks.

Relax's own pass cannot be given other rules, and its convolutions must be channels first.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from tvm import relax
from tvm.relax import op

from ..ir import kinds
from ..ir.graph import (
    Expr,
    Graph,
    Var,
    array_of,
    constant,
    dtype_of,
    is_constant,
    shape_of,
    substitute,
)
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..lowering.backend import Backend
from ..support.errors import Error
from . import worker
from .convolutions import Convolutions
from .operators import sum_over_ranks
from .outputs import step_outputs, with_outputs
from .pools import pool_gradient


class Backward:
    """One operation, as a rule sees it. The rule gives the gradient of the operand `at`."""

    def __init__(self, sweep: "_Sweep", var: Var, gradient: Expr) -> None:
        self.call = substitute(sweep.graph.values[var], sweep.new)
        self.operands = list(map(sweep.new, sweep.graph.operands(var)))
        self.x, self.result, self.gradient = self.operands[0], sweep.new(var), gradient
        self.backend = sweep.backend
        self.emit: Callable[[Expr], Expr] = lambda value: sweep.helper(value, f"{var.name}#back")


Rule = Callable[[Backward, int], Expr]
_RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _number(value: float) -> Expr:
    return constant(value, "float32")


@_rule(*kinds.CONVOLUTIONS)
def _convolution(step: Backward, at: int) -> Expr:
    convolutions = Convolutions(step.backend, step.emit)
    rule = convolutions.weight_gradient if at else convolutions.source_gradient
    return rule(step.call, step.gradient)


@_rule(*kinds.POOLS)
def _pool(step: Backward, _: int) -> Expr:
    return pool_gradient(step.emit, step.call, step.result, step.gradient)


@_rule("sum_over_ranks")
def _sum_over_ranks(step: Backward, _: int) -> Expr:
    """Every rank's loss depends on each term."""
    return sum_over_ranks(step.gradient, step.operands[1])


@_rule("relu")
def _relu(step: Backward, _: int) -> Expr:
    """From the result, which is kept anyway. Relax's lets the gradient through at 0."""
    return op.where(op.greater(step.result, _number(0)), step.gradient, _number(0))


@_rule("straight_through_round")
def _straight_through(step: Backward, _: int) -> Expr:
    return step.gradient


def _bell(x: Expr, sharpness: float, height: float) -> Expr:
    return op.exp(x * x * _number(-sharpness)) * _number(height)


@_rule("erf")
def _erf(step: Backward, _: int) -> Expr:
    return step.gradient * _bell(step.x, 1, 2 / math.sqrt(math.pi))


@_rule("gelu")
def _gelu(step: Backward, _: int) -> Expr:
    below = (op.erf(step.x * _number(math.sqrt(0.5))) + _number(1)) * _number(0.5)
    return step.gradient * (below + step.x * _bell(step.x, 0.5, 1 / math.sqrt(2 * math.pi)))


@_rule("softplus")
def _softplus(step: Backward, _: int) -> Expr:
    return step.gradient * op.sigmoid(step.x)


@_rule("max", "min")
def _extreme(step: Backward, _: int) -> Expr:
    """Ties share the gradient."""
    ties = step.emit(op.astype(op.equal(step.x, step.result), "float32"))
    return ties * (step.gradient / op.sum(ties, list(map(int, step.call.attrs.axis)), True))


@_rule("concat")
def _concat(step: Backward, at: int) -> Expr:
    axis = int(step.call.attrs.axis)
    starts = [0, *itertools.accumulate(shape_of(x)[axis] for x in step.operands)]
    return op.strided_slice(step.gradient, [axis], [starts[at]], [starts[at + 1]])


@_rule("pad")
def _pad(step: Backward, _: int) -> Expr:
    starts, shape = list(map(int, step.call.attrs.pad_width))[::2], shape_of(step.x)
    ends = [start + n for start, n in zip(starts, shape, strict=True)]
    return op.strided_slice(step.gradient, list(range(len(shape))), starts, ends)


@_rule("strided_slice")
def _slice(step: Backward, _: int) -> Expr:
    gradient, shape = step.gradient, shape_of(step.x)
    fields = [[int(number) for number in part.fields] for part in step.call.args[1:]]
    for axis, *bounds in zip(*fields, strict=True):
        taken = range(shape[axis])[slice(*bounds)]
        if taken.step == 1:
            widths = [0, 0] * len(shape)
            widths[2 * axis : 2 * axis + 2] = taken.start, shape[axis] - taken.stop
            gradient = step.emit(op.nn.pad(gradient, widths))
        else:
            gradient = step.emit(_scattered(gradient, np.array(taken), axis, shape[axis]))
    return gradient


@_rule("take")
def _take(step: Backward, _: int) -> Expr:
    axis, shape = int(step.call.attrs.axis), shape_of(step.x)
    indices = array_of(step.operands[1]).reshape(-1)
    listed = op.reshape(step.gradient, (*shape[:axis], len(indices), *shape[axis + 1 :]))
    return _scattered(step.emit(listed), indices, axis, shape[axis])


def _scattered(values: Expr, indices: np.ndarray, axis: int, extent: int) -> Expr:
    """Adds up slices at their indices, as a product with a matrix of zeros and ones."""
    shape = shape_of(values)
    ones = constant(np.arange(extent)[:, None] == indices % extent, "float32")
    stacked = op.reshape(
        values, (math.prod(shape[:axis]), len(indices), math.prod(shape[axis + 1 :]))
    )
    return op.reshape(op.matmul(ones, stacked), (*shape[:axis], extent, *shape[axis + 1 :]))


def _from_relax(step: Backward, at: int) -> Expr:
    scratch = relax.BlockBuilder()
    with scratch.testing_scope([]):
        rule = step.call.op.get_attr("FPrimalGradient")
        return rule(step.result, step.call, step.gradient, scratch)[at]


def _on_the_way(graph: Graph, loss: Var, weights: Iterable[Var]) -> set[Expr]:
    """The floats that depend on a weight, and that the loss depends on through floats."""
    moved: set[Expr] = set(weights)
    for var in graph.values:
        holds_floats = "float" in dtype_of(var) or not dtype_of(var)  # A tuple may.
        if holds_floats and moved.intersection(graph.operands(var)):
            moved.add(var)
    needed = {loss} & moved
    for var in reversed(graph.values):
        if var in needed:
            needed.update(moved.intersection(graph.operands(var)))
    return needed


def check_gradients(graph: Graph, weights: Sequence[str]) -> None:
    """For a graph that simulates no precision."""

    def has_gradient(var: Var) -> bool:
        name = graph.op(var)
        if name == "take":
            return is_constant(graph.operands(var)[1])
        is_known = name in _RULES or (name and graph.values[var].op.get_attr("FPrimalGradient"))
        return bool(is_known) and dtype_of(var) == "float32"

    needed = _on_the_way(graph, step_outputs(graph)[worker.LOSS], map(graph.by_name().get, weights))
    if not needed:
        raise Error(
            "No weight that can be trained has a gradient. Fine-tuning needs a Conv, Gemm, MatMul "
            "or BatchNormalization that leads to a float32 output."
        )
    lacking = [graph.origin(v.name) for v in graph.values if v in needed and not has_gradient(v)]
    if firsts := {node.op: node.name for node in reversed(lacking)}:
        listed = "; ".join(f"{name} (node {node!r})" for name, node in sorted(firsts.items()))
        raise Error(
            f"The model has operators with no gradient: {listed}. Cut it before them with "
            "onnx.utils.extract_model, or leave out the steps to re-estimate its batch norm only."
        )


def Differentiate(weights: Sequence[str], backend: Backend) -> Pass:
    """Adds the gradients of the scaled loss to the outputs, for the weights that have one."""
    return function_pass("Differentiate", lambda graph: _Sweep(graph, backend).sweep(weights))


class _Sweep(Rewriter):
    def __init__(self, graph: Graph, backend: Backend) -> None:
        super().__init__(graph)
        self.backend = backend

    def sweep(self, names: Sequence[str]) -> relax.Function:
        graph, inputs = self.graph, self.graph.by_name()
        loss, scale = step_outputs(graph)[worker.LOSS], inputs[worker.LOSS_SCALE]
        weights = [inputs[name] for name in names]
        self.run()
        needed, gradients = _on_the_way(graph, loss, weights), {loss: scale}
        for var in filter(needed.__contains__, reversed(graph.values)):
            step = Backward(self, var, self._as_stored(var, gradients[var]))
            for at, operand in enumerate(graph.operands(var)):
                if operand in needed:
                    part = step.emit(_RULES.get(graph.op(var), _from_relax)(step, at))
                    if shape_of(part) != shape_of(operand):
                        part = step.emit(op.collapse_sum_to(part, shape_of(operand)))
                    earlier = gradients.get(operand)
                    gradients[operand] = part if earlier is None else step.emit(earlier + part)
        found = {worker.GRADIENT + x.name: gradients[x] for x in weights if x in gradients}
        return with_outputs(self, found)

    def _as_stored(self, var: Var, gradient: Expr) -> Expr:
        """A product that reads 16 bits does so in the backward pass too."""
        graph = self.graph
        if graph.op(var) not in {*kinds.CONVOLUTIONS, "matmul"}:
            return gradient
        source = graph.operands(var)[0]
        while graph.op(source) in ("pad", "permute_dims", "reshape"):
            source = graph.operands(source)[0]
        if not kinds.is_widening(graph, source):
            return gradient
        narrow = op.astype(gradient, dtype_of(kinds.stored(graph, source)))
        return self.helper(op.astype(narrow, "float32"), f"{var.name}#back")
