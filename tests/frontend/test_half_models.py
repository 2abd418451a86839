"""Models that were exported in float16 or bfloat16."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import tvmprec
from tests.support.calls import normal
from tests.support.graphs import model, reference, relative_error, results, weights

NET = """g ({0}[1,4,6,6] x, int64[2] ids) => ({0}[2,300] y, {0}[1,8,6,6] maps) {{
    c = Conv<pads=[1,1,1,1]>(x, w)
    maps = Relu(c)
    flat = Flatten(maps)
    rows = Gather(table, ids)
    sum = Add(rows, flat)
    normed = LayerNormalization(sum, gain)
    y = MatMul(normed, head)
}}"""
WEIGHTS = {
    "w": weights(8, 4, 3, 3),
    "table": normal(50, 288),
    "gain": normal(288),
    "head": weights(288, 300),
}


def exported(name, dtype):
    """And the same in float32."""
    rounded = {key: value.astype(dtype) for key, value in WEIGHTS.items()}
    half = model(NET.format(name), 22)
    half.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in rounded.items())
    return half, model(NET.format("float"), 22, **{k: v.astype("f4") for k, v in rounded.items()})


@pytest.mark.parametrize(
    ("name", "dtype", "precision", "port", "tolerance"),
    [
        ("float16", np.float16, "fp16", "float16", 1e-3),
        ("bfloat16", ml_dtypes.bfloat16, "bf16", "float32", 8e-3),
    ],
)
def test_weights_stay_in_16_bits(name, dtype, precision, port, tolerance, tmp_path):
    half, full = exported(name, dtype)
    sample = {"x": normal(1, 4, 6, 6).astype(dtype), "ids": np.array([3, 49])}
    report = tvmprec.compile(half, tmp_path / "model.so")
    layers = {layer.name: layer for layer in report.layers}
    for layer in map(layers.get, ("c", "rows", "y")):
        assert (layer.precision, "the model stores" in layer.reason) == (precision, True)
    elements = sum(value.size for value in WEIGHTS.values())
    assert tvmprec.inspect(report.library)["weight_bytes"] < 2.2 * elements
    wanted = reference(full, [sample | {"x": sample["x"].astype("f4")}])
    for got, want in zip(results(report.library, [sample]), wanted, strict=True):
        assert got.dtype == port and relative_error(got.astype("f4"), want) < tolerance


def test_a_precision_or_an_override_wins(tmp_path):
    half, full = exported("float16", np.float16)
    samples = [{"x": normal(1, 4, 6, 6, seed=n), "ids": np.array([n, 9])} for n in range(4)]
    options = {"precision": "int8", "calibration": samples, "overrides": {"c": "fp32"}}
    report = tvmprec.compile(half, tmp_path / "model.so", **options)
    precisions = {layer.name: layer.precision for layer in report.layers}
    assert (precisions["c"], precisions["y"]) == ("fp32", "int8")
    got, want = results(report.library, samples)[0], reference(full, samples)[0]
    assert relative_error(got.astype("f4"), want) < 0.03


def test_auto_leaves_16_bits_where_its_bound_needs_that(tmp_path):
    half = model("g (float16[4,32] x) => (float16[4,8] y) { h = Tanh(x) y = MatMul(h, w) }")
    half.graph.initializer.append(numpy_helper.from_array(weights(32, 8).astype("f2"), "w"))
    options = {"precision": "auto", "max_error": 1e-6, "calibration": [{"x": normal(4, 32)}] * 2}
    report = tvmprec.compile(half, tmp_path / "model.so", **options)
    assert report.layers[-1].precision == "fp32"


def test_casts_round_and_inner_values_keep_their_range(tmp_path):
    text = """g (float[4] x, float16[4] h) => (float[4] a, float[4] b, float16[4] h, float16[4] c) {
        small = Cast<to=10>(x)
        a = Cast<to=1>(small)
        brain = Cast<to=16>(x)
        b = Cast<to=1>(brain)
        square = Mul(h, h)
        c = Sqrt(square)
    }"""
    x, h = np.array([1.0004, 1e5, -1e-8, 3.14159], "f4"), np.array([300, 1, 2, 60000], "f2")
    with tvmprec.load(tvmprec.compile(model(text), tmp_path / "model.so").library) as loaded:
        got = loaded.run({"x": x, "h": h})
        with pytest.raises(tvmprec.Error, match=r"'h'.*range of float16"):
            loaded.run({"x": x, "h": x})
    assert got["a"].tolist() == [1, np.inf, 0, 3.140625]
    assert np.array_equal(got["b"], x.astype(ml_dtypes.bfloat16).astype("f4"))
    assert got["h"].tolist() == got["c"].tolist() == h.tolist()
