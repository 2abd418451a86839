"""Moves channels to the last axis for convolutions and pools, and keeps them there if it can."""

from collections.abc import Sequence

from tvm import ir, relax

from ..ir import kinds, windows
from ..ir.extents import is_fixed, typical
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
    tensor_of,
    typed,
)
from ..ir.operators import is_recast, padded, recast, values_in
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from ..ir.weights import quantized_weight

FEWEST_CHANNELS = 8  # With fewer, elementwise work is faster along a row of pixels.


def ChannelsLast(*, any_weights: bool = False) -> Pass:
    """`any_weights` also converts the convolutions whose weights are known only at run time."""
    return function_pass("ChannelsLast", lambda graph: _Converter(graph, any_weights).run())


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    """Also where each axis goes when channels move last."""
    return [0, rank - 1, *range(1, rank - 1)]


def _permuted(value: Expr, shape: Sequence[int], axes: Sequence[int]) -> Expr:
    """`value`, seen with `shape`, transposed."""
    if is_constant(value):
        return constant(array_of(value).reshape(shape).transpose(axes))
    moved = [axis for axis in axes if shape[axis] != 1]
    result = tuple(shape[axis] for axis in axes)
    if moved == sorted(moved):
        return value if result == shape_of(value) else relax.op.reshape(value, result)
    full = value if tuple(shape) == shape_of(value) else relax.op.reshape(value, tuple(shape))
    return typed(relax.op.permute_dims(full, list(axes)), result, dtype_of(value))


def _typed_as_moved(value: Expr, old: Var) -> Expr:
    shape = shape_of(old)
    return typed(value, [shape[axis] for axis in _to_last(len(shape))], dtype_of(old))


