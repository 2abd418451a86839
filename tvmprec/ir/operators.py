"""Relax operators for what Relax lacks.

`compute` carries its own definition as loops, so every back end can schedule it. `sequential` names
an algorithm that a back end must write itself.
"""

import json
from collections.abc import Callable, Sequence

from tvm import ir, relax, te

from .algorithm import Algorithm
from .extents import Shape, Size, is_fixed
from .graph import Expr, dtype_of, shape_of, tensor_of
from .tensor import Tensor
from .variables import as_expr, size_of

# Takes the operands as TE tensors, then the element's coordinates.
Element = Callable[..., Expr]
INSIDE = "inside"  # the mode of a `take` that needs no check


def _legalize(builder: relax.BlockBuilder, call: ir.Call) -> Expr:
    return relax.call_tir(builder.add_func(call.attrs["loops"], "compute"), call.args[0], call.ty)


for _name in ("relax.compute", "relax.padded", "relax.sequential", "relax.sizes"):
    ir.register_op_attr(_name, "FPurity", True)
    ir.register_op_attr(_name, "FInferType", lambda call, *_: call.ty_args[0])
ir.register_op_attr("relax.compute", "FLegalize", _legalize)


def compute(shape: Sequence[Size], element: Element, *operands: Expr) -> Expr:
    """TVM simplifies `element` under a Select's condition, so guard loads with `if_then_else`."""

    def extents(sizes: Sequence[Size]) -> list[Expr]:
        return list(map(as_expr, sizes))

    inputs = [te.placeholder(extents(x.shape), x.dtype) for x in map(tensor_of, operands)]
    result = te.compute(extents(shape), lambda *at: element(*inputs, *at))
    loops = te.create_prim_func([*inputs, result], "int64").without_attr("global_symbol")
    kind = relax.TensorType(extents(shape), str(result.dtype))
    return ir.Call("relax.compute", [ir.Tuple(list(operands))], {"loops": loops}, [kind])


def with_operands(call: ir.Call, *operands: Expr) -> Expr:
    """The same computation on other tensors of the same types, which then share one kernel."""
    return ir.Call(call.op, [ir.Tuple(list(operands))], call.attrs, call.ty_args)


def sizes(values: Sequence[Size], shape: Shape) -> Expr:
    """An int64 tensor of these extents, in row-major order."""
    attributes = {"values": list(map(as_expr, values))}
    return ir.Call("relax.sizes", [ir.Tuple([])], attributes, [relax.TensorType(shape, "int64")])


def padded(x: Expr, fill: Expr, before: Sequence[Size], shape: Sequence[Size]) -> Expr:
    """With widths that vary. A negative one crops."""
    attributes, kind = {"values": list(map(as_expr, before))}, relax.TensorType(shape, dtype_of(x))
    return ir.Call("relax.padded", [ir.Tuple([x, fill])], attributes, [kind])


def values_in(call: ir.Call) -> list[Size]:
    """Of `sizes`, or the widths before each axis of `padded`."""
    return list(map(size_of, call.attrs["values"]))


def pick(x: Expr, positions: Expr, axis: int) -> Expr:
    """A `take` of positions that we computed, so none is out of range and it may be fused."""
    return relax.op.take(x, positions, axis, INSIDE)


def sliced(x: Expr, axis: int, start: Size, stop: Size, step: int = 1) -> Expr:
    """The ends lie within the axis."""
    varies = not is_fixed(start, stop, shape_of(x)[axis])
    ends = ([as_expr(end)] if varies else [end] for end in (start, stop))
    return relax.op.strided_slice(x, [axis], *ends, [step], assume_inbound=varies)


def recast(x: Expr, shape: Sequence[Size]) -> Expr:
    """A view whose axes are written otherwise. A requirement makes each equal to the old one."""
    if tuple(shape) == shape_of(x):
        return x
    return ir.Call("relax.reshape", [x, relax.ShapeExpr(list(shape))], {"same_axes": True})


def is_recast(value: Expr) -> bool:
    return isinstance(value.attrs, ir.DictAttrs) and "same_axes" in value.attrs


def sequential(name: str, result: Tensor, *operands: Expr, **settings: object) -> Expr:
    """`ir/algorithm.py` lists the names."""
    varying = {key: as_expr(x) for key, x in settings.items() if not is_fixed(x)}
    fixed = {key: x for key, x in settings.items() if key not in varying}
    attributes = {"name": name, "settings": json.dumps(fixed), "varying": varying}
    kind = relax.TensorType(result.shape, result.dtype)
    return ir.Call("relax.sequential", [ir.Tuple(list(operands))], attributes, [kind])


def running_sum(x: Expr, axis: int) -> Expr:
    settings = {"multiplies": False, "exclusive": False, "reverse": False}
    return sequential("accumulate", tensor_of(x), x, axis=axis, **settings)


def algorithm_of(call: ir.Call) -> Algorithm:
    operands, settings = map(tensor_of, call.args[0].fields), json.loads(call.attrs["settings"])
    settings |= {key: size_of(x) for key, x in call.attrs["varying"].items()}
    return Algorithm(call.attrs["name"], tuple(operands), tensor_of(call), tuple(settings.items()))
