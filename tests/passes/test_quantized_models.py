"""Files that ONNX Runtime's quantizer wrote, compiled with no options."""

import numpy as np
import pytest

import tvmprec
from tests.support import graphs, quantized
from tests.support.graphs import relative_error, weights

CNN = graphs.model(
    """g (float[1,3,12,12] x) => (float[1,24,6,6] features, float[1,10] head) {
        stem = Conv<pads=[1,1,1,1]>(x, w1, b1)
        active = Relu(stem)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(active)
        block = Conv<pads=[1,1,1,1]>(pooled, w2, b1)
        residual = Add(block, pooled)
        merged = Relu(residual)
        depthwise = Conv<pads=[1,1,1,1], group=16>(merged, w3, b1)
        gate = Sigmoid(depthwise)
        swish = Mul(depthwise, gate)
        grouped = Conv<group=2>(merged, w4)
        leaky = LeakyRelu<alpha=0.1>(grouped)
        joined = Concat<axis=1>(swish, leaky)
        features = Conv(joined, w5)
        mean = GlobalAveragePool(features)
        flat = Flatten(mean)
        head = Gemm<transB=1>(flat, w6, b6)
    }""",
    w1=weights(16, 3, 3, 3), b1=weights(16), w2=weights(16, 16, 3, 3) + 0.05,
    w3=weights(16, 1, 3, 3), w4=weights(16, 8, 1, 1) - 0.2, w5=weights(24, 32, 1, 1),
    w6=weights(10, 24), b6=weights(10),
)  # fmt: skip
SAMPLES = graphs.random_samples(CNN)
PRODUCTS = ["stem", "block", "depthwise", "grouped", "features", "head"]
# Quantizing costs this model over 0.01. A rounding that falls the other way costs far less.
SAME = 2e-3


def check(model, folder, tolerance=SAME, samples=SAMPLES, **options):
    report = tvmprec.compile(model, folder / "model.so", **options)
    got, want = graphs.results(report.library, samples), quantized.exact_reference(model, samples)
    assert max(map(relative_error, got, want)) <= tolerance
    return report


def precisions(report):
    return {layer.name.split("_")[0]: layer.precision for layer in report.layers}


@pytest.fixture(scope="module")
def qdq(tmp_path_factory):
    return quantized.quantize(CNN, SAMPLES, tmp_path_factory.mktemp("qdq"), "QDQ", per_channel=True)


@pytest.fixture(scope="module")
def built(qdq, tmp_path_factory):
    return check(qdq, tmp_path_factory.mktemp("built"))


def test_qdq_fuses_with_no_glue(built):
    layers = {layer.name: layer for layer in built.layers}
    assert set(layers) == {*PRODUCTS, "pooled", "mean"}
    assert set(precisions(built).values()) == {"int8"}
    # That one is an output too, so it is widened.
    glued = [x.name for x in built.layers if "generic" in x.kernel or "transpose" in x.kernel]
    assert glued == ["features"]
    assert {"Add", "QuantizeLinear", "DequantizeLinear"} <= set(layers["block"].fused)


@pytest.mark.parametrize(
    ("form", "activations", "weight_type", "per_channel"),
    [
        ("QDQ", "int8", "int8", False),
        ("QOperator", "uint8", "uint8", True),
        ("QOperator", "uint8", "int8", False),
        ("dynamic", "uint8", "uint8", False),
    ],
)
def test_each_form_runs_in_int8(form, activations, weight_type, per_channel, tmp_path):
    model = quantized.quantize(CNN, SAMPLES, tmp_path, form, activations, weight_type, per_channel)
    found = precisions(check(model, tmp_path))
    assert [found[name] for name in PRODUCTS] == ["int8"] * len(PRODUCTS)


def test_an_override_and_its_plan_change_only_the_kernel(qdq, tmp_path):
    report = check(qdq, tmp_path, overrides={"block": "fp32"})
    (block,) = (layer for layer in report.layers if layer.precision != "int8")
    assert (block.name, block.precision) == ("block", "fp32")
    assert "override" in block.reason
    again = tvmprec.compile(qdq, tmp_path / "again.so", plan=report.plan)
    assert again.layers == report.layers


