"""Attention over caches that grow in place. One stage appends to them, and the next attends.

The caches lie as the tiles read them: keys as [head, vector of tokens, channel, lane], and values
as [head, block of channels, token, channel]. Whatever lies past their length is never used, so a
failed run or a truncation has nothing to undo.
"""

import math
from collections.abc import Iterator

from tvm import tirx

from .. import elementwise
from ..builder import (
    Builder,
    Expr,
    Memory,
    constant_like,
    index,
    lane_range,
    reduced,
    splat,
    unravel,
)
from ..kernel import Kernel, Stage, ceil_div
from ..specs import CachedAttention, Heads, Strided
from .accumulators import Accumulators, Weights
from .instructions import VectorUnit

_TILE_ROWS, _TOKENS_PER_TASK, _UNROLL = 6, 32, 4
_HIDDEN = -1e30  # A bias from here down leaves no weight, unless it hides the whole row.


def cached_attention(spec: CachedAttention, unit: VectorUnit) -> Kernel:
    stages = _Template(spec, unit).append(), _Template(spec, unit).attend()
    return Kernel(f"cached attention {unit.dots['float32'].name}", stages, multiplies="float32")


def _row(memory: Memory, where: Strided, head: list[Expr], token: Expr) -> Memory:
    return memory.after(where.start(head) + token * where.strides[-2])


