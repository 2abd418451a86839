"""The tiles that convolution and matrix product share, and the order of their visits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from ...ir.extents import Size, choose, is_fixed, least, most, typical
from ..builder import Builder, Expr, index, unravel
from ..kernel import ceil_div
from .instructions import VectorUnit

# With so many tiles, a last one that mostly repeats the one before costs little.
_MANY_TILES = 48
_SHORT_ROWS = 512


@dataclass(frozen=True)
class Product:
    """`batches` x `groups` products of a rows x reduction matrix and a reduction x columns one."""

    rows: Size
    columns: Size
    reduction: Size
    groups: int = 1
    batches: Size = 1
    # Each row has an address of its own, which takes a scalar register.
    scattered_rows: bool = False
    is_mostly_plain: bool = False  # Most tiles make do with one address all the same.
    has_epilogue: bool = False  # whose operands need registers beside the sums
    run: int = 0  # how many activations follow each such address


@dataclass(frozen=True)
class Knobs:
    rows: int  # of a tile
    vectors: int  # across a tile
    chunk: int  # row tiles that use one block of weights before the next block is touched
    unroll: int
    prefetch: bool
    # The blocks of columns are visited in so many parts, each of which meets all rows in turn.
    parts: int = 1
    winograd: bool = False  # Then `chunk` counts patches.
    widens: bool = False  # bf16 is multiplied in fp32, though the CPU has an instruction for it.
    apart: bool = False  # A convolution that could run inside its depthwise reader does not.


@dataclass(frozen=True)
class Tile:
    """Where a tile lies is known at run time, and its size now."""

    batch: Expr
    row: Expr  # counted across batches
    rows: int
    group: Expr
    column: Expr  # within the group
    columns: int
    place_in_chunk: Expr
    count: Expr | None = None  # how many of its columns exist, unless all do


def row_tiles(rows: int, tile_rows: int) -> tuple[int, int, int]:
    """Even tiles: their count, their greatest height, and how many are not one row shorter."""
    count = ceil_div(rows, tile_rows)
    height = ceil_div(rows, count)
    return count, height, rows - count * (height - 1)


class Cover:
    """Tiles that cover an extent. One that is fixed gets even tiles.

    One that varies gets tiles of the full size, then the smallest of a few that covers the rest.
    That one is moved back to end where the extent does, so it writes some results a second time.
    """

    def __init__(self, extent: Size, size: int, finely: bool = False) -> None:
        """`finely` spends more code on sizes for the rest."""
        self.extent = extent
        if is_fixed(extent):
            self.count, self._step, self._tall = row_tiles(extent, size)
            self._sizes = [self._step, *[self._step - 1] * (self._tall < self.count)]
            return
        size = min(size, most(extent))
        sizes = {size, *((ceil_div(size, 3), ceil_div(2 * size, 3)) if finely else ())}
        if typical(extent) < _MANY_TILES * size:
            sizes.add(typical(extent) % size or size)
        if least(extent) < min(sizes):
            sizes.add(1)
        self._sizes = sorted(sizes, reverse=True)
        self._step = self._sizes[-1]  # the largest that fits in the extent
        for larger in reversed(self._sizes[:-1]):
            self._step = choose(extent - larger, larger, self._step)
        self.count = ceil_div(extent, self._step)

    def tiles(self, builder: Builder, number: Expr) -> list[tuple[int, Expr, Expr]]:
        """Each size that a tile can have, where it then starts, and when it has it."""
        if is_fixed(self.extent):
            tall, count = self._tall, self.count
            shortened = tirx.max(number - tall, index(0)) if tall < count else 0
            start = builder.let(number * self._step - shortened)
            tests = [number < tall, tirx.all(number >= tall, number < count)]
            return [(size, start, test) for size, test in zip(self._sizes, tests, strict=False)]
        start = builder.let(number * self._step)
        needed = builder.let(tirx.min(self.extent - start, index(self._step)))
        return [
            (
                size,
                builder.opaque(tirx.min(start, index(self.extent - size))),
                tirx.all(needed > fewer, needed <= size),
            )
            for size, fewer in zip(self._sizes, [*self._sizes[1:], 0], strict=True)
        ]

    def each(self, builder: Builder) -> Iterator[tuple[Expr, Expr, int]]:
        """Yields a tile's number, start and size, in a loop or a branch for each size."""
        if is_fixed(self.extent):
            with builder.loop(0, self._tall) as tile:
                yield tile, tile * self._step, self._step
            if self._tall < self.count:
                with builder.loop(self._tall, self.count) as tile:
                    yield tile, tile * (self._step - 1) + self._tall, self._step - 1
            return
        with builder.loop(0, self.count) as tile:
            for size, start, condition in self.tiles(builder, tile):
                with builder.when(condition):
                    yield tile, builder.let(start), size


