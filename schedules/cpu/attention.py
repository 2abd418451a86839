"""Attention, fused through its softmax: the scores never leave the thread's cache.

Queries, keys, values and the result are read and written where they lie, so splitting and merging
the heads costs no kernel.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from ...ir.extents import Size, most, typical
from .. import elementwise
from ..builder import (
    Builder,
    Expr,
    Memory,
    constant_like,
    lanes_of,
    splat,
    unravel,
)
from ..epilogue import roughly
from ..kernel import PRECISION_OF, Kernel, ceil_div, round_up
from ..space import Space
from ..specs import Attention, RowProgram, Strided
from .accumulators import Accumulators, Weights
from .cost import choose_knobs
from .instructions import Dot, VectorUnit
from .product_space import tile_choices
from .rows import RowWriter
from .tiling import Knobs, Product, Tile, TileGrid
from .transposition import transposed

_VERSION = 1


def attention_space(spec: Attention, dot: Dot, unit: VectorUnit) -> Space:
    """`rows` is also the height of a strip, whose scores wait in the cache."""
    *batch, rows, length = spec.weighting.shape
    # A tile that was fitted to a short sequence would hold the long ones back.
    rows, length = (min(most(n), max(typical(n), 48)) for n in (rows, length))
    product, heads = Product(rows, min(spec.width, length), length), typical(math.prod(batch))
    default = replace(choose_knobs(product, dot, unit, 4 * length), chunk=1, prefetch=False)
    sizes, steps = [heads, rows, length, spec.depth, spec.width], len(spec.weighting.steps)

    def choices() -> list[Knobs]:
        tiles = (x for x in tile_choices(product, dot, unit) if not x.prefetch)
        return list(dict.fromkeys([default, *tiles]))

    return Space(
        f"attention {'x'.join(map(str, sizes))} in {steps} steps by {dot.name}",
        PRECISION_OF[dot.weight],
        _VERSION,
        default,
        choices,
        lambda knobs: [*sizes, knobs.rows, knobs.vectors, knobs.unroll],
    )


def _unnormalized(spec: Attention) -> RowProgram:
    """Dividing the result by a softmax's sum spares a pass over the scores."""
    if spec.softmax is None:
        return spec.weighting
    outputs = spec.softmax.powers, spec.softmax.total
    steps = spec.weighting.steps[: spec.softmax.total.steps]
    return replace(
        spec.weighting, steps=roughly(steps) if spec.integers else steps, outputs=outputs
    )


