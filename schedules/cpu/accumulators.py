"""The inner loop of a product: a tile's sums in registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ..builder import Builder, Expr, Index, Memory, first_lanes, splat
from ..kernel import ceil_div
from .instructions import Dot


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
        if dot.depth == 1:
            return memory.load(step)
        count = 4 if dot.activation == "uint8" else 2
        word = tirx.reinterpret("int32", memory.load(step * dot.depth, count))
        if (
            isinstance(step, int)
            and (step + 1) * dot.depth > length
            and dot.accumulator == "float32"
        ):
            # What follows the run meets a zero weight, but may be a NaN.
            return word & tirx.const((1 << 32 // dot.depth * (length % dot.depth)) - 1, "int32")
        return word
