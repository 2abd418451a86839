"""Prepares a function from any frontend: one list of tensor operations, with distinct names."""

import tvm
from tvm import ir, relax

from ..ir.graph import Expr, shape_of
from ..ir.passes import Pass
from ..ir.rewriting import Emitter
from ..support.errors import Error
from ..support.names import claim_name

_SPLIT = ir.Op.get("relax.split")


def Flatten() -> Pass:
    """Inlines sub-functions, looks through tuples, and turns each `If` into a `where`.

    Of the Relax functions, only `main` remains.
    """
    return Pass("Flatten", lambda module: _Flattener(module).run())


def check_static(value: Expr, name: str) -> None:
    try:
        shape_of(value)
    except (AttributeError, TypeError):
        raise Error(
            f"{name!r} is not a tensor with a static shape. Pass tensors one by one, and fix "
            "their shapes, as with relax.transform.BindSymbolicVars."
        ) from None


class _Flattener:
    def __init__(self, module: tvm.IRModule) -> None:
        if "main" not in module or not isinstance(module["main"], relax.Function):
            raise Error("The module has no Relax function named 'main'. Rename its entry.")
        self.module, self.main = module, module["main"]
        if not self.main.is_pure:
            raise Error("'main' has side effects, which flattening would drop. Remove them.")
        for param in self.main.params:
            check_static(param, param.name)
        self.calling: list[relax.Function] = []
        self.taken = {param.name for param in self.main.params}
        self.emitter = Emitter(self.taken)

    def run(self) -> tvm.IRModule:
        result = self._value(self.main.body, {}, "output")
        module = self.module.clone()
        for name, func in self.module.functions_items():
            if isinstance(func, relax.Function) and name.name_hint != "main":
                del module[name]
        module["main"] = self.emitter.function(list(self.main.params), result, self.main.attrs)
        return relax.transform.DeadCodeElimination(["main"])(module)

    def _value(self, value: Expr, scope: dict[Expr, Expr], name: str) -> Expr:
        if isinstance(value, ir.Var):
            return scope.get(value, value)
        if isinstance(value, relax.SeqExpr):
            for binding in (binding for block in value.blocks for binding in block.bindings):
                scope[binding.var] = self._value(binding.value, scope, binding.var.name)
            return self._value(value.body, scope, name)
        if isinstance(value, ir.Tuple):
            return ir.Tuple([self._value(field, scope, name) for field in value.fields])
        if isinstance(value, ir.TupleGetItem):
            return self._item(self._value(value.tuple_value, scope, name), value.index, name)
        if isinstance(value, relax.If):
            parts = (value.cond, value.true_branch, value.false_branch)
            condition, first, second = (self._value(part, scope, name) for part in parts)
            return self._select(condition, first, second, name)
        if not isinstance(value, ir.Call) or ir.is_prim_expr(value):
            return value
        arguments = [self._value(argument, scope, name) for argument in value.args]
        callee = (
            self.module[value.op] if isinstance(value.op, ir.GlobalVar) else scope.get(value.op)
        )
        if isinstance(callee, relax.Function):
            return self._inlined(callee, arguments, scope, name)
        call = ir.Call(value.op, arguments, value.attrs, value.ty_args)
        return self._slices(call, name) if call.op == _SPLIT else self._bind(call, name)

    def _inlined(
        self, callee: relax.Function, arguments: list[Expr], scope: dict[Expr, Expr], name: str
    ) -> Expr:
        if any(callee.same_as(caller) for caller in self.calling):
            raise Error(f"{name!r} comes from a recursive function. Unroll it.")
        self.calling.append(callee)
        inner = scope | dict(zip(callee.params, arguments, strict=True))
        result = self._value(callee.body, inner, name)
        self.calling.pop()
        return result

    def _slices(self, split: ir.Call, name: str) -> Expr:
        axis, parts, start = split.attrs.axis, [], 0
        for kind in self._bind(split, name).ty.fields:
            end = start + int(kind.shape.values[axis])
            part = relax.op.strided_slice(split.args[0], [axis], [start], [end])
            parts.append(self._bind(part, name))
            start = end
        return ir.Tuple(parts)

    def _item(self, whole: Expr, index: int, name: str) -> Expr:
        if isinstance(whole, ir.Tuple):
            return whole.fields[index]
        return self._bind(ir.TupleGetItem(whole, index), name)

    def _select(self, condition: Expr, first: Expr, second: Expr, name: str) -> Expr:
        if isinstance(first, ir.Tuple) or isinstance(first.ty, relax.TupleType):
            count = len(first.fields if isinstance(first, ir.Tuple) else first.ty.fields)
            pairs = [
                [self._item(side, at, name) for side in (first, second)] for at in range(count)
            ]
            return ir.Tuple([self._select(condition, a, b, name) for a, b in pairs])
        flag = relax.op.reshape(condition, ()) if shape_of(condition) else condition
        return self._bind(relax.op.where(flag, first, second), name)

    def _bind(self, value: Expr, name: str) -> Expr:
        return self.emitter.bind(value, claim_name(name, self.taken))
