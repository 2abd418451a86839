"""Fills the lanes of a convolution that has few filters, by making several pixels at once."""

from dataclasses import replace

import numpy as np

from ..ir.extents import exact_quotient
from ..ir.graph import shape_of
from ..ir.tensor import Tensor
from ..lowering.backend import Weighted
from ..schedules.window import Window

_LEAST_GAIN = 1.3
_MOST_FILTERS = 4  # With more, storing straight into a concatenation may be worth as much.


def with_pixels_joined(product: Weighted, lanes: int) -> Weighted:
    """Neighbours along a row become more filters on a wider window. Memory is laid out the same."""
    window, (*pixels, filters) = product.window, product.epilogue.output.shape
    if not window.size or filters > _MOST_FILTERS or product.groups > 1 or window.dilations[-1] > 1:
        return product
    if product.epilogue.shuffle:
        return product
    taps, stride = window.size[-1], window.strides[-1]
    counts = [
        n for n in range(1, lanes // filters + 1) if exact_quotient(pixels[-1], n) is not None
    ]
    count = max(counts, default=1)
    wider = taps + (count - 1) * stride
    if count * taps < _LEAST_GAIN * wider:
        return product
    result = (*pixels[:-1], exact_quotient(pixels[-1], count), count * filters)
    types, operands = [], []
    for tensor, operand in zip(product.epilogue.operands, product.epilogue_operands, strict=True):
        if isinstance(operand, np.ndarray) and tensor.size == filters == tensor.shape[-1]:
            operand, tensor = np.tile(operand.ravel(), count), Tensor(result[-1:], tensor.dtype)
        elif tensor.shape == product.epilogue.output.shape:
            tensor = Tensor(result, tensor.dtype)
        elif tensor.size != 1:
            return product
        types.append(tensor)
        operands.append(operand)
    old = product.weights
    weights = np.zeros((count, *old.shape[:-2], wider, shape_of(product.source)[-1]), old.dtype)
    for at in range(count):
        weights[at, ..., at * stride : at * stride + taps, :] = old
    strides, output = (*window.strides[:-1], count * stride), product.epilogue.output
    return replace(
        product,
        weights=weights.reshape(-1, *weights.shape[2:]),
        window=Window((*window.size[:-1], wider), strides, window.dilations, window.before),
        epilogue=replace(
            product.epilogue, output=Tensor(result, output.dtype), operands=tuple(types)
        ),
        epilogue_operands=tuple(operands),
    )
