"""Which channels must share a gain, and the gains that a plan gives each tensor.

A selection in int8 copies stored bytes. So a channel has the same gain before and after it.
"""

from collections.abc import Container

import numpy as np

from ..ir import kinds
from ..ir.extents import is_fixed
from ..ir.graph import Expr, Graph, Var, array_of, dtype_of, is_constant, shape_of
from ..ir.variables import size_of
from ..support.errors import Error
from .layers import Layers, Role
from .plan import Plan

# For each tensor of a group, a number for each channel. Channels with one number share a gain.
Classes = dict[Expr, np.ndarray]
# An operand, some channels of the result, and the operand's channels that they are.
_Link = tuple[Expr, np.ndarray, np.ndarray]


def selections(layers: Layers) -> set[str]:
    return {name for name, layer in layers.items() if layer.role is Role.SELECTION}


def channel_classes(layers: Layers, tensor: Expr, tied: Container[str]) -> Classes | None:
    """Of the tensors that the selections `tied` connect to this one. None if gains cannot pass."""
    graph, axis = layers.graph, layers.channel_axis(tensor)
    if axis is None or graph.viewed(tensor) in layers.grids:
        return None
    if graph.op(tensor) == "reshape":  # It is then stored apart from the tensor that it views.
        is_private = all(kinds.has_weights(graph, user) for user in graph.users[tensor])
        return {tensor: np.arange(shape_of(tensor)[axis])} if is_private else None
    classes: Classes = {}
    links: dict[Var, list[_Link]] = {}
    waiting, count = [tensor], 0
    while waiting:
        if (x := waiting.pop()) in classes:
            continue
        around = (x, *graph.users[x])
        if is_constant(x) or x in layers.grids or layers.channel_axis(x) not in (None, axis):
            return None
        if any(graph.op(var) == "reshape" for var in around):
            return None
        classes[x] = count + np.arange(shape_of(x)[axis])
        count += len(classes[x])
        for var in around:
            if var in graph.values and var not in links and graph.layer(var) in tied:
                if (found := _links(graph, var, axis)) is None:
                    return None
                links[var] = found
                waiting += [var, *(operand for operand, _, _ in found)]
    total = None
    while total != (total := sum(int(numbers.sum()) for numbers in classes.values())):
        for var, found in links.items():
            for operand, outer, inner in found:
                least = np.minimum(classes[var][outer], classes[operand][inner])
                np.minimum.at(classes[var], outer, least)
                np.minimum.at(classes[operand], inner, least)
    return classes


def _links(graph: Graph, var: Var, axis: int) -> list[_Link] | None:
    op, call, shape = graph.op(var), graph.values[var], shape_of(var)
    parts = [x for x in graph.operands(var) if dtype_of(x) == "float32"]
    if any(len(shape_of(x)) != len(shape) for x in parts):
        return None
    if not is_fixed(shape[axis], *(shape_of(x)[axis] for x in parts)):
        return None
    every, own = np.arange(shape[axis]), np.arange(shape_of(parts[0])[axis])
    if op == "concat" and call.attrs.axis % len(shape) == axis:
        pieces = np.split(every, np.cumsum([shape_of(x)[axis] for x in parts[:-1]]))
        return [(x, piece, piece - piece[0]) for x, piece in zip(parts, pieces, strict=True)]
    if op == "concat" or (op in kinds.MAX_POOLS and axis == 1):
        return [(x, every, every) for x in parts]
    if op == "take" and call.attrs.axis is not None:
        if call.attrs.axis % len(shape) != axis:
            return [(parts[0], every, every)]
        return [(parts[0], every, array_of(call.args[1]))] if is_constant(call.args[1]) else None
    if op == "strided_slice":
        for at, *bounds in zip(*(map(size_of, x.fields) for x in call.args[1:]), strict=True):
            if at % len(shape) == axis and not is_fixed(*bounds):
                return None
            own = own[slice(*bounds)] if at % len(shape) == axis else own
        return [(parts[0], every, own)] if len(own) == len(every) else None
    return None


def planned_gains(layers: Layers, plan: Plan) -> dict[Expr, np.ndarray]:
    """Each shaped to broadcast against its tensor.

    A plan lists those of the tensors that products read, and the rest follow. A group has none if
    they cannot pass through it or do not agree, as may be after an override.
    """
    int8 = {name for name, entry in plan.layers.items() if entry.precision == "int8"}
    tied = selections(layers) & int8
    done: set[Expr] = set()
    gains: dict[Expr, np.ndarray] = {}
    for tensor in layers.observed():
        if tensor in done or listed_channels(layers, plan, tensor, "gains") is None:
            continue
        classes = channel_classes(layers, tensor, tied) or {}
        done.update(classes)
        listed = {
            x: g for x in classes if (g := listed_channels(layers, plan, x, "gains")) is not None
        }
        shared = np.ones(sum(map(len, classes.values())))
        for x, own in listed.items():
            shared[classes[x]] = own
        if all((shared[classes[x]] == own).all() for x, own in listed.items()):
            trailing = len(shape_of(tensor)) - 1 - (layers.channel_axis(tensor) or 0)
            gains |= {x: shared[own].reshape(-1, *[1] * trailing) for x, own in classes.items()}
    return gains


def listed_channels(layers: Layers, plan: Plan, tensor: Expr, field: str) -> np.ndarray | None:
    """The plan's `gains` or `means` for a tensor that a product reads."""
    values = getattr(plan.tensors.get(tensor.name), field, None)
    if values is None or (axis := layers.channel_axis(tensor)) is None:
        return None
    if len(values) != shape_of(tensor)[axis]:
        raise Error(
            f"The plan has {len(values)} {field} for {tensor.name!r}, not one a channel. "
            "Make it again."
        )
    return np.array(values)
