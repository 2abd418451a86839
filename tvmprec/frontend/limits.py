"""The bounds that a graph itself sets to a tensor's values, such as a sum of flags or a Clip's."""

import math
from collections.abc import Sequence

import onnx

from ..ir.extents import bounds, most
from .tabulated import Tabulated
from .values import ImportedTensor

Limits = tuple[float, float]

# They only rearrange or pick the elements of their first input, or in Concat of all.
MOVES = (
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_NONE = (-math.inf, math.inf)
_MOST_LOOKED_AT = 64


def _known(x: ImportedTensor | None) -> Limits:
    if x is None:
        return _NONE
    if x.sizes is not None:
        ends = [n for size in x.sizes.flat for n in _of_size(size)]
        return min(ends), max(ends)
    if x.is_known and 0 < x.value.size <= _MOST_LOOKED_AT and x.value.dtype.kind in "biuf":
        return x.value.min().item(), x.value.max().item()
    return x.limits or ((0, 1) if x.declared.dtype == "bool" else _NONE)


def _of_size(size: object) -> Limits:
    if isinstance(size, Tabulated):
        return size.values.min().item(), size.values.max().item()
    return bounds(size)


def limits_of(
    node: onnx.NodeProto, operands: Sequence[ImportedTensor | None], result: ImportedTensor
) -> Limits | None:
    """They are whole numbers, rounded outwards. A run checks them before it relies on them."""
    low, high = _of_operator(node.op_type, operands, result) if operands and operands[0] else _NONE
    if not low <= high or (low, high) == _NONE or result.declared.dtype == "bool":
        return None
    return (
        math.floor(low) if abs(low) < 2**62 else -math.inf,
        math.ceil(high) if abs(high) < 2**62 else math.inf,
    )


def _of_operator(
    name: str, operands: Sequence[ImportedTensor | None], result: ImportedTensor
) -> Limits:
    assert operands[0] is not None
    if name in ("Add", "Concat", "Max", "Min", "Mul", "Sub", "Where"):
        lows, highs = zip(*map(_known, operands[name == "Where" :]), strict=True)
        if name == "Mul":
            ends = [
                a * b if a and b else 0 for a in (lows[0], highs[0]) for b in (lows[1], highs[1])
            ]
            return min(ends), max(ends)
        if name in ("Add", "Sub"):
            return (
                (sum(lows), sum(highs))
                if name == "Add"
                else (lows[0] - highs[1], highs[0] - lows[1])
            )
        return (max if name == "Max" else min)(lows), (min if name == "Min" else max)(highs)
    low, high = _known(operands[0])
    if name in (*MOVES, "Cast", "Ceil", "Floor", "ReduceMax", "ReduceMin", "Round"):
        return low, high
    if name == "Clip":
        for pick, given in zip((max, min), operands[1:], strict=False):
            low, high = map(pick, (low, high), _known(given)) if given else (low, high)
        return low, high
    if name in ("ArgMax", "ArgMin", "ReduceSum"):
        terms = most(operands[0].declared.size) // max(1, most(result.declared.size))
        return (
            (min(0, low * terms), max(0, high * terms)) if name == "ReduceSum" else (0, terms - 1)
        )
    return {"Relu": (max(low, 0), max(high, 0)), "Sigmoid": (0, 1)}.get(name, _NONE)
