"""Lets a convolution store its result straight through the pixel shuffle that follows it.

A transposed convolution is such a pair too, with a crop. Elementwise work on the shuffled map, such
as adding an enlarged image, joins the convolution's epilogue.
"""

import math
import operator
from dataclasses import dataclass, replace

import numpy as np

from ..ir import kinds
from ..ir.extents import Shape, Size, is_fixed
from ..ir.graph import Expr, Graph, Var, array_of, is_constant, shape_of, tensor_of
from ..ir.rewriting import Rewriter
from ..ir.strides import Places
from ..ir.tensor import Tensor
from ..ir.variables import size_of
from ..schedules.epilogue import Epilogue, MapOperand, Result, Value
from ..schedules.stores import PixelShuffle
from .backend import Backend, Weighted
from .generic import lower_generic
from .launch import Argument, Launch, as_argument
from .steps import StepReader

# Many short runs would keep more lines of the cache open than a transposition does.
_SHORT_RUN, _MOST_SHORT_RUNS = 4, 32


@dataclass(frozen=True)
class _Path:
    """From a parameter to the map that the rest of its function works on, element by element."""

    param: Var
    moves: list[Var]  # with any widening among them
    crops: list[Var]

    @property
    def map(self) -> Var:
        return [self.param, *self.moves, *self.crops][-1]


def absorbing_convolution(alone: Launch, graph: Graph, backend: Backend) -> Launch:
    """`alone` runs the function by itself."""

    def absorb(position: int, writer: Launch) -> Launch | None:
        product = writer.work if writer.takes_pitch else None  # Else it joins its pixels.
        if not isinstance(product, Weighted) or product.groups > 1 or not product.window.size:
            return None
        path = _path_from(graph, alone.operands[position])
        if path is None or not _can_follow(product.epilogue, graph, path):
            return None
        both = _shuffled(product, graph, path, backend)
        return None if both is None else backend.weighted(both)

    return replace(alone, absorb=absorb) if backend.store_lanes else alone


def _can_follow(epilogue: Epilogue, graph: Graph, path: _Path) -> bool:
    """Where sizes vary, a shuffle and the work on its map are two functions, absorbed in turn."""
    if epilogue.shuffle is None:
        return any(graph.op(var) == "permute_dims" for var in path.moves)
    reads_map = any(isinstance(x, MapOperand) for step in epilogue.steps for x in step.arguments)
    return not (reads_map or epilogue.shuffle.cropped_axes)


def _path_from(graph: Graph, param: Var) -> _Path | None:
    last, moves, crops = param, list[Var](), list[Var]()
    while (user := graph.sole_user(last)) is not None and kinds.only_moves(graph, user):
        moves.append(last := user)
    while (user := graph.sole_user(last)) is not None and graph.op(user) == "strided_slice":
        crops.append(last := user)
    following = {last}
    for var in graph.values:
        if following.intersection(graph.operands(var)):
            if not _is_step(graph, var, shape_of(last)):
                return None
            following.add(var)
    return _Path(param, moves, crops)


def _is_step(graph: Graph, value: Expr, shape: Shape) -> bool:
    return value in graph.values and kinds.is_vectorized(graph, value) and shape_of(value) == shape


def _shuffled(product: Weighted, graph: Graph, path: _Path, backend: Backend) -> Weighted | None:
    source, result = product.epilogue.output, tensor_of(graph.outputs[0])
    if (found := _shuffle_of(graph, path, product.epilogue, backend.store_lanes)) is None:
        return None
    shuffle, order = found
    reader = _MapReader(graph, shuffle, backend)
    reader.steps, reader.types = list(product.epilogue.steps), list(product.epilogue.operands)
    for tensor, operand in zip(product.epilogue.operands, product.epilogue_operands, strict=True):
        if tensor.shape[-1:] not in ((), (1,)):
            if not isinstance(operand, np.ndarray):
                return None
            operand = operand[..., order]
        reader.operands.append(operand)
    reader.follow(path)
    reader.value(graph.outputs[0])
    epilogue = replace(
        product.epilogue,
        output=Tensor(source.shape, result.dtype),
        operands=tuple(reader.types),
        steps=tuple(reader.steps),
        shuffle=shuffle,
    )
    weights = product.weights[order]
    return replace(
        product, weights=weights, epilogue=epilogue, epilogue_operands=tuple(reader.operands)
    )


