"""Recognizes the kernel that turns an image's planes into channels-last pixels."""

from ..ir import kinds
from ..ir.graph import Graph, dtype_of, shape_of, tensor_of
from ..schedules.epilogue import Epilogue, Result
from ..schedules.parameters import unless_zero
from ..schedules.specs import Planes
from .backend import Backend
from .launch import Launch, launch
from .steps import operation_of, step_of

_MOST_PLANES = 4


def lower_planes(graph: Graph, backend: Backend) -> Launch | None:
    """For a function that at most narrows, then transposes, then at most pads."""
    members, steps = list(graph.values), []
    if kinds.is_narrowing(graph, members[0]):
        operation, _, numbers = operation_of(graph, members.pop(0))
        steps.append(step_of(operation, Result(0), *numbers))
    if list(map(graph.op, members)) not in (["permute_dims"], ["permute_dims", "pad"]):
        return None
    (source,), last = graph.params, graph.values[members[-1]].attrs
    widths, fill = (list(map(int, last.pad_width)), last.pad_value) if members[1:] else ([0] * 8, 0)
    is_image = (
        list(graph.values[members[0]].attrs.axes or ()) == [0, 2, 3, 1]
        and shape_of(source)[1] <= _MOST_PLANES
    )
    is_plain_fill = fill == 0 or dtype_of(members[-1]) == "uint8"
    if (
        not is_image
        or any(widths[:2] + widths[6:])
        or not is_plain_fill
        or dtype_of(source) == "bool"
    ):
        return None
    result = tensor_of(members[-1])
    epilogue = Epilogue(result, steps=tuple(steps))
    spec = Planes(tensor_of(source), epilogue, (widths[2], widths[4]), unless_zero(int(fill)))
    return launch(backend.interleave_planes, (spec,), [source], result)
