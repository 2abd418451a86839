"""The register tile that convolution and matrix product share, and the order of its visits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ..builder import Builder, Expr, Index, Memory, first_lanes, index, splat, unravel
from ..kernel import ceil_div
from .instructions import Dot, VectorUnit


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


@dataclass(frozen=True)
class Knobs:
    rows: int  # of a tile
    vectors: int  # across a tile
    chunk: int  # row tiles that use one block of weights before the next block is touched
    unroll: int
    prefetch: bool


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
        self._shape = (product.batches, chunks, product.groups, self._blocks, knobs.chunk)
        self.tasks = int(np.prod(self._shape))

    def visit(
        self, builder: Builder, prepare: Callable[[Expr], None] | None = None
    ) -> Iterator[Tile]:
        """Open the task loop, and yield once in the branch for each size of tile.

        `prepare` writes what comes first in every task. It is given the batch.
        """
        product, count, tall = self._product, self._count, self._tall
        with builder.loop(builder.begin, builder.end) as task:
            batch, chunk, group, block, place = map(builder.let, unravel(task, self._shape))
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


@dataclass(frozen=True)
class Weights:
    """Where the weights for one step of the reduction lie."""

    memory: Memory
    start: Expr
    step_stride: int
    vector_stride: int


class Accumulators:
    """A tile's sums, held in registers."""

    def __init__(self, builder: Builder, rows: int, columns: int, dot: Dot, lanes: int) -> None:
        self._builder, self._columns, self._dot, self._lanes = builder, columns, dot, lanes
        zero = splat(tirx.const(0, dot.accumulator), lanes)
        vectors = range(ceil_div(columns, lanes))
        self._sums = [[builder.register(zero) for _ in vectors] for _ in range(rows)]

    def add(
        self,
        rows: Sequence[Memory],
        weights: Weights,
        length: int,
        unroll: int,
        prefetch: tuple[Expr, int] | None = None,
    ) -> None:
        """Add the products over `length` adjacent activations of each row.

        `prefetch` is an address and how many bytes it advances with each step.
        """
        whole, together = length // self._dot.depth, self._dot.steps
        if whole >= unroll:
            with self._builder.loop(0, whole // unroll) as outer:
                if prefetch:
                    address, stride = prefetch
                    self._builder.prefetch(address + (outer * (unroll * stride)).astype("uint64"))
                for inner in range(0, unroll, together):
                    self._step(
                        rows,
                        weights,
                        [outer * unroll + inner + at for at in range(together)],
                        length,
                    )
        rest = range(whole - whole % unroll, ceil_div(length, self._dot.depth))
        for first in range(0, len(rest), together):
            self._step(rows, weights, rest[first : first + together], length)

    def rows(self) -> list[Expr]:
        return [first_lanes([total.load(0) for total in row], self._columns) for row in self._sums]

    def _step(
        self, rows: Sequence[Memory], weights: Weights, steps: Sequence[Index], length: int
    ) -> None:
        builder, dot, size = self._builder, self._dot, self._lanes * self._dot.depth
        starts = [weights.start + step * weights.step_stride for step in steps]
        columns = [
            [
                builder.let(weights.memory.load(at + v * weights.vector_stride, size))
                for at in starts
            ]
            for v in range(len(self._sums[0]))
        ]
        for memory, sums in zip(rows, self._sums, strict=True):
            xs = [
                builder.let(splat(self._word(memory, step, length), self._lanes)) for step in steps
            ]
            for total, ws in zip(sums, columns, strict=True):
                operands = (xs, ws) if dot.int16_steps else (xs[0], ws[0])
                builder.assign(total, dot.apply(total.load(0), *operands))

    def _word(self, memory: Memory, step: Index, length: int) -> Expr:
        dot = self._dot
        word = memory.load(step * dot.depth, dot.depth)
        if dot.depth == 1:
            return word
        word = tirx.reinterpret("int32", word)
        if (
            isinstance(step, int)
            and (step + 1) * dot.depth > length
            and dot.accumulator == "float32"
        ):
            # What follows the run meets a zero weight, but may be a NaN.
            return word & tirx.const((1 << 32 // dot.depth * (length % dot.depth)) - 1, "int32")
        return word
