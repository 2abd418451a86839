"""Any other fused function, through TVM's own definitions of its operators."""

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, te, tirx, topi

from ..ir import kinds
from ..ir.extents import is_fixed
from ..ir.graph import Expr, Graph, array_of, dtype_of, is_constant, shape_of, substitute, tensor_of
from ..ir.operators import Element, values_in
from ..ir.tensor import stored_as
from ..ir.variables import as_expr, extents_in, size_of
from ..schedules import elementwise
from ..schedules.builder import ravel
from ..schedules.nests import slot_reference
from ..schedules.parameters import Parameter, Scalar, Slot, unless_zero
from .backend import Backend
from .launch import Launch, as_argument
from .steps import operation_of, scalar_for

# TVM lacks some of these, and has only rough series for others.
_FROM_LIBM = {
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "cosh",
    "erf",
    "sinh",
    "tan",
    "tanh",
}


def lower_generic(graph: Graph, backend: Backend) -> Launch:
    # Only the vectorized operations can hold a constant, and only a single number.
    read = (
        x
        for var in graph.values
        for x in graph.operands(var)
        if shape_of(x) or not (is_constant(x) and kinds.is_vectorized(graph, var))
    )
    arguments = [x for x in dict.fromkeys(read) if x not in graph.values]
    params = [
        relax.Var("p", relax.TensorType(shape_of(x), stored_as(dtype_of(x)))) for x in arguments
    ]
    builder = relax.BlockBuilder()
    new: dict[Expr, Expr] = dict(zip(arguments, params, strict=True))
    block: list[float] = []
    if extents := tuple(extents_in(graph.func)):  # TVM wants them among the parameters.
        params.append(relax.Var("extents", relax.ShapeType(list(extents))))
    with builder.function("kernel", params, {"Primitive": True}, private=True):
        with builder.dataflow():
            for var, call in graph.values.items():
                if kinds.is_vectorized(graph, var):
                    new[var] = _emit_vectorized(builder, graph, var, new, block)
                elif graph.op(var) in _FROM_LIBM:
                    new[var] = builder.emit_te(_from_libm, new[call.args[0]], graph.op(var))
                elif graph.op(var) in ("max", "min") and "float" in dtype_of(var):
                    new[var] = _emit_extreme(builder, graph, var, new)
                elif _pads_bytes(graph, var):
                    new[var] = _emit_pad(builder, call, new[call.args[0]], block)
                elif (element := _own_element(graph, var)) is not None:
                    operands = [new[x] for x in graph.operands(var)]
                    new[var] = _emit_elements(builder, var, element, *operands)
                else:
                    new[var] = builder.emit(substitute(call, lambda x: new.get(x, x)))
                if extents:
                    new[var] = _with_our_extents(builder, var, new[var])
            output = builder.emit_output(new[graph.outputs[0]])
        builder.emit_func_output(output)
    module = builder.get()
    key = tvm_ffi.StructuralKey(module), extents  # To TVM, one variable is like another.
    results = (tensor_of(graph.outputs[0]),)
    return Launch(
        key,
        lambda: backend.generic(_as_loops(module)),
        tuple(map(as_argument, arguments)),
        results,
        parameters=tuple(block),
    )


def _emit_elements(
    builder: relax.BlockBuilder, var: Expr, element: Element, *operands: Expr
) -> Expr:
    shape = list(map(as_expr, shape_of(var)))

    def compute(*arguments: Any) -> te.Tensor:
        *tensors, shape = arguments
        return te.compute(shape, lambda *at: element(*tensors, *at), "own")

    return builder.emit_te(compute, *operands, shape)


def _own_element(graph: Graph, var: Expr) -> Element | None:
    """Of the operators that TVM has no fitting definition for."""
    call = graph.values[var]
    if kinds.takes_inside(graph, var):
        axis = call.attrs.axis
        return lambda x, places, *at: x(*at[:axis], places(at[axis]), *at[axis + 1 :])
    if graph.op(var) == "strided_slice" and call.attrs.assume_inbound:
        return _slice_element(call)
    if graph.op(var) not in ("padded", "sizes"):
        return None
    values = list(map(as_expr, values_in(call)))

    def size(*at: Expr) -> Expr:
        flat, result = ravel(at, shape_of(var)), values[-1]
        for position, value in enumerate(values[:-1]):
            result = tirx.Select(tirx.EQ(flat, as_expr(position)), value, result)
        return result

    def padded(x: te.Tensor, fill: te.Tensor, *at: Expr) -> Expr:
        place = [i - before for i, before in zip(at, values, strict=True)]
        inside = [tirx.And(i >= 0, i < n) for i, n in zip(place, x.shape, strict=True)]
        return tirx.if_then_else(tirx.all(*inside), x(*place), fill())

    return size if graph.op(var) == "sizes" else padded


def _slice_element(call: ir.Call) -> Element:
    """To TVM two ends that vary are unrelated, even if the length between them is fixed."""
    axes, starts, _, steps = (list(map(size_of, part.fields)) for part in call.args[1:])

    def element(x: te.Tensor, *at: Expr) -> Expr:
        place = list(at)
        for axis, start, step in zip(axes, starts, steps, strict=True):
            place[axis] = at[axis] * step + as_expr(start)
        return x(*place)

    return element


