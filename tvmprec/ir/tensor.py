"""A tensor's type."""

import math
from dataclasses import dataclass

import numpy as np

from .extents import Shape, Size


@dataclass(frozen=True)
class Tensor:
    """A row-major tensor's type. bfloat16 is held as uint16 inside kernels."""

    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * np.dtype(stored_as(self.dtype)).itemsize


def stored_as(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else dtype
