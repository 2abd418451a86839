"""Default int8 on tensors that one scale would ruin, and what it does about each."""

import platform

import numpy as np
import pytest

import tvmprec
from tests.support import graphs
from tests.support.graphs import check, weights
from tests.support.templates import every_template
from tvmprec import Quantization

EVERY_CONV = {"op:Conv": "int8"}
SIZES = np.geomspace(1, 300, 16)  # of the channels


def error_of(report, model, samples, axes=None):
    """With `axes`, the worst over the others."""
    (got,), (want,) = graphs.results(report.library, samples), graphs.reference(model, samples)
    return np.max(np.sqrt(np.square(got - want).sum(axes) / np.square(want).sum(axes)))


def precisions(report):
    return {x.name: x.precision for x in report.layers}


def uneven_channels(between, sizes):
    """`between` makes `t` of `a` and `b`, whose channels have `SIZES` and their reverse."""
    text = f"""g (float[1,8,8,8] x) => (float[] y) {{
        c = Conv(x, u) a = Relu(c) d = Conv(x, v) b = Relu(d) {between} y = Conv(t, w) }}"""
    along = (-1, 1, 1, 1)
    return graphs.model(
        text,
        u=weights(16, 8, 1, 1) * SIZES.reshape(along),
        v=weights(16, 8, 1, 1, seed=1) * SIZES[::-1].reshape(along),
        w=weights(8, len(sizes), 1, 1) / sizes.reshape(1, -1, 1, 1),
        start=[12], stop=[28], one=[1], twice=np.arange(8).repeat(2), flat=[1, 16, 1, 64],
    )  # fmt: skip


BOTH = np.concatenate([SIZES, SIZES[::-1]])


@pytest.mark.parametrize(
    ("between", "sizes"),
    [
        ("t = Identity(a)", SIZES),
        ("j = Concat<axis=1>(a, b) t = MaxPool<kernel_shape=[2,2]>(j)", BOTH),
        (
            "j = Concat<axis=1>(a, b) s = Slice(j, start, stop, one) t = Gather<axis=2>(s, twice)",
            BOTH[12:28],
        ),
        ("m = GlobalAveragePool(x) k = Concat<axis=1>(m, m) s = Sigmoid(k) t = Mul(a, s)", SIZES),
        ("t = Reshape(a, flat)", SIZES),
        ("t = AveragePool<kernel_shape=[2,2]>(a)", SIZES),
        ("p = MaxPool<kernel_shape=[1,1]>(a) t = Reshape(p, flat)", SIZES),
    ],
    ids=["plain", "concatenation", "slice", "gate", "view", "average", "pooled view"],
)
def test_uneven_channels_are_equalized(tmp_path, between, sizes):
    model = uneven_channels(between, sizes)
    samples = graphs.random_samples(model, 16)
    report = check(model, tmp_path, "int8", samples, 0.06, overrides={"y": "int8"})
    assert report.plan.tensors["t" if "Identity" not in between else "a"].gains


def test_gains_are_undone_for_every_other_reader_and_survive_an_override(tmp_path):
    model = uneven_channels("t = Concat<axis=1>(a, b) z = Sqrt(t) n = Neg(a)", BOTH)
    model.graph.output.extend(graphs.model("g () => (float[] z, float[] n) {}").graph.output)
    samples = graphs.random_samples(model, 16)
    report = check(model, tmp_path, "int8", samples, 0.06, overrides={"t": "int8"})
    assert precisions(report)["y"] == "int8"
    check(model, tmp_path, "fp32", samples, 0.06, plan=report.plan, overrides={"t": "fp32"})


def uneven_input():
    model = graphs.model(
        "g (float[1,16,8,8] x) => (float[] y) { y = Conv(x, w) }",
        w=weights(8, 16, 1, 1) / SIZES.reshape(1, -1, 1, 1),
    )
    sizes = SIZES.reshape(-1, 1, 1).astype("float32")
    return model, [{"x": sample["x"] * sizes} for sample in graphs.random_samples(model, 8)]


def test_the_models_own_input_is_equalized(tmp_path):
    model, samples = uneven_input()
    assert precisions(check(model, tmp_path, "int8", samples, 0.05)) == {"y": "int8"}


@pytest.mark.filterwarnings("ignore:.*error")
def test_a_layer_that_stays_noisy_is_left_in_fp32_unless_it_is_asked_for(tmp_path):
    (model, samples), plain = uneven_input(), Quantization(equalization=False)
    (layer,) = check(model, tmp_path, "int8", samples, 1e-5, quantization=plain).layers
    forced = check(model, tmp_path, "int8", samples, 9, quantization=plain, overrides=EVERY_CONV)
    assert (layer.precision, forced.layers[0].precision) == ("fp32", "int8")
    estimate = float(layer.reason.split()[-1].rstrip("%")) / 100
    assert 0.5 < estimate / error_of(forced, model, samples) < 2


def speech(channels, attributes, taps):
    """Its frames span 60 dB."""
    model = graphs.model(
        f"g (float[1,{channels},60] x) => (float[] y) {{ y = Conv{attributes}(x, w) }}",
        w=weights(24, 16 if "group" in attributes else channels, taps),
    )
    envelope = np.geomspace(1, 1e-3, 60, dtype="float32")
    return model, [{"x": sample["x"] * envelope} for sample in graphs.random_samples(model, 8)]


