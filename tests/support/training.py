"""Small CNNs, and independent references for their training: backpropagation in float64 NumPy."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

from tests.support.graphs import model, weights


def norm_weights(suffix, channels):
    rng = np.random.default_rng([channels, *suffix.encode()])
    ranges = {"scale": (0.5, 1.5), "shift": (-0.2, 0.2), "mean": (-0.2, 0.2), "var": (0.5, 1.5)}
    return {name + suffix: rng.uniform(*ends, channels) for name, ends in ranges.items()}


def small_cnn():
    return model(
        """net (float[1,2,4,4] x) => (float[1,3] y) {
            [conv1] a = Conv<pads=[1,1,1,1]>(x, w1, b1)
            [norm1] b = BatchNormalization(a, scale1, shift1, mean1, var1)
            [relu1] c = Relu(b)
            [conv2] d = Conv<pads=[1,1,1,1]>(c, w2)
            [norm2] e = BatchNormalization<momentum=0.8>(d, scale2, shift2, mean2, var2)
            [relu2] f = Relu(e)
            [flatten] g = Flatten(f)
            [fc] y = Gemm<transB=1>(g, w3, b3)
        }""",
        w1=weights(4, 2, 3, 3), b1=weights(4), **norm_weights("1", 4),
        w2=weights(4, 4, 3, 3), **norm_weights("2", 4),
        w3=weights(64, 3).T, b3=weights(3),
    )  # fmt: skip


def shifted_samples(count=16):
    """Sample i is shifted by i, so that the statistics of any few differ widely from the whole."""
    rng = np.random.default_rng(count)
    x = rng.normal(size=(count, 2, 4, 4)) + np.arange(count)[:, None, None, None]
    return {"x": x.astype("float32"), "label": rng.integers(3, size=count)}


def arrays_of(source):
    source = source if isinstance(source, onnx.ModelProto) else onnx.load(source)
    return {x.name: numpy_helper.to_array(x).astype("float64") for x in source.graph.initializer}


def command(*arguments, ranks=1):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", ranks] if ranks > 1 else []
    return list(map(str, [*mpiexec, sys.executable, *arguments]))


ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}


def launch(folder, *arguments, ranks=1):
    return subprocess.run(
        command(*arguments, ranks=ranks),
        cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=600,
    )  # fmt: skip


# Each gives its result, and a function from the result's gradient to its inputs'.


def _conv(x, w, bias=None, pads=(0, 0, 0, 0)):
    size, pad = w.shape[2:], pads[0]
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    patches = sliding_window_view(padded, size, (2, 3))
    y = np.einsum("nchwij,fcij->nfhw", patches, w, optimize=True)

    def back(g):
        dx = np.zeros_like(padded)
        for i, j in np.ndindex(size):
            dx[:, :, i : i + g.shape[2], j : j + g.shape[3]] += np.einsum(
                "nfhw,fc->nchw", g, w[:, :, i, j]
            )
        dw = np.einsum("nchwij,nfhw->fcij", patches, g, optimize=True)
        return dx[:, :, pad : pad + x.shape[2], pad : pad + x.shape[3]], dw, g.sum((0, 2, 3))

    return y if bias is None else y + bias[:, None, None], back


def _batch_norm(x, scale, shift, *_, **__):
    axes = (0, 2, 3)
    deviation = np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    z, scale = (x - x.mean(axes, keepdims=True)) / deviation, scale[:, None, None]

    def back(g):
        centred = g - g.mean(axes, keepdims=True) - z * (g * z).mean(axes, keepdims=True)
        return centred * scale / deviation, (g * z).sum(axes), g.sum(axes)

    return z * scale + shift[:, None, None], back


def _prelu(x, slope):
    def back(g):
        return np.where(x < 0, g * slope, g), (g * np.minimum(x, 0)).sum((0, 2, 3))[:, None, None]

    return np.where(x < 0, x * slope, x), back


def _average_pool(x, **_):
    """2x2, with a stride of 2."""
    n, c, h, w = x.shape
    y = x.reshape(n, c, h // 2, 2, w // 2, 2).mean((3, 5))
    return y, lambda g: [g.repeat(2, 2).repeat(2, 3) / 4]


_LAYERS = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "Flatten": lambda x: (x.reshape(len(x), -1), lambda g: [g.reshape(x.shape)]),
    "Gemm": lambda x, w, b, transB: (x @ w.T + b, lambda g: [g @ w, g.T @ x, g.sum(0)]),
    "PRelu": _prelu,
    "Relu": lambda x: (np.maximum(x, 0), lambda g: [g * (x > 0)]),
    "Tanh": lambda x: (np.tanh(x), lambda g: [g * (1 - np.tanh(x) ** 2)]),
}


def _attributes(node):
    return {x.name: helper.get_attribute_value(x) for x in node.attribute}


def forward(chain, arrays, x, low=None):
    """For a chain of nodes. `low` gives the 16-bit type of some products, by name.

    Gives every tensor, and a function from the output's gradient to those of the weights.
    """
    values, tape = {chain.graph.input[0].name: x.astype("float64")}, []
    for node in chain.graph.node:
        dtype = (low or {}).get(node.name, "float64")
        operands = [values[name] if name in values else arrays[name] for name in node.input]
        operands[:2] = [each.astype(dtype).astype("float64") for each in operands[:2]]
        values[node.output[0]], back = _LAYERS[node.op_type](*operands, **_attributes(node))
        tape.append((node, back))

    def backward(gradient):
        gradients = {}
        for node, back in reversed(tape):
            gradient, *others = back(gradient)
            gradients.update(zip(node.input[1:], others, strict=False))
        return gradients

    return values, backward


def cross_entropy(scores, labels):
    """The mean loss, and its gradient."""
    odds = np.exp(scores - scores.max(1, keepdims=True))
    odds /= odds.sum(1, keepdims=True)
    hot = np.eye(scores.shape[1])[labels]
    return -np.log(odds[hot == 1]).mean(), (odds - hot) / len(labels)


def trained(chain, data, steps, lr, momentum, low=None):
    """The initializers after SGD on all the data, and each step's loss."""
    arrays, velocities, losses = arrays_of(chain), {}, []
    for _ in range(steps):
        values, backward = forward(chain, arrays, data["x"], low)
        loss, gradient = cross_entropy(values["y"], data["label"])
        losses.append(loss)
        for name, gradient in backward(gradient).items():  # noqa: B020
            velocities[name] = momentum * velocities.get(name, 0) + gradient
            arrays[name] = arrays[name] - lr * velocities[name]
        for node in (x for x in chain.graph.node if x.op_type == "BatchNormalization"):
            x, kept = values[node.input[0]], _attributes(node).get("momentum", 0.9)
            for name, seen in zip(node.input[3:], (np.mean, np.var), strict=True):
                arrays[name] = kept * arrays[name] + (1 - kept) * seen(x, (0, 2, 3))
    return arrays, losses
