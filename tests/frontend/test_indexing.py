"""Operators that take positions, rank elements or work on bits."""

import numpy as np
import pytest

import tvmprec
from tests.support.calls import INPUTS as COMMON
from tests.support.calls import assert_family, build, normal, op
from tests.support.graphs import model, results, weights

INPUTS = COMMON | {
    "picks": np.array([[0, -1], [2, 2], [4, -5]]),
    "pairs": np.array([[1, 3], [0, -1], [1, 3]]),
    "lengths": np.array([2, 0, 5]),
    "wide": normal(2, 300).round(1),
    "grid": normal(1, 3, 5, 2) * 0.8,
    "theta": normal(1, 2, 3),
    "boxes": np.array([[0, 0, 5, 4], [-3, 2, 2.5, 9], [3, 3, 3, 3]], "float32"),
    "divisors": np.array([[2, -1, 3], [-5, -1, 4]], "int32"),
}
EINSUMS = [
    ("ij,kj", "a", "b"),
    ("...cl,lo->...oc", "line", weights(9, 2)),
    ("bcl,bdl,d->cb", "line", "line", weights(4)),
    ("ii->i", op("Slice", "a", [0], [3], [1])),
    ("ij,k->kj", "a", "v"),
    ("ij,ij->", weights(3, 5), "a"),
]

# fmt: off
FAMILIES = {
    "gather and scatter": (24, [
        op("GatherElements", "a", "picks", axis=1),
        op("GatherND", "line", "pairs"),
        op("GatherND", "a", op("Unsqueeze", "picks", [2]), batch_dims=1),
        op("ScatterElements", "a", "picks", weights(3, 2), axis=1, reduction="add"),
        *(op("ScatterND", "line", "pairs", weights(3, 9), reduction=r) for r in ("mul", "max")),
        op("ScatterND", "wide", [[1]], op("Neg", op("Slice", "wide", [0], [1]))),
        op("ScatterND", "flags", [[1, 2], [0, 0]], [True, False]),
        op("ReverseSequence", "a", "lengths", batch_axis=0, time_axis=1),
        op("TensorScatter", "a", weights(3, 2), "lengths", axis=1, mode="circular"),
        op("OneHot", "picks", 4, [0.5, 2.0], axis=1),
        op("Col2Im", "line", [3, 4], [2, 2], pads=[1, 0, 0, 0]),
        op("Compress", "a", [True, False, True], axis=1),
    ]),
    "ranking and totals": (18, [
        op("TopK", "wide", [17], outputs=2),
        op("TopK", "wide", [300], largest=0, outputs=2),
        op("TopK", "line", [2], axis=1, outputs=2),
        op("TopK", "int", [1], axis=0, outputs=2),
        op("CumSum", "wide", 0, reverse=1),
        op("CumSum", "long", 1, exclusive=1),
        op("CumSum", "line", -2),
    ]),
    "integers": (18, [
        op("Div", "int", "divisors"),
        *(op("Mod", "int", "divisors", fmod=fmod) for fmod in (0, 1)),
        op("Div", "long", -1),
        op("Mod", "a", "b", fmod=1),
        op("Pow", "int", op("Abs", "divisors")),
        op("BitwiseXor", "int", op("BitwiseNot", "divisors")),
        op("BitShift", "bytes", np.arange(6, dtype="uint8"), direction="LEFT"),
    ]),
    "sampling": (20, [
        op("GridSample", "x", "grid"),
        op("AffineGrid", "theta", [1, 1, 3, 2]),
        op("GridSample", "x", "grid", mode="nearest", padding_mode="border"),
        op("GridSample", "x", "grid", padding_mode="reflection", align_corners=1),
        op("GridSample", "x", "grid", mode="cubic", padding_mode="reflection"),
        op("RoiAlign", "x", "boxes", [0, 0, 0], sampling_ratio=2, output_height=2, output_width=3),
        op("RoiAlign", "x", "boxes", [0, 0, 0], sampling_ratio=1, mode="max", spatial_scale=0.5,
           coordinate_transformation_mode="output_half_pixel"),
    ]),
    "products": (20, [
        *(op("Einsum", *operands, equation=equation) for equation, *operands in EINSUMS),
        op("DFT", "grid", 4, 1, inverse=1),
        *(op("DFT", "grid", points, 2, inverse=1, onesided=1) for points in (None, 9)),
        op("STFT", op("Unsqueeze", "wide", [2]), 50, np.hanning(16)),
    ]),
}
# fmt: on


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_match_onnx_runtime(family, tmp_path):
    opset, cases = FAMILIES[family]
    assert_family(cases, opset, tmp_path, INPUTS)


