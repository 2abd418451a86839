"""Where a template's results go, if not simply row after row into one tensor."""

from dataclasses import dataclass

from tvm import tirx

from ..ir.extents import Shape, Size
from .builder import Builder, Expr, Index, Memory, lane_range, lanes_of, ravel, unravel, within


@dataclass(frozen=True)
class PixelShuffle:
    """Each row holds a block of pixels of a larger map, which may be cropped."""

    blocks: tuple[int, ...]  # along each spatial axis
    starts: tuple[int, ...]  # that the crop takes off
    shape: Shape  # of the map: batch, spatial axes, channels
    lanes: int  # Every write starts at a multiple of it, and it divides the channels.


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
        self.memory, self._builder, self._shape, self._shuffle = memory, builder, shape, shuffle
        self._pitch = pitch or (shuffle.shape if shuffle else shape)[-1]

    def write(self, row: Expr, column: Index, value: Expr, count: Expr | None) -> None:
        builder, shuffle = self._builder, self._shuffle
        if shuffle is None:
            builder.store_first(self.memory, row * self._pitch + column, value, count)
            return
        image, *pixel = map(builder.let, unravel(row, self._shape[:-1]))
        extents, channels = shuffle.shape[1:-1], shuffle.shape[-1]
        for lane in range(0, lanes_of(value), shuffle.lanes):
            *phases, channel = unravel(column + lane, (*shuffle.blocks, channels))
            parts = zip(pixel, shuffle.blocks, phases, shuffle.starts, strict=True)
            place = [builder.let(at * block + phase - start) for at, block, phase, start in parts]
            sides = zip(place, extents, self._shape[1:-1], shuffle.blocks, strict=True)
            inside = [within(at, n) for at, n, whole, block in sides if n != whole * block]
            with builder.when(tirx.all(*inside) if inside else True):
                at = ravel([image, *place], shuffle.shape[:-1]) * self._pitch + channel
                builder.store(self.memory, at, lane_range(value, lane, lane + shuffle.lanes))
