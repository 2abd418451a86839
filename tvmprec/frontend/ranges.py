"""The symbols of the inputs' ranges."""

from collections import defaultdict
from collections.abc import Container, Sequence

import numpy as np

from ..ir.control import Requirement
from ..ir.extents import Shape, Size, Symbol, value_of, values_over
from ..runtime.dims import Dim, usual
from ..runtime.info import TensorInfo
from ..support.errors import Error
from .emitter import SizedEmitter
from .model import Declared

_MOST_TRIED = 1 << 22


def symbolic_shapes(
    emitter: SizedEmitter,
    inputs: Sequence[TensorInfo],
    declared: Sequence[Declared],
    state: Container[str],
) -> dict[str, Shape]:
    """Axes that the model gives one name share a symbol."""
    names = {x.name: x.shape for x in declared}
    symbols: dict[object, Size] = {}

    def size(tensor: TensorInfo, axis: int, dim: int | Dim) -> Size:
        if not isinstance(dim, Dim):
            return dim
        if not emitter.is_dynamic and tensor.name in state:
            raise Error(
                f"The state {tensor.name!r} grows, which only a library for a CPU can keep. "
                "Choose a CPU target, or pass the cache as an input of fixed size."
            )
        if not emitter.is_dynamic:
            raise Error(
                f"Input {tensor.name!r} has the range {dim}, which only a library for a CPU can "
                "take. Give fixed sizes, or a list of shapes, and pad the samples to those."
            )
        name = (names.get(tensor.name) or "?" * len(tensor.shape))[axis]
        key = (tensor.name, axis) if name == "?" else name
        if key not in symbols:
            label = f"axis {axis} of {tensor.name!r}"
            symbols[key] = emitter.input_symbol(label, dim.low, dim.high, usual(dim)).size
        return symbols[key]

    return {x.name: tuple(size(x, *axis) for axis in enumerate(x.axes)) for x in inputs}


def check_satisfiable(requirements: Sequence[Requirement]) -> None:
    """Refuses a range of which the graph can take no size."""
    own: dict[Symbol, list[Requirement]] = defaultdict(list)
    for each in requirements:
        (symbol, *others) = {
            s for x in (each.excess, *each.shown) for s in getattr(x, "symbols", ())
        }
        if (
            symbol.is_input
            and not (others or each.check)
            and symbol.high - symbol.low < _MOST_TRIED
        ):
            own[symbol].append(each)
    for symbol, checks in own.items():
        sizes = np.arange(symbol.low, symbol.high + 1)
        for each in checks:
            tried, sizes = sizes, sizes[values_over(each.excess, {symbol: sizes}) <= 0]
            if not sizes.size:
                shown = [value_of(x, {symbol.number: int(tried[-1])}) for x in each.shown]
                cause = "".join(f"{a}{b}" for a, b in zip(each.parts, [*shown, ""], strict=True))
                raise Error(
                    f"The model can take no size from {symbol.low} to {symbol.high} "
                    f"on {symbol.name}. {cause}"
                )