def _with_our_extents(builder: relax.BlockBuilder, var: Expr, value: Expr) -> Expr:
    """TVM writes `n + 2` where we have one variable, and would not take the two for equal."""
    if value.ty.shape is not None and all(
        ours.same_as(theirs) or is_fixed(n)
        for n, theirs in zip(shape_of(var), value.ty.shape.values, strict=True)
        for ours in [as_expr(n)]
    ):
        return value
    return _emit_elements(builder, var, lambda x, *at: x(*at), value)


def _scalar(number: Scalar, dtype: str, block: list[float]) -> Expr:
    """A literal, or a parameter that it appends to `block`."""
    if not isinstance(number, Parameter):
        return tirx.const(number, dtype)
    block.append(number.value)
    return slot_reference(Slot(len(block) - 1, number.dtype)).astype(dtype)


def _emit_vectorized(
    builder: relax.BlockBuilder, graph: Graph, var: Expr, new: dict[Expr, Expr], block: list[float]
) -> Expr:
    operation, operands, numbers = operation_of(graph, var)
    variables = [operand for operand in operands if operand in new]

    def scalar(number: float, dtype: str = "float32") -> Expr:
        passed = scalar_for(operation, number) if dtype == "float32" else number
        return _scalar(passed, dtype, block)

    constants = {x: scalar(array_of(x).item(), dtype_of(x)) for x in operands if x not in new}
    scalars = list(map(scalar, numbers))

    def compute(*tensors: te.Tensor) -> te.Tensor:
        def element(*at: Expr) -> Expr:
            values = [
                _element(x, tensors[variables.index(x)], at) if x in new else constants[x]
                for x in operands
            ]
            return elementwise.apply(operation, *values, *scalars)

        return te.compute(shape_of(var), element, operation)

    return builder.emit_te(compute, *(new[operand] for operand in variables))


def _pads_bytes(graph: Graph, var: Expr) -> bool:
    is_pad = graph.op(var) == "pad" and graph.values[var].attrs.pad_mode == "constant"
    return is_pad and dtype_of(var) == "uint8"


def _emit_pad(builder: relax.BlockBuilder, call: ir.Call, source: Expr, block: list[float]) -> Expr:
    """A quantized tensor is padded with its zero point."""
    widths = list(map(int, call.attrs.pad_width))
    fill = _scalar(unless_zero(int(call.attrs.pad_value)), "uint8", block)

    def pad(x: te.Tensor) -> te.Tensor:
        return topi.nn.pad(x, widths[::2], widths[1::2], fill)

    return builder.emit_te(pad, source)


def _emit_extreme(
    builder: relax.BlockBuilder, graph: Graph, var: Expr, new: dict[Expr, Expr]
) -> Expr:
    """TVM starts from the last finite number, which would replace an infinite result."""
    (source,), attrs = graph.operands(var), graph.values[var].attrs
    shape, is_max = shape_of(source), graph.op(var) == "max"
    axes = range(len(shape)) if attrs.axis is None else [int(a) % len(shape) for a in attrs.axis]
    kept = [axis for axis in range(len(shape)) if attrs.keepdims or axis not in axes]
    reducer = te.comm_reducer(
        lambda a, b: tirx.max(a, b) if is_max else tirx.min(a, b),
        lambda dtype: tirx.const(float("-inf" if is_max else "inf"), dtype),
    )

    def compute(x: te.Tensor) -> te.Tensor:
        inner = {axis: te.reduce_axis((0, x.shape[axis])) for axis in axes}

        def element(*at: Expr) -> Expr:
            index = dict(zip(kept, at, strict=True)) | inner
            return reducer(x(*(index[axis] for axis in sorted(index))), list(inner.values()))

        return te.compute(shape_of(var), element, "extreme")

    return builder.emit_te(compute, new[source])


def _from_libm(x: te.Tensor, name: str) -> te.Tensor:
    name += "f" if str(x.dtype) == "float32" else ""
    return te.compute(x.shape, lambda *at: tirx.call_pure_extern(str(x.dtype), name, x(*at)), name)


def _element(operand: Expr, tensor: te.Tensor, at: tuple[Expr, ...]) -> Expr:
    shape = shape_of(operand)
    return tensor(
        *(0 if n == 1 else i for i, n in zip(at[len(at) - len(shape) :], shape, strict=True))
    )


def _as_loops(module: tvm.IRModule) -> tirx.PrimFunc:
    """FuseTIR merges only a function that is called."""
    builder, kernel = relax.BlockBuilder(module), module.get_global_var("kernel")
    params = [relax.Var("p", param.ty) for param in module[kernel].params]
    with builder.function("main", params):
        with builder.dataflow():
            output = builder.emit_output(ir.Call(kernel, params))
        builder.emit_func_output(output)
    return relax.transform.FuseTIR()(relax.transform.LegalizeOps()(builder.get()))["kernel"]
