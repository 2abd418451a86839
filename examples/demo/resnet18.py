"""ResNet-18 as an ONNX model, from weights under PyTorch's names but without PyTorch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

INPUT, OUTPUT = "pixels", "logits"


class _Builder:
    """A node is named after its module's path, and its output after the node."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []

    def node(self, op: str, module: str, inputs: list[str], **attributes: Any) -> str:
        name = "/" + module.replace(".", "/")
        self.nodes.append(helper.make_node(op, inputs, [f"{name}/output"], name, **attributes))
        return self.nodes[-1].output[0]

    def conv_norm(self, x: str, conv: str, norm: str, stride: int) -> str:
        side = self.weights[f"{conv}.weight"].shape[-1]
        window = {"kernel_shape": [side] * 2, "pads": [side // 2] * 4, "strides": [stride] * 2}
        x = self.node("Conv", conv, [x, f"{conv}.weight"], **window)
        parameters = [f"{norm}.{p}" for p in ("weight", "bias", "running_mean", "running_var")]
        return self.node("BatchNormalization", norm, [x, *parameters])

    def block(self, x: str, name: str, stride: int) -> str:
        y = self.conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride)
        y = self.node("Relu", f"{name}.act1", [y])
        y = self.conv_norm(y, f"{name}.conv2", f"{name}.bn2", 1)
        if stride > 1:
            x = self.conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.node("Relu", f"{name}.act2", [self.node("Add", f"{name}.add", [y, x])])


def resnet18(weights: Mapping[str, np.ndarray], side: int = 224) -> onnx.ModelProto:
    """For one image of `side` by `side` pixels. Batch norm stays, for the compiler to fold."""
    net = _Builder(weights)
    x = net.node("Relu", "act1", [net.conv_norm(INPUT, "conv1", "bn1", stride=2)])
    x = net.node("MaxPool", "maxpool", [x], kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for layer, stride in enumerate((1, 2, 2, 2), 1):
        x = net.block(x, f"layer{layer}.0", stride)
        x = net.block(x, f"layer{layer}.1", 1)
    x = net.node("Flatten", "flatten", [net.node("GlobalAveragePool", "pool", [x])])
    net.node("Gemm", "fc", [x, "fc.weight", "fc.bias"], transB=1)
    net.nodes[-1].output[0] = OUTPUT

    used = [name for node in net.nodes for name in node.input if name in weights]
    graph = helper.make_graph(
        net.nodes,
        "resnet18",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, [1, len(weights["fc.bias"])])],
        [numpy_helper.from_array(weights[name], name) for name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
