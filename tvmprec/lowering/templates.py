"""Describes a fused function to the template that runs it."""

import math
from dataclasses import replace

import numpy as np
from tvm import ir, relax

from ..passes import kinds
from ..passes.attention import find_attention
from ..passes.graph import Expr, Graph, Var, array_of, dtype_of, shape_of, tensor_of
from ..schedules.cpu import copying, winograd
from ..schedules.cpu.channelwise import Channelwise, channelwise
from ..schedules.cpu.convolution import (
    Convolution,
    convolution,
    pack_weights,
    padding_row,
    widens_its_rows,
    without_saturation,
)
from ..schedules.cpu.instructions import VectorUnit
from ..schedules.cpu.mapping import mapping
from ..schedules.cpu.matmul import BatchedMatmul, batched_matmul
from ..schedules.epilogue import Epilogue, Result, Step
from ..schedules.kernel import Tensor
from ..schedules.window import Window
from .epilogues import EpilogueReader
from .generic import lower_generic
from .launch import Launch, Operand, as_operand, launch
from .planes import lower_planes
from .rows import lower_attention, lower_rows
from .steps import NARROWINGS, operation_of


def lower(func: relax.Function, unit: VectorUnit) -> Launch:
    graph = Graph(func)
    anchor = next((var for var in graph.values if kinds.is_anchor(graph, var)), None)
    if anchor is None:
        reductions = [var for var in graph.values if kinds.is_row_reduction(graph, var)]
        if reductions:
            return lower_rows(graph, reductions[0], unit)
        return lower_planes(graph, unit) or lower_generic(graph, unit)
    if kinds.is_branch(graph, anchor):
        return lower_generic(graph, unit)
    if found := find_attention(graph, anchor, lambda *_: True):
        return lower_attention(graph, found, unit)
    if kinds.has_weights(graph, anchor):
        return _weighted(graph, anchor, unit)
    rules = {"concat": _concat, "matmul": _batched_matmul, "take": _gather}
    return rules.get(graph.op(anchor), _pool)(graph, anchor, unit)


def copy_of(source: Var, unit: VectorUnit) -> Launch:
    tensor = tensor_of(source)
    return launch(copying.concatenate, (1, (tensor.nbytes,), unit), [source], tensor)


def _in_float32(graph: Graph, value: Expr, unit: VectorUnit) -> Operand:
    """Widening once, ahead of a product, is cheaper than doing so for each of its tiles."""
    if not kinds.is_widening(graph, value):
        return as_operand(value)
    operation, (source,), numbers = operation_of(graph, value)
    size = tensor_of(source).size
    epilogue = Epilogue(Tensor((size,), "float32"), steps=(Step(operation, (Result(0), *numbers)),))
    return launch(
        mapping, (Tensor((size,), dtype_of(source)), epilogue, unit), [source], tensor_of(value)
    )


def _quantization(graph: Graph, value: Expr) -> tuple[float, int]:
    """The scale and zero point of what is stored for a value."""
    if graph.op(value) != "dequantize":
        return 1.0, 0
    scale, zero_point = operation_of(graph, value)[2]
    return scale, int(zero_point)


def _window(call: ir.Call, size: tuple[int, ...]) -> Window:
    parts = (call.attrs.strides, call.attrs.dilation, call.attrs.padding[: len(size)])
    return Window(size, *(tuple(map(int, part)) for part in parts))


