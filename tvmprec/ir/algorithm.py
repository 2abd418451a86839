"""A sequential algorithm, as lowering describes it to a back end."""

from dataclasses import dataclass

from .tensor import Tensor


@dataclass(frozen=True)
class Algorithm:
    name: str  # accumulate, call_back, collect, nonzero, scatter, sort_rows, suppress or top_k
    operands: tuple[Tensor, ...]
    result: Tensor
    settings: tuple[tuple[str, str | int], ...]
