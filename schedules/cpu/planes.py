"""Interleaves an image's few planes into pixels, converting and padding as it goes."""

from tvm import tirx

from ...ir.extents import Size
from ...ir.tensor import stored_as
from ..builder import Builder, index, interleave, splat, unravel, within
from ..epilogue import EpilogueWriter
from ..kernel import Kernel
from ..specs import Planes
from .instructions import VectorUnit


def interleave_planes(spec: Planes, unit: VectorUnit) -> Kernel:
    builder, (images, channels, height, width) = Builder(), spec.source.shape
    source, writer = builder.argument(spec.source.dtype), EpilogueWriter(builder, spec.epilogue)
    _, rows, columns, _ = spec.epilogue.output.shape
    fill = builder.scalar(spec.fill, stored_as(spec.epilogue.output.dtype))
    output, (top, left) = writer.stores[0].memory, spec.before
    with builder.loop(builder.begin, builder.end) as task:
        image, row = unravel(task, (images, rows))
        y, start = builder.let(row - top), builder.let(task * (columns * channels))

        def pad(first: Size, stop: Size) -> None:
            for at, lanes in builder.pieces((stop - first) * channels, unit.lanes):
                builder.store(output, start + first * channels + at, splat(fill, lanes))

        with builder.when(tirx.Not(within(y, height))):
            pad(0, columns)
        with builder.when(within(y, height)):
            pad(0, left)
            for x, lanes in builder.pieces(width, 16):
                starts = [
                    ((image * channels + plane) * height + y) * width for plane in range(channels)
                ]
                planes = [writer.finished(index(0), 0, source.load(at + x, lanes)) for at in starts]
                builder.store(output, start + (left + x) * channels, interleave(planes))
            pad(left + width, columns)
    return Kernel("interleave", (builder.finish(images * rows),))