@pytest.mark.parametrize("family", ["gather and scatter", "ranking and totals", "integers"])
def test_operators_on_constants_match_onnx_runtime(family, tmp_path):
    opset, cases = FAMILIES[family]
    assert_family(cases, opset, tmp_path, INPUTS, as_constants=True)


def test_a_bad_position_fails_the_run_and_names_its_node(tmp_path):
    good = {name: np.ones((3, 2), "int64") for name in ("elements", "rows", "into", "onto")}
    good |= {name: np.ones(3, "int64") for name in ("length", "start", "divisor")}
    cases = {
        "elements": op("GatherElements", "a", "elements", axis=1),
        "rows": op("GatherND", "a", "rows"),
        "into": op("ScatterElements", "a", "into", weights(3, 2), axis=1),
        "onto": op("ScatterND", "a", "onto", weights(3)),
        "length": op("ReverseSequence", "a", "length", batch_axis=0, time_axis=1),
        "start": op("TensorScatter", "a", weights(3, 2), "start", axis=1),
        "divisor": op("Div", [-(2**63), 1, 2], "divisor"),
    }
    bad = dict.fromkeys(cases, (5, -6, 2**62, -(2**63)))
    bad |= {"length": (6, -1), "start": (4, -1), "divisor": (0,)}
    good["a"] = INPUTS["a"]
    source = build(cases.values(), 24, good)
    with tvmprec.load(tvmprec.compile(source, tmp_path / "model.so").library) as loaded:
        for name, values in bad.items():
            for value in values:
                (spoiled := good[name].copy()).flat[1] = value
                cause = "divisor of 0" if name == "divisor" else "out of range"
                with pytest.raises(tvmprec.Error, match=rf"'{cases[name].op}\d+_0'.*{cause}"):
                    loaded.run(good | {name: spoiled})
        *_, quotients = loaded.run(good | {"divisor": [-1, -1, -1]}).values()
    assert quotients.tolist() == [-(2**63), -1, -2]


def test_sampling_far_outside_or_at_nan_reads_nothing(tmp_path):
    text = "g (float[1,1,2,2] x, float[1,1,4,2] at) => (float[1,1,1,4] y) { y = GridSample(x, at) }"
    places = np.array([[[[np.inf, 0], [-1e30, 1e30], [np.nan, 0], [0, 0]]]], "float32")
    with tvmprec.load(tvmprec.compile(model(text, 20), tmp_path / "model.so").library) as loaded:
        got = loaded.run({"x": np.ones((1, 1, 2, 2)), "at": places})["y"]
    assert np.array_equal(got.ravel(), [0, 0, np.nan, 1], equal_nan=True)


def test_an_inverse_real_transform_crops_or_pads_its_bins(tmp_path):
    x, lengths = normal(2, 5, 2), (3, 4, 14)
    source = build([op("DFT", "x", n, 1, inverse=1, onesided=1) for n in lengths], 20, {"x": x})
    got = results(tvmprec.compile(source, tmp_path / "model.so").library, [{"x": x}])
    for signal, n in zip(got, lengths, strict=True):
        assert np.allclose(signal[0, ..., 0], np.fft.irfft(x @ [1, 1j], n), atol=1e-6)


def test_roi_align_adapts_its_samples_to_each_region(tmp_path):
    whole_bins, empty, backwards = [0, 0, 21, 21], [3, 3, 3, 3], [9, 2, 8.5, 8]
    outside = [[-300.3, -90, 200, 411], [15.1, -7, 90, 6], [40, 40, 50, 50]]
    boxes = np.array([whole_bins, empty, backwards, [1.3, 2.2, 2.5, 19], *outside], "float32")
    inputs = {"x": normal(2, 8, 23, 22) - 2, "boxes": boxes, "images": np.arange(7) % 2}
    cases = [
        op("RoiAlign", *inputs, output_height=7, output_width=2),
        op("RoiAlign", *inputs, mode="max", spatial_scale=0.5, output_width=3,
           coordinate_transformation_mode="output_half_pixel"),
    ]  # fmt: skip
    assert_family(cases, 16, tmp_path, inputs)
    with tvmprec.load(tmp_path / "model.so") as loaded:  # These must neither hang nor read wildly.
        for value in (1e30, np.inf, np.nan):
            loaded.run(inputs | {"boxes": np.tile([-value, -value, value, value], (7, 1))})


def test_operators_that_onnx_defines_as_graphs(tmp_path):
    cases = [
        op("Shrink", "a", bias=0.5),
        op("CenterCropPad", "a", [2, 8]),
        op("SoftmaxCrossEntropyLoss", "a", op("Abs", op("Gather", "picks", 0, axis=1)), outputs=2),
    ]
    assert_family(cases, 20, tmp_path, INPUTS)
