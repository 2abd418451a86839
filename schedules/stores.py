"""Where a template's results go, if not simply row after row into one tensor."""

from dataclasses import dataclass

from tvm import tirx

from ..ir.extents import Shape, Size
from .builder import (
    Builder,
    Expr,
    Index,
    Memory,
    index,
    lane_range,
    lanes_of,
    ravel,
    unravel,
    within,
)

_AHEAD_BYTES, _SHORTEST_FETCHED_RUN = 128, 4


@dataclass(frozen=True)
class PixelShuffle:
    """Each row of the result is one block of a larger map, which may be cropped.

    All but `lanes` have an entry for each axis of the map. With channels first, 48 filters that
    enlarge 180x320 pixels four times have a grid of (1, 1, 180, 320) blocks of (1, 3, 4, 4).
    """

    grid: Shape
    block: tuple[int, ...]
    starts: tuple[int, ...]  # that the crop takes off
    shape: Shape
    lanes: int  # So many columns, from any multiple of it, stay adjacent in the map.

    @property
    def cropped_axes(self) -> list[int]:
        return [at for at, n in enumerate(self.shape) if n != self.grid[at] * self.block[at]]

    def places(self, builder: Builder, row: Expr, column: Index, lanes: int) -> list[list[Expr]]:
        """The coordinates in the map of each run of adjacent columns."""
        cells = zip(_coordinates(row, self.grid), self.block, self.starts, strict=True)
        corner = [builder.let(cell * side - start) for cell, side, start in cells]
        offsets = (_coordinates(column + at, self.block) for at in range(0, lanes, self.lanes))
        return [[builder.let(a + b) for a, b in zip(corner, x, strict=True)] for x in offsets]

    def fetch_ahead(self, builder: Builder, address: Expr) -> None:
        """With channels first, a block touches more rows than the hardware would follow."""
        if self.grid[-1] != 1 and self.lanes >= _SHORTEST_FETCHED_RUN:
            builder.prefetch(address + tirx.const(_AHEAD_BYTES, "uint64"))

    def clamped(self, place: list[Expr]) -> list[Expr]:
        """A run that the crop drops is moved into the map, so that it reads nothing outside."""
        place, last = list(place), (*[1] * len(self.shape[1:]), self.lanes)
        for axis in self.cropped_axes:
            end = index(self.shape[axis] - last[axis])
            place[axis] = tirx.max(tirx.min(place[axis], end), index(0))
        return place


def _coordinates(flat: Index, shape: Shape) -> list[Expr]:
    """With no arithmetic for the axes of one element."""
    found = iter(unravel(flat, [n for n in shape if n != 1]))
    return [index(0) if n == 1 else next(found) for n in shape]


class Store:
    """One tensor that gets the results, which have `shape` before any shuffle."""

    def __init__(
        self,
        builder: Builder,
        memory: Memory,
        shape: Shape,
        pitch: Size,
        shuffle: PixelShuffle | None,
    ) -> None:
        self.memory, self._builder, self._shuffle = memory, builder, shuffle
        self._pitch = pitch or (shuffle.shape if shuffle else shape)[-1]

    def write(self, row: Expr, column: Index, value: Expr, count: Expr | None) -> None:
        builder, shuffle = self._builder, self._shuffle
        if shuffle is None:
            builder.store_first(self.memory, row * self._pitch + column, value, count)
            return
        for run, place in enumerate(shuffle.places(builder, row, column, lanes_of(value))):
            inside = [within(place[axis], shuffle.shape[axis]) for axis in shuffle.cropped_axes]
            with builder.when(tirx.all(*inside) if inside else True):
                at = ravel(place[:-1], shuffle.shape[:-1]) * self._pitch + place[-1]
                lanes = lane_range(value, run * shuffle.lanes, (run + 1) * shuffle.lanes)
                builder.store(self.memory, at, lanes)
                shuffle.fetch_ahead(builder, self.memory.address(at))
