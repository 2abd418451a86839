"""Attention in fp32, fused through its softmax: the scores never leave the thread's cache.

Queries, keys, values and the result are read and written where they lie, so splitting and merging
the heads costs no kernel.
"""

import math

from tvm import tirx

from ...ir.extents import Size, is_fixed, most, typical
from ..builder import Builder, Expr, Index, Memory, index, interleave, lane_range, unravel
from ..kernel import Kernel, ceil_div, round_up
from ..specs import Attention, Strided
from .accumulators import Accumulators, Weights
from .cost import choose_knobs
from .instructions import VectorUnit
from .rows import RowWriter
from .tiling import Knobs, Product, Tile, TileGrid


def attention(spec: Attention, unit: VectorUnit) -> Kernel:
    template = _Template(spec, unit)
    label = (
        f"attention {template.knobs.rows}x{template.knobs.vectors * unit.lanes} {template.dot.name}"
    )
    return Kernel(label, (template.builder.finish(template.write()),), multiplies="float32")


class _Template:
    def __init__(self, spec: Attention, unit: VectorUnit) -> None:
        self.spec, self.unit, self.dot = spec, unit, unit.dots["float32"]
        *self.batch_shape, self.rows, self.length = spec.weighting.shape
        # A tile that was fitted to a short sequence would hold the long ones back.
        rows, length = (min(most(n), max(typical(n), 48)) for n in (self.rows, self.length))
        product = Product(rows, min(spec.width, length), length)
        self.knobs = choose_knobs(product, self.dot, unit, row_bytes=4 * length)
        self.builder = builder = Builder()
        self.queries, self.keys, self.values = (builder.argument("float32") for _ in range(3))
        self.weighting = RowWriter(builder, spec.weighting, unit)
        self.result = builder.argument("float32")
        self.pitch = round_up(self.length, unit.lanes)
        self.packed_keys = builder.local(self.pitch * spec.depth)
        self.packed_values = builder.local(round_up(spec.width, unit.lanes) * self.length)
        # A fixed distance between the rows of scores spares each an address of its own.
        self.line = self.pitch if is_fixed(self.pitch) else most(self.pitch) | unit.lanes
        self.scores = builder.local(self.knobs.rows * self.line)

    def write(self) -> int:
        builder, spec = self.builder, self.spec
        strips = Product(self.rows, 1, 1, batches=math.prod(self.batch_shape))
        grid = TileGrid(strips, Knobs(self.knobs.rows, 1, 1, 1, False), self.unit)
        packed = builder.register(index(-1))

        def pack(batch: Expr) -> None:
            with builder.when(tirx.NE(packed.load(0), batch)):
                builder.assign(packed, batch)
                head = unravel(batch, self.batch_shape)
                self._pack(self.keys, spec.keys, head, spec.depth, self.length, self.packed_keys)
                self._pack(
                    self.values, spec.values, head, self.length, spec.width, self.packed_values
                )

        for strip in grid.visit(builder, pack):
            self._strip(strip)
        return grid.tasks

    def _pack(
        self,
        source: Memory,
        where: Strided,
        head: list[Expr],
        rows: Size,
        columns: Size,
        packed: Memory,
    ) -> None:
        """As [vector, row, lane], the order in which a tile reads it."""
        builder, lanes, (down, across) = self.builder, self.unit.lanes, where.strides[-2:]
        start = builder.let(where.start(head))
        if across == 1 or columns == 1:
            with builder.loop(0, rows) as row, builder.loop(0, ceil_div(columns, lanes)) as vector:
                line = source.load(start + row * down + vector * lanes, lanes)
                builder.store(packed, (vector * rows + row) * lanes, line)
            return
        with builder.loop(0, ceil_div(columns, lanes)) as vector:
            places = [
                tirx.min(vector * lanes + lane, columns - 1) * across for lane in range(lanes)
            ]
            for row, count in builder.pieces(rows, lanes):
                block = [builder.let(source.load(start + at + row, lanes)) for at in places]
                for offset, line in enumerate(self._transposed(block)[:count]):
                    builder.store(packed, (vector * rows + row + offset) * lanes, line)

    def _transposed(self, block: list[Expr]) -> list[Expr]:
        lanes, let = len(block), self.builder.let
        for _ in range(lanes.bit_length() - 1):
            pairs = [
                let(interleave([block[at], block[at + lanes // 2]])) for at in range(lanes // 2)
            ]
            block = [let(lane_range(pair, at, at + lanes)) for pair in pairs for at in (0, lanes)]
        return block

    def _strip(self, strip: Tile) -> None:
        builder, spec = self.builder, self.spec
        head, first = unravel(strip.batch, self.batch_shape), strip.row - strip.batch * self.rows

        def lines(memory: Memory, start: Index, pitch: Size) -> list[Memory]:
            start = builder.let(start)
            return [memory.after(start + at * pitch) for at in range(strip.rows)]

        def lines_of(memory: Memory, where: Strided) -> list[Memory]:
            return lines(memory, where.start(head) + first * where.strides[-2], where.strides[-2])

        scores = lines(self.scores, 0, self.line)
        self._multiply(
            lines_of(self.queries, spec.queries), self.packed_keys, spec.depth, self.pitch, scores
        )
        with builder.loop(0, strip.rows) as at:
            line = self.scores.after(at * self.line)
            self.weighting.write(
                strip.row + at, lambda _, column, x, __: builder.store(line, column, x), line
            )
        self._multiply(
            scores, self.packed_values, self.length, spec.width, lines_of(self.result, spec.result)
        )

    def _multiply(
        self, left: list[Memory], right: Memory, length: Size, columns: Size, results: list[Memory]
    ) -> None:
        builder, lanes = self.builder, self.unit.lanes
        for column, count in builder.pieces(columns, self.knobs.vectors * lanes, lanes):
            sums = Accumulators(builder, len(left), count, self.dot, lanes)
            sums.add(
                left,
                Weights(right, column * length, lanes, length * lanes),
                length,
                self.knobs.unroll,
            )
            for result, row in zip(results, sums.rows(), strict=True):
                builder.store(result, column, row)
