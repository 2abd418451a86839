"""3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

Weights are transformed at run time, in the thread's own memory. That keeps the library its size,
and costs less than fetching four times the weights from memory.
"""

import itertools
from collections.abc import Callable, Sequence

from tvm import tirx

from ...ir.extents import Size, is_fixed, maximum, minimum
from ...ir.tensor import Tensor
from ..builder import (
    Builder,
    Expr,
    Index,
    Memory,
    constant_like,
    index,
    ravel,
    splat,
    unravel,
    within,
)
from ..epilogue import EpilogueWriter
from ..kernel import CACHE_LINE, Kernel, Stage, ceil_div, round_up
from .accumulators import Accumulators, Weights
from .convolution import Convolution
from .instructions import VectorUnit
from .tiling import Cover, Knobs, block_widths
from .winograd_arithmetic import WEIGHT_ROWS, arithmetic_for, source_line, weight_line
from .winograd_plan import IN, OUT, POSITIONS, largest_chunk, patch_count, plan_of

Transform = Callable[[Sequence[Expr]], list[Expr]]


def winograd(spec: Convolution, knobs: Knobs, unit: VectorUnit) -> Kernel:
    """Takes the operands of `convolution`, so that several shapes share one copy of the weights."""
    template = _Template(spec, knobs, unit)
    label = f"winograd {knobs.rows}x{template.width} {template.arithmetic.name}"
    multiplies = template.dot.weight
    if template.plan.is_one_stage:
        return Kernel(label, (template.product_stage(),), multiplies=multiplies)
    # Even chunks are filled up with fewer patches than there are chunks.
    filled = template.plane if is_fixed(template.plane) else template.room
    transformed = Tensor((POSITIONS, filled), template.dot.activation)
    stages = template.source_stage(), template.product_stage()
    return Kernel(label, stages, (transformed,), multiplies)


