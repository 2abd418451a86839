"""What becomes one layer, in every precision."""

import numpy as np
import pytest

from tests.support.architectures import Net, beyond, layer_of, run
from tests.support.graphs import TOLERANCE, random_samples

SHAPES = [(64, 4, 10, 10), (4, 3, 24, 24), (1, 16, 32, 32)]
# `phase` gives each graph a bias in one case and none in the next. A compile takes seconds, so
# only int8 meets every shape; the other precisions share its templates.
CASES = [
    *[("int8", shape, at % 2) for at, shape in enumerate(SHAPES)],
    *[(precision, SHAPES[at], at % 2) for at, precision in enumerate(["bf16", "fp16", "fp32"])],
]
every_case = pytest.mark.parametrize(("precision", "shape", "phase"), CASES, ids=str)


def check_chains(net, chains, folder, precision, samples=None):
    """Each chain is the nodes of one layer, and its last one is an output."""
    model = net.model(*(chain[-1] for chain in chains))
    report, errors = run(model, folder, precision, samples or random_samples(model, 2))
    assert not beyond(errors, max(TOLERANCE[precision], 1e-5))  # Sums have up to 16,384 terms.
    ops = {node.name: node.op_type for node in net.nodes}
    for head, *rest in chains:
        layer = layer_of(report, head)
        assert (layer.name, layer.op, layer.precision) == (head, ops[head], precision)
        assert [name for name in layer.nodes if ops[name] != "Flatten"] == [head, *rest]
        assert [op for op in layer.fused if op != "Flatten"] == [ops[name] for name in rest]
    assert len(report.layers) == len(chains)


@every_case
def test_convolution_takes_its_norm_activation_and_sum(tmp_path, precision, shape, phase):
    net, chains = Net(x=shape, other=(shape[0], 8, *shape[2:])), []
    steps = {
        "norm": net.norm,
        "add": lambda y: net.op("Add", y, "other"),
        "radd": lambda y: net.op("Add", "other", y),
    }
    for at, recipe in enumerate([
        "norm", "Relu", "Relu6", "LeakyRelu", "Sigmoid", "Tanh", "Softplus", "Gelu", "add", "radd",
        "Relu add", "norm Relu", "norm add Relu",
    ]):  # fmt: skip
        chain = [net.conv("x", 8, bias=(at + phase) % 2)]
        for step in recipe.split():
            y = chain[-1]
            chain.append(steps[step](y) if step in steps else net.activation(step, y))
        chains.append(chain)
    check_chains(net, chains, tmp_path, precision)


@every_case
def test_product_takes_its_activation(tmp_path, precision, shape, phase):
    net, chains = Net(x=shape), []
    flat = net.op("Flatten", "x")
    kinds = ["Relu", "Relu6", "Sigmoid", "Tanh", "Softplus", "Square", "Sqrt", "Abs", "Exp"]
    for at, kind in enumerate(kinds):
        has_bias = (at + phase) % 2 or kind == "Sqrt"
        bias = np.full(32, 4.0) if kind == "Sqrt" else net.random(32)
        for source, op in ((flat, "Gemm"), ("x", "MatMul")):
            weights = net.random(net.shape(source)[-1], 32) / 2
            if op == "Gemm":
                chain = [net.op(op, source, weights, *([bias] if has_bias else []))]
            else:
                chain = [net.op(op, source, weights)]
                chain += [net.op("Add", chain[0], bias)] if has_bias else []
            chains.append([*chain, net.activation(kind, chain[-1])])
    check_chains(net, chains, tmp_path, precision)


@every_case
def test_fusion_stops_at_a_tensor_that_is_read_again(tmp_path, precision, shape, phase):
    net = Net(x=shape)
    first = net.norm(first_conv := net.conv("x", 8, bias=phase))
    second = net.norm(second_conv := net.conv(first, 8, bias=phase))
    total = net.op("Add", first, second)
    shown = net.norm(shown_conv := net.conv("x", 8, bias=not phase))
    after = net.op("Relu", shown)
    shared = net.conv("x", 8, bias=phase)
    readers = [net.op("Relu", shared), net.op("Tanh", shared)]
    product = net.matmul("x", 8)
    square = net.activation("Square", product)
    model = net.model(total, shown, after, *readers, product, square)

    report, errors = run(model, tmp_path, precision, random_samples(model, 2))

    assert not beyond(errors, TOLERANCE[precision])
    chains = [[first_conv, first], [second_conv, second, total], [shown_conv, shown], [shared]]
    for chain in [*chains, [product]]:
        layer = layer_of(report, chain[0])
        assert (layer.nodes, layer.precision) == (chain, precision)
