"""Softmax down the columns of a stack of matrices, as over a detector's bins or a map's classes."""

import math

from tvm import tirx

from ...ir.extents import Size
from .. import elementwise
from ..builder import Builder, index, splat, unravel
from ..kernel import Kernel, ceil_div
from .instructions import VectorUnit

_TASK_ELEMENTS = 8192


def column_softmax(matrices: Size, rows: int, columns: Size, unit: VectorUnit) -> Kernel:
    """A strip stays in L1 through its passes. The last is moved back to end with the matrix."""
    builder, width = Builder(), 2 * unit.lanes
    source, output = builder.argument("float32"), builder.argument("float32")
    powers, strips = builder.local(rows * width), ceil_div(columns, width)
    per_task = ceil_div(_TASK_ELEMENTS, rows * width)
    stop = tirx.min(builder.end * per_task, index(matrices * strips))
    with builder.loop(builder.begin * per_task, stop) as number:
        matrix, strip = unravel(number, (matrices, strips))
        start = builder.let(matrix * rows * columns + tirx.min(strip * width, columns - width))
        largest, total = (
            builder.register(splat(tirx.const(x, "float32"), width)) for x in (-math.inf, 0)
        )
        count = builder.opaque(rows)
        with builder.loop(0, count) as row:
            builder.store(
                powers, row * width, x := builder.let(source.load(start + row * columns, width))
            )
            builder.assign(largest, tirx.Max(largest.load(0), x))
        with builder.loop(0, count) as row:
            shifted = elementwise.apply(
                "subtract", powers.load(row * width, width), largest.load(0)
            )
            builder.store(
                powers,
                row * width,
                x := builder.kept(elementwise.apply("exp_of_negative", shifted)),
            )
            builder.assign(total, total.load(0) + x)
        inverse = builder.kept(elementwise.apply("divide", 1, total.load(0)))
        with builder.loop(0, count) as row:
            builder.store(output, start + row * columns, powers.load(row * width, width) * inverse)
    return Kernel("columns", (builder.finish(ceil_div(matrices * strips, per_task)),))
