"""Lets a convolution store its result straight through the pixel shuffle that follows it.

A transposed convolution is such a pair too, with a crop. Elementwise work on the shuffled map joins
the convolution's epilogue.
"""

import math
import operator
from dataclasses import replace

import numpy as np

from ..ir import kinds
from ..ir.extents import Shape, Size, exact_quotient, is_fixed
from ..ir.graph import Graph, Var, array_of, is_constant, shape_of, tensor_of
from ..ir.strides import Places
from ..ir.tensor import Tensor
from ..ir.variables import size_of
from ..schedules.epilogue import Result
from ..schedules.stores import PixelShuffle
from .backend import Backend, Weighted
from .launch import Launch
from .steps import StepReader

_FEWEST_LANES = 4


def absorbing_convolution(alone: Launch, graph: Graph, backend: Backend) -> Launch:
    """`alone` runs the function by itself."""
    moves = any(graph.op(var) in ("permute_dims", "strided_slice") for var in graph.values)
    if not moves or len(graph.params) != 1 or not backend.store_lanes:
        return alone

    def absorb(writer: Launch) -> Launch | None:
        product = writer.work
        if not isinstance(product, Weighted) or product.groups > 1 or product.epilogue.shuffle:
            return None
        both = _shuffled(product, graph, backend.store_lanes)
        return None if both is None else replace(backend.weighted(both), results=alone.results)

    first = alone.operands[0] if alone.operands else None
    return replace(alone, absorb=absorb) if first is graph.params[0] else alone


def _shuffled(product: Weighted, graph: Graph, lanes: int) -> Weighted | None:
    source, result = product.epilogue.output, tensor_of(graph.outputs[0])
    traced = _traced(graph)
    if traced is None or not product.window.size:
        return None
    moved, whole, starts = traced
    if result.shape == whole and len(whole) == 2 * len(source.shape) - 2:
        # The reshape that ends a shuffle is a view, which lies outside the function.
        whole = (whole[0], *map(operator.mul, whole[1:-1:2], whole[2:-1:2]), whole[-1])
        result, starts = Tensor(whole, result.dtype), (0,) * len(whole[2:])
    if len(result.shape) != len(source.shape):
        return None
    blocks: list[Size] = list(map(exact_quotient, whole[1:-1], source.shape[1:-1]))
    if None in blocks or not is_fixed(*blocks, *starts, whole[-1]) or whole[0] != source.shape[0]:
        return None
    order = _filter_order(moved, source.shape, blocks, whole[-1])
    lanes = math.gcd(whole[-1], lanes)
    if order is None or lanes < _FEWEST_LANES:
        return None
    reader = StepReader(graph)
    reader.steps = list(product.epilogue.steps)
    for tensor, operand in zip(product.epilogue.operands, product.epilogue_operands, strict=True):
        if tensor.shape[-1:] not in ((), (1,)):
            if not isinstance(operand, np.ndarray):
                return None
            operand = operand[..., order]
        reader.types.append(tensor)
        reader.operands.append(operand)
    reader.values[graph.params[0]] = Result(len(reader.steps))
    for var in graph.values:
        if not kinds.is_vectorized(graph, var):
            reader.values[var] = reader.value(graph.operands(var)[0])
            continue
        for x in filter(is_constant, graph.operands(var)):
            if array_of(x).size > 1 and x not in reader.values:
                reader.values[x] = reader.constant(np.tile(array_of(x).ravel(), math.prod(blocks)))
        reader.value(var)
    epilogue = replace(
        product.epilogue,
        output=Tensor(source.shape, result.dtype),
        operands=tuple(reader.types),
        steps=tuple(reader.steps),
        shuffle=PixelShuffle(tuple(blocks), starts, result.shape, lanes),
    )
    weights = product.weights[order]
    return replace(
        product, weights=weights, epilogue=epilogue, epilogue_operands=tuple(reader.operands)
    )


def _traced(graph: Graph) -> tuple[Places, Shape, tuple[int, ...]] | None:
    """The places and the shape of the map before any crop, and where the crop starts.

    The function must rearrange, then at most crop, then work on each element and its channel.
    """
    previous, rest = graph.params[0], list(graph.values)
    places: Places | None = Places.dense(shape_of(previous))
    while rest and places and kinds.only_moves(graph, rest[0]):
        if graph.operands(rest[0])[0] != previous:
            return None
        places = places if kinds.is_widening(graph, rest[0]) else places.after(graph, rest[0])
        previous = rest.pop(0)
    whole = shape_of(previous)
    starts: tuple[int, ...] | None = (0,) * len(whole[2:])
    if rest and graph.op(rest[0]) == "strided_slice" and graph.operands(rest[0]) == [previous]:
        starts, previous = _crop(graph, rest[0]), rest.pop(0)
    known = {previous, *rest}
    for var in rest:
        if not kinds.is_vectorized(graph, var) or shape_of(var) != shape_of(previous):
            return None
        for x in graph.operands(var):
            by_channel = is_constant(x) and tensor_of(x).size == math.prod(shape_of(x)[-1:])
            if x not in known and not by_channel:
                return None
    return None if places is None or starts is None else (places, whole, starts)


def _crop(graph: Graph, var: Var) -> tuple[int, ...] | None:
    """Its start along each spatial axis, if it is a plain one of only those."""
    axes, firsts, _, *steps = (list(map(size_of, x.fields)) for x in graph.values[var].args[1:])
    spatial = range(1, len(shape_of(var)) - 1)
    if not set(axes) <= set(spatial) or not is_fixed(*firsts) or min(firsts) < 0:
        return None
    starts = dict(zip(axes, firsts, strict=True))
    is_plain = all(step == 1 for each in steps for step in each)
    return tuple(starts.get(axis, 0) for axis in spatial) if is_plain else None


def _filter_order(
    moved: Places, source: Shape, blocks: list[int], channels: int
) -> np.ndarray | None:
    """The filter behind each channel of each pixel of a block, if each pixel becomes a block."""
    split = [source[0], *(n for pair in zip(source[1:], blocks, strict=False) for n in pair)]
    places = moved.reshaped((*split, channels))
    if places is None or math.prod(blocks) * channels != source[-1]:
        return None
    if (places.axes[0], *places.axes[1:-1:2]) != Places.dense(source).axes[:-1]:
        return None
    order = np.zeros(1, "int64")
    for runs in (*places.axes[2:-1:2], places.axes[-1]):
        for extent, stride in runs:
            order = (order[:, None] + np.arange(extent) * stride).ravel()
    return order
