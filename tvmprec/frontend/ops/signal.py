"""Fourier transforms as products with their basis, which suits the short frames of audio models."""

import numpy as np
from tvm.relax import op

from ...ir.extents import (
    is_fixed,
)
from ...ir.graph import Expr
from ..node import Node, converts
from ..refusals import Unsupported
from ..tensors import matmul, reshape, transpose

MOST_POINTS = 4096


def _basis(node: Node, points: int, inverse: bool, one_sided: bool) -> np.ndarray:
    """As [input's position, its real or imaginary part, output's position, its part]."""
    if not 1 <= int(points) <= MOST_POINTS:
        raise Unsupported(f"a transform of {points} points, not 1 to {MOST_POINTS}")
    parts = node.shape()[-1]
    if parts not in ((2 if inverse else 1,) if one_sided else (1, 2)):
        raise Unsupported("a one-sided transform of complex numbers, or its inverse of real ones")
    turns = np.outer(np.arange(points), np.arange(points // 2 + 1 if one_sided else points))
    circle = np.exp((1 if inverse else -1) * 2j * np.pi * np.arange(points) / points)
    circle /= points if inverse else 1
    pairs = [np.stack([z.real, z.imag], -1).astype(node.dtype()) for z in (circle, 1j * circle)]
    if one_sided and inverse:
        # Most bins also stand for their mirror images, which cancel the imaginary part.
        counts = np.where(2 * np.arange(turns.shape[1]) % points, 2, 1).astype(node.dtype())
        real = np.stack([pair[turns.T % points, :1] for pair in pairs], 1)
        return real * counts.reshape(-1, 1, 1, 1)
    return np.stack([pair[turns % points] for pair in pairs[:parts]], 1)


@converts("DFT")
def _dft(node: Node) -> Expr:
    shape = node.shape()
    axis = node.axis(node.setting("axis", 2, 1 if node.opset < 20 else -2))
    inverse, one_sided = node.attribute("inverse", 0), node.attribute("onesided", 0)
    usual = 2 * shape[axis] - 2 if inverse and one_sided else shape[axis]
    basis = _basis(node, node.array(1).item() if node.has(1) else usual, inverse, one_sided)
    x, used = node.tensor(), min(len(basis), shape[axis])
    if used < shape[axis]:
        x = op.strided_slice(x, [axis], [0], [used], [1])
    order = [*range(axis), *range(axis + 1, len(shape) - 1), axis, len(shape) - 1]
    rows = reshape(node, transpose(node, x, order), [-1, used * shape[-1]])
    spectrum = matmul(rows, node.number(basis[:used].reshape(used * shape[-1], -1)))
    spectrum = reshape(node, spectrum, [*(shape[at] for at in order[:-2]), *basis.shape[2:]])
    return transpose(node, spectrum, np.argsort(order).tolist())


@converts("STFT")
def _stft(node: Node) -> Expr:
    points = node.array(3).item() if node.has(3) else node.shape(2)[0]
    basis = _basis(node, points, False, node.attribute("onesided", 1))
    if node.has(2):
        basis *= node.array(2).reshape(points, 1, 1, 1)
    weights = node.number(basis.reshape(*basis.shape[:2], -1).T)
    signal = transpose(node, node.tensor(), [0, 2, 1])
    if not is_fixed(length := node.shape()[1]):
        node.emitter.require(
            points - length, f"its frames need {points} samples, and it gets {{}}", length
        )
    frames = op.nn.conv1d(signal, weights, strides=node.array(1).item())
    return reshape(
        node, op.permute_dims(frames, [0, 2, 1]), [node.shape()[0], -1, basis.shape[2], 2]
    )
