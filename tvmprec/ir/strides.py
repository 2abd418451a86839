"""Follows where a tensor's elements lie while it is transposed, sliced and reshaped."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from .extents import Shape, Size, exact_quotient
from .graph import Graph, Var, shape_of
from .variables import size_of

_Runs = tuple[tuple[Size, Size], ...]  # each an extent and a stride, the outermost first


def _joined(runs: Iterable[tuple[Size, Size]]) -> _Runs:
    """Runs that follow on in memory become one."""
    joined: list[tuple[Size, Size]] = []
    for extent, stride in runs:
        if extent != 1:
            follows = joined and joined[-1][1] == extent * stride
            joined.append((joined.pop()[0] * extent if follows else extent, stride))
    return tuple(joined)


@dataclass(frozen=True)
class Places:
    """In elements. An axis has several runs if a reshape merged axes that lie apart."""

    offset: Size
    axes: tuple[_Runs, ...]

    @staticmethod
    def dense(shape: Shape) -> "Places":
        return Places(
            0, tuple(_joined([(n, math.prod(shape[at + 1 :]))]) for at, n in enumerate(shape))
        )

    @property
    def has_strides(self) -> bool:
        return all(len(runs) <= 1 for runs in self.axes)

    @property
    def strides(self) -> Shape:
        """That of an axis of one element is 0."""
        return tuple(runs[0][1] if runs else 0 for runs in self.axes)

    def as_transposition(self) -> tuple[Shape, list[int]] | None:
        """The fewest axes of a dense tensor, and the order of them that has these places."""
        runs = _joined(run for runs in self.axes for run in runs)
        left, shape, order = list(range(len(runs))), list[Size](), list[int]()
        while left:
            at = next((at for at in left if runs[at][1] == math.prod(shape)), None)
            if at is None:
                return None
            left.remove(at)
            shape, order = [runs[at][0], *shape], [at, *order]
        return tuple(shape), list(map(order.index, range(len(runs))))

    def after(self, graph: Graph, var: Var) -> "Places | None":
        """Of an operation's result, given those of its operand. None if no runs describe it."""
        call, shape = graph.values[var], shape_of(var)
        if graph.op(var) == "permute_dims":
            order = call.attrs.axes or reversed(range(len(shape)))
            return Places(self.offset, tuple(self.axes[int(axis)] for axis in order))
        if graph.op(var) != "strided_slice":
            return self.reshaped(shape)
        offset, axes = self.offset, list(self.axes)
        cut, starts, _, *steps = (list(map(size_of, part.fields)) for part in call.args[1:])
        for axis, start, step in zip(
            cut, starts, steps[0] if steps else [1] * len(cut), strict=True
        ):
            if len(axes[axis]) > 1 or (isinstance(start, int) and start < 0):
                return None
            offset += start * self.strides[axis]
            axes[axis] = _joined([(shape[axis], self.strides[axis] * step)])
        return Places(offset, tuple(axes))

    def reshaped(self, shape: Shape) -> "Places | None":
        left, axes = list(_joined(run for runs in self.axes for run in runs)), list[_Runs]()
        for needed in reversed(shape):
            own: _Runs = ()
            while needed != 1 and left:
                extent, stride = left.pop()
                if (more := exact_quotient(needed, extent)) is not None:
                    own, needed = ((extent, stride), *own), more
                elif (rest := exact_quotient(extent, needed)) is not None:
                    left.append((rest, stride * needed))
                    own, needed = ((needed, stride), *own), 1
                else:
                    return None
            if needed != 1:
                return None
            axes.insert(0, own)
        return None if left else Places(self.offset, tuple(axes))
