"""Attention for a row or two, as in a decoder's step. Packing its keys would cost more than it."""

from dataclasses import replace

from tvm import tirx

from ...ir.extents import choose, most, typical
from ..builder import Expr, Memory, index
from ..kernel import Kernel, ceil_div
from ..specs import Attention
from .accumulators import Accumulators, Weights
from .attention import AttentionTemplate
from .instructions import VectorUnit
from .tiling import Knobs

_MOST_ROWS = 2


def attention(spec: Attention, knobs: Knobs, unit: VectorUnit) -> Kernel:
    """In fp32. Where most runs are steps, the others get a stage of their own."""
    rows, dot = spec.weighting.shape[-2], unit.dots["float32"]
    has_rows = spec.keys.strides[-2] == spec.values.strides[-1] == 1
    if typical(rows) > _MOST_ROWS or not has_rows or spec.depth % unit.lanes:
        return AttentionTemplate(spec, knobs, unit, dot).kernel()
    step = _Step(spec, replace(knobs, rows=1, vectors=4), unit, dot).kernel()
    if most(rows) <= _MOST_ROWS:
        return step
    (few,), (many,) = step.stages, AttentionTemplate(spec, knobs, unit, dot).kernel().stages
    more = rows - _MOST_ROWS - 1
    few = replace(few, tasks=choose(more, 0, few.tasks))
    return replace(step, stages=(few, replace(many, tasks=choose(more, many.tasks, 0))))


class _Step(AttentionTemplate):
    def pack(self, batch: Expr) -> None:
        """Nothing: the keys and values are read where they lie."""

    def score(self, rows: int, queries: Memory) -> None:
        builder, spec, lanes = self.builder, self.spec, self.unit.lanes
        keys = self.keys.after(builder.let(spec.keys.start(self.head)))
        starts = range(0, spec.depth, lanes)
        query = [builder.let(queries.load(at, lanes)) for at in starts]
        with builder.loop(0, ceil_div(self.length, lanes)) as vector:
            sums = []
            for lane in range(lanes):
                token = tirx.min(vector * lanes + lane, index(self.length - 1))
                key = keys.after(builder.let(token * spec.keys.strides[-1]))
                products = [x * key.load(at, lanes) for at, x in zip(starts, query, strict=True)]
                sums.append(builder.let(sum(products[1:], products[0])))
            while len(sums) > 1:  # Each round adds neighbouring lanes, and joins two vectors.
                sides = [list(range(side, 2 * lanes, 2)) for side in (0, 1)]
                pairs = (sums[at : at + 2] for at in range(0, len(sums), 2))
                sums = [builder.let(tirx.Add(*(tirx.Shuffle(x, s) for s in sides))) for x in pairs]
            builder.store(self.scores, vector * lanes, sums[0])

    def mixed(self, left: list[Memory], column: Expr, count: int) -> list[Expr]:
        where, lanes = self.spec.values, self.unit.lanes
        sums = Accumulators(self.builder, len(left), count, self.dot, lanes)
        start = self.builder.let(where.start(self.head) + column)
        weights = Weights(self.values, start, where.strides[-2], lanes)
        sums.add(left, weights, self.length, self.knobs.unroll)
        return sums.rows()
