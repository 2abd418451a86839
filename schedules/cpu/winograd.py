"""3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

Weights are transformed at run time, a block at a time, in the thread's own memory. That keeps the
library its size, and costs less than fetching four times the weights from memory.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from ...ir.extents import Size, is_fixed, maximum, minimum, typical
from ...ir.tensor import Tensor
from ..builder import Builder, Expr, Index, constant_like, index, ravel, splat, unravel, within
from ..elementwise import widen
from ..epilogue import EpilogueWriter
from ..kernel import CACHE_LINE, Kernel, Stage, ceil_div, round_up
from .accumulators import Accumulators, Weights
from .convolution import Convolution
from .cost import choose_knobs, product_cycles
from .instructions import VectorUnit
from .tiling import Cover, Knobs, Product, block_widths

_OUT, _IN = 4, 6  # The sides of a patch of the output and of the source.
_POSITIONS = _IN * _IN
# At the points 0, 1, -1, 2, -2 and infinity. The weights' factors are applied to the source.
_WEIGHT_ROWS = ((1, 0, 0), (1, 1, 1), (1, -1, 1), (1, 2, 4), (1, -2, 4), (0, 0, 1))
_WEIGHT_FACTORS = (1 / 4, -1 / 6, -1 / 6, 1 / 24, 1 / 24, 1)
_FEWEST_PATCHES, _MOST_PATCHES, _FEWEST_TASKS = 24, 64, 8
# For one vector of channels, with the traffic that each causes.
_SOURCE_CYCLES, _WEIGHT_CYCLES, _OUTPUT_CYCLES = 200, 110, 150

Transform = Callable[[Sequence[Expr]], list[Expr]]


def applies(spec: Convolution) -> bool:
    window = spec.window
    is_plain = (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    return is_plain and spec.groups == 1 and spec.dot.activation == "float32"


def patch_count(spec: Convolution) -> Size:
    images, height, width, _ = spec.epilogue.output.shape
    return images * ceil_div(height, _OUT) * ceil_div(width, _OUT)


def even_chunk(spec: Convolution, most: int) -> int:
    return ceil_div(patch_count(spec), ceil_div(patch_count(spec), most))


def winograd_knobs(spec: Convolution, unit: VectorUnit) -> Knobs:
    knobs = _for_chunk(spec, even_chunk(spec, _MOST_PATCHES), unit)
    cached = _cached_patches(spec, knobs, unit)
    if _FEWEST_PATCHES <= cached < knobs.chunk:
        smaller = _for_chunk(spec, even_chunk(spec, cached // knobs.rows * knobs.rows), unit)
        return smaller if _is_one_stage(spec, smaller, unit) else knobs
    return knobs


def _cached_patches(spec: Convolution, knobs: Knobs, unit: VectorUnit) -> int:
    """So many patches stay in L2, transformed and as sums."""
    each = Tensor((_POSITIONS, spec.channels + knobs.vectors * unit.lanes), "float32").nbytes
    return unit.cache_bytes * 3 // 4 // each


def _is_one_stage(spec: Convolution, knobs: Knobs, unit: VectorUnit) -> bool:
    """On a large map each task transforms its own patches, which then never leave the cache."""
    is_large = typical(patch_count(spec)) >= _FEWEST_TASKS * knobs.chunk
    return is_large and knobs.chunk <= _cached_patches(spec, knobs, unit)


def _for_chunk(spec: Convolution, chunk: int, unit: VectorUnit) -> Knobs:
    filters = spec.epilogue.output.shape[-1]
    widest = max(2 * unit.lanes, filters * ceil_div(patch_count(spec), chunk) // _FEWEST_TASKS)
    # A block's weights are read six times, so they should stay in L2.
    cached = unit.cache_bytes * 2 // 3 // Tensor((9, spec.channels), spec.dot.weight).nbytes
    widest = min(widest, max(2, cached // unit.lanes) * unit.lanes)
    product = Product(chunk, min(filters, widest), spec.channels)
    knobs = choose_knobs(product, unit.dots["float32"], unit, 4 * spec.channels)
    return replace(knobs, chunk=chunk, prefetch=True, parts=1, winograd=True)


def winograd_cycles(spec: Convolution, knobs: Knobs, unit: VectorUnit) -> float:
    patches, filters = patch_count(spec), spec.epilogue.output.shape[-1]
    chunks, vectors = ceil_div(patches, knobs.chunk), ceil_div(filters, unit.lanes)
    width = knobs.vectors * unit.lanes
    whole = Product(
        knobs.chunk, round_up(filters, width), spec.channels, batches=chunks * _POSITIONS
    )
    transforms = ceil_div(spec.channels, unit.lanes) * _SOURCE_CYCLES + vectors * _OUTPUT_CYCLES
    return (
        product_cycles(whole, knobs, unit.dots["float32"], unit)
        + patches * transforms
        + chunks * spec.channels * vectors * _WEIGHT_CYCLES
    )


def winograd(spec: Convolution, knobs: Knobs, unit: VectorUnit) -> Kernel:
    """Takes the operands of `convolution`, so that several shapes share one copy of the weights."""
    template = _Template(spec, knobs, unit)
    label = f"winograd {template.knobs.rows}x{template.width} {spec.dot.name}"
    if template.is_one_stage:
        return Kernel(label, (template.product_stage(),), multiplies=spec.dot.weight)
    # Even chunks are filled up with fewer patches than there are chunks.
    filled = template.plane if is_fixed(template.plane) else template.room
    transformed = Tensor((_POSITIONS, filled), "float32")
    return Kernel(
        label, (template.source_stage(), template.product_stage()), (transformed,), spec.dot.weight
    )


def _source_line(d: Sequence[Expr]) -> list[Expr]:
    two, four, five = (constant_like(d[0], n) for n in (2, 4, 5))
    a, b, c, e = d[4] - four * d[2], d[3] - four * d[1], d[4] - d[2], d[3] - d[1]
    first, last = (four * d[at] + (d[at + 4] - five * d[at + 2]) for at in (0, 1))
    return [first, a + b, a - b, c + two * e, c - two * e, last]


def _weight_line(g: Sequence[Expr]) -> list[Expr]:
    two, near, far = constant_like(g[0], 2), g[0] + g[2], g[0] + constant_like(g[0], 4) * g[2]
    return [g[0], near + g[1], near - g[1], far + two * g[1], far - two * g[1], g[2]]


def _output_line(m: Sequence[Expr]) -> list[Expr]:
    two, four, eight = (constant_like(m[0], n) for n in (2, 4, 8))
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, b + two * d, a + four * c, b + eight * d + m[5]]


class _Template:
    def __init__(self, spec: Convolution, knobs: Knobs, unit: VectorUnit) -> None:
        self.spec, self.lanes, self.dot = spec, unit.lanes, unit.dots["float32"]
        images, height, width, self.filters = spec.epilogue.output.shape
        self.grid = (images, ceil_div(height, _OUT), ceil_div(width, _OUT))
        self.patches, self.knobs, self.chunk = patch_count(spec), knobs, knobs.chunk
        if not is_fixed(self.patches) and self.chunk >= typical(self.patches):
            self.chunk = max(self.chunk, _MOST_PATCHES)  # It may grow with the image.
        self.most_chunk, self.chunks = self.chunk, ceil_div(self.patches, self.chunk)
        if not is_fixed(self.patches):
            self.chunk = minimum(maximum(ceil_div(self.patches, self.chunks), 1), self.chunk)
        self.width, self.unit = self.knobs.vectors * unit.lanes, unit
        self.pitch = round_up(spec.channels, unit.lanes)
        # The extra line keeps the positions out of each other's cache sets.
        self.plane = self.chunks * self.chunk * self.pitch + CACHE_LINE // 4
        self.room = (self.patches + self.chunks) * self.pitch + CACHE_LINE // 4
        self.rows, self.is_one_stage = (
            Cover(self.chunk, knobs.rows),
            _is_one_stage(spec, knobs, unit),
        )
        if self.is_one_stage:
            self.plane = self.most_chunk * self.pitch + CACHE_LINE // 4

    def _start(self) -> Builder:
        self.builder = builder = Builder()
        self.source = builder.argument(self.spec.source.dtype)
        self.weights = builder.argument(self.spec.dot.weight)
        self.padding = builder.argument(self.spec.source.dtype)
        self.writer = EpilogueWriter(builder, self.spec.epilogue)
        self.transformed = (
            builder.local(_POSITIONS * self.plane)
            if self.is_one_stage
            else builder.argument("float32")
        )
        return builder

    def _both_ways(
        self, transform: Transform, load: Callable[[int, int], Expr]
    ) -> list[list[Expr]]:
        def line(values: Sequence[Expr]) -> list[Expr]:
            return list(map(self.builder.let, transform(list(map(self.builder.let, values)))))

        columns = [line([load(y, x) for y in range(_IN)]) for x in range(_IN)]
        return [line(row) for row in zip(*columns, strict=True)]

    def source_stage(self) -> Stage:
        builder = self._start()
        with builder.loop(builder.begin, builder.end) as patch:
            self._transform_patch(patch, patch)
        return builder.finish(self.chunks * self.chunk)

    def _transform_patch(self, patch: Expr, place: Expr) -> None:
        builder, spec = self.builder, self.spec
        # Patches that only fill the last chunk repeat the last real one.
        image, *corner = map(builder.let, unravel(tirx.min(patch, self.patches - 1), self.grid))
        pixels = {}
        for offsets in itertools.product(range(_IN), repeat=2):
            at = [
                c * _OUT + n - before
                for c, n, before in zip(corner, offsets, spec.window.before, strict=True)
            ]
            inside = tirx.all(*map(within, at, spec.source.shape[1:3]))
            address = self.source.address(ravel([image, *at, 0], spec.source.shape))
            pixels[offsets] = builder.view(
                tirx.Select(inside, address, self.padding.address(0)), spec.source.dtype
            )
        with builder.loop(0, self.pitch // self.lanes) as vector:
            channel = vector * self.lanes
            rows = self._both_ways(
                _source_line, lambda y, x: widen(pixels[y, x].load(channel, self.lanes))
            )
            for y, x in pixels:
                value = rows[y][x] * constant_like(
                    rows[y][x], _WEIGHT_FACTORS[y] * _WEIGHT_FACTORS[x]
                )
                builder.store(
                    self.transformed,
                    (y * _IN + x) * self.plane + place * self.pitch + channel,
                    value,
                )

    def product_stage(self) -> Stage:
        builder, blocks = self._start(), ceil_div(self.filters, self.width)
        self.block_plane = self.spec.channels * self.width + CACHE_LINE // 4
        self.sums_plane = self.most_chunk * self.width + CACHE_LINE // 4
        self.block, self.sums = (
            builder.local(_IN * self.block_plane),
            builder.local(_POSITIONS * self.sums_plane),
        )
        self.pixels = builder.local(_OUT * _OUT * self.width)
        with builder.loop(builder.begin, builder.end) as task:
            chunk, block = map(builder.let, unravel(task, (self.chunks, blocks)))
            if self.is_one_stage:
                done = (
                    builder.carried()
                )  # One more than the chunk that this thread has transformed.
                with builder.when(tirx.NE(done.load(0).astype("int64"), chunk + 1)):
                    builder.store(done, 0, (chunk + 1).astype("int32"))
                    with builder.loop(0, self.chunk) as place:
                        self._transform_patch(chunk * self.chunk + place, place)
            with builder.loop(0, _IN) as y:
                self._transform_weights(block, y)
                with builder.loop(0, _IN) as x:
                    self._multiply(chunk, block, y, x)
            with builder.loop(0, tirx.min(self.patches - chunk * self.chunk, self.chunk)) as patch:
                self._write_patch(patch, chunk * self.chunk + patch, block)
        return builder.finish(self.chunks * blocks)

    def _transform_weights(self, block: Expr, y: Expr) -> None:
        """One row of positions. Past the last filter, the last vector is repeated."""
        builder, lanes, channels = self.builder, self.lanes, self.spec.channels
        factors = []
        for tap in range(3):
            factor = tirx.const(0, "float32")
            for at, row in enumerate(_WEIGHT_ROWS):
                factor = tirx.Select(tirx.EQ(y, index(at)), tirx.const(row[tap], "float32"), factor)
            factors.append(builder.let(splat(factor, lanes)))
        last = ceil_div(self.filters, lanes) - 1
        # The taps lie in one set of the cache, so each of their lines is used up at once.
        together = max(1, CACHE_LINE // Tensor((lanes,), self.spec.dot.weight).nbytes)
        with builder.loop(0, self.knobs.vectors) as vector:
            first = builder.let(tirx.min(block * self.knobs.vectors + vector, last) * 9 * channels)
            for channel, count in builder.pieces(channels, together):
                lines: list[list[Expr]] = [[] for _ in range(count)]
                for x, at in itertools.product(range(3), range(count)):
                    starts = [first + (3 * tap + x) * channels + channel + at for tap in range(3)]
                    a, b, c = (widen(self.weights.load(start * lanes, lanes)) for start in starts)
                    lines[at].append(
                        builder.let(factors[2] * c + (factors[1] * b + factors[0] * a))
                    )
                for at, line in enumerate(lines):
                    place = (channel + at) * self.width + vector * lanes
                    for x, value in enumerate(_weight_line(line)):
                        builder.store(self.block, x * self.block_plane + place, value)

    def _multiply(self, chunk: Expr, block: Expr, y: Expr, x: Expr) -> None:
        builder, position, channels = self.builder, y * _IN + x, self.spec.channels
        earlier = 0 if self.is_one_stage else chunk * (self.chunk * self.pitch)
        start = builder.let(position * self.plane + earlier)
        weights = Weights(self.block, builder.let(x * self.block_plane), self.width, self.lanes)
        for tile, first, rows in self.rows.each(builder):
            lines = [
                self.transformed.after(start + (first + at) * self.pitch) for at in range(rows)
            ]
            sums = Accumulators(builder, rows, self.width, self.dot, self.lanes)
            prefetch = self._prefetch(block, position, tile) if self.knobs.prefetch else None
            sums.add(lines, weights, channels, self.knobs.unroll, prefetch)
            for at, row in enumerate(sums.rows()):
                builder.store(
                    self.sums, position * self.sums_plane + (first + at) * self.width, row
                )

    def _prefetch(self, block: Expr, position: Expr, tile: Index) -> tuple[Expr, Size]:
        """Each tile fetches its share of the next block's weights."""
        tiles, channels = self.rows.count, self.spec.channels
        stride = ceil_div(Tensor((9, self.width), self.spec.dot.weight).nbytes, _POSITIONS * tiles)
        done = (position * tiles + tile) * (channels * stride)
        following = self.weights.address((block + 1) * (9 * channels * self.width))
        return self.builder.let(following + done.astype("uint64")), stride

    def _write_patch(self, patch: Expr, number: Expr, block: Expr) -> None:
        builder, lanes, shape = self.builder, self.lanes, self.spec.epilogue.output.shape
        with builder.loop(0, self.knobs.vectors) as vector:
            start = builder.let(patch * self.width + vector * lanes)
            rows = self._both_ways(
                _output_line,
                lambda y, x: self.sums.load((y * _IN + x) * self.sums_plane + start, lanes),
            )
            for at, value in enumerate(itertools.chain(*rows)):
                builder.store(self.pixels, at * self.width + vector * lanes, value)
        image, top, left = map(builder.let, unravel(number, self.grid))
        with (
            builder.loop(0, tirx.min(shape[1] - top * _OUT, _OUT)) as y,
            builder.loop(0, tirx.min(shape[2] - left * _OUT, _OUT)) as x,
        ):
            pixel = builder.let(ravel([image, top * _OUT + y, left * _OUT + x], shape[:3]))
            for columns, condition in block_widths(block, self.filters, self.width):
                with builder.when(condition):
                    self.writer.write(
                        pixel,
                        block * self.width,
                        self.pixels.load((y * _OUT + x) * self.width, columns),
                    )
