"""Reading and rewriting a Relax function as a list of named operations.

A variable carries the name of the ONNX tensor that it holds. One that a converter or a pass adds
is named after the variable that it serves, with a `#number` suffix.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from ..support.errors import Error, InternalError
from ..support.names import claim_name
from .tensor import Tensor

Expr: TypeAlias = ir.Expr
Var: TypeAlias = ir.Var

LAYERS_ATTRIBUTE, SPLITS_ATTRIBUTE = "tvmprec.layers", "tvmprec.splits"
# The positions of the outputs whose shape is only a bound. Their real shapes follow the outputs.
BOUNDED_ATTRIBUTE = "tvmprec.bounded"
_SHARED_WITH_NUMPY = ("float16", "float32", "int8", "uint8")

# Otherwise a refusal inside a pass comes back out of TVM as a RuntimeError.
tvm_ffi.register_error("tvmprec.Error", Error)
tvm_ffi.register_error("tvmprec.InternalError", InternalError)


def tensor_of(value: Expr) -> Tensor:
    return Tensor(tuple(int(extent) for extent in value.ty.shape.values), dtype_of(value))


def shape_of(value: Expr) -> tuple[int, ...]:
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
    """The variables and tensor constants that an expression reads, in order."""
    if isinstance(value, ir.Var) or is_constant(value):
        return [value]
    if isinstance(value, ir.Call | ir.Tuple):
        parts = value.args if isinstance(value, ir.Call) else value.fields
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [] if ir.is_prim_expr(value) else list(relax.analysis.free_vars(value))


def substitute(value: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """Replace everything that `tensors_in` finds."""
    if isinstance(value, ir.Var) or is_constant(value):
        return replace(value)
    if isinstance(value, ir.Tuple):
        return ir.Tuple([substitute(field, replace) for field in value.fields])
    if isinstance(value, ir.Call):
        arguments = [substitute(argument, replace) for argument in value.args]
        return ir.Call(value.op, arguments, value.attrs, value.ty_args)
    if isinstance(value, ir.TupleGetItem):
        return ir.TupleGetItem(substitute(value.tuple_value, replace), value.index)
    return value


def stem(name: str, known: Container[str]) -> str | None:
    """The known name that this one was derived from."""
    while name and name not in known:
        name = name.rpartition("#")[0]
    return name or None


class Graph:
    """A read-only view of one function."""

    def __init__(self, func: relax.Function) -> None:
        self.func = func
        self.params: list[Var] = list(func.params)
        self.values: dict[Var, Expr] = {
            binding.var: binding.value for block in func.body.blocks for binding in block.bindings
        }
        self.position = {var: at for at, var in enumerate(self.values)}
        self.outputs: list[Expr] = tensors_in(func.body.body)
        self.returned = set(self.outputs)  # Calibration returns nearly every tensor.
        self._operands = {var: tensors_in(value) for var, value in self.values.items()}
        self.users: dict[Expr, list[Var]] = defaultdict(list)
        for var, operands in self._operands.items():
            for operand in dict.fromkeys(operands):
                self.users[operand].append(var)
        # By variable name. It keeps those that later passes folded away.
        self.layers: dict[str, str] = json.loads(func.attrs.get(LAYERS_ATTRIBUTE, "{}"))
        self.splits: list[str] = json.loads(func.attrs.get(SPLITS_ATTRIBUTE, "[]"))
        self.bounded: list[int] = json.loads(func.attrs.get(BOUNDED_ATTRIBUTE, "[]"))

    def op(self, value: Expr) -> str:
        """The operator that defines a variable, without `relax.` or `nn.`. Else empty."""
        call = self.values.get(value)
        if not isinstance(call, ir.Call) or not isinstance(call.op, ir.Op):
            return ""
        return str(call.op.name).removeprefix("relax.").removeprefix("nn.")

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
        return self.layers.get(stem(var.name, self.layers) or "")

    def by_name(self) -> dict[str, Var]:
        return {var.name: var for var in [*self.params, *self.values]}


class Emitter:
    """Collects bindings, and infers their types."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._builder = relax.BlockBuilder()
        self._taken = set(reserved)
        self._suffixes: dict[str, int] = defaultdict(int)
        self._values: dict[Var, Expr] = {}

    def bind(self, value: Expr, name: str) -> Expr:
        """Bind a value under exactly this name, and the calls inside it under derived names."""
        return self._bind(value, name, {}, exact=True)

    def helper(self, value: Expr, serves: str) -> Expr:
        return self._bind(value, serves, {}, exact=False)

    def reserve(self, name: str) -> str:
        """A name like this one that nothing else has."""
        return claim_name(name, self._taken)

    def function(
        self, params: list[Var], result: Expr, attributes: Mapping[str, object] | None = None
    ) -> relax.Function:
        """Bindings that the result does not need are dropped."""
        needed, bindings = set(tensors_in(result)), []
        for var, value in reversed(self._values.items()):
            if var in needed:
                needed.update(tensors_in(value))
                bindings.append(relax.VarBinding(var, value))
        blocks = [relax.DataflowBlock(bindings[::-1])] if bindings else []
        body = self._builder.normalize(relax.SeqExpr(blocks, result))
        return relax.Function(params, body, body.ty).with_attr(dict(attributes or {}))

    def _bind(self, value: Expr, name: str, seen: dict[Expr, Expr], exact: bool) -> Expr:
        if isinstance(value, ir.Var) or is_constant(value):
            return value
        if isinstance(value, ir.Tuple):
            return self._flatten(value, name, seen)
        if value not in seen:
            flat = self._builder.normalize(self._flatten(value, name, seen))
            seen[value] = var = relax.Var(name if exact else self._derive(name), flat.ty)
            self._values[var] = flat
        return seen[value]

    def _flatten(self, value: Expr, name: str, seen: dict[Expr, Expr]) -> Expr:
        def leaf(part: Expr) -> Expr:
            if isinstance(part, ir.Call):
                return self._bind(part, name, seen, exact=False)
            return self._flatten(part, name, seen)

        if isinstance(value, ir.Call):
            return ir.Call(value.op, list(map(leaf, value.args)), value.attrs, value.ty_args)
        return ir.Tuple(list(map(leaf, value.fields))) if isinstance(value, ir.Tuple) else value

    def _derive(self, name: str) -> str:
        while True:
            self._suffixes[name] += 1
            derived = f"{name}#{self._suffixes[name]}"
            if derived not in self._taken:
                self._taken.add(derived)
                return derived


class Rewriter(Emitter):
    """Builds a function's successor. Subclasses override `rewrite`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__([*graph.by_name(), *graph.layers])
        self.graph = graph
        self.replaced: dict[Expr, Expr] = {}

    def new(self, old: Expr) -> Expr:
        return self.replaced.get(old, old)

    def rewrite(self, var: Var) -> Expr:
        """The variable's new value."""
        return substitute(self.graph.values[var], self.new)

    def run(self, result: Expr | None = None) -> relax.Function:
        """`result` is in the old variables, and replaces the function's own."""
        for var in self.graph.values:
            self.replaced[var] = self.bind(self.rewrite(var), var.name)
        func = self.graph.func
        result = substitute(func.body.body if result is None else result, self.new)
        return self.function(self.graph.params, result, func.attrs)


def function_pass(name: str, transform: Callable[[Graph], relax.Function]) -> tvm.transform.Pass:
    return relax.transform.function_pass(lambda func, *_: transform(Graph(func)), 0, name)
