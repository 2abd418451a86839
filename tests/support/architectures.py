"""A builder for graphs with many cases, and narrow, shallow versions of well-known networks."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tvmprec
from tests.support.graphs import random_samples, reference, relative_error, results, weights


class Net:
    """A node has the name of its output. Operands that are not names become constants."""

    def __init__(self, opset=20, **inputs):
        self.opset, self.nodes, self.constants, self.inputs = opset, [], [], []
        for name, shape in inputs.items():
            self.input(name, shape)

    def input(self, name, shape, dtype="float32"):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype("float32") if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"w{len(self.constants)}"))
        return self.constants[-1].name

    def op(self, kind, *operands, name=None, **attributes):
        name = name or f"{kind.lower()}{len(self.nodes)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def model(self, *outputs):
        values = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "net", self.inputs, values, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return onnx.shape_inference.infer_shapes(
            helper.make_model_gen_version(graph, opset_imports=opsets)
        )

    def shape(self, name):
        graph = self.model(name).graph
        value = next(x for x in (*graph.input, *graph.output) if x.name == name)
        return [dim.dim_value for dim in value.type.tensor_type.shape.dim]

    def random(self, *shape):
        return weights(*shape, seed=len(self.constants))

    def conv(self, x, channels, size=3, *, bias=True, stride=1, group=1, pad=None, name=None):
        _, inputs, *spatial = self.shape(x)
        rank, pad = len(spatial), size // 2 if pad is None else pad
        operands = [self.random(channels, inputs // group, *[size] * rank)]
        operands += [self.random(channels)] if bias else []
        attributes = {"pads": [pad] * 2 * rank, "strides": [stride] * rank, "group": group}
        return self.op("Conv", x, *operands, name=name, **attributes)

    def gemm(self, x, columns, *, bias=True, name=None):
        operands = [self.random(self.shape(x)[-1], columns)]
        return self.op("Gemm", x, *operands, *([self.random(columns)] if bias else []), name=name)

    def matmul(self, x, columns, *, bias=False, name=None):
        y = self.op("MatMul", x, self.random(self.shape(x)[-1], columns), name=name)
        return self.op("Add", y, self.random(columns)) if bias else y

    def norm(self, x, name=None):
        rng, channels = np.random.default_rng(len(self.constants)), self.shape(x)[1]
        scale, variance = rng.uniform(0.7, 1.4, (2, channels))
        shift, mean = rng.normal(0, 0.3, (2, channels))
        return self.op("BatchNormalization", x, scale, shift, mean, variance, name=name)

    def activation(self, kind, x):
        if kind == "Relu6":
            return self.op("Clip", x, 0.0, 6.0)
        return self.op("Mul", x, x) if kind == "Square" else self.op(kind, x)

    def pool(self, x, kind="MaxPool", size=2, stride=2, **more):
        return self.op(kind, x, kernel_shape=[size] * 2, strides=[stride] * 2, **more)

    def block(self, x, channels, size=3, activation="Relu", **more):
        y = self.norm(self.conv(x, channels, size, bias=False, **more))
        return self.activation(activation, y) if activation else y

    def classifier(self, x):
        return self.gemm(self.op("Flatten", self.op("GlobalAveragePool", x)), 10)


def run(model, folder, precision="fp32", samples=None, **options):
    """Compiles, calibrating on the samples. Gives the report, and each output's relative error."""
    samples = samples or random_samples(model)
    if "plan" not in options:
        options = {"calibration": samples, "precision": precision} | options
    report = tvmprec.compile(model, folder / "model.so", **options)
    pairs = zip(results(report.library, samples), reference(model, samples), strict=True)
    errors = [relative_error(*pair) for pair in pairs]
    return report, dict(zip((x.name for x in model.graph.output), errors, strict=True))


def beyond(errors, tolerance):
    return {name: error for name, error in errors.items() if not error <= tolerance}


def layer_of(report, node):
    (layer,) = (layer for layer in report.layers if node in layer.nodes)
    return layer


def precisions(report):
    return {layer.name: layer.precision for layer in report.layers}


def small_cnn():
    net = Net(x=(1, 4, 8, 8))
    y = net.op("Relu", net.norm(net.conv("x", 16, name="conv1"), "norm1"), name="relu1")
    y = net.op("Relu", net.conv(y, 16, name="conv2"), name="relu2")
    return net.model(net.gemm(net.op("Flatten", y, name="flat"), 10, name="fc"))


def with_culprit():
    """Four products. `fc2` reads a tensor in which one huge, unused channel drowns the rest."""
    net, loud = Net(x=(16, 32)), np.arange(32) == 0
    y = net.op("Relu", net.gemm("x", 32, name="fc0"))
    y = net.op("Gemm", y, net.random(32, 32), loud * 300.0, name="fc1")
    y = net.op("Gemm", y, net.random(32, 32) * ~loud[:, None], name="fc2")
    return net.model(net.gemm(net.op("Relu", y), 16, name="fc3"))


def resnet_v1(net, x):
    y = net.block(net.block(x, 8), 8, activation=None)
    x = net.op("Relu", net.op("Add", y, x))
    y = net.block(net.block(x, 16, stride=2), 16, activation=None)
    return net.op("Relu", net.op("Add", y, net.block(x, 16, 1, None, stride=2)))


def resnet_v2(net, x):
    for _ in range(2):
        y = net.block(net.op("Relu", net.norm(x)), 8)
        x = net.op("Add", net.conv(y, 8), x)
    return net.op("Relu", net.norm(x))


def inception(net, x):
    pooled = net.pool(x, "AveragePool", 3, 1, pads=[1] * 4)
    wide = [net.block(net.block(x, 4, 1), 8, size) for size in (3, 5)]
    return net.op("Concat", net.block(x, 8, 1), *wide, net.block(pooled, 4, 1), axis=1)


def vgg(net, x):
    for channels in (8, 16):
        x = net.pool(net.op("Relu", net.conv(x, channels)))
    return x


def squeezenet(net, x):
    x = net.op("Relu", net.conv(net.pool(x, size=3, ceil_mode=1), 4, 1))
    expanded = [net.op("Relu", net.conv(x, 8, size)) for size in (1, 3)]
    return net.conv(net.op("Concat", *expanded, axis=1), 10, 1)


def mobilenet_v1(net, x):
    x = net.block(net.block(x, 8, group=8), 16, 1)
    return net.block(net.block(x, 16, group=16, stride=2), 16, 1)


def mobilenet_v2(net, x):
    y = net.block(net.block(x, 24, 1, "Relu6"), 24, 3, "Relu6", group=24)
    return net.op("Add", net.block(y, 8, 1, None), x)


def architecture(body):
    net = Net(x=(1, 3, 16, 16))
    return net.model(net.classifier(body(net, net.block("x", 8, name="first"))))


BODIES = [resnet_v1, resnet_v2, inception, vgg, squeezenet, mobilenet_v1, mobilenet_v2]


def lenet():
    net, y = Net(x=(1, 1, 32, 32)), "x"
    for at, channels in enumerate((6, 16), 1):
        y = net.conv(y, channels, 5, pad=0, name=f"/net/conv{at}/Conv")
        y = net.pool(net.op("Relu", y, name=f"/net/relu{at}/Relu"), name=f"/net/pool{at}/MaxPool")
    y = net.op("Flatten", y, name="/net/Flatten")
    for at, columns in enumerate((120, 84), 1):
        y = net.op("Relu", net.gemm(y, columns, name=f"/net/fc{at}/Gemm"), name=f"/net/Relu_{at}")
    return net.model(net.gemm(y, 10, name="/net/fc3/Gemm"))