class AttentionTemplate:
    """A task is a strip of rows of one head. Its scores are made, weighted, and then mixed."""

    def __init__(self, spec: Attention, knobs: Knobs, unit: VectorUnit, dot: Dot) -> None:
        self.spec, self.knobs, self.unit, self.dot = spec, knobs, unit, dot
        *self.batch_shape, self.rows, self.length = spec.weighting.shape
        self.builder = builder = Builder()
        self.queries, self.keys, self.values = (builder.argument("float32") for _ in range(3))
        self.weighting = RowWriter(builder, _unnormalized(spec), unit)
        self.result = builder.argument("float32")
        self.pitch = round_up(self.length, unit.lanes)
        self.packed_keys = builder.local(self.pitch * spec.depth, dot.weight)
        self.packed_values = builder.local(
            round_up(spec.width, unit.lanes) * self.pitch, dot.weight
        )
        # A fixed distance between the rows of scores spares each an address of its own.
        self.line = most(self.pitch) | unit.lanes
        self.scores = builder.local(self.knobs.rows * self.line)
        self.packed = builder.carried()  # One more than the head that this thread has packed.
        self.factors = builder.local(self.knobs.rows)
        self.sums = builder.local(self.knobs.rows * self.knobs.vectors * unit.lanes)

    def kernel(self) -> Kernel:
        builder = self.builder
        strips = Product(self.rows, 1, 1, batches=math.prod(self.batch_shape))
        grid = TileGrid(strips, Knobs(self.knobs.rows, 1, 1, 1, False), self.unit)
        packed = self.packed

        def pack(batch: Expr) -> None:
            with builder.when(tirx.NE(packed.load(0).astype("int64"), batch + 1)):
                self.pack(batch)
                builder.store(packed, 0, (batch + 1).astype("int32"))

        for strip in grid.visit(builder, pack):
            self._strip(strip)
        tile = f"{self.knobs.rows}x{self.knobs.vectors * self.unit.lanes}"
        stages = (builder.finish(grid.tasks),)
        return Kernel(f"attention {tile} {self.dot.name}", stages, multiplies=self.dot.weight)

    def pack(self, batch: Expr) -> None:
        spec, head = self.spec, unravel(batch, self.batch_shape)
        for at, line in self.in_vectors(self.keys, spec.keys, head, spec.depth, self.length):
            self.builder.store(self.packed_keys, at, line)
        for at, line in self.in_vectors(self.values, spec.values, head, self.length, spec.width):
            self.builder.store(self.packed_values, at, line)

    def in_vectors(
        self, source: Memory, where: Strided, head: list[Expr], rows: Size, columns: Size
    ) -> Iterator[tuple[Expr, Expr]]:
        """Each vector of a matrix, and its place in [vector, row, lane], as a tile reads them."""
        builder, lanes, (down, across) = self.builder, self.unit.lanes, where.strides[-2:]
        start = builder.let(where.start(head))
        if across == 1 or columns == 1:
            with builder.loop(0, rows) as row, builder.loop(0, ceil_div(columns, lanes)) as vector:
                line = source.load(start + row * down + vector * lanes, lanes)
                yield (vector * rows + row) * lanes, line
            return
        with builder.loop(0, ceil_div(columns, lanes)) as vector:
            places = [
                tirx.min(vector * lanes + lane, columns - 1) * across for lane in range(lanes)
            ]
            for row, count in builder.pieces(rows, lanes):
                block = [builder.let(source.load(start + at + row, lanes)) for at in places]
                for offset, line in enumerate(transposed(builder, block)[:count]):
                    yield (vector * rows + row + offset) * lanes, line

    def _strip(self, strip: Tile) -> None:
        builder, spec = self.builder, self.spec
        self.head = head = unravel(strip.batch, self.batch_shape)
        first = strip.row - strip.batch * self.rows

        def first_row(memory: Memory, where: Strided) -> Memory:
            return memory.after(builder.let(where.start(head) + first * where.strides[-2]))

        self.score(strip.rows, first_row(self.queries, spec.queries))
        with builder.loop(0, builder.opaque(strip.rows)) as at:

            def keep(output: int, column: Expr, x: Expr, _: Expr | None) -> None:
                if not output:
                    self.keep_weights(at, column, x)
                else:  # The largest power is 1, unless the row is empty.
                    inverse = elementwise.apply("divide", 1, elementwise.apply("at_least", x, 0.5))
                    builder.store(self.factors, at, inverse)

            self.weighting.write(strip.row + at, keep, self.scores.after(at * self.line))
        self.mix(strip.rows, first_row(self.result, spec.result))

    def score(self, rows: int, queries: Memory) -> None:
        left = [queries.after(at * self.spec.queries.strides[-2]) for at in range(rows)]
        for column, count in self._blocks(self.pitch):
            sums = self._product(left, self.packed_keys, self.spec.depth, column, count)
            for at, row in enumerate(sums):
                self.builder.store(self.scores, at * self.line + column, row)

    def keep_weights(self, row: Expr, column: Expr, weights: Expr) -> None:
        self.builder.store(self.scores, row * self.line + column, weights)

    def mix(self, rows: int, result: Memory) -> None:
        spec, left = self.spec, [self.scores.after(at * self.line) for at in range(rows)]
        for column, count in self._blocks(spec.width):
            for at, row in enumerate(self.mixed(left, column, count)):
                self.builder.store(self.sums, at * count, row)
            # In a loop, since LLVM spills the sums around the branches of `normalized`.
            with self.builder.loop(0, self.builder.opaque(rows)) as at:
                x = self.sums.load(at * count, count)
                x = self.normalized(at, x) if spec.softmax else x
                self.builder.store(result, at * spec.result.strides[-2] + column, x)

    def normalized(self, row: Expr, sums: Expr, shift: Expr | None = None) -> Expr:
        factor = self.builder.let(self.factors.load(row))
        x = sums * splat(factor, lanes_of(sums))
        x = x if shift is None else x + shift
        if self.spec.softmax and self.spec.softmax.clears_nan:
            return tirx.Select(self.is_cleared(row, factor), constant_like(x, 0), x)
        return x

    def is_cleared(self, row: Expr, factor: Expr) -> Expr:
        return tirx.isnan(factor)

    def mixed(self, left: list[Memory], column: Expr, count: int) -> list[Expr]:
        return self._product(left, self.packed_values, self.length, column, count)

    def _blocks(self, columns: Size) -> Iterator[tuple[Expr, int]]:
        """Each tile's first column, and its width."""
        lanes = self.unit.lanes
        for piece in self.builder.pieces(columns, self.knobs.vectors * lanes, lanes):
            self.builder.fence()
            yield piece

    def _product(
        self, left: list[Memory], right: Memory, length: Size, column: Expr, count: int
    ) -> list[Expr]:
        lanes = self.unit.lanes
        sums = Accumulators(self.builder, len(left), count, self.dot, lanes)
        weights = Weights(right, column * length, lanes, length * lanes)
        sums.add(left, weights, length, self.knobs.unroll)
        return sums.rows()
