"""A convolution and the depthwise one that reads it, in one kernel.

A task is a row of the output. The rows between the two are made as they are needed, into a ring in
the thread's own memory, so the widest tensors of a mobile network never leave its cache.
"""

import math
from dataclasses import replace

from tvm import tirx

from ...ir.tensor import Tensor
from ..builder import Builder, Expr, Memory, index, unravel
from ..kernel import PRECISION_OF, Kernel
from ..parameters import at_typical
from ..space import Space
from ..specs import Channelwise
from .channelwise import rows_for
from .channelwise_rows import WindowKnobs, is_unrolled
from .convolution import Convolution, ConvolutionTiles, product_of, row_bytes
from .cost import choose_knobs
from .instructions import VectorUnit
from .product_space import tile_choices
from .tiling import Cover, Knobs, Product, Tile

_VERSION = 1
# With fewer, the rows that two threads both make cost more than the cache saves.
_FEWEST_ROWS = 24


def pays(first: Convolution, second: Channelwise, unit: VectorUnit) -> bool:
    """Where the tensor between them would leave the cache, and the ring and the weights do not."""
    between = second.source
    if first.epilogue.output != between:
        return False
    first, second, between = at_typical((first, second, between))
    if len(between.shape) != 4 or first.groups > 1:
        return False
    weights = Tensor((between.shape[-1], product_of(first).reduction), first.dot.weight)
    kept = weights.nbytes + Tensor((_span(second), *between.shape[2:]), between.dtype).nbytes
    return (
        second.kind == "depthwise"
        and is_unrolled(second.window)
        and min(second.output_pixels[1], between.shape[2]) >= _FEWEST_ROWS
        and between.nbytes > unit.cache_bytes // 2
        and kept <= unit.cache_bytes // 2
    )


def chain_space(first: Convolution, second: Channelwise, unit: VectorUnit) -> Space:
    """The first's knobs. The second keeps those that it would have alone."""
    first, second = at_typical((first, second))
    product = _one_row(first)
    default = replace(
        choose_knobs(product, first.dot, unit, row_bytes(first)), chunk=1, prefetch=False
    )
    apart = replace(default, apart=True)

    def tiles() -> list[Knobs]:
        return [x for x in tile_choices(product, first.dot, unit) if not x.prefetch]

    before = f"conv {first.window} {first.source} {first.epilogue.summary()} by {first.dot.name}"
    return Space(
        f"{before} x{first.dot.steps}, depthwise {second.window} {second.epilogue.summary()}",
        PRECISION_OF[first.dot.weight],
        _VERSION,
        default,
        lambda: list(dict.fromkeys([default, apart, *tiles()])),
        lambda x: [
            *(product.rows, product.columns, product.reduction),
            *(x.rows, x.vectors, x.unroll, x.apart),
        ],
    )


def _span(spec: Channelwise) -> int:
    """How many rows of the source one row of the output reaches over."""
    return (spec.window.size[0] - 1) * spec.window.dilations[0] + 1


def _one_row(spec: Convolution) -> Product:
    return replace(product_of(spec), rows=spec.epilogue.output.shape[2])


def chain(
    second: Channelwise,
    window_knobs: WindowKnobs,
    first: Convolution,
    knobs: Knobs,
    unit: VectorUnit,
) -> Kernel:
    """Its operands are the first's, and then the second's without its source."""
    builder, span, (_, height, width, channels) = Builder(), _span(second), second.source.shape
    ring = builder.local(span * width * channels, second.source.dtype)

    def ring_row(row: Expr) -> Memory:
        return ring.after(builder.let(unravel(row, (1, span))[1] * (width * channels)))

    tiles = ConvolutionTiles(builder, first, knobs, unit, ring, knobs.chunk)
    rows, zero = rows_for(second)(builder, second, window_knobs, unit, ring_row), index(0)
    next_task = builder.carried()  # It would find the previous task's rows in the ring.
    with builder.loop(builder.begin, builder.end) as task:
        image, y = map(builder.let, unravel(task, second.output_pixels[:2]))
        top = builder.let(y * second.window.strides[0] - second.window.before[0])
        start, stop = (
            builder.let(image * height + tirx.min(tirx.max(at, zero), index(height)))
            for at in (top, top + span)
        )
        follows = tirx.all(tirx.EQ(next_task.load(0).astype("int64"), task), y > 0)
        known = image * height + top - second.window.strides[0] + span
        with builder.loop(
            builder.let(tirx.Select(follows, tirx.max(start, known), start)), stop
        ) as row:
            tiles.writer.stores[0].memory = ring_row(row).after(row * -(width * channels))
            for _, pixel, count in Cover(width, knobs.rows).each(builder):
                at, place = builder.let(row * width + pixel), (image, row - image * height, pixel)
                for column, columns in builder.pieces(channels, knobs.vectors * unit.lanes):
                    tiles.compute(Tile(zero, at, count, zero, column, columns, zero), place)
        builder.store(next_task, 0, (task + 1).astype("int32"))
        rows.compute(task, 0, channels // rows.width)
    label = f"conv {knobs.rows}x{knobs.vectors * unit.lanes} {first.dot.name} into {rows.label}"
    stage = builder.finish(math.prod(second.output_pixels[:2]))
    return Kernel(label, (stage,), multiplies=first.dot.weight)
