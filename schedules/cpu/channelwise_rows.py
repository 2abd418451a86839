"""One output row of a window on single channels, in float32 or as a maximum of bytes.

Vectors run along the channels. A tile is a stretch of the row, so that each source vector is loaded
and widened once for all the taps that read it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from ...ir.extents import is_fixed
from ..builder import (
    Builder,
    Expr,
    Index,
    Memory,
    cast,
    first_lanes,
    ravel,
    splat,
    unravel,
    within,
)
from ..elementwise import widen
from ..epilogue import EpilogueWriter
from ..specs import Channelwise
from ..window import Window
from .instructions import VectorUnit
from .tiling import Cover

# Wider windows, or ones that reach further, are looped over instead of written out.
_MOST_UNROLLED_TAPS, _MOST_UNROLLED_REACH = 7, 16


@dataclass(frozen=True)
class Stretch:
    """Tiles of one size whose taps meet the padding in the same way."""

    pixels: int
    columns: tuple[int, ...]  # that may exist, counted from the tile's first tap
    doubtful: tuple[int, ...] = ()  # those of them for which only the run can tell


@dataclass(frozen=True)
class WindowKnobs:
    pixels: int  # of a tile
    vectors: int


def is_unrolled(window: Window) -> bool:
    size, dilation = window.size[-1], window.dilations[-1]
    return size <= _MOST_UNROLLED_TAPS and (size - 1) * dilation <= _MOST_UNROLLED_REACH


def lanes_for(spec: Channelwise, unit: VectorUnit) -> int:
    return unit.lanes * (4 if spec.kind == "max" and spec.source.dtype == "uint8" else 1)


class WindowRows:
    """Declares all operands but the source, and the output, as the stage's next arguments.

    `source_row` says where a row of the source lies. Rows are counted across images.
    """

    def __init__(
        self,
        builder: Builder,
        spec: Channelwise,
        knobs: WindowKnobs,
        unit: VectorUnit,
        source_row: Callable[[Expr], Memory],
    ) -> None:
        self.spec, self.builder, self.source_row = spec, builder, source_row
        self.dot = unit.dots["uint8" if spec.has_integer_weights else "float32"]
        if spec.kind == "depthwise":
            self.weights = builder.argument(self.dot.weight)
        self.writer = EpilogueWriter(builder, spec.epilogue)
        self.lanes, self.channels = lanes_for(spec, unit), spec.source.shape[-1]
        self.in_bytes = self.lanes > unit.lanes
        self.pixels, self.width = knobs.pixels, min(knobs.vectors * self.lanes, self.channels)
        tile, instruction = f"{self.pixels}x{self.width}", self.dot.name
        is_pool = spec.kind != "depthwise"
        self.label = f"{spec.kind} pool {tile}" if is_pool else f"depthwise {tile} {instruction}"

    def compute(self, row: Expr, first: Index, stop: Index) -> None:
        """These blocks of channels in one row of the output. The last takes the rest with it."""
        builder, window = self.builder, self.spec.window
        full, rest = divmod(self.channels, self.width)
        for pixel, stretch in self._tiles():
            place = row, pixel, builder.let(pixel * window.strides[-1] - window.before[-1])
            with builder.loop(first, stop) as at:
                self._tile(*place, stretch, at * self.width, self.width)
            if rest:
                with builder.when(stop >= full):
                    self._tile(*place, stretch, full * self.width, rest)

    def _tiles(self) -> Iterator[tuple[Expr, Stretch]]:
        """Yields a tile's first pixel, once for each stretch of a row."""
        builder, window = self.builder, self.spec.window
        row, width = self.spec.output_pixels[-1], self.spec.source.shape[-2]

        def reached(pixels: int) -> list[int]:
            return sorted({column for _, _, column in self._reads(pixels)})

        def pattern(first: int) -> Stretch:
            pixels, start = min(self.pixels, row - first), first * window.strides[-1] - before
            return Stretch(pixels, tuple(c for c in reached(pixels) if 0 <= start + c < width))

        before, after = window.before[-1], window.overhang(-1, width, row)
        if not is_fixed(row, width):
            for _, pixel, pixels in Cover(row, self.pixels).each(builder):
                columns = reached(pixels)
                edges = (c for c in columns if c < before or c > columns[-1] - after)
                yield builder.let(pixel), Stretch(pixels, tuple(columns), tuple(edges))
            return
        for stretch, alike in itertools.groupby(range(0, row, self.pixels), pattern):
            firsts = list(alike)
            with builder.loop(0, len(firsts)) as number:
                yield builder.let(number * stretch.pixels + firsts[0]), stretch

    def _reads(self, pixels: int) -> list[tuple[int, int, int]]:
        """Each pixel of a tile, each tap along the row, and the source column where they meet."""
        window = self.spec.window
        pairs = itertools.product(range(pixels), range(window.size[-1]))
        return [(p, tap, p * window.strides[-1] + tap * window.dilations[-1]) for p, tap in pairs]

    def _tile(
        self, row: Expr, pixel: Expr, column: Expr, stretch: Stretch, channel: Index, width: int
    ) -> None:
        builder, spec, window = self.builder, self.spec, self.spec.window
        offsets = range(0, width, self.lanes)
        lowest = 0 if self.in_bytes or spec.kind != "max" else -math.inf
        initial = splat(tirx.const(lowest, "uint8" if self.in_bytes else "float32"), self.lanes)
        totals = [[builder.register(initial) for _ in offsets] for _ in range(stretch.pixels)]
        image, *position = unravel(row, spec.output_pixels[:-1])
        with builder.loop(0, math.prod(window.size[:-1])) as line:
            source_row = [
                builder.let(
                    position[a] * window.strides[a] + tap * window.dilations[a] - window.before[a]
                )
                for a, tap in enumerate(unravel(line, window.size[:-1]))
            ]
            inside = [
                within(at, n) for at, n in zip(source_row, spec.source.shape[1:], strict=False)
            ]
            with builder.when(tirx.all(*inside) if inside else True):
                source = self.source_row(ravel([image, *source_row], spec.source.shape[:-2]))
                start = builder.let(source.start + column * self.channels + channel)
                source = Memory(source.buffer, start)
                for vector, offset in enumerate(offsets):
                    weights = self._weights(line, channel + offset)
                    for read in stretch.columns:
                        exists = within(column + read, spec.source.shape[-2])
                        with builder.when(exists if read in stretch.doubtful else True):
                            x = builder.let(self._load(source, read * self.channels + offset))
                            for p, tap, met in self._reads(stretch.pixels):
                                if met == read:
                                    total = totals[p][vector]
                                    builder.assign(
                                        total, self._combine(total.load(0), x, weights, tap)
                                    )
        for p, vectors in enumerate(totals):
            result = first_lanes([total.load(0) for total in vectors], width)
            self.writer.write(row * spec.output_pixels[-1] + pixel + p, channel, result)

    def _weights(self, line: Expr, channel: Index) -> list[Expr]:
        if self.spec.kind != "depthwise":
            return []
        taps = self.spec.window.size[-1]
        starts = [(line * taps + tap) * self.channels + channel for tap in range(taps)]
        return [self.builder.let(self.weights.load(start, self.lanes)) for start in starts]

    def _load(self, source: Memory, at: int) -> Expr:
        x = source.load(at, self.lanes)
        if self.spec.source.dtype == "uint8" and not self.in_bytes:
            x = cast(x, "int32")
            if self.spec.zero_point:
                x -= splat(self.builder.scalar(self.spec.zero_point, "int32"), self.lanes)
        return x if self.in_bytes else widen(x)

    def _combine(self, total: Expr, x: Expr, weights: list[Expr], tap: int) -> Expr:
        if self.spec.kind == "depthwise":
            return x * weights[tap] + total
        return tirx.Max(total, x) if self.spec.kind == "max" else total + x
