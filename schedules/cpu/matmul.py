"""The fp32 product of two tensors that are both known only at run time.

A constant right-hand side is packed ahead of time and goes through `convolution` instead.
"""

import math
from dataclasses import replace

from ...ir.extents import is_fixed, most, typical
from ..builder import Builder, ravel_broadcast, unravel
from ..epilogue import EpilogueWriter
from ..kernel import Kernel
from ..specs import BatchedMatmul
from .accumulators import Accumulators, Weights
from .cost import choose_knobs
from .instructions import VectorUnit
from .tiling import Knobs, Product, TileGrid


def batched_matmul(spec: BatchedMatmul, unit: VectorUnit) -> Kernel:
    *batch_shape, rows, columns = spec.epilogue.output.shape
    dot, length = unit.dots["float32"], spec.left.shape[-1]
    product = Product(rows, columns, length, batches=math.prod(batch_shape))
    knobs = choose_knobs(product, dot, unit, row_bytes=4 * length)
    knobs = knobs if is_fixed(rows, columns) else _for_any_size(product, unit)
    builder, grid = Builder(), TileGrid(product, knobs, unit)
    left, right = builder.argument("float32"), builder.argument("float32")
    writer = EpilogueWriter(builder, spec.epilogue)
    for tile in grid.visit(builder):
        batch = unravel(tile.batch, batch_shape)
        first_row = tile.row + (ravel_broadcast(batch, spec.left.shape[:-2]) - tile.batch) * rows
        lines = [left.after((first_row + offset) * length) for offset in range(tile.rows)]
        start = ravel_broadcast(batch, spec.right.shape[:-2]) * (length * columns) + tile.column
        sums = Accumulators(builder, tile.rows, tile.columns, dot, unit.lanes)
        sums.add(
            lines,
            Weights(right, builder.let(start), columns, unit.lanes),
            length,
            knobs.unroll,
        )
        for offset, row in enumerate(sums.rows()):
            writer.write(tile.row + offset, tile.column, row, tile.count)
    label = f"batched matmul {knobs.rows}x{knobs.vectors * unit.lanes} {dot.name}"
    return Kernel(label, (builder.finish(grid.tasks),), multiplies="float32")


def _for_any_size(product: Product, unit: VectorUnit) -> Knobs:
    """A tile that was fitted to a few rows or columns would hold larger products back."""
    rows, columns = (min(most(n), max(typical(n), 64)) for n in (product.rows, product.columns))
    larger = replace(product, rows=rows, columns=columns)
    return choose_knobs(larger, unit.dots["float32"], unit, 4 * product.reduction)
