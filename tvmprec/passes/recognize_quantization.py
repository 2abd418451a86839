"""Brings each form of an already quantized model to one: float32 with `fake_quantize`.

`quantize` and `dequantize` come from the frontend with one constant scale, on 8-bit types. None
is left afterwards. Every rounding that the file asks for is kept. A product of a rounded tensor
has a `quantized_weight` with a scale for each channel, if its weights allow that.
"""

from collections.abc import Callable

import numpy as np
from tvm import ir, relax
from tvm.relax import op

from ..ir import kinds
from ..ir.graph import Expr, Graph, Var, array_of, constant, dtype_of, is_constant, substitute
from ..ir.grids import Grid, find_grids
from ..ir.passes import Pass, function_pass
from ..ir.provenance import Source, with_sources
from ..ir.rewriting import Rewriter
from ..ir.weights import channel_axis, is_weight, quantized_weight, weight_values
from ..precision.weights import recover_steps
from .integer_products import IntegerProducts

BYTES = ("int8", "uint8")
# Rounding gives the same result before these as after, and before them it joins an epilogue.
_COMMUTING = kinds.MAX_POOLS | {"concat", "permute_dims", "reshape"}
_ON_STEPS = kinds.SELECTIONS | {"maximum", "minimum", "pad", "tile"}


def RecognizeQuantization() -> Pass:
    return function_pass("RecognizeQuantization", _recognize)


def _recognize(graph: Graph) -> relax.Function:
    if not any(dtype_of(x) in BYTES for var in graph.values for x in (var, *graph.operands(var))):
        return graph.func
    absorbed: dict[str, str] = {}
    stages: list[Callable[[Graph], Rewriter]] = [IntegerProducts, _ToFloat, _Hoister, _WeightFinder]
    for stage in stages:
        rewriter = stage(graph)
        graph = Graph(rewriter.run())
        moved = {old.name: getattr(new, "name", "") for old, new in rewriter.replaced.items()}
        absorbed = {name: moved.get(host, host) for name, host in absorbed.items()}
        absorbed |= {
            name: host
            for name, host in moved.items()
            if name != host and rewriter.graph.origin(name).op in ("Cast", "DequantizeLinear")
        }
    sources = {
        name: graph.sources.get(name, Source())._replace(absorbed_by=host)
        for name, host in absorbed.items()
    }
    return with_sources(graph.func, graph.sources | sources)


class _ToFloat(Rewriter):
    """Gives each 8-bit tensor a float32 twin. What nothing reads is dropped."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._twins: dict[Expr, tuple[Expr, Grid]] = {}
        self._rounded: dict[tuple[Expr, Grid], Expr] = {}

    def rewrite(self, var: Var) -> Expr:
        graph = self.graph
        if graph.op(var) == "dequantize":
            return self._dequantized(graph.operands(var)[0], Grid.of(graph, var))
        if graph.op(var) == "quantize":
            return self._quantized(var)
        if graph.op(var) in _ON_STEPS and dtype_of(var) in BYTES:
            self._select(var)
        return super().rewrite(var)

    def _quantized(self, var: Var) -> Expr:
        """The integers themselves are computed to the letter, for whatever reads them."""
        source, scale, zero_point = self.graph.operands(var)
        x, grid, limits = self.new(source), Grid.of(self.graph, var), np.iinfo(dtype_of(var))
        if (x, grid) not in self._rounded:
            self._rounded[x, grid] = self.helper(grid.fake_quantize(x), var.name)
        self._twins[var] = self._rounded[x, grid], grid
        steps = op.add(op.round(op.divide(x, scale)), _number(array_of(zero_point)))
        bounded = op.minimum(op.maximum(steps, _number(limits.min)), _number(limits.max))
        return op.astype(bounded, dtype_of(var))

    def _dequantized(self, stored: Expr, grid: Grid) -> Expr:
        if is_constant(stored):
            return constant(grid.values(array_of(stored)))
        if stored in self._twins:
            twin, own = self._twins[stored]
            if own == grid:
                return twin
            steps = op.round(op.divide(twin, _number(own.scale)))
            shift = own.zero_point - grid.zero_point
        else:
            steps = op.astype(self.new(stored), "float32")
            shift = (128 if dtype_of(stored) == "int8" else 0) - grid.zero_point
        return grid.fake_quantize(op.multiply(op.add(steps, _number(shift)), _number(grid.scale)))

    def _select(self, var: Var) -> None:
        graph, call = self.graph, self.graph.values[var]
        data = graph.operands(var)[:1] if graph.op(var) == "take" else graph.operands(var)
        twins = [self._twins.get(x) for x in data if not is_constant(x)]
        grids = {twin and twin[1] for twin in twins}
        if len(grids) != 1 or (grid := grids.pop()) is None:
            return
        if graph.op(var) == "pad":
            fill = grid.values(np.array(call.attrs.pad_value, dtype_of(var))).item()
            widths = list(map(int, call.attrs.pad_width))
            twin = op.nn.pad(self._twins[data[0]][0], widths, call.attrs.pad_mode, fill)
        else:
            twin = substitute(
                call, lambda x: self._dequantized(x, grid) if x in data else self.new(x)
            )
        self._twins[var] = self.helper(twin, var.name), grid


class _Hoister(Rewriter):
    """Drops a rounding that changes nothing, and moves others up to the kernel that computes."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._grids = find_grids(graph)
        self._early: dict[Expr, Grid] = {}  # The operands of these are rounded in their stead.
        for var in reversed(graph.values):
            if (
                grid := self._grids[var]
                if graph.op(var) == "fake_quantize"
                else self._early.get(var)
            ):
                for x in graph.operands(var):
                    moves = graph.op(x) in _COMMUTING and graph.sole_user(x) is not None
                    if moves and self._grids.get(x) != grid:
                        self._early[x] = grid

    def rewrite(self, var: Var) -> Expr:
        graph = self.graph
        if graph.op(var) == "fake_quantize" and self._lies_on(
            graph.operands(var)[0], self._grids[var]
        ):
            return self.new(graph.operands(var)[0])
        if var in self._early:
            return substitute(graph.values[var], lambda x: self._rounded(x, var))
        return super().rewrite(var)

    def _lies_on(self, old: Expr, grid: Grid) -> bool:
        return old in self._early or self._grids.get(old) == grid

    def _rounded(self, old: Expr, user: Var) -> Expr:
        if self._lies_on(old, self._early[user]):
            return self.new(old)
        serves = old if old in self.graph.values else user
        return self.helper(self._early[user].fake_quantize(self.new(old)), serves.name)


class _WeightFinder(Rewriter):
    """Some files hold rounded weights as floats, or compute them in several steps."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._grids = find_grids(graph)

    def rewrite(self, var: Var) -> Expr:
        graph, call = self.graph, super().rewrite(var)
        if not kinds.has_weights(graph, var):
            return call
        (source, weights), axis = graph.operands(var), channel_axis(graph, var)
        if graph.viewed(source) not in self._grids or not is_weight(graph, weights):
            return call
        given = quantized_weight(graph, weights)
        if given and given.channel_scales(axis) is not None:
            return call
        if (found := recover_steps(weight_values(graph, weights), axis)) is None:
            return call
        return ir.Call(call.op, [call.args[0], self.weights(found.call(), var.name)], call.attrs)


def _number(value: object) -> Expr:
    return constant(value, "float32")
