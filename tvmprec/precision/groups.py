"""Rounds a matrix's weights to 4 or 8 bits, with a scale for each group along the reduction."""

import ml_dtypes
import numpy as np

from ..ir.weights import GROUP, QuantizedWeight

_REACHES = (7.1, 7.4, 7.7, 8, 8.3, 8.6, 9)  # how many steps a group's largest weight may be
_DAMPING, _BATCH = 0.01, 64
_SMALLEST_SCALE = 1e-37


def in_groups(weights: np.ndarray, bits: int, moments: np.ndarray | None = None) -> QuantizedWeight:
    """`weights` are [inputs, outputs]. `moments` sums `x.T @ x` over the inputs that it meets.

    With those, each row's rounding error is made up for by the rows that follow (GPTQ, Frantar et
    al., 2023). Scales are bfloat16 numbers, so they can be stored as such.
    """
    groups = np.ascontiguousarray(weights, "float32").reshape(-1, GROUP, weights.shape[1])
    zeros = np.zeros(groups.shape[::2], "int32")
    if bits == 8:
        scales = _stored(np.abs(groups).max(1) / 127)
        steps = np.rint(groups / scales[:, None]).clip(-127, 127).astype("int8")
        return QuantizedWeight(steps.reshape(weights.shape), scales, zeros, (GROUP, 1), bits)
    energy = np.ones(len(weights), "float32") if moments is None else moments.diagonal()
    scales = _best_scales(groups, (energy / energy.max()).reshape(-1, GROUP, 1))
    if moments is None:
        steps = _nearest(groups, scales[:, None]).reshape(weights.shape)
    else:
        steps = _compensated(groups.reshape(weights.shape), scales, moments)
    return QuantizedWeight(steps.astype("int8"), scales, zeros, (GROUP, 1), bits)


def shrunk(moments: np.ndarray, rows: int) -> np.ndarray:
    """In place, without the share of its correlations that chance would give so few rows."""
    energy = moments.diagonal().copy()
    sizes, live = np.sqrt(np.maximum(energy, _SMALLEST_SCALE)), np.count_nonzero(energy)
    squares = np.square(moments / sizes / sizes[:, None]).sum(dtype="float64") - live
    by_chance = live * (live - 1) / rows
    moments *= 1 - by_chance / squares if squares > by_chance else 0
    np.fill_diagonal(moments, energy)
    return moments


def _stored(scales: np.ndarray) -> np.ndarray:
    scales = np.maximum(scales, np.float32(_SMALLEST_SCALE))
    return scales.astype(ml_dtypes.bfloat16).astype("float32")


def _nearest(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.rint(values / scales).clip(-8, 7)


def _best_scales(groups: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """With the least weighted error. A scale's sign turns the longer side to the largest weight."""
    low, high = groups.min(1), groups.max(1)
    signs, largest = np.where(high > -low, -1, 1).astype("float32"), np.maximum(high, -low)
    tried = []
    for reach in _REACHES:
        scales = signs * _stored(largest / np.float32(reach))
        errors = _nearest(groups, scales[:, None]) * scales[:, None] - groups
        tried.append([(errors * errors * importance).sum(1), scales])
    errors, scales = np.array(tried).swapaxes(0, 1)
    return np.take_along_axis(scales, errors.argmin(0)[None], 0)[0]


def _compensated(weights: np.ndarray, scales: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """The loudest inputs go first, while most rows are still free to make up for them."""
    order = np.argsort(-moments.diagonal(), kind="stable")
    damped = moments[np.ix_(order, order)].astype("float64")
    damped += np.eye(len(order)) * (_DAMPING * damped.diagonal().mean())
    # With damped = U @ U.T for an upper triangle U, its columns say what earlier errors ask for.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    shares = (upper / upper.diagonal()).T.astype("float32")
    errors, steps = np.zeros_like(weights), np.empty_like(weights)
    for start in range(0, len(order), _BATCH):
        rows = order[start : start + _BATCH]
        wanted = weights[rows] + shares[start : start + _BATCH, :start] @ errors[:start]
        for at, row in enumerate(rows, start):
            value = wanted[at - start] + shares[at, start:at] @ errors[start:at]
            steps[row] = _nearest(value, scales[row // GROUP])
            errors[at] = weights[row] - steps[row] * scales[row // GROUP]
    return steps
