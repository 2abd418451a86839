"""What a template hands back."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import tirx

# Kernels may read, but never write, this many bytes past the end of any buffer.
OVERREAD_BYTES = 256


@dataclass(frozen=True)
class Tensor:
    """A row-major tensor's type. bfloat16 is held as uint16 inside kernels."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(stored_as(self.dtype)).itemsize


def stored_as(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else dtype


@dataclass(frozen=True)
class Stage:
    """`int32 f(pointers..., int32 *fault, int64 begin, int64 end)` runs tasks begin to end.

    Tasks are independent. One that meets an index out of range sets `*fault` to 1.
    """

    func: tirx.PrimFunc
    tasks: int


@dataclass(frozen=True)
class Kernel:
    """Stages that run in order. Each takes the operands, the output, then the scratch buffers."""

    label: str
    stages: tuple[Stage, ...]
    scratch: tuple[Tensor, ...] = ()
