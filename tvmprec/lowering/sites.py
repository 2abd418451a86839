"""Lowers each call of a fused `main`, and lets neighbours share a kernel or a buffer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import tvm
from tvm import ir

from ..export.memory import ALIGNMENT
from ..ir import kinds
from ..ir.extents import NotFixed, is_fixed
from ..ir.graph import Expr, Graph, Var
from ..schedules.kernel import NoKernel
from ..support.errors import Error, as_internal_error
from ..support.progress import Progress
from .backend import Backend
from .branches import Condition, branch_conditions
from .launch import Launch, launch
from .templates import lower


@dataclass(frozen=True)
class Site:
    """One launch of `main`."""

    launch: Launch
    relower: Callable[[Backend], Launch]  # as it would be with other knobs
    arguments: dict[Expr, Expr]  # from the launch's operands to the values of `main`
    layer: str | None
    conditions: list[Condition]
    # For the results that lie in a concatenation, by position: which one, and at which byte.
    into: dict[int, tuple[Var, int]] = field(default_factory=dict)


@contextmanager
def naming_node(layer: str | None) -> Iterator[None]:
    """A template's refusal, or a bug in it, is reported with the node that it was made for."""
    try:
        with as_internal_error(f"making the kernel of node {layer!r}"):
            yield
    except NotFixed as cause:
        raise Error(f"Node {layer!r} is not supported: {cause}. {cause.way_out}.") from None
    except NoKernel as cause:
        raise Error(f"Node {layer!r} has no kernel: {cause}.") from None


def lower_sites(module: tvm.IRModule, backend: Backend, progress: Progress) -> dict[Var, Site]:
    """Views have no site, and neither has a call that its reader absorbed."""
    graph, conditions = Graph(module["main"]), branch_conditions(module)
    sites: dict[Var, Site] = {}
    hosts: dict[str | None, str | None] = {}  # of the layers that joined their producers
    for var, value in progress.track(graph.values.items(), "Choosing kernels"):
        if isinstance(value, ir.TupleGetItem) or graph.op(var) in ("reshape", *kinds.CONTROL):
            continue
        func, layer = module[value.op], _layer(graph, var)
        arguments = dict(zip(func.params, graph.operands(var), strict=True))
        with naming_node(layer):
            relower = partial(lower, func)
            sites[var] = Site(relower(backend), relower, arguments, layer, conditions[var])
            for at in range(len(sites[var].launch.operands)):
                if _absorb_producer(graph, sites, var, at):
                    break
            _place_parts(graph, sites, var, backend)
        if sites[var].layer != layer:
            hosts[layer] = sites[var].layer
    return {var: replace(x, layer=hosts.get(x.layer, x.layer)) for var, x in sites.items()}


def _layer(graph: Graph, var: Var) -> str | None:
    """Converting an input counts towards the layer that reads it."""
    while graph.layer(var) is None and graph.users[var]:
        var = graph.users[var][0]
    return graph.layer(var)


def _behind(graph: Graph, site: Site, at: int) -> tuple[Expr | None, bool]:
    """The value that an operand is or views, and whether nothing else reads it."""
    operand = site.launch.operands[at]
    if not isinstance(operand, ir.Var):
        return None, False
    value = site.arguments[operand]
    is_private = site.launch.variables().count(operand) == 1
    while graph.op(value) == "reshape":
        is_private &= graph.sole_user(value) is not None
        value = graph.operands(value)[0]
    return value, is_private and graph.sole_user(value) is not None


def _absorb_producer(graph: Graph, sites: dict[Var, Site], var: Var, at: int) -> bool:
    """Of the operand at this position."""
    reader = sites[var]
    if reader.launch.absorb is None:
        return False
    source, is_private = _behind(graph, reader, at)
    if not is_private or source not in sites:
        return False
    writer = sites[source]
    if writer.conditions != reader.conditions or writer.layer is None:
        return False
    if (both := reader.launch.absorb(at, writer.launch)) is None:
        return False

    def relower(backend: Backend) -> Launch:
        absorb = reader.relower(backend).absorb
        again = absorb(at, writer.launch) if absorb else None
        assert again is not None
        return again

    others = {k: x for k, x in reader.arguments.items() if graph.viewed(x) != source}
    arguments = writer.arguments | others
    sites[var] = Site(both, relower, arguments, writer.layer, reader.conditions)
    del sites[source]
    return True


def _place_parts(graph: Graph, sites: dict[Var, Site], var: Var, backend: Backend) -> None:
    """Producers write straight into a concatenation, which then copies only the other parts."""
    whole = sites[var]
    if whole.launch.template != backend.concatenate or not backend.store_lanes:
        return
    (rows, row_bytes), placed = whole.launch.settings, []
    for at, length in enumerate(row_bytes):
        value, is_private = _behind(graph, whole, at)
        if value not in sites:
            continue
        site, start = sites[value], sum(row_bytes[:at])
        part, pitches = site.launch.results[0], site.launch.pitches
        if not is_fixed(start) or (rows != 1 and not is_fixed(*row_bytes)):
            continue
        if rows != 1 and part.size != rows * part.shape[-1]:
            continue
        pitch = sum(row_bytes) * part.shape[-1] // length if rows != 1 else 0
        if is_private and (site.launch.takes_pitch or (rows == 1 and _is_plain(site, start))):
            pitches = (pitch,)
        elif site.launch.takes_pitch and len(pitches) == 1 and site.conditions == whole.conditions:
            pitches += (pitch,)  # Its other readers need it dense, so it is stored twice.
        else:
            continue
        placed.append(at)
        into = site.into | {len(pitches) - 1: (var, start)}
        sites[value] = replace(site, launch=site.launch.with_pitches(pitches), into=into)
    if placed:
        rest = [x for at, x in enumerate(whole.launch.operands) if at not in placed]
        settings = rows, row_bytes, tuple(placed)
        copies = launch(backend.concatenate, settings, rest, *whole.launch.results)
        sites[var] = replace(whole, launch=copies)


def _is_plain(site: Site, start: int) -> bool:
    """Whether a kernel that knows nothing of concatenations may have its result at this byte."""
    return start % ALIGNMENT == 0 and site.launch.template is None
