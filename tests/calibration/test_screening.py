"""Samples that should not set a range."""

import numpy as np
import pytest

from tests.support import graphs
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
        sample["x"][0] = 5000
    assert [len(list(screened(x))) for x in (loud, masked, peaked, loud[3:5])] == [12, 12, 12, 2]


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
