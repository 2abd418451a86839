"""int8: how tensors are stored, what is left alone, and what wins accuracy back."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import tvmprec
from tests.support.architectures import Net, beyond, layer_of, precisions, run, small_cnn
from tests.support.graphs import TOLERANCE, random_samples, reference, results
from tvmprec import Quantization
from tvmprec.ir.graph import Graph
from tvmprec.pipeline.reading import read_layers
from tvmprec.precision.ranges import scale_and_zero_point
from tvmprec.support.progress import Progress
from tvmprec.transform import LowerPrecision

INT8 = TOLERANCE["int8"]


def lowered(model, plan):
    return Graph(LowerPrecision(plan)(read_layers(model, Progress(), plan=plan).module)["main"])


def error_with(model, folder, samples, **options):
    _, errors = run(model, folder, "int8", samples, quantization=Quantization(**options))
    return max(errors.values())


@pytest.mark.parametrize(
    ("activations", "symmetric"),
    [("uint8", [False, False]), ("int8", [True, True]), ("auto", [True, False])],
)
def test_activations_are_signed_unsigned_or_chosen_by_range(tmp_path, activations, symmetric):
    options = Quantization(activations=activations)
    samples = [{"x": x["x"] + 1} for x in random_samples(small_cnn())]
    report, errors = run(small_cnn(), tmp_path, "int8", samples, quantization=options)
    assert not beyond(errors, INT8)
    zeros = [scale_and_zero_point(*report.plan.tensors[name].range)[1] for name in ("x", "relu1")]
    assert [zero == 128 for zero in zeros] == symmetric


def test_only_scales_per_channel_keep_a_weak_channel(tmp_path):
    net = Net(x=(1, 8, 8, 8))
    weights = net.random(8, 8, 3, 3) * np.geomspace(1, 0.01, 8).reshape(-1, 1, 1, 1)
    y = net.op("Conv", "x", weights)
    model = net.model(y, net.op("Gather", y, [7], axis=1, name="weak"))
    _, each = run(model, tmp_path, "int8")
    _, whole = run(model, tmp_path, "int8", quantization=Quantization(weights="per-tensor"))
    assert not beyond(each, INT8)
    assert list(beyond(whole, INT8)) == ["weak"]


def test_layers_requantize_inside_and_the_last_writes_float(tmp_path):
    net = Net(x=(1, 4, 3, 3))
    y = net.block(net.block("x", 16, name="conv1"), 16, pad=0, name="conv2")
    model = net.model(net.gemm(net.op("Flatten", y), 10, name="fc"))
    report, errors = run(model, tmp_path, "int8")
    assert not beyond(errors, INT8)
    assert precisions(report) == dict.fromkeys(["conv1", "conv2", "fc"], "int8")
    assert "+" not in layer_of(report, "conv2").kernel + layer_of(report, "fc").kernel
    assert "fc" not in report.plan.tensors
    (scores,) = results(report.library, random_samples(model, 64))
    assert len(np.unique(scores)) > 256


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"conv2": "fp32"}, ["int8", "fp32", "int8"]),
        ({"op:Conv": "fp32"}, ["fp32", "fp32", "int8"]),
    ],
)
def test_layers_are_excluded_by_name_or_type(tmp_path, overrides, expected):
    report, errors = run(small_cnn(), tmp_path, "int8", overrides=overrides)
    assert not beyond(errors, INT8)
    assert list(precisions(report).values()) == expected
    assert "override" in layer_of(report, "conv2").reason


@pytest.mark.parametrize("full", [False, True])
def test_full_mode_also_quantizes_pooling_sums_and_concatenation(tmp_path, full):
    net = Net(x=(1, 8, 9, 9), y=(1, 8, 9, 9))
    outputs = [net.pool("x", kind, 3, pads=[1] * 4) for kind in ("MaxPool", "AveragePool")]
    outputs += [net.op("Add", "x", "y"), net.op("Concat", "x", "y", axis=1)]
    report, errors = run(
        net.model(*outputs), tmp_path, "int8", quantization=Quantization(full=full)
    )
    assert precisions(report) == dict.fromkeys(outputs, "int8" if full else "fp32")
    assert not beyond(errors, 0.012 if full else TOLERANCE["fp32"])


def test_concatenation_mixes_signed_and_unsigned_on_every_axis(tmp_path):
    net = Net(**dict.fromkeys("abcd", (2, 4, 6, 6)))
    parts = ["a", net.op("Relu", "b"), net.op("Mul", "c", 2.0), net.op("Abs", "d")]
    outputs = [net.op("Concat", *parts[:n], axis=axis) for n in (2, 4) for axis in (-1, 1, 2, 3)]
    report, errors = run(net.model(*outputs), tmp_path, overrides={"op:Concat": "int8"})
    assert not beyond(errors, INT8)
    assert {layer_of(report, name).precision for name in outputs} == {"int8"}


@pytest.mark.parametrize("axis", [1, 2])
def test_convolutions_that_feed_a_concatenation_share_its_scale(tmp_path, axis):
    net = Net(x=(1, 4, 8, 8))
    parts = [net.conv("x", 8), net.op("Relu", net.op("Mul", net.conv("x", 8), 2.0))]
    joined = net.op("Concat", *parts, axis=axis)
    model = net.model(net.conv(joined, 8))
    report, errors = run(model, tmp_path, "int8")
    assert not beyond(errors, INT8)
    assert list(precisions(report).values()) == ["int8"] * 3
    assert any("Concat" in layer.fused for layer in report.layers)
    graph = lowered(model, report.plan)
    quantized = [graph.operands(var)[0].name for var in graph.values if graph.op(var) == "quantize"]
    assert sorted(quantized) == sorted(["x", *parts])


def test_bias_survives_tiny_and_zero_ranges(tmp_path):
    ranges = [(1, 0), (1, 1e-6), (0, 1), (1e-6, 1), (1e-6, 1e-6), (0, 0)]
    net, rng, sample, outputs = Net(), np.random.default_rng(0), {}, []
    for at, (data, weight) in enumerate(ranges):
        for op, tail in (("Conv", (1, 1)), ("Gemm", ())):
            name = net.input(f"{op}{at}", (4, 8, *tail))
            sample[name] = rng.uniform(-data, data, (4, 8, *tail)).astype("float32")
            weights = rng.uniform(-weight, weight, (8, 8, *tail))
            outputs.append(net.op(op, name, weights, rng.uniform(-1, 1, 8)))
    report, errors = run(net.model(*outputs), tmp_path, "int8", [sample])
    assert not beyond(errors, 1e-6)
    assert set(precisions(report).values()) == {"int8"}


def test_float64_is_left_alone(tmp_path):
    net = Net()
    a, b = net.input("a", (4, 8), "float64"), net.input("b", (8, 4), "float64")
    report, errors = run(net.model(net.op("Abs", net.op("MatMul", a, b))), tmp_path, "int8")
    assert not beyond(errors, 1e-15)
    assert all(x.precision == "float64" and "float32" in x.reason for x in report.layers)


def test_a_copied_library_gives_the_same_result_in_a_new_process(tmp_path):
    samples = random_samples(small_cnn())
    report, _ = run(small_cnn(), tmp_path / "built", "int8", samples)
    (expected,) = results(report.library, samples[:1])
    shutil.copy(report.library, tmp_path / "copy.so")
    shutil.rmtree(tmp_path / "built")
    np.save(tmp_path / "x.npy", samples[0]["x"])
    script = (
        "import sys, numpy as np, tvmprec; at = sys.argv[1]; m = tvmprec.load(at + '/copy.so');"
        "np.save(at + '/y.npy', m.run({'x': np.load(at + '/x.npy')})['fc'])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected[0])


def test_a_sum_that_could_overflow_stays_in_fp32(tmp_path):
    net = Net(x=(1, 70000))
    model = net.model(net.op("MatMul", "x", np.ones((70000, 2)), name="long"))
    samples = [{"x": np.ones((1, 70000), "float32")}]
    report, errors = run(model, tmp_path, "int8", samples)
    assert errors == {"long": 0} and "overflow" in report.layers[0].reason
    with pytest.raises(tvmprec.Error, match=r"'long' cannot run in int8.*overflow"):
        run(model, tmp_path, "int8", samples, overrides={"long": "int8"})


def test_values_beyond_the_calibrated_range_are_clipped(tmp_path):
    net = Net(x=(1, 4))
    model, seen = net.model(net.op("MatMul", "x", np.eye(4))), np.float32([[-1, 0, 1, 2]])
    report, _ = run(
        model, tmp_path, "int8", [{"x": seen}], quantization=Quantization(ranges="minmax")
    )
    (got,) = results(report.library, [{"x": np.float32([[-np.inf, -9, 1e20, np.inf]])}])
    np.testing.assert_allclose(got.ravel(), [-1, -1, 2, 2], 1e-6)


def test_bias_correction_removes_the_shift_from_rounded_weights(tmp_path):
    net = Net(x=(1, 32, 8, 8))
    weights = net.random(16, 32, 1, 1)
    weights -= weights.mean(1, keepdims=True)
    weights[:, 0] = 30  # Makes the steps of the others coarse.
    model = net.model(net.op("Conv", "x", weights, net.random(16)), net.op("Conv", "x", -weights))
    live = np.float32(np.arange(32) > 0).reshape(-1, 1, 1)
    samples = [{"x": (x["x"] + 8) * live} for x in random_samples(model)]
    on, off = (error_with(model, tmp_path, samples, bias_correction=x) for x in (True, False))
    assert on < off / 4


def test_equalization_saves_the_weak_channels_of_a_depthwise_convolution(tmp_path):
    net, sizes = Net(x=(1, 8, 12, 12)), np.geomspace(1, 0.02, 16).reshape(-1, 1, 1, 1)
    y = net.op("Relu", net.op("Conv", "x", net.random(16, 8, 1, 1) * sizes))
    model = net.model(net.op("Conv", y, net.random(16, 1, 3, 3) / sizes, group=16, pads=[1] * 4))
    samples = random_samples(model)
    on, off = (error_with(model, tmp_path, samples, equalization=x) for x in (True, False))
    assert on < min(off / 3, INT8)


def test_row_scales_save_the_quiet_tokens(tmp_path):
    net = Net(x=(1, 16, 32))
    model = net.model(net.op("LayerNormalization", net.matmul("x", 32), np.ones(32)))
    loudness = np.geomspace(1, 50, 16, dtype="float32")[:, None]
    samples = [{"x": x["x"] * loudness} for x in random_samples(model, 16)]
    on, off = (error_with(model, tmp_path, samples, row_scales=x) for x in (True, False))
    assert on < min(off / 5, INT8)


@pytest.mark.parametrize("options", [{"row_scales": False}, {"full": True}], ids=str)
def test_equalized_tokens_fit_a_static_range(tmp_path, options):
    net = Net(x=(1, 16, 32))
    model = net.model(net.matmul("x", 32), net.op("Abs", "x"))
    spread = np.geomspace(1, 0.02, 32, dtype="float32")
    samples = [{"x": x["x"] * spread + 3} for x in random_samples(model)]
    assert error_with(model, tmp_path, samples, **options) < INT8


def test_grouped_strided_and_residual_layers_stay_right_with_all_recovery(tmp_path):
    net = Net(x=(2, 6, 9, 9))
    y = net.block("x", 12, group=3)
    y = net.op("Add", net.conv(y, 12, group=12), y)
    y = net.conv(net.op("Add", net.conv(y, 12, group=12), y), 24, group=12, stride=2)
    model = net.model(net.matmul(net.op("Reshape", y, [2, 24, 25]), 8, bias=True))
    samples = random_samples(model)
    for target in ("native", "x86-sse2"):
        report = tvmprec.compile(
            model, tmp_path / "m.so", precision="int8", calibration=samples, target=target
        )
        (got,), (want,) = results(report.library, samples), reference(model, samples)
        assert np.linalg.norm(got - want) < INT8 * np.linalg.norm(want)
        assert set(precisions(report).values()) == {"int8"}