@pytest.mark.parametrize(
    ("channels", "attributes", "taps"),
    [(16, "", 1), (16, "<strides=[2]>", 3), (32, "<pads=[2,1], dilations=[2], group=2>", 3)],
)
def test_scales_follow_a_signals_loudness_and_so_does_its_plan(
    tmp_path, channels, attributes, taps
):
    model, samples = speech(channels, attributes, taps)
    report = check(model, tmp_path, "int8", samples)
    assert precisions(report) == {"y": "int8"}
    assert error_of(report, model, samples, (0, 1, 2)) < 0.03  # in each frame
    again = tvmprec.compile(model, tmp_path / "again.so", plan=report.plan, overrides=EVERY_CONV)
    assert again.plan.layers["y"].row_scales and again.layers[0].kernel == report.layers[0].kernel


def test_a_long_window_over_an_uneven_signal_stays_in_fp32(tmp_path):
    model, samples = speech(4, "", 9)
    (layer,) = check(model, tmp_path, "int8", samples, 1e-5).layers
    assert "loudness" in layer.reason


@pytest.mark.parametrize("shape", [(1, 9, 16), (9, 16)])
def test_zeros_stay_zeros_without_a_bias(tmp_path, shape):
    text = f"g (float[{graphs.dims(shape)}] x) => (float[] y) {{ t = Neg(x) y = MatMul(t, w) }}"
    model = graphs.model(text, w=weights(16, 8))
    heard = (np.arange(9) < 7)[:, None]
    samples = [{"x": (sample["x"] + 1) * heard} for sample in graphs.random_samples(model)]
    report = check(model, tmp_path, "int8", samples)
    assert precisions(report)["y"] == "int8"
    assert not graphs.results(report.library, samples)[0][..., 7:, :].any()


def test_zeros_that_calibration_never_saw_stay_zeros_ahead_of_a_division(tmp_path):
    text = "g (float[9,16] x) => (float[] y) { h = MatMul(x, w) y = LpNormalization(h) }"
    model = graphs.model(text, w=weights(16, 8))
    samples = [{"x": sample["x"] + 1} for sample in graphs.random_samples(model)]
    report = check(model, tmp_path, "int8", samples)
    assert precisions(report)["h"] == "int8"
    assert not graphs.results(report.library, [{"x": np.zeros((9, 16), "float32")}])[0].any()


def test_row_scales_keep_nan(tmp_path):
    model = graphs.model(
        "g (float[1,4,40] x) => (float[] y) { y = MatMul(x, w) }", w=weights(40, 8)
    )
    samples, report = graphs.random_samples(model), check(model, tmp_path, "int8")
    samples[0]["x"][0, 1, 0] = samples[0]["x"][0, 3, 39] = np.nan
    (got,) = graphs.results(report.library, samples[:1])
    assert np.isnan(got).sum(-1).ravel().tolist() == [0, 8, 0, 8]


@pytest.mark.parametrize(
    ("tail", "kept"),
    [
        ("f = Add(bands, tiny) y = Log(f)", {"c", "bands"}),
        ("f = Add(bands, tiny) y = Div(x, f)", {"c", "bands"}),
        ("f = Add(bands, tiny) n = Neg(one) y = Pow(f, n)", {"c", "bands"}),
        ("f = Add(bands, one) y = Log(f)", {"c", "bands"}),
        ("r = Relu(bands) f = Add(r, one) y = Log(f)", set()),
        ("f = Softmax(bands) y = Log(f)", set()),
        ("m = ReduceMean<axes=[1]>(bands) y = Div(bands, m)", set()),
    ],
)
def test_what_a_logarithm_or_a_division_magnifies_is_not_lowered(tmp_path, tail, kept):
    text = f"""g (float[4,16] x) => (float[] y) {{
        h = MatMul(x, u) c = MatMul(h, w) power = Mul(c, c) bands = MatMul(power, bank) {tail} }}"""
    constants = {"u": weights(16, 16), "w": weights(16, 16, seed=1), "tiny": 1e-7, "one": 1.0}
    model = graphs.model(text, bank=np.abs(weights(16, 16, seed=2)), **constants)
    report = check(model, tmp_path, "bf16", tolerance=0.03)
    assert {x for x in ("h", "c", "bands") if precisions(report)[x] == "fp32"} == kept


def test_fp16_without_samples_narrows_only_weights_where_it_multiplies_in_fp32(tmp_path):
    text = """g (float[1,8,6,6] x) => (float[] y) {
        c = Conv(x, u) s = Mul(c, c) p = MaxPool<kernel_shape=[2,2]>(s) y = Conv(p, w) }"""
    model = graphs.model(text, u=weights(8, 8, 1, 1) * 1000, w=weights(8, 8, 3, 3))
    target = "x86-sse2" if platform.machine() == "x86_64" else "arm-neon"
    report = check(model, tmp_path, "fp16", calibration=None, target=target)
    assert precisions(report) == {"c": "fp16", "p": "fp32", "y": "fp16"}
    assert "could overflow" in report.layers[1].reason


def test_every_template_takes_fp16_weights_with_float32_activations(tmp_path):
    check(every_template(), tmp_path, "fp16", calibration=None)
