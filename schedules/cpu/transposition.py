"""Swaps a tensor's last two axes, in squares that are transposed in registers."""

import math

from tvm import tirx

from ...ir.extents import Size
from ..builder import Builder, Expr, index, interleave, lane_range, unravel
from ..epilogue import EpilogueWriter
from ..kernel import Kernel, ceil_div
from ..specs import Transposition
from .instructions import VectorUnit

_TASK_SQUARES = 4  # along each side


def transposed(builder: Builder, square: list[Expr]) -> list[Expr]:
    lanes, let = len(square), builder.let
    for _ in range(lanes.bit_length() - 1):
        pairs = [let(interleave([square[at], square[at + lanes // 2]])) for at in range(lanes // 2)]
        square = [let(lane_range(pair, at, at + lanes)) for pair in pairs for at in (0, lanes)]
    return square


def transposition(spec: Transposition, unit: VectorUnit) -> Kernel:
    """A square that would pass an end is moved back, and writes some results a second time."""
    builder, lanes, (*batch, rows, columns) = Builder(), unit.lanes, spec.source.shape
    source, writer = builder.argument(spec.source.dtype), EpilogueWriter(builder, spec.epilogue)
    side = _TASK_SQUARES * lanes
    grid = (math.prod(batch), ceil_div(rows, side), ceil_div(columns, side))
    with builder.loop(builder.begin, builder.end) as task:
        matrix, top, left = map(builder.let, unravel(task, grid))

        def count(part: Expr, extent: Size) -> Expr:
            return tirx.min(index(ceil_div(extent, lanes)) - part * _TASK_SQUARES, _TASK_SQUARES)

        with (
            builder.loop(0, count(left, columns)) as across,
            builder.loop(0, count(top, rows)) as down,
        ):
            row = builder.opaque(tirx.min(top * side + down * lanes, index(rows - lanes)))
            column = builder.opaque(tirx.min(left * side + across * lanes, index(columns - lanes)))
            start = builder.let((matrix * rows + row) * columns + column)
            square = [builder.let(source.load(start + at * columns, lanes)) for at in range(lanes)]
            for at, line in enumerate(transposed(builder, square)):
                writer.write(matrix * columns + column + at, row, line)
    return Kernel("transpose", (builder.finish(math.prod(grid)),))
