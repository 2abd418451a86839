"""Where Winograd's method applies, how its work is kept in the cache, and what it costs."""

from dataclasses import dataclass, replace

from ...ir.extents import Size, is_fixed, typical
from ...ir.tensor import Tensor
from ..kernel import ceil_div, round_up
from .convolution import Convolution
from .cost import choose_knobs, product_cycles
from .instructions import Dot, VectorUnit
from .tiling import Knobs, Product
from .winograd_arithmetic import arithmetic_for

OUT, IN = 4, 6  # The sides of a patch of the output and of the source.
POSITIONS = IN * IN
_MOST_PATCHES, _FEWEST_PATCHES, _FEWEST_TASKS = 64, 24, 8
# For one vector of channels, with the traffic that each causes.
_SOURCE_CYCLES, _WEIGHT_CYCLES, _OUTPUT_CYCLES = 200, 110, 150
_THREADS = 4  # that each transform the weights which they keep


@dataclass(frozen=True)
class Plan:
    is_one_stage: bool  # Each thread transforms the patches that it reads.
    streams: bool  # Many chunks pass through L2, so it prefetches the source, not the weights.
    keeps_weights: bool  # Each thread transforms all of the weights once.


def applies(spec: Convolution, unit: VectorUnit) -> bool:
    window, dot = spec.window, spec.dot
    is_plain = (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    if not is_plain or spec.groups > 1 or spec.rounds_rows or spec.channels % dot.depth:
        return False
    return dot.activation != "uint8" or ("int16" in unit.dots and not spec.has_large_sums)


def dot_of(spec: Convolution, unit: VectorUnit) -> Dot:
    return arithmetic_for(spec.dot, unit).dot


def patch_count(spec: Convolution) -> Size:
    images, height, width, _ = spec.epilogue.output.shape
    return images * ceil_div(height, OUT) * ceil_div(width, OUT)


def even_chunk(spec: Convolution, most: int) -> int:
    return ceil_div(patch_count(spec), ceil_div(patch_count(spec), most))


def largest_chunk(spec: Convolution, knobs: Knobs) -> int:
    """A chunk that holds all of the typical patches may grow with the image."""
    patches = patch_count(spec)
    grows = not is_fixed(patches) and knobs.chunk >= typical(patches)
    return max(knobs.chunk, _MOST_PATCHES) if grows else knobs.chunk


def plan_of(spec: Convolution, knobs: Knobs, unit: VectorUnit) -> Plan:
    is_large = typical(patch_count(spec)) >= _FEWEST_TASKS * knobs.chunk
    room, filters = unit.cache_bytes * 3 // 4, spec.epilogue.output.shape[-1]
    shape = POSITIONS, spec.channels, round_up(filters, knobs.vectors * unit.lanes)
    weights = Tensor(shape, dot_of(spec, unit).weight).nbytes
    patches = largest_chunk(spec, knobs) * _patch_bytes(spec, knobs, unit)
    # Transforming a chunk again is no slower than fetching it from another core, and far quicker
    # than from another chiplet. A large one is shared, or the threads' copies would fill L3.
    is_one_stage = patches <= 2 * unit.cache_bytes
    return Plan(is_one_stage, is_large and patches <= room, is_large and patches + weights <= room)


def _patch_bytes(spec: Convolution, knobs: Knobs, unit: VectorUnit) -> int:
    """Transformed, and as sums."""
    source = Tensor((spec.channels,), dot_of(spec, unit).activation).nbytes
    return POSITIONS * (source + 4 * knobs.vectors * unit.lanes)


def winograd_knobs(spec: Convolution, unit: VectorUnit) -> Knobs:
    tile = _for_product(spec, patch_count(spec), spec.epilogue.output.shape[-1], unit)
    if plan_of(spec, tile := replace(tile, chunk=tile.rows), unit).keeps_weights:
        return tile
    knobs = _for_chunk(spec, even_chunk(spec, _MOST_PATCHES), unit)
    cached = unit.cache_bytes * 3 // 4 // _patch_bytes(spec, knobs, unit)
    if _FEWEST_PATCHES <= cached < knobs.chunk:
        smaller = _for_chunk(spec, even_chunk(spec, cached // knobs.rows * knobs.rows), unit)
        return smaller if plan_of(spec, smaller, unit).streams else knobs
    return knobs


def _for_chunk(spec: Convolution, chunk: int, unit: VectorUnit) -> Knobs:
    filters = spec.epilogue.output.shape[-1]
    widest = max(2 * unit.lanes, filters * ceil_div(patch_count(spec), chunk) // _FEWEST_TASKS)
    # A block's weights are read six times, so they should stay in L2.
    cached = unit.cache_bytes * 2 // 3 // Tensor((9, spec.channels), spec.dot.weight).nbytes
    widest = min(widest, max(2, cached // unit.lanes) * unit.lanes)
    return _for_product(spec, chunk, min(filters, widest), unit)


def _for_product(spec: Convolution, chunk: int, filters: int, unit: VectorUnit) -> Knobs:
    """Blocks all have one width. Their weights come from L2, so they are narrow and tall."""
    dot, vectors = dot_of(spec, unit), ceil_div(filters, unit.lanes)
    widths = (n * unit.lanes for n in range(1, min(vectors, 3) + 1))
    choices = (choose_knobs(Product(chunk, n, spec.channels), dot, unit, 1) for n in widths)

    def cycles(knobs: Knobs) -> float:
        width = knobs.vectors * unit.lanes
        columns = round_up(spec.epilogue.output.shape[-1], width)
        return product_cycles(Product(chunk, columns, spec.channels), knobs, dot, unit)

    return replace(min(choices, key=cycles), chunk=chunk, prefetch=True, parts=1, winograd=True)


def winograd_cycles(spec: Convolution, knobs: Knobs, unit: VectorUnit) -> float:
    patches, filters, dot = patch_count(spec), spec.epilogue.output.shape[-1], dot_of(spec, unit)
    chunks, vectors = ceil_div(patches, knobs.chunk), ceil_div(filters, unit.lanes)
    width, steps = knobs.vectors * unit.lanes, spec.channels // dot.depth
    whole = Product(
        knobs.chunk, round_up(filters, width), spec.channels, batches=chunks * POSITIONS
    )
    transforms = ceil_div(steps, unit.lanes) * _SOURCE_CYCLES + vectors * _OUTPUT_CYCLES
    repeats = _THREADS if plan_of(spec, knobs, unit).keeps_weights else chunks
    return (
        product_cycles(whole, knobs, dot, unit)
        + patches * transforms
        + repeats * steps * vectors * _WEIGHT_CYCLES
    )
