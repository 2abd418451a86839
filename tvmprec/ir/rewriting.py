"""Writing a Relax function, and a function's successor.

A variable that a converter or a pass adds *serves* another one, and inherits its node and layer.
It is named `served#1`, `served#2` and so on. Plans and statistics store tensors by name, so that
numbering is part of their format.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tvm import ir, relax, tirx

from ..support.names import claim_name
from .graph import (
    DEFINITIONS,
    Expr,
    Graph,
    Var,
    is_constant,
    items,
    operator_of,
    substitute,
    tensor_of,
    tensors_in,
    typed,
    with_arguments,
)
from .provenance import Source, with_sources
from .tensor import Tensor


class Emitter:
    """Collects bindings, and infers their types."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.sources: dict[str, Source] = {}  # What `function` records, with its helpers added.
        self._served: dict[str, str] = {}
        self._builder = relax.BlockBuilder()
        self._taken = set(reserved)
        self._suffixes: dict[str, int] = defaultdict(int)
        self._values: dict[Var, Expr] = {}
        self._definitions: list[Var] = []
        self._operands: dict[Var, list[Expr]] = {}  # of the values that are known to need no search

    def bind(self, value: Expr, name: str) -> Expr:
        """Bind a value under exactly this name, and the calls inside it under derived names."""
        return self._bind(value, name, {}, exact=True)

    def helper(self, value: Expr, serves: str) -> Expr:
        return self._bind(value, serves, {}, exact=False)

    def weights(self, value: Expr, serves: str) -> Expr:
        """A helper for quantized weights. It takes no number, so it renames no stored tensor."""
        name = self.reserve(f"{serves}#weights")
        self._served[name] = serves
        return self.bind(value, name)

    def reserve(self, name: str) -> str:
        """A name like this one that nothing else has."""
        return claim_name(name, self._taken)

    def function(
        self, params: list[Var], result: Expr, attributes: Mapping[str, object] | None = None
    ) -> relax.Function:
        """Bindings that the result does not need are dropped."""
        needed, bindings = {*tensors_in(result), *self._definitions}, []
        for var, value in reversed(self._values.items()):
            if var in needed:
                needed.update(self._operands.get(var) or tensors_in(value))
                bindings.append(relax.VarBinding(var, value))
        blocks = [relax.DataflowBlock(bindings[::-1])] if bindings else []
        body = self._builder.normalize(relax.SeqExpr(blocks, result))
        func = relax.Function(params, body, body.ty).with_attr(dict(attributes or {}))
        if not self.sources:
            return func
        helpers = [x.var.name for x in reversed(bindings) if x.var.name in self._served]
        return with_sources(func, self.sources | {name: self._source(name) for name in helpers})

    def _source(self, name: str) -> Source:
        while name in self._served and name not in self.sources:
            name = self._served[name]
        return self.sources.get(name, Source())._replace(absorbed_by=None)

    def _bind(self, value: Expr, name: str, seen: dict[Expr, Expr], exact: bool) -> Expr:
        if isinstance(value, ir.Var) or is_constant(value):
            return value
        if isinstance(value, ir.Tuple):
            return self._flatten(value, name, seen)
        if value not in seen:
            flat = self._builder.normalize(self._flatten(value, name, seen))
            var = relax.Var(name if exact else self._derive(name), flat.ty)
            if (tensor := _with_symbols(var)) is not None:  # TVM writes extents in its own way.
                flat = typed(flat, tensor.shape, tensor.dtype)
                var = relax.Var(var.name, flat.ty)
            seen[value], self._values[var] = var, flat
            if operator_of(flat) in DEFINITIONS:
                self._definitions.append(var)
        return seen[value]

    def _flatten(self, value: Expr, name: str, seen: dict[Expr, Expr]) -> Expr:
        def leaf(part: Expr) -> Expr:
            if isinstance(part, ir.Call):
                return self._bind(part, name, seen, exact=False)
            return self._flatten(part, name, seen)

        if isinstance(value, ir.Call):
            # Binding an argument does not change its type.
            return with_arguments(value, list(map(leaf, items(value.args))), keep_type=True)
        return ir.Tuple(list(map(leaf, value.fields))) if isinstance(value, ir.Tuple) else value

    def _derive(self, name: str) -> str:
        while True:
            self._suffixes[name] += 1
            derived = f"{name}#{self._suffixes[name]}"
            if derived not in self._taken:
                self._taken.add(derived)
                self._served[derived] = name
                return derived


def _with_symbols(var: Var) -> Tensor | None:
    try:
        tensor = tensor_of(var)
    except (AttributeError, TypeError):  # It is no tensor, or comes from another frontend.
        return None
    # A fixed size may be written with variables too, as the length between two ends is.
    return None if all(type(n) is tirx.IntImm for n in items(var.ty.shape.values)) else tensor


class Rewriter(Emitter):
    """Builds a function's successor. Subclasses override `rewrite`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__([*graph.by_name(), *graph.layers])
        self.graph, self.sources = graph, dict(graph.sources)
        self.replaced: dict[Expr, Expr] = {}

    def new(self, old: Expr) -> Expr:
        return self.replaced.get(old, old)

    def rewrite(self, var: Var) -> Expr:
        """The variable's new value."""
        value, operands = self.graph.values[var], self.graph.operands(var)
        return value if all(self.new(x) is x for x in operands) else substitute(value, self.new)

    def run(self, result: Expr | None = None) -> relax.Function:
        """`result` is in the old variables, and replaces the function's own."""
        for var in self.graph.values:
            self.replaced[var] = self._rebind(var, self.rewrite(var))
            if self.graph.op(var) in DEFINITIONS:
                self._definitions.append(self.replaced[var])
        func = self.graph.func
        result = substitute(func.body.body if result is None else result, self.new)
        return self.function(self.graph.params, result, func.attrs)

    def _rebind(self, var: Var, value: Expr) -> Expr:
        """A variable is kept while its type is, so what reads it need not be built again."""
        if type(var) is not relax.Var:  # A DataflowVar, which could not become a result.
            return self.bind(value, var.name)
        if value is self.graph.values[var] and isinstance(value, ir.Call):
            self._values[var], self._operands[var] = value, self.graph.operands(var)
            return var
        new = self.bind(value, var.name)
        if isinstance(value, ir.Call) and new.ty == var.ty:
            self._values[var] = self._values.pop(new)
            return var
        return new
