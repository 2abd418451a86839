"""A loop that shows how fast one instruction can go on the machine that runs the library."""

from ...ir.tensor import stored_as
from ..builder import Builder, index
from ..kernel import Stage
from .accumulators import Accumulators, Weights
from .cost import choose_knobs
from .instructions import Dot, VectorUnit
from .tiling import Product

_STEPS, _REPEATS, _TASKS = 32, 64, 1024


def peak(dot: Dot, unit: VectorUnit) -> tuple[Stage, int]:
    """The best tile on operands in L1, and how many operations the stage does."""
    length = _STEPS * dot.depth
    knobs = choose_knobs(Product(840, 840 * unit.lanes, length), dot, unit, row_bytes=1)
    builder, width = Builder(), knobs.vectors * unit.lanes
    operands = [(knobs.rows * length, dot.activation), (width * length, dot.weight)]
    source, weights = memories = [builder.local(*operand) for operand in operands]
    results = builder.local(knobs.rows * width, dot.accumulator)
    for memory, (count, dtype) in zip(memories, operands, strict=True):
        with builder.loop(0, count) as at:  # LLVM cannot know that this is 0.
            builder.store(memory, at, (builder.begin >> index(40)).astype(stored_as(dtype)))
    rows = [source.after(row * length) for row in range(knobs.rows)]
    sums = Accumulators(builder, knobs.rows, width, dot, unit.lanes, weights)
    packed = Weights(weights, index(0), width * dot.depth, unit.lanes * dot.depth)
    with builder.loop(builder.begin * _REPEATS, builder.end * _REPEATS) as repeat:
        builder.store(
            source, (repeat >> index(50)), source.load(1)
        )  # Keeps the loop from being hoisted.
        sums.add(rows, packed, length, knobs.unroll)
    for at, row in enumerate(sums.rows()):
        builder.store(results, at * width, row)
    return builder.finish(_TASKS), 2 * knobs.rows * width * length * _REPEATS * _TASKS