def _times(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * constant_like(x, factor)


class _Template:
    def __init__(self, spec: Convolution, knobs: Knobs, unit: VectorUnit) -> None:
        self.spec, self.lanes, self.arithmetic = spec, unit.lanes, arithmetic_for(spec.dot, unit)
        self.dot, self.plan = self.arithmetic.dot, plan_of(spec, knobs, unit)
        images, height, width, self.filters = spec.epilogue.output.shape
        self.grid = (images, ceil_div(height, OUT), ceil_div(width, OUT))
        self.patches, self.knobs, self.chunk = patch_count(spec), knobs, largest_chunk(spec, knobs)
        self.most_chunk, self.chunks = self.chunk, ceil_div(self.patches, self.chunk)
        if not is_fixed(self.patches) and not self.plan.keeps_weights:
            self.chunk = minimum(maximum(ceil_div(self.patches, self.chunks), 1), self.chunk)
        self.width = knobs.vectors * unit.lanes
        self.blocks, self.rows = ceil_div(self.filters, self.width), Cover(self.chunk, knobs.rows)
        self.pitch = round_up(spec.channels, unit.lanes)
        # The extra line keeps the positions out of each other's cache sets.
        self.gap = CACHE_LINE // 4 * self.dot.depth
        self.plane = self.chunks * self.chunk * self.pitch + self.gap
        self.room = (self.patches + self.chunks) * self.pitch + self.gap
        if self.plan.is_one_stage:
            self.plane = self.most_chunk * self.pitch + self.gap

    def _start(self) -> Builder:
        self.builder = builder = Builder()
        self.source = builder.argument(self.spec.source.dtype)
        self.weights = builder.argument(self.spec.dot.weight)
        self.padding = builder.argument(self.spec.source.dtype)
        self.writer = EpilogueWriter(builder, self.spec.epilogue)
        self.transformed = (
            builder.local(POSITIONS * self.plane, self.dot.activation)
            if self.plan.is_one_stage
            else builder.argument(self.dot.activation)
        )
        return builder

    def _both_ways(
        self, transform: Transform, load: Callable[[int, int], Expr]
    ) -> list[list[Expr]]:
        def line(values: Sequence[Expr]) -> list[Expr]:
            return list(map(self.builder.let, transform(list(map(self.builder.let, values)))))

        columns = [line([load(y, x) for y in range(IN)]) for x in range(IN)]
        return [line(row) for row in zip(*columns, strict=True)]

    def source_stage(self) -> Stage:
        builder = self._start()
        with builder.loop(builder.begin, builder.end) as patch:
            self._transform_patch(patch, patch)
        return builder.finish(self.chunks * self.chunk)

    def _transform_patch(self, patch: Expr, place: Expr) -> None:
        builder, factors = self.builder, self.arithmetic.source_factors
        # Patches that only fill the last chunk repeat the last real one.
        lines = self._source_lines(tirx.min(patch, self.patches - 1))
        for channel, count in builder.pieces(self.pitch, self.lanes * self.dot.depth):

            def load(y: int, x: int, at: Expr = channel, count: int = count) -> Expr:
                return self.arithmetic.source(lines[y].after(x * self.spec.channels), at, count)

            rows = self._both_ways(source_line, load)
            for y, x in itertools.product(range(IN), repeat=2):
                at = (y * IN + x) * self.plane + place * self.pitch + channel
                builder.store(self.transformed, at, _times(rows[y][x], factors[y] * factors[x]))

    def _corner(self, patch: Expr) -> list[Expr]:
        """The image, row and column of the first pixel that a patch reads."""
        image, *place = unravel(patch, self.grid)
        corner = (at * OUT - n for at, n in zip(place, self.spec.window.before, strict=True))
        return list(map(self.builder.let, (image, *corner)))

    def _source_lines(self, patch: Expr) -> list[Memory]:
        """A patch that meets the padding is copied first, so that one transform serves all."""
        builder, source, channels = self.builder, self.spec.source, self.spec.channels
        (image, top, left), (height, width) = self._corner(patch), source.shape[1:3]
        is_inside = tirx.all(top >= 0, left >= 0, top + IN <= height, left + IN <= width)
        copy = builder.local(POSITIONS * self.pitch + self.lanes, source.dtype)
        start = self.source.address(ravel([image, top, left, 0], source.shape))
        pixels = builder.view(tirx.Select(is_inside, start, copy.address(0)), source.dtype)
        with builder.when(tirx.Not(is_inside)), builder.loop(0, builder.opaque(POSITIONS)) as at:
            y, x = unravel(at, (IN, IN))
            exists = tirx.all(within(top + y, height), within(left + x, width))
            address = self.source.address(ravel([image, top + y, left + x, 0], source.shape))
            pixel = builder.view(
                tirx.Select(exists, address, self.padding.address(0)), source.dtype
            )
            size = 4 * self.lanes // Tensor((), source.dtype).nbytes
            for channel, count in builder.pieces(channels, size):
                builder.store(pixels, at * channels + channel, pixel.load(channel, count))
        stride = builder.opaque(tirx.Select(is_inside, index(width), index(IN)) * channels)
        return [pixels.after(builder.let(y * stride)) for y in range(IN)]

    def product_stage(self) -> Stage:
        builder, dot, keeps = self._start(), self.dot, self.plan.keeps_weights
        self.block_plane = self.spec.channels * self.width + self.gap
        self.sums_plane = self.most_chunk * self.width + CACHE_LINE // 4
        lines = builder.local(
            (self.blocks * IN if keeps else 1) * IN * self.block_plane, dot.weight
        )
        self.sums = builder.local(POSITIONS * self.sums_plane, dot.accumulator)
        self.pixels = builder.local(OUT * OUT * self.width, dot.accumulator)
        done = builder.carried()  # One more than the chunk that this thread has transformed.

        def line(block: Expr, y: Expr) -> Memory:
            return lines.after((block * IN + y) * (IN * self.block_plane)) if keeps else lines

        if keeps:
            with (
                builder.when(tirx.EQ(done.load(0), 0)),
                builder.loop(0, self.blocks) as block,
                builder.loop(0, IN) as y,
            ):
                self._transform_weights(block, y, line(block, y))
        with builder.loop(builder.begin, builder.end) as task:
            chunk, block = map(builder.let, unravel(task, (self.chunks, self.blocks)))
            if self.plan.is_one_stage:
                with builder.when(tirx.NE(done.load(0).astype("int64"), chunk + 1)):
                    builder.store(done, 0, (chunk + 1).astype("int32"))
                    with builder.loop(0, self.chunk) as place:
                        self._transform_patch(chunk * self.chunk + place, place)
            with builder.loop(0, IN) as y:
                if not keeps:
                    self._transform_weights(block, y, lines)
                with builder.loop(0, IN) as x:
                    self._multiply(chunk, block, y, x, line(block, y))
            with builder.loop(0, tirx.min(self.patches - chunk * self.chunk, self.chunk)) as patch:
                self._write_patch(patch, chunk * self.chunk + patch, block)
        return builder.finish(self.chunks * self.blocks)

    def _transform_weights(self, block: Expr, y: Expr, line: Memory) -> None:
        """One row of positions. Past the last filter, the last vector is repeated."""
        builder, arithmetic, direct = self.builder, self.arithmetic, self.spec.dot
        size, packed_size = self.lanes * self.dot.depth, self.lanes * direct.depth
        factors = []
        for tap in range(3):
            factor = tirx.const(0, self.dot.weight)
            for at, row in enumerate(WEIGHT_ROWS):
                own = tirx.const(row[tap] * arithmetic.weight_factors[at], self.dot.weight)
                factor = tirx.Select(tirx.EQ(y, index(at)), own, factor)
            factors.append(builder.let(splat(factor, size)))
        last, steps = ceil_div(self.filters, self.lanes) - 1, self.spec.channels // direct.depth
        # The taps lie in one set of the cache, so each of their lines is used up at once.
        together = max(1, CACHE_LINE // Tensor((packed_size,), direct.weight).nbytes)

        def column(start: Expr) -> list[Expr]:
            """The three taps below each other, combined."""
            starts = ((start + 3 * tap * steps) * packed_size for tap in range(3))
            taps = (builder.let(self.weights.load(at, packed_size)) for at in starts)
            return [
                builder.let(factors[2] * c + (factors[1] * b + factors[0] * a))
                for a, b, c in zip(*map(arithmetic.weights, taps), strict=True)
            ]

        with builder.loop(0, self.knobs.vectors) as vector:
            first = builder.let(tirx.min(block * self.knobs.vectors + vector, last) * 9 * steps)
            for step, count in builder.pieces(steps, together):
                columns = [
                    [part for at in range(count) for part in column(first + x * steps + step + at)]
                    for x in range(3)
                ]
                for at, taps in enumerate(zip(*columns, strict=True)):
                    place = (step * direct.depth + at * self.dot.depth) * self.width + vector * size
                    for x, value in enumerate(weight_line(taps)):
                        scaled = _times(value, arithmetic.weight_factors[x])
                        builder.store(line, x * self.block_plane + place, scaled)

    def _multiply(self, chunk: Expr, block: Expr, y: Expr, x: Expr, line: Memory) -> None:
        builder, position, depth = self.builder, y * IN + x, self.dot.depth
        earlier = 0 if self.plan.is_one_stage else chunk * (self.chunk * self.pitch)
        start = builder.let(position * self.plane + earlier)
        first_weight = builder.let(line.start + x * self.block_plane)
        weights = Weights(Memory(line.buffer), first_weight, self.width * depth, self.lanes * depth)
        for tile, first, rows in self.rows.each(builder):
            lines = [
                self.transformed.after(start + (first + at) * self.pitch) for at in range(rows)
            ]
            prefetch = None
            if self.knobs.prefetch and self.plan.streams:
                self._fetch_source((chunk + 1) * self.chunk + first, rows, y, block * IN + x)
            elif self.knobs.prefetch:
                prefetch = self._next_weights(block, position, tile)
            sums = Accumulators(builder, rows, self.width, self.dot, self.lanes)
            sums.add(lines, weights, self.spec.channels, self.knobs.unroll, prefetch)
            for at, row in enumerate(sums.rows()):
                builder.store(
                    self.sums, position * self.sums_plane + (first + at) * self.width, row
                )

    def _fetch_source(self, patch: Expr, count: int, y: Expr, share: Expr) -> None:
        """A share of one row of the pixels that so many patches will read."""
        builder, source = self.builder, self.spec.source
        image, top, left = self._corner(patch)
        start = self.source.address(ravel([image, top + y, left, 0], source.shape))
        size = Tensor((count * OUT + IN - OUT, source.shape[-1]), source.dtype).nbytes
        lines = ceil_div(size, CACHE_LINE * IN * self.blocks)
        first = builder.let(start + (share * (lines * CACHE_LINE)).astype("uint64"))
        with builder.loop(0, lines) as at:
            builder.prefetch(first + (at * CACHE_LINE).astype("uint64"))

    def _next_weights(self, block: Expr, position: Expr, tile: Index) -> tuple[Expr, Size]:
        """Each tile fetches its share of the next block's weights."""
        tiles, channels = self.rows.count, self.spec.channels
        size = Tensor((9 * self.dot.depth, self.width), self.spec.dot.weight).nbytes
        stride = ceil_div(size, POSITIONS * tiles)
        done = (position * tiles + tile) * (channels // self.dot.depth * stride)
        following = self.weights.address((block + 1) * (9 * channels * self.width))
        return self.builder.let(following + done.astype("uint64")), stride

    def _write_patch(self, patch: Expr, number: Expr, block: Expr) -> None:
        builder, lanes, shape = self.builder, self.lanes, self.spec.epilogue.output.shape
        with builder.loop(0, self.knobs.vectors) as vector:
            start = builder.let(patch * self.width + vector * lanes)
            rows = self._both_ways(
                self.arithmetic.output_line,
                lambda y, x: self.sums.load((y * IN + x) * self.sums_plane + start, lanes),
            )
            for at, value in enumerate(map(self.arithmetic.result, itertools.chain(*rows))):
                builder.store(self.pixels, at * self.width + vector * lanes, value)
        image, top, left = map(builder.let, unravel(number, self.grid))
        with (
            builder.loop(0, tirx.min(shape[1] - top * OUT, OUT)) as y,
            builder.loop(0, tirx.min(shape[2] - left * OUT, OUT)) as x,
        ):
            pixel = builder.let(ravel([image, top * OUT + y, left * OUT + x], shape[:3]))
            for columns, condition in block_widths(block, self.filters, self.width):
                with builder.when(condition):
                    self.writer.write(
                        pixel,
                        block * self.width,
                        self.pixels.load((y * OUT + x) * self.width, columns),
                    )
