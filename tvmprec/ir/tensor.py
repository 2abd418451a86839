"""A tensor's type."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tensor:
    """A row-major tensor's type. bfloat16 is held as uint16 inside kernels."""

    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(stored_as(self.dtype)).itemsize


def stored_as(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else dtype