class _Template:
    def __init__(self, spec: CachedAttention, unit: VectorUnit) -> None:
        self.spec, self.lanes, self.dot = spec, unit.lanes, unit.dots["float32"]
        self.builder = builder = Builder()
        self.queries, self.keys, self.values, self.key_cache, self.value_cache = (
            builder.argument("float32") for _ in range(5)
        )
        self.bias = builder.argument("float32") if spec.bias else None
        self.query_tables, self.key_tables = (
            [builder.argument("float32") for _ in x.rotation or ()]
            for x in (spec.queries, spec.keys)
        )
        self.result = builder.argument("float32")
        self.depth, self.width = spec.keys.shape[-1], spec.values.shape[-1]
        self.length = spec.past + spec.keys.shape[-2]
        self.vectors = 4 if unit.registers > 16 and self.dot.steps == 1 else 2
        self.line = spec.capacity + self.lanes  # between the rows of scores

    def append(self) -> Stage:
        builder, spec, lanes = self.builder, self.spec, self.lanes
        *batch, tokens, _ = spec.keys.shape
        rows, rotated = math.prod(batch) * tokens, builder.local(self.depth)
        stop = tirx.min(builder.end * _TOKENS_PER_TASK, index(rows))
        with builder.loop(builder.begin * _TOKENS_PER_TASK, stop) as row:
            number, token = map(builder.let, unravel(row, (math.prod(batch), tokens)))
            head = unravel(number, batch)
            place = builder.let(number * spec.capacity + spec.past + token)
            for at, x in self._rotated(self.keys, self.key_tables, spec.keys, head, token):
                builder.store(rotated, at, x)
            vector, lane = unravel(place, (1, lanes))
            start = builder.let(vector * (self.depth * lanes) + lane)
            with builder.loop(0, self.depth) as channel:
                builder.store(self.key_cache, start + channel * lanes, rotated.load(channel))
            values = _row(self.values, spec.values.where, head, token)
            for column, count, block in self._value_blocks(number * spec.capacity):
                builder.store(block, (spec.past + token) * count, values.load(column, count))
        return builder.finish(ceil_div(rows, _TOKENS_PER_TASK))

    def _value_blocks(self, cache: Expr) -> Iterator[tuple[Expr, int, Memory]]:
        """Each block's first channel, its width, and where one head's part of it starts."""
        for column, count in self.builder.pieces(self.width, self.vectors * self.lanes):
            start = self.builder.let(cache * self.width + column * self.spec.capacity)
            yield column, count, self.value_cache.after(start)

    def _rotated(
        self, source: Memory, tables: list[Memory], heads: Heads, head: list[Expr], token: Expr
    ) -> Iterator[tuple[Expr, Expr]]:
        """Each vector of one token's channels, and its place."""
        row, depth = _row(source, heads.where, head, token), heads.shape[-1]
        if heads.rotation is None:
            for at, lanes in self.builder.pieces(depth, self.lanes):
                yield at, row.load(at, lanes)
            return
        cosines, sines = (_row(*x, head, token) for x in zip(tables, heads.rotation, strict=True))
        for at, lanes in self.builder.pieces(half := depth // 2, self.lanes):
            x, y = (self.builder.let(row.load(at + side, lanes)) for side in (0, half))
            yield at, x * cosines.load(at, lanes) - y * sines.load(at, lanes)
            yield at + half, y * cosines.load(at + half, lanes) + x * sines.load(at + half, lanes)

    def attend(self) -> Stage:
        """A tile's rows are a few tokens of the heads that share their keys."""
        builder, spec = self.builder, self.spec
        *batch, tokens, _ = spec.queries.shape
        sharing = math.prod(batch) // math.prod(spec.keys.shape[:-2])
        heads = max(n for n in range(1, _TILE_ROWS + 1) if sharing % n == 0)
        together = _TILE_ROWS // heads
        self.packed = builder.local(_TILE_ROWS * self.depth)
        self.scores = builder.local(_TILE_ROWS * self.line + self.vectors * self.lanes)
        self.factors = builder.local(_TILE_ROWS)
        self.sums = builder.local(_TILE_ROWS * self.vectors * self.lanes)
        grid = (math.prod(batch) // heads, ceil_div(tokens, together))
        with builder.loop(builder.begin, builder.end) as task:
            part, strip = map(builder.let, unravel(task, grid))
            first, is_whole = builder.let(strip * together), (strip + 1) * together <= tokens
            cache = builder.let(tirx.truncdiv(part * heads, sharing) * spec.capacity)
            with builder.when(is_whole):
                self._tile(cache, part * heads, heads, first, together)
            if together > 1:
                with builder.when(tirx.Not(is_whole)), builder.loop(first, tokens) as token:
                    self._tile(cache, part * heads, heads, token, 1)
        return builder.finish(math.prod(grid))

    def _tile(self, cache: Expr, first_head: Expr, heads: int, first: Expr, tokens: int) -> None:
        builder, spec, rows = self.builder, self.spec, heads * tokens

        def each_row() -> Iterator[tuple[Expr, list[Expr], Expr]]:
            with builder.loop(0, builder.opaque(rows)) as row:
                token, head = unravel(row, (tokens, heads))
                place = unravel(first_head + head, spec.queries.shape[:-2])
                yield row, list(map(builder.let, place)), builder.let(first + token)

        live = builder.register(index(0 if spec.bias else self.length))
        for row, head, token in each_row():
            for at, x in self._rotated(self.queries, self.query_tables, spec.queries, head, token):
                builder.store(self.packed, row * self.depth + at, x * constant_like(x, spec.scale))
            if self.bias and spec.bias:
                end = self._last_live(_row(self.bias, spec.bias, head, token))
                builder.assign(live, tirx.max(live.load(0), end))
        length = builder.let(live.load(0))
        self._score(cache, rows, length)
        for row, head, token in each_row():
            bias = _row(self.bias, spec.bias, head, token) if self.bias and spec.bias else None
            self._weigh(row, bias, length)
        for column, count in self._mix(cache, rows, length):
            for row, head, token in each_row():
                factor = builder.let(self.factors.load(row))
                x = self.sums.load(row * count, count) * splat(factor, count)
                if spec.clears_nan:
                    x = tirx.Select(tirx.isnan(factor), constant_like(x, 0), x)
                builder.store(_row(self.result, spec.result, head, token), column, x)

    def _exists(self, start: Expr, length: Expr) -> Expr:
        """For each lane of a vector of tokens."""
        places = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), self.lanes)
        return places < splat((length - start).astype("int32"), self.lanes)

    def _last_live(self, bias: Memory) -> Expr:
        """One past the last token that the bias leaves any weight."""
        builder, lanes, length = self.builder, self.lanes, index(self.length)
        ends = builder.register(zero := splat(tirx.const(0, "int32"), lanes))
        with builder.loop(0, ceil_div(self.length, lanes)) as vector:
            x = builder.let(bias.load(vector * lanes, lanes))
            places = tirx.Ramp((vector * lanes + 1).astype("int32"), tirx.const(1, "int32"), lanes)
            own = tirx.Select(x <= constant_like(x, _HIDDEN), zero, places)
            own = tirx.Select(self._exists(vector * lanes, length), own, zero)
            builder.assign(ends, tirx.Max(ends.load(0), own))
        end = reduced(builder, tirx.Max, ends.load(0)).astype("int64")
        return tirx.Select(end > 0, end, length)

    def _score(self, cache: Expr, rows: int, length: Expr) -> None:
        builder, lanes, depth = self.builder, self.lanes, self.depth
        left, width = [self.packed.after(at * depth) for at in range(rows)], self.vectors * lanes
        with builder.loop(0, tirx.truncdiv(length + (width - 1), width)) as block:
            builder.fence()
            sums = Accumulators(builder, rows, width, self.dot, lanes)
            start = builder.let((cache + block * width) * depth)
            sums.add(left, Weights(self.key_cache, start, lanes, depth * lanes), depth, _UNROLL)
            for at, row in enumerate(sums.rows()):
                builder.store(self.scores, at * self.line + block * width, row)

    def _weigh(self, row: Expr, bias: Memory | None, length: Expr) -> None:
        """Leaves the powers, and the inverse of their sum."""
        builder, lanes, scores = self.builder, self.lanes, self.scores.after(row * self.line)
        count, lowest = tirx.truncdiv(length + (lanes - 1), lanes), tirx.const(-math.inf, "float32")
        peak = builder.register(splat(lowest, lanes))
        with builder.loop(0, count) as vector:
            x = scores.load(vector * lanes, lanes)
            x = x if bias is None else x + bias.load(vector * lanes, lanes)
            x = builder.let(
                tirx.Select(self._exists(vector * lanes, length), x, splat(lowest, lanes))
            )
            builder.store(scores, vector * lanes, x)
            builder.assign(peak, tirx.Max(peak.load(0), x))
        largest = reduced(builder, tirx.Max, peak.load(0))
        total = builder.register(splat(tirx.const(0, "float32"), lanes))
        with builder.loop(0, count) as vector:
            shifted = elementwise.apply("subtract", scores.load(vector * lanes, lanes), largest)
            x = builder.kept(elementwise.apply("exp_of_negative", shifted))
            builder.store(scores, vector * lanes, x)
            builder.assign(total, total.load(0) + x)
        # The largest power is 1, unless there are no keys.
        whole = elementwise.apply("at_least", reduced(builder, tirx.Add, total.load(0)), 0.5)
        inverse = elementwise.apply("divide", 1, whole)
        builder.store(self.factors, row, inverse)

    def _mix(self, cache: Expr, rows: int, length: Expr) -> Iterator[tuple[Expr, int]]:
        """Leaves each block of channels in `sums`, and yields its start and its width."""
        builder, lanes = self.builder, self.lanes
        for column, count, block in self._value_blocks(cache):
            builder.fence()
            zero, starts = splat(tirx.const(0, "float32"), lanes), range(0, count, lanes)
            sums = [[builder.register(zero) for _ in starts] for _ in range(rows)]
            with builder.loop(0, length) as token:
                loaded = [builder.let(block.load(token * count + at, lanes)) for at in starts]
                for row, totals in enumerate(sums):
                    weight = builder.let(splat(self.scores.load(row * self.line + token), lanes))
                    for total, x in zip(totals, loaded, strict=True):
                        builder.assign(total, weight * x + total.load(0))
            for row, totals in enumerate(sums):
                for at, total in zip(starts, totals, strict=True):
                    x = lane_range(total.load(0), 0, min(lanes, count - at))
                    builder.store(self.sums, row * count + at, x)
            yield column, count
