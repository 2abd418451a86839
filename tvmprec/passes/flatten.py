"""Prepares a function from any frontend: one list of tensor operations, with distinct names."""

import tvm
from tvm import ir, relax

from .graph import Emitter, Expr, shape_of


def Flatten() -> tvm.transform.Pass:
    """Inlines sub-functions, looks through tuples, and turns each `If` into a `where`."""
    return tvm.transform.module_pass(lambda module, _: _Flattener(module).run(), 0, "Flatten")


class _Flattener:
    def __init__(self, module: tvm.IRModule) -> None:
        self.module, self.main = module, module["main"]
        self.taken = {param.name for param in self.main.params}
        self.emitter = Emitter(self.taken)

    def run(self) -> tvm.IRModule:
        result = self._value(self.main.body, {}, "output")
        module = self.module.clone()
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
            return self._value(
                callee.body, scope | dict(zip(callee.params, arguments, strict=True)), name
            )
        return self._bind(ir.Call(value.op, arguments, value.attrs, value.ty_args), name)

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
        while name in self.taken:
            name += "'"
        self.taken.add(name)
        return self.emitter.bind(value, name)
