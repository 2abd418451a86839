"""Rounds a matrix's weights to 4 or 8 bits, with a scale for each group along the reduction."""

import ml_dtypes
import numpy as np

from ..ir.weights import GROUP, QuantizedWeight

_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8)  # of a group's range, which clip its extremes
_DAMPING, _BATCH = 0.01, 64
_SMALLEST_SCALE = 1e-37


def in_groups(weights: np.ndarray, bits: int, moments: np.ndarray | None = None) -> QuantizedWeight:
    """`weights` are [inputs, outputs]. `moments` sums `x.T @ x` over the inputs that it meets.

    With those, each row's rounding error is made up for by the rows that follow (GPTQ, Frantar et
    al., 2023). Scales are bfloat16 numbers, so they can be stored as such.
    """
    groups = np.ascontiguousarray(weights, "float32").reshape(-1, GROUP, weights.shape[1])
    if bits == 8:
        scales = _stored(np.abs(groups).max(1) / 127)
        steps = np.rint(groups / scales[:, None]).clip(-127, 127).astype("int8")
        zeros = np.zeros(scales.shape, "int32")
        return QuantizedWeight(steps.reshape(weights.shape), scales, zeros, (GROUP, 1), bits)
    energy = np.ones(len(weights), "float32") if moments is None else moments.diagonal()
    scales, zeros = _grids(groups, (energy / energy.max()).reshape(-1, GROUP, 1))
    if moments is None:
        steps = _nearest(groups, scales[:, None], zeros[:, None]).reshape(weights.shape)
    else:
        steps = _compensated(groups.reshape(weights.shape), scales, zeros, moments)
    return QuantizedWeight(steps.astype("uint8"), scales, zeros.astype("int32"), (GROUP, 1), bits)


def _stored(scales: np.ndarray) -> np.ndarray:
    scales = np.maximum(scales, np.float32(_SMALLEST_SCALE))
    return scales.astype(ml_dtypes.bfloat16).astype("float32")


def _nearest(values: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    return (np.rint(values / scales) + zeros).clip(0, 15)


def _grids(groups: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's scale and zero point, with the least weighted error."""
    low, high = np.minimum(groups.min(1), 0), np.maximum(groups.max(1), 0)
    tried = []
    for shrink in _SHRINKS:
        scales = _stored((high - low) * np.float32(shrink / 15))
        zeros = np.rint(7.5 - (high + low) / 2 / scales).clip(0, 15)
        steps = _nearest(groups, scales[:, None], zeros[:, None])
        errors = (steps - zeros[:, None]) * scales[:, None] - groups
        tried.append([(errors * errors * importance).sum(1), scales, zeros])
    errors, scales, zeros = np.array(tried).swapaxes(0, 1)
    best = errors.argmin(0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zeros, best, 0)[0]


def _compensated(
    weights: np.ndarray, scales: np.ndarray, zeros: np.ndarray, moments: np.ndarray
) -> np.ndarray:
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
            scale, zero = scales[row // GROUP], zeros[row // GROUP]
            value = wanted[at - start] + shares[at, start:at] @ errors[start:at]
            steps[row] = _nearest(value, scale, zero)
            errors[at] = weights[row] - (steps[row] - zero) * scale
    return steps
