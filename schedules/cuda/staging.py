"""How a product's operands get from device memory to shared memory, and how they lie there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from ..builder import Expr
from ..kernel import ceil_div
from ..parameters import Scalar
from .builder import WIDEST, Condition, Global, GpuBuilder, address, divide, int32, item_bytes
from .devices import Gpu

_BANK_BYTES = 128


@dataclass(frozen=True)
class Fetched:
    """An operand in device memory."""

    memory: Global
    # From a row of the tile and a place in the reduction, to an element and whether it exists.
    locate: Callable[[Expr, Expr], tuple[Expr, Condition]]
    run: int  # elements that are adjacent and aligned along the reduction
    rows_are_adjacent: bool = False
    fill: Scalar = 0  # the byte that stands for what does not exist


@dataclass(frozen=True)
class Rows:
    start: Expr
    pitch: int
    swizzled: bool

    def at(self, row: Expr, byte: Expr) -> Expr:
        """The swizzle puts a chunk of eight rows in different banks, and repeats every eight."""
        if self.swizzled:
            line = divide(row, _BANK_BYTES // self.pitch)[0]
            byte = int32(byte) ^ (divide(line, self.pitch // WIDEST)[1] * WIDEST)
        return self.start + (row * self.pitch + byte)


class Copy:
    """One operand's part of each stage, which lies `offset` bytes into the stage's slot.

    What the device cannot copy by itself waits in registers between `start` and `finish`.
    """

    def __init__(
        self, builder: GpuBuilder, gpu: Gpu, side: Fetched, rows: int, depth: int, offset: int
    ) -> None:
        self._builder, self._side, self._offset = builder, side, offset
        self._rows, self._depth = rows, depth
        self._width = side.run * item_bytes(side.memory.dtype)
        self._turns = ceil_div(rows * depth // self._width, builder.threads)
        self._words = ceil_div(self._width, 4)
        is_async = gpu.copies_async(self._width)
        self._held = None if is_async else builder.array(self._turns * self._words, "uint32", 0)

    def start(self, step: Expr, slot: Expr) -> None:
        builder, side = self._builder, self._side
        fill = builder.scalar(side.fill, "uint32") * tirx.const(0x01010101, "uint32")
        for turn, row, place in self._pieces():
            along = step * (self._depth // self._width) + place
            at, inside = side.locate(row, builder.let(along * side.run))
            source = side.memory.pointer, at, tirx.const(True, "bool") if inside is True else inside
            if self._held is None:
                name = f"gpu_fetch<{self._width}, {int(not side.fill)}>"
                builder.call(name, self._at(slot, row, place), *source, fill)
            else:
                words = address(self._held, turn * self._words)
                name = f"gpu_hold<{self._width}, {int(side.memory.fresh)}>"
                builder.call(name, words, *source, fill)

    def finish(self, slot: Expr) -> None:
        if self._held is None:
            return
        for turn, row, place in self._pieces():
            words, to = address(self._held, turn * self._words), self._at(slot, row, place)
            self._builder.call(f"gpu_store_shared<{self._width}>", words, to)

    def _at(self, slot: Expr, row: Expr, place: Expr) -> Expr:
        return Rows(slot + self._offset, self._depth, True).at(row, place * self._width)

    def _pieces(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Yields, inside a loop, the thread's turn, its row, and which run of that row."""
        builder, rows, per_row = self._builder, self._rows, self._depth // self._width
        with builder.repeat(self._turns) as turn:
            piece = builder.let(turn * builder.threads + builder.thread)
            # A warp then takes 8 rows by 4 words: whole sectors, and all banks.
            if self._side.rows_are_adjacent:
                four, eight, place, row = builder.unravel(piece, (per_row // 4, rows // 8, 4, 8))
                row, place = eight * 8 + row, four * 4 + place
            elif builder.threads % per_row == 0:  # Each thread keeps its place along the row.
                row, place = divide(builder.thread, per_row)
                row += turn * (builder.threads // per_row)
            else:
                row, place = divide(piece, per_row)
            with builder.when(rows * per_row % builder.threads == 0 or piece < rows * per_row):
                yield turn, builder.let(row), builder.let(place)
