"""The tiles that convolution and matrix product share, and the order of their visits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ..builder import Builder, Expr, index, unravel
from ..kernel import ceil_div
from .instructions import VectorUnit


@dataclass(frozen=True)
class Product:
    """`batches` x `groups` products of a rows x reduction matrix and a reduction x columns one."""

    rows: int
    columns: int
    reduction: int
    groups: int = 1
    batches: int = 1
    # Each row has an address of its own, which takes a scalar register.
    scattered_rows: bool = False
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


def row_tiles(rows: int, tile_rows: int) -> tuple[int, int, int]:
    """Even tiles: their count, their greatest height, and how many are not one row shorter."""
    count = ceil_div(rows, tile_rows)
    height = ceil_div(rows, count)
    return count, height, rows - count * (height - 1)


def even_rows(builder: Builder, rows: int, tile_rows: int) -> Iterator[tuple[Expr, Expr, int]]:
    """Yields a tile's number, first row and height, in a loop for each height."""
    count, height, tall = row_tiles(rows, tile_rows)
    with builder.loop(0, tall) as tile:
        yield tile, tile * height, height
    if tall < count:
        with builder.loop(tall, count) as tile:
            yield tile, tile * (height - 1) + tall, height - 1


def block_widths(block: Expr, columns: int, width: int) -> list[tuple[int, Expr]]:
    """Each width that a block of columns can have, and when it has it."""
    full, rest = divmod(columns, width)
    return [(width, block < full)] * bool(full) + [(rest, block >= full)] * bool(rest)


class TileGrid:
    """Numbers the tiles so that neighbouring tasks share what is in the cache."""

    def __init__(self, product: Product, knobs: Knobs, unit: VectorUnit) -> None:
        self._product, self._chunk, self._width = product, knobs.chunk, knobs.vectors * unit.lanes
        self._count, self._height, self._tall = row_tiles(product.rows, knobs.rows)
        self._blocks = ceil_div(product.columns, self._width)
        chunks = ceil_div(self._count, knobs.chunk)
        self._part = self._blocks // knobs.parts
        assert self._part * knobs.parts == self._blocks
        self._shape = (
            product.batches,
            knobs.parts,
            chunks,
            product.groups,
            self._part,
            knobs.chunk,
        )
        self.tasks = int(np.prod(self._shape))

    def visit(
        self, builder: Builder, prepare: Callable[[Expr], None] | None = None
    ) -> Iterator[Tile]:
        """Open the task loop, and yield once in the branch for each size of tile.

        `prepare` writes what comes first in every task. It is given the batch.
        """
        product, count, tall = self._product, self._count, self._tall
        with builder.loop(builder.begin, builder.end) as task:
            batch, part, chunk, group, block, place = map(builder.let, unravel(task, self._shape))
            block = builder.let(part * self._part + block)
            if prepare:
                prepare(batch)
            number = builder.let(chunk * self._chunk + place)
            shortened = tirx.max(number - tall, index(0)) if tall < count else 0
            row = builder.let(batch * product.rows + number * self._height - shortened)
            column = builder.let(block * self._width)
            heights = [(self._height, number < tall)]
            if tall < count:
                heights.append((self._height - 1, tirx.all(number >= tall, number < count)))
            widths = block_widths(block, product.columns, self._width)
            for rows, row_condition in heights:
                for columns, column_condition in widths:
                    with builder.when(tirx.all(row_condition, column_condition)):
                        yield Tile(batch, row, rows, group, column, columns, place)
