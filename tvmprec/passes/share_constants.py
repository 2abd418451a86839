"""Lets the modules of several shapes hold one copy of their weights."""

import hashlib
from collections.abc import Hashable

from ..ir.graph import Expr, array_of, is_constant
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter


def ShareConstants(known: dict[Hashable, Expr] | None) -> Pass:
    """`known` grows with each module that the pass is applied to. None stands for one shape."""
    if known is None:
        return Pass("ShareConstants", lambda module: module)

    shared = known

    class Sharer(Rewriter):
        def new(self, old: Expr) -> Expr:
            if not is_constant(old):
                return super().new(old)
            array = array_of(old)
            digest = hashlib.sha256(array.reshape(-1).view("uint8").data).digest()
            # Passes tell constants apart by identity, so equal ones of one module stay distinct.
            if old not in self.replaced:
                count = counts[digest] = counts.get(digest, 0) + 1
                self.replaced[old] = shared.setdefault(
                    (digest, array.shape, array.dtype, count), old
                )
            return self.replaced[old]

    counts: dict[bytes, int] = {}
    return function_pass("ShareConstants", lambda graph: Sharer(graph).run())
