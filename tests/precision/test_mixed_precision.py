"""bf16 and fp16: what is lowered, and what stays safe."""

import ml_dtypes
import numpy as np
import pytest

import tvmprec
from tests.support.architectures import (
    BODIES,
    Net,
    architecture,
    beyond,
    inception,
    layer_of,
    lenet,
    precisions,
    run,
)
from tests.support.graphs import TOLERANCE, model, random_samples, results, weights

TYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}
both = pytest.mark.parametrize("precision", TYPES)


@both
def test_products_round_their_operands_and_sum_in_fp32(tmp_path, precision):
    """On operands that need no rounding, the result is as good as fp32's."""
    net, rng = Net(x=(2, 16, 9, 9)), np.random.default_rng(0)

    def exact(*shape):
        return rng.uniform(0, 100, shape).astype(TYPES[precision]).astype("float32")

    outputs = []
    for bias in ([], [rng.uniform(0, 100, 8)]):
        outputs.append(net.op("Gemm", net.op("Flatten", "x"), exact(1296, 8), *bias))
        for size, pad, stride in ((1, 0, 1), (1, 0, 2), (3, 1, 1), (3, 0, 2), (3, 1, 2)):
            window = {"pads": [pad] * 4, "strides": [stride] * 2}
            outputs.append(net.op("Conv", "x", exact(8, 16, size, size), *bias, **window))
    report, errors = run(net.model(*outputs), tmp_path, precision, [{"x": exact(2, 16, 9, 9)}])
    assert not beyond(errors, TOLERANCE["fp32"])
    assert precisions(report) == dict.fromkeys(outputs, precision)


@both
def test_operators_without_weights_run_lowered_when_asked(tmp_path, precision):
    net = Net(x=(2, 4, 9, 9), y=(2, 4, 9, 9))
    outputs = [net.norm("x"), net.op("Relu", net.norm("x")), net.op("Add", "x", "y")]
    outputs += [net.pool("x", k, ceil_mode=m) for k in ("MaxPool", "AveragePool") for m in (0, 1)]
    outputs += [net.activation(k, "x") for k in ("Relu", "Sigmoid", "Tanh", "Abs", "Square")]
    outputs += [net.op("Sqrt", net.op("Abs", "x"))]
    outputs += [net.op("Concat", "x", "y", axis=axis) for axis in range(4)]
    outputs += [net.op("Slice", net.op("Flatten", net.conv("x", 8)), [3], [99], [1])]
    report, errors = run(net.model(*outputs), tmp_path, overrides={"*": precision})
    assert not beyond(errors, TOLERANCE[precision] / 2)
    assert min(errors.values()) > 1e-5
    assert set(precisions(report).values()) == {precision}


@pytest.mark.parametrize("precision", [*TYPES, "int8"])
def test_volumes_stay_right(tmp_path, precision):
    net = Net(x=(2, 4, 5, 6, 7))
    norm, conv = net.norm("x"), net.conv("x", 8)
    report, errors = run(net.model(norm, net.norm(conv)), tmp_path, precision)
    assert not beyond(errors, TOLERANCE[precision])
    assert layer_of(report, conv).precision == precision
    assert layer_of(report, norm).precision == "fp32" and layer_of(report, norm).reason


@pytest.mark.parametrize("body", BODIES)
def test_networks_lower_only_the_chosen_operators(tmp_path, body):
    overrides = {"op:Conv": "bf16", "first": "fp32"}
    report, errors = run(architecture(body), tmp_path, overrides=overrides)
    assert not beyond(errors, TOLERANCE["bf16"])
    for layer in report.layers:
        assert layer.precision == (
            "bf16" if layer.op == "Conv" and layer.name != "first" else "fp32"
        )


@pytest.mark.parametrize(
    ("body", "precision"), [*((body, "int8") for body in BODIES), (inception, "fp16")]
)
def test_networks_are_lowered_after_their_first_convolution(tmp_path, body, precision):
    report, errors = run(architecture(body), tmp_path, precision, overrides={"first": "fp32"})
    assert not beyond(errors, TOLERANCE[precision])
    products = [layer.precision for layer in report.layers if layer.op in ("Conv", "Gemm")]
    assert products == ["fp32"] + [precision] * (len(products) - 1)


def test_lowered_weights_halve_the_library(tmp_path):
    net = Net(x=(1, 1024))
    wide = net.model(net.gemm("x", 1024))
    sizes = {p: run(wide, tmp_path, p)[0].size for p in ("fp32", *TYPES)}
    assert max(sizes["bf16"], sizes["fp16"]) < 0.52 * sizes["fp32"]


def test_an_inner_scope_overrides_the_outer(tmp_path):
    report, errors = run(lenet(), tmp_path, overrides={"/net/fc3/*": "fp32", "/net/*": "fp16"})
    assert not beyond(errors, 1.5 * TOLERANCE["fp16"])  # Four layers round.
    assert list(precisions(report).values()) == ["fp16"] * 6 + ["fp32"]