def block_widths(block: Expr, columns: int, width: int) -> list[tuple[int, Expr]]:
    """Each width that a block of columns can have, and when it has it."""
    full, rest = divmod(columns, width)
    return [(width, block < full)] * bool(full) + [(rest, block >= full)] * bool(rest)


class TileGrid:
    """Numbers the tiles so that neighbouring tasks share what is in the cache."""

    def __init__(self, product: Product, knobs: Knobs, unit: VectorUnit) -> None:
        self._product, self._width, self._lanes = product, knobs.vectors * unit.lanes, unit.lanes
        # Sequences are often so short that the last tile matters.
        is_short = not product.scattered_rows and typical(product.rows) < _SHORT_ROWS
        self._rows = Cover(product.rows, knobs.rows, finely=is_short)
        blocks, count = ceil_div(product.columns, self._width), self._rows.count
        chunks = ceil_div(count, knobs.chunk)
        self.chunk = knobs.chunk if is_fixed(count) or knobs.chunk == 1 else ceil_div(count, chunks)
        self._part = blocks // knobs.parts
        assert self._part * knobs.parts == blocks
        self._shape = (product.batches, knobs.parts, chunks, product.groups, self._part, self.chunk)
        self.tasks = math.prod(self._shape)

    def visit(
        self, builder: Builder, prepare: Callable[[Expr], None] | None = None
    ) -> Iterator[Tile]:
        """Open the task loop, and yield once in the branch for each size of tile.

        `prepare` writes what comes first in every task. It is given the batch.
        """
        with builder.loop(builder.begin, builder.end) as task:
            batch, part, chunk, group, block, place = map(builder.let, unravel(task, self._shape))
            block = builder.let(part * self._part + block)
            if prepare:
                prepare(batch)
            number = builder.let(chunk * self.chunk + place)
            tiles = self._rows.tiles(builder, number)
            firsts = {
                start: builder.let(batch * self._product.rows + start) for _, start, _ in tiles
            }
            column = builder.let(block * self._width)
            for rows, start, condition in tiles:
                for first, columns, count in self._columns(builder, block, column, condition):
                    yield Tile(batch, firsts[start], rows, group, first, columns, place, count)

    def _columns(
        self, builder: Builder, block: Expr, column: Expr, condition: Expr
    ) -> Iterator[tuple[Expr, int, Expr | None]]:
        columns = self._product.columns
        if is_fixed(columns):
            for width, has_width in block_widths(block, columns, self._width):
                with builder.when(tirx.all(condition, has_width)):
                    yield column, width, None
            return
        with builder.when(tirx.all(condition, column + self._width <= columns)):
            yield column, self._width, None
        with (
            builder.when(tirx.all(condition, column + self._width > columns)),
            builder.loop(0, tirx.truncdiv(columns - column + self._lanes - 1, self._lanes)) as at,
        ):
            first = builder.let(column + at * self._lanes)
            yield first, self._lanes, builder.let(tirx.min(columns - first, self._lanes))
