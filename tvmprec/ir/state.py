"""The inputs of `main` that the handle feeds from its outputs.

They are the first parameters. Their outputs follow the model's own, except those of caches that
attention appends to in place.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from tvm import relax

from .extents import Size
from .graph import Graph, Var
from .variables import from_json, to_json

_ATTRIBUTE = "tvmprec.state"


class Growth(StrEnum):
    """`rt_growth` in runtime/c/program.h."""

    APPENDS = "APPENDS"
    REPLACES = "REPLACES"  # Its length does not follow from the one before, or is fixed.
    DROPS = "DROPS"  # as a sliding window does


@dataclass(frozen=True)
class State:
    input: str
    output: str
    axis: int | None  # that grows
    growth: Growth = Growth.REPLACES
    length: Size | None = None  # of that axis after a run, if it grows in place

    @property
    def in_place(self) -> bool:
        return self.length is not None


def with_state(func: relax.Function, state: Sequence[State]) -> relax.Function:
    rows = [(x.input, x.output, x.axis, x.growth, x.in_place and to_json(x.length)) for x in state]
    return func.with_attr(_ATTRIBUTE, json.dumps(rows)) if rows else func


def state_of(graph: Graph) -> list[State]:
    return [
        State(name, output, axis, Growth(growth), None if length is False else from_json(length))
        for name, output, axis, growth, length in json.loads(graph.func.attrs.get(_ATTRIBUTE, "[]"))
    ]


def has_cache(graph: Graph) -> bool:
    return any(x.axis is not None for x in state_of(graph))


def passed_inputs(graph: Graph) -> list[Var]:
    """The parameters that a caller gives."""
    return graph.params[len(state_of(graph)) :]


def first_state_output(graph: Graph) -> int:
    copied = sum(not x.in_place for x in state_of(graph))
    return len(graph.outputs) - graph.observed - len(graph.bounded) - copied
