"""Two Relax operators for what Relax lacks.

`compute` carries its own definition as loops, so every back end can schedule it. `sequential` names
an algorithm that a back end must write itself.
"""

import json
from collections.abc import Callable, Sequence

from tvm import ir, relax, te, tirx

from .algorithm import Algorithm
from .graph import Expr, tensor_of
from .tensor import Tensor

# Takes the operands as TE tensors, then the element's coordinates.
Element = Callable[..., Expr]


def _legalize(builder: relax.BlockBuilder, call: ir.Call) -> Expr:
    return relax.call_tir(builder.add_func(call.attrs["loops"], "compute"), call.args[0], call.ty)


for _name in ("relax.compute", "relax.sequential"):
    ir.register_op_attr(_name, "FPurity", True)
    ir.register_op_attr(_name, "FInferType", lambda call, *_: call.ty_args[0])
ir.register_op_attr("relax.compute", "FLegalize", _legalize)


def compute(shape: Sequence[int], element: Element, *operands: Expr) -> Expr:
    """TVM simplifies `element` under a Select's condition, so guard loads with `if_then_else`."""

    def extents(sizes: Sequence[int]) -> list[Expr]:
        return [tirx.const(int(n), "int64") for n in sizes]

    inputs = [te.placeholder(extents(x.shape), x.dtype) for x in map(tensor_of, operands)]
    result = te.compute(extents(shape), lambda *at: element(*inputs, *at))
    loops = te.create_prim_func([*inputs, result], "int64").without_attr("global_symbol")
    kind = relax.TensorType(list(map(int, shape)), str(result.dtype))
    return ir.Call("relax.compute", [ir.Tuple(list(operands))], {"loops": loops}, [kind])


def with_operands(call: ir.Call, *operands: Expr) -> Expr:
    """The same computation on other tensors of the same types, which then share one kernel."""
    return ir.Call(call.op, [ir.Tuple(list(operands))], call.attrs, call.ty_args)


def sequential(name: str, result: Tensor, *operands: Expr, **settings: object) -> Expr:
    """`ir/algorithm.py` lists the names."""
    attributes = {"name": name, "settings": json.dumps(settings)}
    kind = relax.TensorType(result.shape, result.dtype)
    return ir.Call("relax.sequential", [ir.Tuple(list(operands))], attributes, [kind])


def algorithm_of(call: ir.Call) -> Algorithm:
    operands, settings = map(tensor_of, call.args[0].fields), json.loads(call.attrs["settings"])
    return Algorithm(call.attrs["name"], tuple(operands), tensor_of(call), tuple(settings.items()))
