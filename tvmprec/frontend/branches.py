"""Branches that cannot run with some shapes. Only a run that takes one fails."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import onnx

from ..ir.control import checked
from ..ir.extents import is_fixed, least
from ..support.errors import shape_text
from .emitter import SizedEmitter
from .refusals import Invalid, Unsupported
from .sequences import tensor
from .subgraphs import Inner
from .values import Entry, ImportedTensor

# A flag that is known only at run time, and the value of it that leads here.
Choice = tuple[ImportedTensor, bool]


@dataclass(frozen=True)
class Unfit:
    """Stands for the results of a node that does not fit its inputs, and for all that follows."""

    cause: str


Found: TypeAlias = Entry | Unfit | None


_Operands: TypeAlias = Sequence[ImportedTensor | None]


class _Again(Exception):
    """Discards a node's first conversion."""


def checked_if_reached(
    emitter: SizedEmitter,
    path: Sequence[Choice],
    convert: Callable[[_Operands], dict[str, ImportedTensor]],
    operands: _Operands,
    serves: str,
) -> dict[str, ImportedTensor]:
    """Converts a node so that a run which skips it does not check its requirements.

    Those that keep a result's sizes valid are always checked, since the arena's layout needs them.
    """
    start, symbols = len(emitter.requirements), emitter.symbol_count
    with suppress(_Again), emitter.tentatively():
        results = convert(operands)
        added = emitter.requirements[start:]
        axes = [n for x in results.values() for n in x.declared.shape]
        if not added or emitter.symbol_count > symbols or min(map(least, axes), default=0) < 0:
            return results
        raise _Again
    flags = [flag.value for flag, _ in path]
    sizes = [size for each in added for size in (each.excess, *each.shown)]

    def gated(x: ImportedTensor | None) -> ImportedTensor | None:
        if x is None or x.is_known:
            return x
        return replace(x, value=emitter.helper(checked(x.value, flags, start + 1, sizes), serves))

    results = convert(list(map(gated, operands)))
    emitter.requirements[start:] = [
        replace(x, check=start + 1) for x in emitter.requirements[start:]
    ]
    return results


def unfit_side(
    sides: Mapping[bool, Sequence[Found]], declared: Sequence[onnx.ValueInfoProto]
) -> tuple[bool, str] | None:
    """The value of the condition whose branch cannot run, and why."""
    causes = {taken: x.cause for taken in sides for x in sides[taken] if isinstance(x, Unfit)}
    if len(causes) == 2:
        raise Invalid(causes[True])
    if causes:
        return causes.popitem()
    count = len(sides[True])
    for at, pair in enumerate(zip(sides[True], sides[False], strict=True)):
        if any(isinstance(x, list) for x in pair):
            raise Unsupported("a sequence that is chosen at run time")
        first, second = (tensor(x).declared.shape for x in pair)
        fits = _allows(declared[at], first), _allows(declared[count + at], second)
        if first != second and fits[0] != fits[1]:
            shape = shape_text(second if fits[0] else first)
            causes[fits[1]] = f"it gives {shape}, which is not the shape that it declares"
    return causes.popitem() if len(causes) == 1 else None


def _allows(declared: onnx.ValueInfoProto, shape: tuple[int, ...]) -> bool:
    if not declared.type.tensor_type.HasField("shape"):
        return True
    wanted = [axis.dim_value for axis in declared.type.tensor_type.shape.dim]
    return len(wanted) == len(shape) and all(
        a <= 0 or a == b or not is_fixed(b) for a, b in zip(wanted, shape, strict=True)
    )


def failing_on(inner: Inner, path: Sequence[Choice]) -> ImportedTensor:
    """True, or a failed run if every choice is made.

    The outer choices count, since a branch may be computed although it is not taken.
    """

    def is_made(flag: ImportedTensor, taken: bool) -> ImportedTensor:
        (scalar,) = inner.apply("Reshape", flag, np.zeros(0, "int64"))
        return scalar if taken else inner.apply("Not", scalar)[0]

    made = [is_made(*choice) for choice in path]
    reached = functools.reduce(lambda a, b: inner.apply("And", a, b)[0], made)
    (index,) = inner.apply("Cast", reached, to=onnx.TensorProto.INT64)
    return inner.apply("Gather", np.array([True]), index)[0]
