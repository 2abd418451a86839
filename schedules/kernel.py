"""What a template hands back."""

from dataclasses import dataclass

from tvm import tirx

from ..ir.extents import Size
from ..ir.tensor import Tensor
from ..support.errors import Error

# Kernels may read, but never write, this many bytes past the end of any buffer.
OVERREAD_BYTES = 256
CACHE_LINE = 64


class NoKernel(Error):
    """A template cannot run this spec. The message says why, and the way out."""


def ceil_div(numerator: Size, denominator: Size) -> Size:
    return (numerator + denominator - 1) // denominator


def round_up(value: Size, multiple: int) -> Size:
    return ceil_div(value, multiple) * multiple


PRECISION_OF = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
PRECISION_OF |= {"uint8": "int8", "int8": "int8", "int16": "bf16"}


@dataclass(frozen=True)
class Stage:
    """`int32 f(pointers..., int64 *parameters, int64 *sizes, int32 *own, int64 begin, int64 end)`.

    It runs tasks begin to end, which are independent. `parameters` is the call's parameter block,
    and `sizes` holds the value of each symbol in this run.
    `own` is memory of the calling thread's: a task that meets an index out of range sets its first
    word to 1, and the rest lasts while the stage runs.
    """

    func: tirx.PrimFunc
    tasks: Size
    own_bytes: int


@dataclass(frozen=True)
class Kernel:
    """Stages that run in order. Each takes the operands, the outputs, then the scratch buffers."""

    label: str
    stages: tuple[Stage, ...]
    scratch: tuple[Tensor, ...] = ()
    multiplies: str | None = None  # the type whose instruction does its products
