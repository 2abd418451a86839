"""Weight decay leaves subnormal weights, and an Intel core multiplies by one very slowly."""

import numpy as np

from .launch import Argument

# A subnormal float16 is a normal number once it is widened.
_EXPONENTS: dict[str, np.unsignedinteger] = {
    "bfloat16": np.uint16(0x7F80),
    "float32": np.uint32(0x7F800000),
}


def flushed(weights: np.ndarray) -> np.ndarray:
    """With zeros in their place. It is copied only if it has some."""
    if (exponent := _EXPONENTS.get(weights.dtype.name)) is None:
        return weights
    bits = weights.view(exponent.dtype)
    is_tiny = bits & exponent == 0
    if not (bits[is_tiny] << 1).any():
        return weights
    return np.where(is_tiny, exponent.dtype.type(0), bits).view(weights.dtype)


def flushed_if_constant(operand: Argument) -> Argument:
    return flushed(operand) if isinstance(operand, np.ndarray) else operand
