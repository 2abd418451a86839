"""Attention whose two products run on integers of 8 or 16 bits, with scales found at run time.

Each channel of a head's keys and values is centred on its mean, and gets a scale of its own. So
neither a bias nor a strong channel costs the others bits, and a weight that rounds to zero stands
for the mean value. The keys' scales go into the queries, which are then scaled row by row.
Positions that every query masks are left out, since padding and unused caches may hold anything.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from ...ir.extents import Size, is_fixed, most
from .. import elementwise
from ..builder import (
    Expr,
    Index,
    Memory,
    bitcast,
    cast,
    constant_like,
    first_lanes,
    index,
    lanes_of,
    reduced,
    rounded,
    splat,
    unravel,
    within,
)
from ..epilogue import Result
from ..kernel import Kernel, ceil_div, round_up
from ..specs import Attention, Strided
from .accumulators import Accumulators, Weights
from .attention import AttentionTemplate
from .instructions import Dot, VectorUnit, retyped
from .rows import RowWriter
from .tiling import Knobs

_INT32 = 2**31 - 1
_SMALLEST_REACH = 1e-30
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly between two integers.
_MASKED = -1000  # A mask adds less than this. Exporters use -10,000 or lower.

# From a position and a channel to the values from there on, of which there are so many.
_Lines = Callable[[Index, Index, int], Expr]


@dataclass(frozen=True)
class _Levels:
    """The largest integer that each operand is rounded to."""

    scores: int  # of queries and keys
    weights: int
    values: int


def attention_dot(spec: Attention, unit: VectorUnit) -> Dot:
    """Without a four-way instruction, 8 bits are held in 16, where nothing can saturate."""
    if not spec.integers or "int16" not in unit.dots:
        return unit.dots["float32"]
    return unit.dots["uint8" if spec.integers == 8 and not unit.dots["uint8"].forms else "int16"]


def integer_attention(spec: Attention, knobs: Knobs, unit: VectorUnit) -> Kernel:
    return _Template(spec, knobs, unit).kernel()


class _Template(AttentionTemplate):
    def __init__(self, spec: Attention, knobs: Knobs, unit: VectorUnit) -> None:
        self.levels = (
            _Levels(127, 255, 127)
            if spec.integers == 8
            else _Levels(min(2**15 - 1, math.isqrt(_INT32 // spec.depth) - 1), 4095, 2047)
        )
        super().__init__(spec, knobs, unit, attention_dot(spec, unit))
        builder, lanes = self.builder, unit.lanes
        self.zero_point = 128 * (self.dot.activation == "uint8")  # of the queries
        self.words, self.reach = spec.depth // self.dot.depth, round_up(self.length, self.dot.depth)
        widest = round_up(max(spec.depth, spec.width), lanes)
        self.gathered = builder.local(widest * self.length)
        self.key_words = builder.local(self.length * self.words + lanes, "int32")
        self.key_starts = builder.local(self.pitch, "int32")
        self.key_means, self.key_steps, self.value_means, self.value_steps, self.scaled = (
            builder.local(widest) for _ in range(5)
        )
        rows = self.knobs.rows
        self.rounded = builder.local(rows * spec.depth, self.dot.activation)
        self.row_steps, self.row_shifts = builder.local(rows), builder.local(rows)
        self.weights = builder.local(rows * self.line, self.dot.activation)
        self.attended = builder.local(self.pitch)  # The most that the masks leave of each position.

    def pack(self, batch: Expr) -> None:
        if self.spec.weighting.operands:
            self._find_attended(batch)
        head = unravel(batch, self.batch_shape)
        self._pack_keys(head)
        self._pack_values(head)

    def _find_attended(self, batch: Expr) -> None:
        """By weighting scores of zero, up to the softmax's powers. Heads often share a mask."""
        builder, program, lanes = self.builder, self.spec.weighting, self.unit.lanes
        assert self.spec.softmax
        count = self.spec.softmax.powers.steps - 1
        exponents = replace(program, steps=program.steps[:count], outputs=(Result(count),))
        writer = RowWriter(builder, exponents, self.unit, like=self.weighting)

        def varies(axis: int) -> bool:
            return any(len(x.shape) >= -axis and x.shape[axis] != 1 for x in program.operands)

        def keep(_: int, column: Expr, x: Expr, __: Expr | None) -> None:
            builder.store(
                self.attended, column, tirx.Max(x, self.attended.load(column, lanes_of(x)))
            )

        heads = 1 if varies(-3) or not self.batch_shape else self.batch_shape[-1]
        last = builder.let(self.packed.load(0).astype("int64") - 1)
        first_head = builder.let(batch - tirx.truncmod(batch, index(heads)))
        with builder.when(tirx.Not(within(last - first_head, heads))):
            for column, width in builder.pieces(self.pitch, lanes, lanes):
                for memory, number in ((self.scores, 0), (self.attended, -math.inf)):
                    builder.store(memory, column, splat(tirx.const(number, "float32"), width))
            with builder.loop(0, self.rows if varies(-2) else 1) as row:
                writer.write(batch * self.rows + row, keep, self.scores)

    def _is_attended(self, position: Index) -> Expr | bool:
        return self.attended.load(position) > _MASKED if self.spec.weighting.operands else True

    def is_cleared(self, row: Expr, factor: Expr) -> Expr:
        """A key's NaN reaches the rows that mask it too, and those must not pass for empty."""
        return tirx.And(tirx.isnan(factor), tirx.Not(tirx.isnan(self.row_shifts.load(row))))

    def _lines(self, source: Memory, where: Strided, head: list[Expr], channels: int) -> _Lines:
        """Of [positions, channels]. Channels that lie apart are brought together first."""
        (down, across), lanes = where.strides[-2:], self.unit.lanes
        if across == 1:
            start = self.builder.let(where.start(head))
            return lambda at, channel, count: source.load(start + at * down + channel, count)
        for place, line in self.in_vectors(source, where, head, self.length, channels):
            self.builder.store(self.gathered, place, line)
        return lambda at, channel, count: self.gathered.load(
            channel * index(self.length) + at * lanes, count
        )

    def _rounders(
        self, lines: _Lines, channels: int, levels: int, means: Memory, steps: Memory
    ) -> Iterator[tuple[Expr, Callable[[Index], Expr]]]:
        """For each vector of channels: its first, and what gives a position's integers."""
        builder = self.builder
        for channel, count in builder.pieces(channels, self.unit.lanes):
            total, low, high = (
                builder.register(splat(tirx.const(n, "float32"), count))
                for n in (0, math.inf, -math.inf)
            )
            seen = builder.register(index(0))
            with builder.loop(0, self.length) as at, builder.when(self._is_attended(at)):
                x = builder.let(lines(at, channel, count))
                builder.assign(seen, seen.load(0) + 1)
                for register, combine in ((total, tirx.Add), (low, tirx.Min), (high, tirx.Max)):
                    builder.assign(register, combine(register.load(0), x))
            # Integers cannot hold NaN. The mean keeps it, and passes it on to the result.
            positions = tirx.max(seen.load(0), 1).astype("float32")
            mean = builder.let(total.load(0) / splat(positions, count))
            reach = tirx.Max(high.load(0) - mean, mean - low.load(0))
            reach = builder.let(tirx.Max(reach, constant_like(mean, _SMALLEST_REACH)))
            inverse = builder.let(constant_like(mean, levels) / reach)
            builder.store(means, channel, mean)
            builder.store(steps, channel, reach * constant_like(mean, 1 / levels))

            def integers(at: Index, c: Expr = channel, m: Expr = mean, i: Expr = inverse) -> Expr:
                x, is_used = rounded((lines(at, c, lanes_of(m)) - m) * i), self._is_attended(at)
                return x if is_used is True else tirx.Select(is_used, x, constant_like(x, 0))

            yield channel, integers

    def _pack_keys(self, head: list[Expr]) -> None:
        """Rounds them where they lie, and then transposes whole words of 32 bits."""
        builder, spec, dot, lanes = self.builder, self.spec, self.dot, self.unit.lanes
        *batch, across, down = spec.keys.strides
        lines = self._lines(
            self.keys, Strided(spec.keys.offset, (*batch, down, across)), head, spec.depth
        )
        for channel, integers in self._rounders(
            lines, spec.depth, self.levels.scores, self.key_means, self.key_steps
        ):
            with builder.loop(0, self.length) as at:
                narrow = cast(integers(at), dot.weight)
                count = lanes_of(narrow) // dot.depth
                words = tirx.reinterpret(f"int32x{count}" if count > 1 else "int32", narrow)
                place = at * self.words + tirx.truncdiv(index(channel), dot.depth)
                builder.store(self.key_words, place, words)
        rows = Strided(0, (1, self.words))
        for place, line in self.in_vectors(self.key_words, rows, [], self.words, self.length):
            builder.store(self.packed_keys, place * dot.depth, retyped(line, dot.weight, dot.depth))
        if not self.zero_point:
            return
        zero = splat(tirx.const(0, "int32"), lanes)
        zero_points = bitcast(
            splat(tirx.const(0x01010101 * self.zero_point, "uint32"), lanes), "int32"
        )
        with builder.loop(0, ceil_div(self.length, lanes)) as vector:
            total, size = builder.register(zero), lanes * dot.depth
            with builder.loop(0, self.words) as word:
                keys = self.packed_keys.load((vector * self.words + word) * size, size)
                builder.assign(total, dot.apply(total.load(0), zero_points, keys))
            builder.store(self.key_starts, vector * lanes, zero - total.load(0))

    def _pack_values(self, head: list[Expr]) -> None:
        """As [vector, step, lane, position]. Past the last position they are zero."""
        builder, spec, dot, lanes = self.builder, self.spec, self.dot, self.unit.lanes
        bits, lines = 32 // dot.depth, self._lines(self.values, spec.values, head, spec.width)
        for channel, integers in self._rounders(
            lines, spec.width, self.levels.values, self.value_means, self.value_steps
        ):
            for first, count in self._steps(dot.depth):
                parts = [integers(first + at) for at in range(count)]
                mask = constant_like(parts[0], 2**bits - 1)
                shifted = ((x & mask) << constant_like(x, bits * n) for n, x in enumerate(parts))
                word = builder.let(functools.reduce(lambda a, b: a | b, shifted))
                place = channel * index(self.reach) + first * lanes
                builder.store(self.packed_values, place, retyped(word, dot.weight, dot.depth))

    def _steps(self, depth: int) -> Iterator[tuple[Expr, int]]:
        """The first position of each step of the reduction, and how many exist."""
        whole, rest = divmod(self.length, depth)
        with self.builder.loop(0, whole) as step:
            yield step * depth, depth
        for count in range(1, depth):
            if not is_fixed(rest) or rest == count:
                with self.builder.when(tirx.EQ(index(rest), index(count))):
                    yield index(whole * depth), count

    def score(self, rows: int, queries: Memory) -> None:
        builder, spec, dot, lanes = self.builder, self.spec, self.dot, self.unit.lanes
        with builder.loop(0, rows) as row:
            self._round_query(row, queries.after(row * spec.queries.strides[-2]))
        left = [self.rounded.after(at * spec.depth) for at in range(rows)]
        for column, count in builder.pieces(self.pitch, self.knobs.vectors * lanes, lanes):
            builder.fence()
            starts = self.key_starts.after(column) if self.zero_point else None
            sums = Accumulators(builder, rows, count, dot, lanes, starts=starts)
            keys = Weights(
                self.packed_keys, column * spec.depth, lanes * dot.depth, spec.depth * lanes
            )
            sums.add(left, keys, spec.depth, self.knobs.unroll)
            for at, row in enumerate(sums.rows()):
                step, shift = (splat(x.load(at), count) for x in (self.row_steps, self.row_shifts))
                builder.store(
                    self.scores, at * self.line + column, cast(row, "float32") * step + shift
                )

    def _round_query(self, row: Expr, query: Memory) -> None:
        builder, lanes, depth = self.builder, self.unit.lanes, self.spec.depth
        zero = splat(tirx.const(0, "float32"), lanes)
        largest, shift = builder.register(zero), builder.register(zero)

        def filled(x: Expr) -> Expr:
            return first_lanes([x, zero], lanes) if lanes_of(x) < lanes else x

        for channel, count in builder.pieces(depth, lanes):
            x = builder.let(query.load(channel, count))
            scaled = builder.let(x * self.key_steps.load(channel, count))
            builder.store(self.scaled, channel, scaled)
            builder.assign(largest, tirx.Max(largest.load(0), filled(tirx.abs(scaled))))
            builder.assign(shift, shift.load(0) + filled(x * self.key_means.load(channel, count)))
        reach = reduced(builder, tirx.Max, largest.load(0))
        reach = builder.let(tirx.Max(reach, constant_like(reach, _SMALLEST_REACH)))
        builder.store(self.row_steps, row, reach * constant_like(reach, 1 / self.levels.scores))
        builder.store(self.row_shifts, row, reduced(builder, tirx.Add, shift.load(0)))
        inverse = builder.let(constant_like(reach, self.levels.scores) / reach)
        for channel, count in builder.pieces(depth, lanes):
            whole = rounded(self.scaled.load(channel, count) * splat(inverse, count))
            whole = cast(whole + constant_like(whole, self.zero_point), self.dot.activation)
            builder.store(self.rounded, row * depth + channel, whole)

    def keep_weights(self, row: Expr, column: Expr, powers: Expr) -> None:
        """Each lane rounds up from another fraction, so that many small weights keep their sum."""
        steps, lanes = powers * constant_like(powers, self.levels.weights), lanes_of(powers)
        offsets = [tirx.const((n * _GOLDEN + 0.5) % 1 - 0.5, "float32") for n in range(lanes)]
        whole = rounded(steps + (first_lanes(offsets, lanes) if lanes > 1 else offsets[0]))
        self.builder.store(self.weights, row * self.line + column, cast(whole, self.dot.activation))

    def mix(self, rows: int, result: Memory) -> None:
        """Long rows are summed in blocks, each of which fits in an int32."""
        builder, spec, dot, lanes = self.builder, self.spec, self.dot, self.unit.lanes
        block = _INT32 // (self.levels.weights * self.levels.values) // lanes * lanes
        whole, rest = divmod(self.reach, block) if most(self.reach) > block else (0, self.reach)
        for column, count in builder.pieces(spec.width, self.knobs.vectors * lanes):

            def part(first: Index, length: Size, c: Expr = column, n: int = count) -> list[Expr]:
                builder.fence()
                sums = Accumulators(builder, rows, n, dot, lanes)
                start = builder.let(c * index(self.reach) + first * lanes)
                values = Weights(self.packed_values, start, lanes * dot.depth, self.reach * lanes)
                left = [self.weights.after(at * self.line + first) for at in range(rows)]
                sums.add(left, values, length, self.knobs.unroll)
                return [builder.let(cast(row, "float32")) for row in sums.rows()]

            for at, total in enumerate(part(whole * block, rest)):
                builder.store(self.sums, at * count, total)
            if whole:
                with builder.loop(0, whole) as number:
                    for at, more in enumerate(part(number * block, block)):
                        builder.store(
                            self.sums, at * count, self.sums.load(at * count, count) + more
                        )
            steps = self.value_steps.load(column, count)
            steps = builder.let(elementwise.apply("multiply", steps, 1 / self.levels.weights))
            with builder.loop(0, builder.opaque(rows)) as row:
                total = self.sums.load(row * count, count)
                x = self.normalized(row, total * steps, self.value_means.load(column, count))
                builder.store(result, row * spec.result.strides[-2] + column, x)