def _weighted(graph: Graph, anchor: Var, unit: VectorUnit) -> Launch:
    call, (value, wide_weights) = graph.values[anchor], graph.operands(anchor)
    source, weights = kinds.stored(graph, value), array_of(kinds.stored(graph, wide_weights))
    if graph.op(anchor) == "matmul":
        weights, window, groups = weights.T, Window(), 1
    else:
        window, groups = _window(call, weights.shape[1:-1]), int(call.attrs.groups)
    scale, zero_point = _quantization(graph, value)
    is_int8, reader = dtype_of(source) == "uint8", EpilogueReader(graph)
    scales = array_of(graph.operands(wide_weights)[1]) * np.float32(scale) if is_int8 else 1
    result, operations = tensor_of(graph.outputs[0]), 2 * tensor_of(anchor).size * weights[0].size

    if groups == len(weights) == shape_of(source)[-1] > 1:
        taps = np.ascontiguousarray(np.moveaxis(weights[..., 0], 0, -1), "float32") * scales
        depthwise = Channelwise(
            "depthwise",
            tensor_of(source),
            window,
            result.shape[:-1],
            reader.read(anchor),
            zero_point,
        )
        return launch(
            channelwise,
            (depthwise, unit),
            [source, taps, *reader.operands],
            result,
            operations=operations,
        )

    if is_int8:
        if zero_point:
            sums = weights.reshape(len(weights), -1).sum(1, dtype="int32")
            reader.then("subtract", sums * np.int32(zero_point))
        reader.then("widen")
    dot = unit.dots[dtype_of(source)]
    spec = Convolution(
        Tensor(shape_of(source), dot.activation), dot, window, groups, reader.read(anchor, scales)
    )
    spec = without_saturation(weights, spec)
    rest = [padding_row(spec, zero_point), *reader.operands]
    if winograd.is_faster(spec, unit):
        operands = [source, winograd.pack_taps(weights, unit), *rest]
        return launch(winograd.winograd, (spec, unit), operands, result, operations=operations)
    read: Operand = source
    if widens_its_rows(spec, unit):
        spec = replace(spec, source=tensor_of(source))
    elif dot.activation != dtype_of(source):
        read = _in_float32(graph, value, unit)
    operands = [read, pack_weights(weights, spec, unit), *rest]
    return launch(convolution, (spec, unit), operands, result, operations=operations)


def _pool(graph: Graph, anchor: Var, unit: VectorUnit) -> Launch:
    call, (value,) = graph.values[anchor], graph.operands(anchor)
    source, reader = kinds.stored(graph, value), EpilogueReader(graph)
    window = _window(call, tuple(map(int, call.attrs.pool_size)))
    scale, zero_point = _quantization(graph, value)
    is_max = graph.op(anchor) in kinds.MAX_POOLS
    if is_max and graph.op(value) == "dequantize":
        reader.then("dequantize", scale, float(zero_point))
    elif dtype_of(anchor) in NARROWINGS:
        reader.then(NARROWINGS[dtype_of(anchor)])
    epilogue = reader.read(anchor, 1.0 if is_max else scale / window.taps)
    pixels = epilogue.output.shape[:-1]
    spec = Channelwise(
        "max" if is_max else "sum", tensor_of(source), window, pixels, epilogue, zero_point
    )
    return launch(channelwise, (spec, unit), [source, *reader.operands], epilogue.output)


def _batched_matmul(graph: Graph, anchor: Var, unit: VectorUnit) -> Launch:
    sides, reader = graph.operands(anchor), EpilogueReader(graph)
    spec = BatchedMatmul(tensor_of(sides[0]), tensor_of(sides[1]), reader.read(anchor))
    operands = [*(_in_float32(graph, side, unit) for side in sides), *reader.operands]
    operations = 2 * spec.epilogue.output.size * spec.left.shape[-1]
    return launch(
        batched_matmul, (spec, unit), operands, spec.epilogue.output, operations=operations
    )


def _concat(graph: Graph, anchor: Var, unit: VectorUnit) -> Launch:
    parts, result = graph.operands(anchor), tensor_of(anchor)
    rows = math.prod(result.shape[: graph.values[anchor].attrs.axis])
    row_bytes = tuple(tensor_of(part).nbytes // rows for part in parts)
    return launch(
        copying.concatenate, (rows, row_bytes, unit), list(map(as_operand, parts)), result
    )


def _gather(graph: Graph, anchor: Var, unit: VectorUnit) -> Launch:
    (table, indices), axis = graph.operands(anchor), graph.values[anchor].attrs.axis
    shape = shape_of(table)
    row_bytes = Tensor(shape[axis + 1 :], dtype_of(table)).nbytes
    settings = (
        math.prod(shape[:axis]),
        shape[axis],
        row_bytes,
        tensor_of(indices).size,
        dtype_of(indices),
        unit,
    )
    return launch(copying.gather, settings, [as_operand(table), indices], tensor_of(anchor))