@both
def test_constants_follow_their_data_and_integers_are_never_cast(tmp_path, precision):
    net = Net(x=(1, 4, 6, 6))
    ids = net.input("ids", (3,), "int64")
    floats = [
        net.op("Concat", "x", net.random(1, 4, 6, 6), axis=1),
        net.op("PRelu", "x", net.random(4, 1, 1)),
        net.op("Mul", 0.3, "x"),
    ]
    integers = [net.op("Add", ids, [1]), net.op("Concat", ids, [2**40 + 1], axis=0)]
    graph = net.model(*floats, *integers)
    samples = [x | {"ids": np.array([257, 2049, 2**31 + 1])} for x in random_samples(graph)]
    report, errors = run(graph, tmp_path, samples=samples, overrides={"*": precision})
    assert not beyond(errors, TOLERANCE[precision] / 2)
    assert [errors[name] for name in integers] == [0, 0]
    assert list(precisions(report).values()) == [precision] * 3 + ["int64"] * 2


@pytest.mark.parametrize("precision", [*TYPES, "int8"])
def test_both_branches_of_an_if_are_lowered(tmp_path, precision):
    graph = model(
        """g (float[8,16] x, bool flag) => (float[8,16] y) {
            chosen = If(flag) <
                then_branch = a () => (float[8,16] t) { t = MatMul(x, u) },
                else_branch = b () => (float[8,16] e) { e = MatMul(x, v) }>
            y = MatMul(chosen, u)
        }""",
        u=weights(16, 16),
        v=weights(16, 16, seed=1),
    )
    samples = [x | {"flag": np.array(at % 2 == 0)} for at, x in enumerate(random_samples(graph))]
    report, errors = run(graph, tmp_path, precision, samples)
    assert not beyond(errors, TOLERANCE[precision])
    assert [layer_of(report, name).precision for name in "tey"] == [precision] * 3


@pytest.mark.parametrize(
    ("precision", "masked"), [("bf16", -np.inf), ("fp16", -1e9), ("int8", np.finfo("float32").min)]
)
def test_attention_keeps_its_mask_softmax_and_normalization_safe(tmp_path, precision, masked):
    net = Net(mask=(1, 1, 12))
    tokens = net.op("Gather", net.random(50, 32) + 3, net.input("ids", (1, 12), "int64"))
    x = net.op("LayerNormalization", net.op("Add", tokens, net.random(1, 12, 32) * 16), np.ones(32))
    q, k, v = (net.matmul(x, 32, bias=True) for _ in range(3))
    scores = net.op("Mul", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1])), 32**-0.5)
    attention = net.op("Softmax", net.op("Add", scores, "mask"))
    y = net.matmul(net.op("MatMul", attention, v), 32)
    rng, mask = np.random.default_rng(0), np.float32([[[0] * 8 + [masked] * 4]])
    samples = [{"mask": mask, "ids": rng.integers(0, 50, (1, 12))} for _ in range(4)]
    report, errors = run(net.model(y), tmp_path, precision, samples)
    assert not beyond(errors, 1.5 * TOLERANCE[precision])  # Five layers round.
    assert {layer_of(report, name).precision for name in (q, k, v, y)} == {precision}
    assert {layer_of(report, name).precision for name in (x, attention)} == {"fp32"}


@pytest.mark.parametrize("precision", [*TYPES, "int8"])
def test_positions_reach_a_sine_unrounded(tmp_path, precision):
    net = Net()
    positions = net.op("Cast", net.input("at", (4, 1), "int64"), to=1)
    angles = net.op("MatMul", positions, np.geomspace(1, 1e-3, 8)[None])
    graph = net.model(net.op("Sin", net.op("Concat", angles, angles, axis=1)))
    report, errors = run(
        graph, tmp_path, precision, [{"at": np.array([[1], [257], [2049], [4099]])}]
    )
    assert not beyond(errors, TOLERANCE["fp32"])
    assert "angle" in layer_of(report, angles).reason


@pytest.mark.parametrize("precision", [*TYPES, "int8"])
def test_an_fp32_product_reads_what_is_stored_small(tmp_path, precision):
    net = Net(x=(1, 4, 6, 6))
    outputs = [
        net.conv(net.op("Concat", "x", "x", axis=1), 8),
        net.conv(net.op("Concat", "x", "x", axis=1), 8, group=8),
        net.matmul(net.op("Concat", "x", "x", axis=1), 8),
    ]
    report, errors = run(net.model(*outputs), tmp_path, overrides={"op:Concat": precision})
    assert not beyond(errors, TOLERANCE[precision] / 2)
    assert {layer_of(report, name).precision for name in outputs} == {"fp32"}


def test_fp16_is_avoided_where_it_would_overflow(tmp_path):
    net = Net(x=(4, 8))
    heavy = net.op("MatMul", "x", net.random(8, 8) * 1e6)
    after = net.gemm(heavy, 8)
    report, errors = run(net.model(after), tmp_path, "fp16")
    assert not beyond(errors, TOLERANCE["fp32"])
    assert all("range of fp16" in layer.reason for layer in report.layers)


@pytest.mark.parametrize("precision", [*TYPES, "int8"])
def test_a_table_of_masks_stays_finite(tmp_path, precision):
    net, table = Net(), np.float32([[0, 0], [0, np.finfo("float32").min]])
    graph = net.model(net.op("Gather", table, net.input("ids", (2,), "int64")))
    samples = [{"ids": np.array([0, 1])}]
    report = tvmprec.compile(graph, tmp_path / "m.so", precision=precision, calibration=samples)
    np.testing.assert_array_equal(results(report.library, samples)[0][0], table)
