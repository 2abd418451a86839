"""Describes attention over caches to its template."""

import math

from ..ir.attention import View, layout_of
from ..ir.cached_attention import CachedAttention
from ..ir.extents import most
from ..ir.graph import Expr, Graph, Var, shape_of, tensor_of
from ..ir.strides import Places
from ..schedules import specs
from .backend import Backend
from .launch import Launch, as_argument, launch
from .rows import merged_strides


def lower_cached_attention(graph: Graph, var: Var, backend: Backend) -> Launch:
    asked, found = CachedAttention.of(graph, var), layout_of(graph, var, lambda *_: True)
    queries, keys, past = (
        shape_of(asked.queries),
        shape_of(asked.keys),
        shape_of(asked.caches[0])[-2],
    )

    def viewed(view: View) -> specs.Strided:
        return specs.Strided(view.offset, view.strides)

    def broadcast(x: Expr, rank: int) -> specs.Strided:
        return specs.Strided(
            0, (0,) * (rank - len(shape_of(x))) + Places.dense(shape_of(x)).strides
        )

    first, second = (
        tables and (broadcast(tables[0], len(shape)), broadcast(tables[1], len(shape)))
        for tables, shape in zip(asked.rotations, (queries, keys), strict=True)
    )
    spec = specs.CachedAttention(
        specs.Heads(queries, viewed(found.queries), first),
        specs.Heads(keys, viewed(found.keys), second),
        specs.Heads(shape_of(asked.values), viewed(found.values), None),
        specs.Strided(0, merged_strides(graph, var, found.merge)),
        None if asked.bias is None else broadcast(asked.bias, len(queries)),
        past,
        specs.cache_capacity(most(past)),
        asked.scale * found.queries.scale,
        asked.clears_nan,
    )
    sources = [view.source for view in (found.queries, found.keys, found.values)]
    operands = list(map(as_argument, [*sources, *graph.operands(var)[3:]]))
    operations = 2 * math.prod(queries[:-1]) * (past + keys[-2]) * (keys[-1] + shape_of(var)[-1])
    return launch(
        backend.cached_attention, (spec,), operands, tensor_of(graph.outputs[0]),
        operations=operations,
    )  # fmt: skip
