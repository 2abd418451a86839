"""Reading a Relax function as a list of named operations."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from .extents import Shape
from .provenance import Origin, Source, by_name, origins_of, sources_of
from .tensor import Tensor
from .variables import size_of

Expr: TypeAlias = ir.Expr
Var: TypeAlias = ir.Var

# The nodes that start a layer of their own, though they could have been fused.
SPLITS_ATTRIBUTE = "tvmprec.splits"
# The positions of the outputs that are padded to their bound. Their real shapes follow the outputs.
BOUNDED_ATTRIBUTE = "tvmprec.bounded"
# For each of the last results, which are no outputs: how a probe shows it.
OBSERVATIONS_ATTRIBUTE = "tvmprec.observations"
# Layers in int8 and bf16 may use rough activations, as no rounding of the model's own follows them.
ROUGH_ATTRIBUTE = "tvmprec.rough"
# These operators set a symbol, which others use without reading them. So they are never dropped.
DEFINITIONS = ("define", "loop")
_SHARED_WITH_NUMPY = ("float16", "float32", "int8", "uint8")
_array_item = tvm_ffi.get_global_func("ffi.ArrayGetItem")


def items(array: Sequence[Any]) -> list[Any]:
    """Of a TVM array. Its own iterator takes three times as long, which shows in every pass."""
    return [_array_item(array, at) for at in range(len(array))]


def tensor_of(value: Expr) -> Tensor:
    return _tensor_of_variable(value) if type(value) is relax.Var else _read_type(value)


def _read_type(value: Expr) -> Tensor:
    return Tensor(tuple(map(size_of, items(value.ty.shape.values))), dtype_of(value))


# Reading a type from TVM is slow. Constants are left out, since the cache would keep them alive.
_tensor_of_variable = lru_cache(maxsize=1 << 14)(_read_type)


def shape_of(value: Expr) -> Shape:
    return tensor_of(value).shape


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype.dtype) if isinstance(value.ty, relax.TensorType) else ""


def is_constant(value: Expr) -> bool:
    return isinstance(value, ir.GenericConst)


def array_of(constant: Expr) -> np.ndarray:
    """A read-only view, since weights may be large."""
    if dtype_of(constant) not in _SHARED_WITH_NUMPY:
        return constant.value.numpy()
    array = np.from_dlpack(constant.value)
    array.flags.writeable = False
    return array


def constant(value: object, dtype: object = None) -> Expr:
    array = np.asarray(value, dtype, order="C")  # type: ignore[call-overload]
    return relax.const(tvm.runtime.tensor(array))


def tensors_in(value: Expr) -> list[Expr]:
    """The variables and tensor constants that an expression reads, in order, but no extents."""
    if isinstance(value, ir.Var) or is_constant(value):
        return [] if type(value.ty) is ir.PrimType else [value]
    if isinstance(value, relax.ShapeExpr):
        return []
    if isinstance(value, ir.Call | ir.Tuple):
        parts = value.args if isinstance(value, ir.Call) else value.fields
        return [tensor for part in items(parts) for tensor in tensors_in(part)]
    return [] if ir.is_prim_expr(value) else list(relax.analysis.free_vars(value))


def substitute(value: Expr, replace: Callable[[Expr], Expr], keep_type: bool = False) -> Expr:
    """Replace everything that `tensors_in` finds. `keep_type` spares TVM inferring it again."""
    if isinstance(value, ir.Var) or is_constant(value):
        return replace(value)
    if isinstance(value, ir.Tuple):
        return ir.Tuple([substitute(field, replace) for field in items(value.fields)])
    if isinstance(value, ir.Call):
        arguments = [substitute(argument, replace) for argument in items(value.args)]
        return with_arguments(value, arguments, keep_type)
    if isinstance(value, ir.TupleGetItem):
        return ir.TupleGetItem(substitute(value.tuple_value, replace), value.index)
    return value


def with_arguments(call: ir.Call, arguments: list[Expr], keep_type: bool = False) -> Expr:
    return ir.Call(
        call.op, arguments, call.attrs, call.ty_args, None, call.ty if keep_type else None
    )


def typed(value: Expr, shape: Sequence[int], dtype: str) -> Expr:
    """Tells a call its type, which spares TVM the slow inference. The verifier checks it."""
    if not isinstance(value, ir.Call):
        return value
    kind = _tensor_type(tuple(shape), dtype)
    return ir.Call(value.op, value.args, value.attrs, value.ty_args, None, kind)


_tensor_type = lru_cache(maxsize=1024)(relax.TensorType)


def operator_of(value: Expr) -> str:
    if not isinstance(value, ir.Call) or not isinstance(op := value.op, ir.Op):
        return ""
    return str(op.name).removeprefix("relax.").removeprefix("nn.")


class Graph:
    """A read-only view of one function."""

    def __init__(self, func: relax.Function) -> None:
        self.func = func
        self.params: list[Var] = list(func.params)
        self.values: dict[Var, Expr] = {
            binding.var: binding.value
            for block in func.body.blocks
            for binding in items(block.bindings)
        }
        self.position = {var: at for at, var in enumerate(self.values)}
        self.outputs: list[Expr] = tensors_in(func.body.body)
        self.returned = set(self.outputs)
        # One Python object for each variable, so that a look-up need not ask TVM to compare them.
        own = {var: var for var in (*self.params, *self.values)}
        self._operands = {
            var: [own.get(x, x) for x in tensors_in(value)] for var, value in self.values.items()
        }
        self._ops = {var: operator_of(value) for var, value in self.values.items()}
        self.users: dict[Expr, list[Var]] = defaultdict(list)
        for var, operands in self._operands.items():
            for operand in dict.fromkeys(operands):
                self.users[operand].append(var)

    @cached_property
    def sources(self) -> dict[str, Source]:
        return sources_of(self.func)

    @cached_property
    def origins(self) -> dict[str, Origin]:
        """In a function from another frontend, each variable stands for a node of its name."""
        return origins_of(self.func) or by_name(
            Origin(var.name, self.op(var), (var.name,)) for var in self.values
        )

    @cached_property
    def layers(self) -> dict[str, str]:
        """By variable name. It keeps those that later passes folded away."""
        return {name: x.layer for name, x in self.sources.items() if x.layer is not None}

    @cached_property
    def loops(self) -> set[str]:
        """The nodes that run as loops."""
        return {self.origin(var.name).name for var in self.values if self.op(var) == "loop"}

    @property
    def has_definitions(self) -> bool:
        return any(op in DEFINITIONS for op in self._ops.values())

    @property
    def splits(self) -> list[str]:
        return json.loads(self.func.attrs.get(SPLITS_ATTRIBUTE, "[]"))

    @property
    def bounded(self) -> list[int]:
        return json.loads(self.func.attrs.get(BOUNDED_ATTRIBUTE, "[]"))

    @property
    def observed(self) -> int:
        return len(json.loads(self.func.attrs.get(OBSERVATIONS_ATTRIBUTE, "[]")))

    @property
    def may_be_rough(self) -> bool:
        return bool(self.func.attrs.get(ROUGH_ATTRIBUTE, False))

    def op(self, value: Expr) -> str:
        """The operator that defines a variable, without `relax.` or `nn.`. Else empty."""
        return self._ops.get(value, "")

    def operands(self, var: Var) -> list[Expr]:
        return self._operands.get(var, [])

    def sole_user(self, var: Var) -> Var | None:
        return (
            self.users[var][0] if len(self.users[var]) == 1 and var not in self.returned else None
        )

    def viewed(self, value: Expr) -> Expr:
        """The tensor whose memory this one shares."""
        while self.op(value) == "reshape":
            value = self.operands(value)[0]
        return value

    def layer(self, var: Var) -> str | None:
        """None before layers are assigned, and for what only converts an input."""
        return self.layers.get(var.name)

    def origin(self, variable: str) -> Origin:
        """A variable that comes from no node stands for one of its own name."""
        node = self.sources.get(variable, Source()).node or variable
        return self.origins.get(node) or Origin(node, "", (variable,))

    def by_name(self) -> dict[str, Var]:
        return {var.name: var for var in [*self.params, *self.values]}