def test_compare_finds_no_loss_and_inspect_no_obstacle(qdq, built, tmp_path):
    comparison = tvmprec.compare(qdq, built.library, SAMPLES[:1])
    assert max(comparison.outputs.values()) <= SAME
    assert [layer.name for layer in comparison.layers] == [layer.name for layer in built.layers]
    (tmp_path / "model.onnx").write_bytes(qdq.SerializeToString())
    described = tvmprec.inspect(tmp_path / "model.onnx")
    assert (described["unsupported"], described["refusal"]) == ({}, None)


def test_the_rarer_operators_of_onnx_runtime(tmp_path):
    model = graphs.model(
        """g (float[1,4,6,16] x) => (
            float[1,4,6,16] a, float[1,4,6,16] b, float[1,4,2,5] c,
            float[1,4,6,8] fused, float[1,4,6,8] scaled
        ) {
            q = QuantizeLinear(x, s, z)
            soft = com.microsoft.QLinearSoftmax<axis=-1, opset=13>(q, s, z, unit, zero)
            chosen = com.microsoft.QLinearWhere(mask, q, s, z, soft, unit, zero, other, z)
            mean = com.microsoft.QLinearAveragePool<kernel_shape=[3,3], strides=[3,3]>(
                q, s, z, other, z
            )
            a = DequantizeLinear(soft, unit, zero)
            b = com.microsoft.DequantizeLinear(chosen, other, z)
            c = DequantizeLinear(mean, other, z)
            fused = com.microsoft.DynamicQuantizeMatMul(x, w, scales, zeros, bias)
            scaled = com.microsoft.MatMulIntegerToFloat(q, w, s, scales, z, zeros, bias)
        }""",
        s=0.0311, other=0.0237, unit=1 / 256, z=np.uint8(120), zero=np.uint8(0),
        mask=np.arange(16) % 3 == 0, w=np.random.default_rng(0).integers(0, 256, (16, 8), "uint8"),
        scales=np.linspace(0.01, 0.02, 8), zeros=np.uint8(range(100, 108)), bias=weights(8),
    )  # fmt: skip
    model.opset_import.add(domain="com.microsoft", version=1)
    found = precisions(check(model, tmp_path, samples=graphs.random_samples(model)))
    assert (found["fused"], found["scaled"]) == ("int8", "int8")


PARTLY = graphs.model(
    """g (float[4,32] x) => (float[4,32] last) {
        q = QuantizeLinear(x, scale, zero)
        rounded = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(steps, weight_scale)
        both = MatMul(rounded, w)
        input = MatMul(rounded, plain)
        sum = Add(both, input)
        last = MatMul(sum, w)
    }""",
    scale=0.03, zero=np.uint8(121), weight_scale=0.003, plain=weights(32, 32),
    steps=np.random.default_rng(0).integers(-128, 128, (32, 32), "int8"),
)  # fmt: skip


def test_what_is_not_quantized_stays_in_fp32_and_says_why(tmp_path):
    report = check(PARTLY, tmp_path, 2e-6, graphs.random_samples(PARTLY))
    layers = {layer.name: layer for layer in report.layers}
    assert [layers[name].precision for name in ("both", "input", "last")] == [
        "int8",
        "fp32",
        "fp32",
    ]
    assert "its weights" in layers["input"].reason
    assert "its input" in layers["last"].reason


@pytest.mark.parametrize(("calibrated", "last"), [(False, "fp32"), (True, "int8")])
def test_int8_lowers_the_rest_as_far_as_it_has_scales(calibrated, last, tmp_path):
    samples = graphs.random_samples(PARTLY)
    calibration = samples if calibrated else None
    report = check(PARTLY, tmp_path, 0.03, samples, precision="int8", calibration=calibration)
    assert precisions(report) == {"both": "int8", "input": "int8", "last": last}
