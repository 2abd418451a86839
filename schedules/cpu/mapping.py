"""An epilogue on its own, over a flat tensor."""

from tvm import tirx

from ...ir.extents import maximum
from ...ir.tensor import Tensor
from ..builder import Builder, index
from ..epilogue import Epilogue, EpilogueWriter
from ..kernel import Kernel, ceil_div
from .instructions import VectorUnit

_TASK_VECTORS = 256


def mapping(source: Tensor, epilogue: Epilogue, unit: VectorUnit) -> Kernel:
    builder, width = Builder(), 2 * unit.lanes
    memory = builder.argument(source.dtype)
    writer = EpilogueWriter(builder, epilogue)
    vectors, rest = divmod(source.size, width)
    tasks = maximum(1, ceil_div(vectors, _TASK_VECTORS))
    stop = tirx.min(builder.end * _TASK_VECTORS, vectors)
    with builder.loop(builder.begin * _TASK_VECTORS, stop) as at:
        writer.write(index(0), at * width, memory.load(at * width, width))
    if rest:
        with builder.when(builder.end >= tasks):
            for at, lanes in builder.pieces(rest, width):
                writer.write(
                    index(0), at + vectors * width, memory.load(at + vectors * width, lanes)
                )
    return Kernel("widen", (builder.finish(tasks),))