def _shuffle_of(
    graph: Graph, path: _Path, epilogue: Epilogue, lanes: int
) -> tuple[PixelShuffle, np.ndarray] | None:
    """With the filter behind each element of a block. None unless the pixels keep their order."""
    pixels, filters = math.prod(epilogue.output.shape[:-1]), epilogue.output.shape[-1]
    earlier = epilogue.shuffle
    start = _spaced(earlier.grid, earlier.block) if earlier else _spaced((pixels, 1), (1, filters))
    places = start.reshaped(shape_of(path.param))
    for var in path.moves:
        places = (
            places.after(graph, var) if places and not kinds.is_widening(graph, var) else places
        )
    starts = _starts(graph, path)
    if places is None or starts is None:
        return None
    outer, block, order = [], [], np.zeros(1, "int64")
    for runs in places.axes:
        inner = tuple(run for run in runs if is_fixed(run[1]) and run[1] < filters)
        outer.append(runs[: len(runs) - len(inner)])
        block.append(math.prod(extent for extent, _ in inner))
        for extent, stride in inner:
            order = (order[:, None] + np.arange(extent) * stride).ravel()
    grid: Shape = tuple(math.prod(extent for extent, _ in runs) for runs in outer)
    if tuple(outer) != Places.dense((*grid, 2 * filters)).axes[:-1]:
        return None
    shape = shape_of(path.map)
    dropped: Size = grid[-1] * block[-1] - shape[-1]
    lanes = math.gcd(lanes, block[-1], starts[-1], dropped if is_fixed(dropped) else 1)
    if lanes < _SHORT_RUN and filters > _MOST_SHORT_RUNS * lanes:
        return None
    return PixelShuffle(grid, tuple(block), starts, shape, lanes), order


def _spaced(grid: Shape, block: Shape) -> Places:
    """With a gap after each pixel, so that no run of pixels joins one of filters."""
    cells = Places.dense((*grid, 2 * math.prod(block))).axes
    return Places(0, tuple(map(operator.add, cells, Places.dense(block).axes)))


def _starts(graph: Graph, path: _Path) -> tuple[int, ...] | None:
    """Of the crop along each axis, if it is a plain one."""
    starts = [0] * len(shape_of(path.map))
    for crop in path.crops:
        parts = graph.values[crop].args[1:]
        axes, firsts, _, *steps = (list(map(size_of, x.fields)) for x in parts)
        if not is_fixed(*firsts) or min(firsts) < 0 or any(n != 1 for x in steps for n in x):
            return None
        for axis, first in zip(axes, firsts, strict=True):
            starts[axis] += first
    return tuple(starts)


class _MapReader(StepReader):
    """What is no step on the whole map becomes an operand, with its own kernel if need be."""

    def __init__(self, graph: Graph, shuffle: PixelShuffle, backend: Backend) -> None:
        super().__init__(graph)
        self._shuffle, self._backend = shuffle, backend
        self._positions: dict[Expr, int] = {}

    def follow(self, path: _Path) -> None:
        """The latest result is the parameter's value. The store does the moving."""
        latest: Value = Result(len(self.steps))
        self.values[path.param] = latest
        for var in path.moves:
            is_widening = kinds.is_widening(self.graph, var)
            latest = self.values[var] = self.evaluate(var) if is_widening else latest
        self.values[path.map] = latest

    def value(self, value: Expr) -> Value:
        if value not in self.values and not _is_step(self.graph, value, self._shuffle.shape):
            self.values[value] = self._read(value)
        return super().value(value)

    def _read(self, value: Expr) -> Value:
        graph, shuffle, shape = self.graph, self._shuffle, shape_of(value)
        wide = [axis - len(shape) for axis, n in enumerate(shape) if n != 1]
        is_by_filter = all(shuffle.grid[a] == 1 and shape[a] == shuffle.block[a] for a in wide)
        if is_constant(value) and is_by_filter:
            return self.constant(np.broadcast_to(array_of(value), shuffle.block).ravel())
        if (
            kinds.takes_inside(graph, value) and shape == shuffle.shape
        ):  # as a Resize takes its rows
            source, indices = graph.operands(value)
            axis = graph.values[value].attrs.axis % len(shape)
            if axis < len(shape) - 1:
                return MapOperand(self._position(source), (axis, self._position(indices)))
        return MapOperand(self._position(value))

    def _position(self, value: Expr) -> int:
        if value not in self._positions:
            operand: Argument = as_argument(value)
            if value in self.graph.values:
                operand = lower_generic(Graph(Rewriter(self.graph).run(value)), self._backend)
            self._positions[value] = self._operand(operand, tensor_of(value)).position
        return self._positions[value]
