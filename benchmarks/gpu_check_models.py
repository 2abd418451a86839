"""The GPU check's models: layers of well-known sizes, with made-up weights."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Feed = dict[str, np.ndarray]


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.random = np.random.default_rng(0)

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                self.constants.append(
                    numpy_helper.from_array(np.asarray(operand), f"c{len(self.constants)}")
                )
            names.append(operand if isinstance(operand, str) else self.constants[-1].name)
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def weights(self, *shape: int, fan_in: int) -> np.ndarray:
        """Few distinct values, so that the bundle compresses well."""
        return (self.random.integers(-3, 4, shape) * 0.6 / fan_in**0.5).astype("float32")

    def conv(self, x: str, inputs: int, outputs: int, size: int, stride: int, group: int) -> str:
        reads = inputs // group
        weights = self.weights(outputs, reads, size, size, fan_in=reads * size * size)
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": group}
        return self.op("Conv", x, weights, self.weights(outputs, fan_in=100), **window)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.op("MatMul", x, self.weights(inputs, outputs, fan_in=inputs))
        return self.op("Add", product, self.weights(outputs, fan_in=100))

    def finish(self, feed: Feed, *outputs: str) -> tuple[onnx.ModelProto, Feed]:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "check", inputs, results, self.constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])
        return onnx.shape_inference.infer_shapes(model), feed


def cnn() -> tuple[onnx.ModelProto, Feed]:
    """ResNet-50's stem and a bottleneck of its first three stages, then one of MobileNetV2's."""
    g, channels = _Graph(), 64
    x = g.op("Relu", g.conv("pixels", 3, channels, 7, 2, 1))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, stride in ((64, 1), (128, 2), (256, 2)):
        y = g.op("Relu", g.conv(x, channels, width, 1, 1, 1))
        y = g.op("Relu", g.conv(y, width, width, 3, stride, 1))
        y, x = g.conv(y, width, 2 * width, 1, 1, 1), g.conv(x, channels, 2 * width, 1, stride, 1)
        x, channels = g.op("Relu", g.op("Add", y, x)), 2 * width
    x = g.op("Relu", g.conv(x, channels, channels, 3, 2, channels))
    x = g.op("Flatten", g.op("GlobalAveragePool", g.conv(x, channels, 160, 1, 1, 1)))
    pixels = g.random.normal(size=(1, 3, 224, 224)).astype("float32")
    return g.finish({"pixels": pixels}, g.linear(x, 160, 1000))


def encoder() -> tuple[onnx.ModelProto, Feed]:
    """One of MiniLM's blocks on 128 tokens."""
    g, tokens, width, heads = _Graph(), 128, 384, 12
    x = g.op("Gather", g.weights(100, width, fan_in=1), "tokens")

    def split(*order: int) -> str:
        parts = g.op("Reshape", g.linear(x, width, width), [1, tokens, heads, -1])
        return g.op("Transpose", parts, perm=order)

    def normed(first: str, second: str) -> str:
        gain = 1 + g.weights(width, fan_in=100)
        return g.op("LayerNormalization", g.op("Add", first, second), gain, gain - 1)

    scores = g.op("MatMul", split(0, 2, 1, 3), split(0, 2, 3, 1))
    weights = g.op("Softmax", g.op("Mul", scores, np.float32((width // heads) ** -0.5)))
    mixed = g.op("Transpose", g.op("MatMul", weights, split(0, 2, 1, 3)), perm=[0, 2, 1, 3])
    x = normed(g.linear(g.op("Reshape", mixed, [1, tokens, width]), width, width), x)
    y = g.linear(g.op("Gelu", g.linear(x, width, 4 * width)), 4 * width, width)
    return g.finish({"tokens": g.random.integers(0, 100, (1, tokens))}, normed(y, x))


def tails() -> tuple[onnx.ModelProto, Feed]:
    """Shapes that fill no tile and no word, and a long reduction that blocks must share."""
    g = _Graph()
    x = g.op("Concat", g.conv("x", 18, 21, 3, 1, 3), g.conv("x", 18, 10, 1, 1, 1), axis=1)
    x = g.linear(g.op("Flatten", g.conv(x, 31, 32, 3, 1, 1)), 32 * 9 * 7, 13)
    return g.finish({"x": g.random.normal(size=(2, 18, 9, 7)).astype("float32")}, x)


MODELS = {"cnn": cnn, "encoder": encoder, "tails": tails}