class _Converter(Rewriter):
    """Gives each value in its old layout too. What nothing reads is dropped."""

    def __init__(self, graph: Graph, any_weights: bool) -> None:
        super().__init__(graph)
        self._any_weights = any_weights
        self._born_last: set[Expr] = set()
        self._last: dict[tuple[Expr, int], Expr] = {}

    def rewrite(self, var: Var) -> Expr:
        graph = self.graph
        if graph.op(var) == "permute_dims" and graph.operands(var)[0] in self._born_last:
            return self._composed(var)
        if self._moves_channels_first(var):
            self._born_last.add(var)
            self._last[var, var.ty.ndim] = self.new(graph.operands(var)[0])
            return super().rewrite(var)
        if self._is_shuffle(var):  # FoldTransposes merges it with the moves on both sides.
            self._born_last.add(var)
            self.replaced[var] = self.helper(super().rewrite(var), var.name)
            self._moved(var, var.ty.ndim)
            return super().rewrite(var)
        converted = self._converted(var)
        if converted is None:
            return super().rewrite(var)
        rank = len(shape_of(var))
        self._born_last.add(var)
        self._last[var, rank] = last = self.helper(_typed_as_moved(converted, var), var.name)
        if kinds.is_widening(graph, var):  # Stays next to its reader, and moves fewer bytes.
            return super().rewrite(var)
        return _permuted(last, shape_of(last), _to_first(rank))

    def _moves_channels_first(self, var: Var) -> bool:
        """As after the part of a block that the model itself has with its channels last."""
        if self.graph.op(var) != "permute_dims" or var.ty.ndim < 4:
            return False
        axes, channels = self.graph.values[var].attrs.axes or (), shape_of(var)[1]
        is_wide = is_fixed(channels) and channels >= FEWEST_CHANNELS
        return is_wide and list(map(int, axes)) == _to_first(var.ty.ndim)

    def _is_shuffle(self, var: Var) -> bool:
        """Of a map's channels, or between those and its pixels, that leaves it many channels."""
        graph, source, steps = self.graph, var, []
        while source not in self._born_last and kinds.only_moves(graph, source):
            steps += [] if kinds.is_widening(graph, source) else [graph.op(source)]
            source = graph.operands(source)[0]
        is_shuffle = graph.op(var) == "reshape" and steps == ["reshape", "permute_dims", "reshape"]
        if not is_shuffle or source not in self._born_last:
            return False
        old, new = shape_of(source), shape_of(var)
        is_map = len(old) == len(new) > 3 and old[0] == new[0] and is_fixed(new[1])
        return is_map and new[1] >= FEWEST_CHANNELS

    def _moved(self, old: Expr, rank: int) -> Expr:
        """An operand with its channels last, as broadcasting to `rank` axes sees it."""
        shape = shape_of(old)
        if not shape:
            return self.new(old)
        if (old, rank) not in self._last:
            if weight := quantized_weight(self.graph, old):
                moved = weight.transposed(tuple(_to_last(rank))).call()
            elif kinds.is_widening(self.graph, old) and len(shape) == rank:
                call = self.graph.values[old]
                operands = [self._moved(call.args[0], rank), *call.args[1:]]
                # Weights' scales stay on axis 0.
                moved = _typed_as_moved(ir.Call(call.op, operands, call.attrs), old)
            elif self._is_outer_product(old):
                moved = substitute(self.graph.values[old], lambda x: self._moved(x, rank))
            else:
                moved = _permuted(self.new(old), (1,) * (rank - len(shape)) + shape, _to_last(rank))
            self._last[old, rank] = self.helper(moved, getattr(old, "name", ""))
        return self._last[old, rank]

    def _is_outer_product(self, old: Expr) -> bool:
        """Its two small operands are cheaper to move than it is."""
        graph = self.graph
        return (
            graph.op(old) == "multiply"
            and graph.sole_user(old) is not None
            and all(
                1 < typical(tensor_of(x).size) < typical(tensor_of(old).size)
                for x in graph.operands(old)
            )
        )

    def _composed(self, var: Var) -> Expr:
        rank, axes = len(shape_of(var)), self.graph.values[var].attrs.axes
        source = self._last[self.graph.operands(var)[0], rank]
        order = [_to_first(rank)[int(axis)] for axis in axes or reversed(range(rank))]
        return _permuted(source, shape_of(source), order)

    def _converted(self, var: Var) -> Expr | None:
        graph, call, op = self.graph, self.graph.values[var], self.graph.op(var)
        operands = graph.operands(var)
        if op in kinds.CONVOLUTIONS | kinds.POOLS:
            has_template = self._any_weights or kinds.is_anchor(graph, var)
            if not has_template or not windows.channels_first(call):
                return None
            return windows.channels_last_call(call, [self._moved(x, var.ty.ndim) for x in operands])
        if not op or not any(x in self._born_last and x.ty.ndim == var.ty.ndim for x in operands):
            return None
        if op in kinds.CONTROL:
            return None
        rank = var.ty.ndim
        if op in kinds.ELEMENTWISE:
            return substitute(call, lambda operand: self._moved(operand, rank))
        place, source = _to_first(rank), self._moved(operands[0], rank)
        if op == "concat":
            return relax.op.concat([self._moved(x, rank) for x in operands], place[call.attrs.axis])
        if op == "take" and operands[1].ty.ndim == 1:
            return relax.op.take(
                source, self.new(operands[1]), place[call.attrs.axis], call.attrs.mode
            )
        if op == "softmax":
            return relax.op.nn.softmax(source, place[call.attrs.axis])
        if op in kinds.REDUCTIONS and call.attrs.axis is not None:
            return getattr(relax.op, op)(source, [place[int(a)] for a in call.attrs.axis], True)
        if op == "strided_slice":
            axes = [place[int(axis)] for axis in call.args[1].fields]
            return relax.op.strided_slice(
                source, axes, *call.args[2:], assume_inbound=call.attrs.assume_inbound
            )
        shape = [shape_of(var)[axis] for axis in _to_last(rank)]
        if op == "reshape" and is_recast(call):
            return recast(source, shape)
        if op == "padded":
            before = [values_in(call)[axis] for axis in _to_last(rank)]
            return padded(source, self.new(operands[1]), before, shape)
        if op == "pad":
            widths = [
                int(call.attrs.pad_width[2 * a + end]) for a in _to_last(rank) for end in (0, 1)
            ]
            return relax.op.nn.pad(source, widths, call.attrs.pad_mode, call.attrs.pad_value)
        return None
