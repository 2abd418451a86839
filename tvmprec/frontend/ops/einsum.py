"""Einsum, as transpositions and matrix products."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from tvm.relax import op

from ...ir.extents import (
    Size,
    is_fixed,
    most,
    typical,
)
from ...ir.graph import Expr, array_of, is_constant, shape_of
from ..broadcasting import broadcast_shape, within
from ..node import Node, converts
from ..refusals import Invalid, Unsupported
from ..tensors import matmul, reshape, transpose
from ..values import MOST_ELEMENTS

_MOST_OPERANDS = 32


@dataclass(frozen=True, eq=False)
class _Term:
    value: Expr
    labels: list[str]


def _labels(text: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, which aligns them for broadcasting."""
    before, dots, after = text.partition("...")
    hidden = rank - len(before) - len(after) if dots else 0
    return [*before, *(f".{n:02}" for n in range(hidden, 0, -1)), *after]


@converts("Einsum")
def _einsum(node: Node) -> Expr:
    if len(node.inputs) > _MOST_OPERANDS:
        raise Unsupported(f"over {_MOST_OPERANDS} operands")
    left, arrow, right = node.attribute("equation").replace(" ", "").partition("->")
    texts = zip(left.split(","), node.tensors(), strict=True)
    terms = [_Term(x, _labels(text, len(shape_of(x)))) for text, x in texts]
    extents: dict[str, Size] = {}
    for term in terms:
        for label, n in zip(term.labels, shape_of(term.value), strict=True):
            other = extents.get(label, 1)
            if 1 not in (n, other) and is_fixed(n, other) and n != other:
                raise Invalid(f"its operands disagree on the length of {label!r}")
            (extents[label],) = broadcast_shape([other], [n])
    for at, term in enumerate(terms):
        shape = within(shape_of(term.value), tuple(extents[x] for x in term.labels))
        terms[at] = _Term(node.emitter.fitted(term.value, shape, node.serves), term.labels)
    if not arrow:
        counts = Counter(label for term in terms for label in term.labels if len(label) == 1)
        right = "..." + "".join(sorted(label for label, n in counts.items() if n == 1))
    hidden = sum(len(label) > 1 for label in extents)
    wanted = _labels(right, len(right.replace("...", "")) + hidden)
    result = _Contraction(node, extents, wanted).of(terms)
    return reshape(node, result, [extents[label] for label in wanted])


@dataclass(frozen=True)
class _Contraction:
    """Axes of one element are left out until the end."""

    node: Node
    extents: dict[str, Size]
    wanted: list[str]

    def of(self, given: list[_Term]) -> Expr:
        terms = list(map(self._plain, given))
        terms = [self._summed(term, self._needed(terms, term)) for term in terms]
        while len(terms) > 1:
            pair = min(
                itertools.combinations(terms, 2),
                key=lambda x: typical(self._size(self._kept(terms, *x))),
            )
            product = self._product(*pair, self._kept(terms, *pair))
            terms = [product, *(term for term in terms if term not in pair)]
        return self._arranged(terms[0], [[x] for x in self.wanted if x in terms[0].labels])

    def _size(self, labels: set[str] | list[str]) -> Size:
        return math.prod(self.extents[label] for label in labels)

    def _needed(self, terms: list[_Term], *without: _Term) -> set[str]:
        return {*self.wanted, *(x for term in terms if term not in without for x in term.labels)}

    def _kept(self, terms: list[_Term], a: _Term, b: _Term) -> set[str]:
        return {*a.labels, *b.labels} & self._needed(terms, a, b)

    def _plain(self, term: _Term) -> _Term:
        """With each label once, so along the diagonal where it repeats."""
        labels = [x for x, n in zip(term.labels, shape_of(term.value), strict=True) if n != 1]
        value = reshape(self.node, term.value, [self.extents[x] for x in labels])
        distinct = list(dict.fromkeys(labels))
        if distinct != labels:
            shape = [self.extents[x] for x in distinct]
            value = self.node.compute(
                shape, lambda x, *at: x(*(at[distinct.index(n)] for n in labels)), value
            )
        return _Term(value, distinct)

    def _summed(self, term: _Term, needed: set[str]) -> _Term:
        axes = [at for at, label in enumerate(term.labels) if label not in needed]
        if not axes:
            return term
        labels = [label for label in term.labels if label in needed]
        if is_constant(term.value):
            return _Term(self.node.number(array_of(term.value).sum(tuple(axes))), labels)
        total = op.sum(term.value, axes, True)
        return _Term(reshape(self.node, total, [self.extents[x] for x in labels]), labels)

    def _arranged(self, term: _Term, groups: list[list[str]]) -> Expr:
        """With an axis for each group of labels."""
        order = [term.labels.index(label) for group in groups for label in group]
        return reshape(
            self.node, transpose(self.node, term.value, order), list(map(self._size, groups))
        )

    def _product(self, a: _Term, b: _Term, kept: set[str]) -> _Term:
        if most(self._size(kept)) > MOST_ELEMENTS:
            raise Unsupported(f"a step with over {MOST_ELEMENTS} elements")
        if is_constant(a.value):  # Weights are packed only on the right.
            a, b = b, a
        batch = [x for x in a.labels if x in b.labels and x in kept]
        summed = [x for x in a.labels if x not in kept]
        rows, columns = ([x for x in s.labels if x not in t.labels] for s, t in ((a, b), (b, a)))
        leading, labels = [[label] for label in batch], [*batch, *rows, *columns]
        left = self._arranged(a, [*leading, rows, summed])
        right = self._arranged(b, [*leading, summed, columns])
        product = matmul(left, right) if summed else op.multiply(left, right)
        return _Term(reshape(self.node, product, [self.extents[x] for x in labels]), labels)
