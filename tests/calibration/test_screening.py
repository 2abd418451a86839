"""Samples that should not set a range."""

import numpy as np
import pytest

from tests.support import graphs
from tvmprec import Quantization
from tvmprec.calibration.screening import screened


def noise(count):
    return [{"x": x} for x in np.random.default_rng(0).normal(size=(count, 200)).astype("float32")]


@pytest.mark.parametrize("at", [0, 3, 11])
def test_a_sample_with_a_stray_value_is_left_out_with_a_warning(at):
    samples = noise(12)
    samples[at]["x"][7] = -9999
    with pytest.warns(UserWarning, match=f"1 of 12 .* sample {at} has -9999 in 'x'"):
        kept = [sample["x"] for sample in screened(samples)]
    np.testing.assert_array_equal(kept, np.delete([sample["x"] for sample in samples], at, 0))


@pytest.mark.filterwarnings("error")
def test_loud_samples_masks_and_peaks_that_every_sample_has_are_kept():
    loud, masked, peaked = noise(12), noise(12), noise(12)
    loud[4]["x"] *= 1000
    masked[4]["x"][:2] = -np.inf
    for sample in peaked:
        sample["x"][0] = 100
    assert [len(list(screened(x))) for x in (loud, masked, peaked, loud[3:5])] == [12, 12, 12, 2]


def test_strays_in_small_inputs_and_in_the_first_samples_are_found():
    samples = [{"x": sample["x"][:8]} for sample in noise(24)]
    for sample in samples[:3]:
        sample["x"][1] = -9999
    with pytest.warns(UserWarning, match="left out 3 of 24"):
        assert len(list(screened(samples))) == 21
    assert len(list(screened(samples, Quantization(ranges="minmax")))) == 24


@pytest.mark.parametrize(("every", "warning"), [(3, "far beyond the others"), (1, "500 times")])
def test_peaks_that_many_samples_have_are_kept_with_a_warning(every, warning):
    samples = noise(24)
    for sample in samples[::every]:
        sample["x"][5] = 9999
    with pytest.warns(UserWarning, match=warning):
        assert len(list(screened(samples))) == 24


@pytest.mark.parametrize(
    ("samples", "warning"),
    [
        ([x | {"state": np.zeros(64, "float32")} for x in noise(3)], "'state' is blank"),
        ([{"x": np.ones((1, 3, 4, 4)) * np.arange(3.0).reshape(3, 1, 1)}], "are blank"),
        (noise(1) * 4, "are the same"),
    ],
)
def test_samples_that_say_nothing_get_a_warning(samples, warning):
    with pytest.warns(UserWarning, match=warning):
        list(screened(samples))


def test_fp16_sees_a_stray_value(tmp_path):
    text = "g (float[10,20] x) => (float[] y) { h = MatMul(x, u) y = MatMul(h, w) }"
    model = graphs.model(text, u=100 * graphs.weights(20, 8), w=graphs.weights(8, 8))
    samples = graphs.random_samples(model, 8)
    samples[2]["x"][0, 0] = -9999
    assert graphs.check(model, tmp_path, "fp16", samples).layers[-1].precision == "fp32"


def test_blank_samples_get_a_warning():
    samples = [*noise(2), {"x": np.full(200, 0.5, "float32")}]
    with pytest.warns(UserWarning, match="1 of the 3 calibration samples are blank"):
        assert len(list(screened(samples))) == 3


def test_a_stray_value_does_not_cost_a_compile_its_accuracy(tmp_path):
    text = "g (float[10,20] x) => (float[] y) { y = MatMul(x, w) }"
    model = graphs.model(text, w=graphs.weights(20, 8))
    faulty = graphs.random_samples(model, 8)
    faulty[2]["x"][0, 0] = 65535
    with pytest.warns(UserWarning, match="stray"):
        report = graphs.check(model, tmp_path, "int8", calibration=faulty)
    assert report.layers[0].precision == "int8"
