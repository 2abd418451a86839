"""Recognizes a kernel that only swaps two groups of axes, as when channels move first."""

from ..ir import kinds
from ..ir.graph import Graph, dtype_of, shape_of
from ..ir.strides import Places
from ..ir.tensor import Tensor
from ..schedules.epilogue import Epilogue, Result, Step
from ..schedules.specs import Transposition
from .backend import Backend
from .launch import Launch
from .steps import operation_of, step_of


def lower_transposition(graph: Graph, backend: Backend) -> Launch | None:
    """It may also convert between float32 and a stored type."""
    if len(graph.params) != 1 or dtype_of(graph.params[0]) not in (
        "float32",
        "bfloat16",
        "float16",
        "uint8",
    ):
        return None
    (source,), steps = graph.params, list[Step]()
    previous, places = source, Places.dense(shape_of(source))
    for var in graph.values:
        if graph.operands(var)[:1] != [previous]:
            return None
        if kinds.is_narrowing(graph, var) or kinds.is_widening(graph, var):
            operation, _, numbers = operation_of(graph, var)
            steps.append(step_of(operation, Result(len(steps)), *numbers))
        elif graph.op(var) in ("permute_dims", "reshape") and (moved := places.after(graph, var)):
            places = moved
        else:
            return None
        previous = var
    shape, axes = places.as_transposition() or ((), [])
    if axes not in ([1, 0], [0, 2, 1]):
        return None
    result = Tensor(tuple(shape[axis] for axis in axes), dtype_of(previous))
    spec = Transposition(Tensor(shape, dtype_of(source)), Epilogue(result, steps=tuple(steps)))
    return backend.transposition(spec, source)
