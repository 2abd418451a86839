"""Windows that treat each channel alone: depthwise convolution and pooling.

Vectors run along the channels. A tile is a stretch of one output row, so that each source vector
is loaded and widened once for all the taps that read it.
"""

import itertools
import math
from dataclasses import dataclass, replace

from tvm import tirx

from ..builder import Builder, Expr, Index, cast, first_lanes, like, ravel, splat, unravel, within
from ..elementwise import widen
from ..epilogue import EpilogueWriter
from ..kernel import Kernel, Stage, Tensor, ceil_div
from ..specs import Channelwise
from ..window import Window
from .instructions import VectorUnit

# Wider windows, or ones that reach further, are looped over instead of written out.
_MOST_UNROLLED_TAPS, _MOST_UNROLLED_REACH = 7, 16
_FEWEST_TASKS = 32


@dataclass(frozen=True)
class _Stretch:
    """Tiles of one size whose taps meet the padding in the same way."""

    first: int
    count: int
    pixels: int
    columns: tuple[int, ...]  # that exist, counted from the tile's first tap


def channelwise(spec: Channelwise, unit: VectorUnit) -> Kernel:
    size, dilation = spec.window.size[-1], spec.window.dilations[-1]
    if size > _MOST_UNROLLED_TAPS or (size - 1) * dilation > _MOST_UNROLLED_REACH:
        spec = _with_unit_axis(spec)
    template = _Template(spec, unit)
    name = "depthwise" if spec.kind == "depthwise" else f"{spec.kind} pool"
    instruction = f" {unit.dots['float32'].name}" if spec.kind == "depthwise" else ""
    return Kernel(
        f"{name} {template.pixels}x{template.width}{instruction}",
        (template.stage(),),
        multiplies="float32" if instruction else None,
    )


def _with_unit_axis(spec: Channelwise) -> Channelwise:
    w, (*pixels, channels) = spec.window, spec.source.shape
    return replace(
        spec,
        source=Tensor((*pixels, 1, channels), spec.source.dtype),
        window=Window((*w.size, 1), (*w.strides, 1), (*w.dilations, 1), (*w.before, 0)),
        output_pixels=(*spec.output_pixels, 1),
    )


class _Template:
    def __init__(self, spec: Channelwise, unit: VectorUnit) -> None:
        self.spec, self.builder = spec, Builder()
        self.source = self.builder.argument(spec.source.dtype)
        if spec.kind == "depthwise":
            self.weights = self.builder.argument("float32")
        self.writer = EpilogueWriter(self.builder, spec.epilogue)
        self.in_bytes = spec.kind == "max" and spec.source.dtype == "uint8"
        self.lanes = unit.lanes * (4 if self.in_bytes else 1)
        self.channels, row = spec.source.shape[-1], spec.output_pixels[-1]
        accumulators = min(unit.registers // 2, unit.registers - spec.window.size[-1] - 3)
        self.pixels = ceil_div(row, ceil_div(row, min(accumulators, 8)))
        vectors = 1 << (min(accumulators // self.pixels, 4).bit_length() - 1)
        self.width = min(vectors * self.lanes, self.channels)

    def stage(self) -> Stage:
        builder, spec = self.builder, self.spec
        rows = math.prod(spec.output_pixels[:-1])
        full, rest = divmod(self.channels, self.width)
        per_part = ceil_div(full, ceil_div(_FEWEST_TASKS, rows))
        parts = ceil_div(full, per_part)
        step = spec.window.strides[-1]
        with builder.loop(builder.begin, builder.end) as task:
            row, part = map(builder.let, unravel(task, (rows, parts)))
            for stretch in self._stretches():
                with builder.loop(0, stretch.count) as number:
                    pixel = builder.let(number * stretch.pixels + stretch.first)
                    column = builder.let(pixel * step - spec.window.before[-1])
                    place = (row, pixel, column)
                    with builder.loop(part * per_part, tirx.min((part + 1) * per_part, full)) as at:
                        self._tile(*place, stretch, at * self.width, self.width)
                    if rest:
                        with builder.when(part >= parts - 1):
                            self._tile(*place, stretch, full * self.width, rest)
        return builder.finish(rows * parts)

    def _stretches(self) -> list[_Stretch]:
        window, row = self.spec.window, self.spec.output_pixels[-1]

        def pattern(first: int) -> tuple[int, tuple[int, ...]]:
            pixels = min(self.pixels, row - first)
            start = first * window.strides[-1] - window.before[-1]
            reached = sorted({column for _, _, column in self._reads(pixels)})
            return pixels, tuple(c for c in reached if 0 <= start + c < self.spec.source.shape[-2])

        alike = itertools.groupby(range(0, row, self.pixels), pattern)
        groups = [(key, list(firsts)) for key, firsts in alike]
        return [_Stretch(firsts[0], len(firsts), *key) for key, firsts in groups]

    def _reads(self, pixels: int) -> list[tuple[int, int, int]]:
        """Each pixel of a tile, each tap along the row, and the source column where they meet."""
        window = self.spec.window
        pairs = itertools.product(range(pixels), range(window.size[-1]))
        return [(p, tap, p * window.strides[-1] + tap * window.dilations[-1]) for p, tap in pairs]

    def _tile(
        self, row: Expr, pixel: Expr, column: Expr, stretch: _Stretch, channel: Index, width: int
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
                start = builder.let(ravel([image, *source_row, column, channel], spec.source.shape))
                for vector, offset in enumerate(offsets):
                    weights = self._weights(line, channel + offset)
                    for read in stretch.columns:
                        x = builder.let(self._load(start + read * self.channels + offset))
                        for p, tap, met in self._reads(stretch.pixels):
                            if met == read:
                                total = totals[p][vector]
                                builder.assign(total, self._combine(total.load(0), x, weights, tap))
        for p, vectors in enumerate(totals):
            result = first_lanes([total.load(0) for total in vectors], width)
            self.writer.write(row * spec.output_pixels[-1] + pixel + p, channel, result)

    def _weights(self, line: Expr, channel: Index) -> list[Expr]:
        if self.spec.kind != "depthwise":
            return []
        taps = self.spec.window.size[-1]
        starts = [(line * taps + tap) * self.channels + channel for tap in range(taps)]
        return [self.builder.let(self.weights.load(start, self.lanes)) for start in starts]

    def _load(self, at: Expr) -> Expr:
        x = self.source.load(at, self.lanes)
        if self.spec.source.dtype == "uint8" and not self.in_bytes:
            x = cast(x, "int32")
            x = x - like(x, self.spec.zero_point) if self.spec.zero_point else x
        return x if self.in_bytes else widen(x)

    def _combine(self, total: Expr, x: Expr, weights: list[Expr], tap: int) -> Expr:
        if self.spec.kind == "depthwise":
            return x * weights[tap] + total
        return tirx.Max(total, x) if self.spec.kind == "max" else total + x
