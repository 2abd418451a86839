"""What the importer knows of each ONNX value."""

from dataclasses import dataclass
from typing import TypeAlias

import ml_dtypes  # noqa: F401  Teaches NumPy "bfloat16".
import numpy as np
import onnx

from ..ir.graph import Expr, tensor_of
from ..ir.tensor import Tensor
from ..ir.weights import QuantizedWeight

Value: TypeAlias = Expr | np.ndarray

MOST_ELEMENTS = 2**31 - 1
# The precision that stores each of them.
HALVES = {"float16": "fp16", "bfloat16": "bf16"}


class Dequantized(np.ndarray):
    """Constant floats that remember their integers. An array computed from them does not."""

    weight: QuantizedWeight | None = None

    @staticmethod
    def of(weight: QuantizedWeight) -> np.ndarray:
        array = weight.values().view(Dequantized)
        array.weight = weight
        return array


def integers_of(value: Value | None) -> QuantizedWeight | None:
    return value.weight if isinstance(value, Dequantized) else None


@dataclass(frozen=True, eq=False)
class Length:
    """Only the first `count` elements along the axis exist. The rest is padding."""

    axis: int
    count: Expr  # an int64 scalar


@dataclass(frozen=True, eq=False)
class ImportedTensor:
    """A tensor. An empty one is always a constant."""

    value: Value
    half: str | None = None  # the 16-bit type that the model gives a float32 computed at run time
    length: Length | None = None
    # Of a small tensor whose elements follow from shapes. See `arithmetic.py`.
    sizes: np.ndarray | None = None
    recipe: "Recipe | None" = None
    limits: tuple[float, float] | None = None  # that the graph sets to its elements

    @property
    def is_known(self) -> bool:
        return isinstance(self.value, np.ndarray)

    @property
    def declared(self) -> Tensor:
        """Its type as the model sees it."""
        tensor = type_of(self.value)
        return Tensor(tensor.shape, self.half or tensor.dtype)


@dataclass(frozen=True)
class Expected:
    """ONNX's opinion of an output. It has a shape only if all axes are fixed."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Recipe:
    """How a few integers were computed, in case they turn out to be sizes."""

    node: onnx.NodeProto
    opset: int
    operands: list[ImportedTensor | None]
    output: int
    depth: int


@dataclass(frozen=True, eq=False)
class Collected:
    """A sequence that gains a tensor on each trip of a loop. Inside the loop it has no `rows`."""

    before: list[ImportedTensor]
    rows: ImportedTensor | None
    after: tuple[ImportedTensor, ...] = ()


# A list is an ONNX sequence.
Entry: TypeAlias = ImportedTensor | list[ImportedTensor] | Collected


def type_of(value: Value) -> Tensor:
    is_array = isinstance(value, np.ndarray)
    return Tensor(value.shape, value.dtype.name) if is_array else tensor_of(value)


def widened(value: Value) -> Value:
    """Converters never see 16-bit floats."""
    is_half = isinstance(value, np.ndarray) and value.dtype.name in HALVES
    return value.astype("float32") if is_half else value
