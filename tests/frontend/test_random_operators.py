"""Random operators have the right distributions, and repeat after the same seed."""

import numpy as np
import pytest

import tvmprec
from tests.support.calls import build, op
from tests.support.graphs import model, weights

COUNT = 40_000
FEED = {"p": np.full(COUNT, 0.3, "f4"), "logits": np.log([[0.1, 0.0001, 0.6, 0.3]], dtype="f4")}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    cases = [
        op("RandomNormalLike", "p", mean=2.0, scale=3.0),
        op("RandomNormal", shape=[COUNT], dtype=11),
        op("RandomUniform", shape=[COUNT], low=-1.0, high=3.0),
        op("RandomUniformLike", "p"),
        op("Bernoulli", "p"),
        op("Multinomial", "logits", sample_size=COUNT),
    ]
    path = tmp_path_factory.mktemp("random") / "model.so"
    return tvmprec.compile(build(cases, 17, FEED), path).library


def test_distributions(library):
    wide, normal, shifted, uniform, flags, classes = tvmprec.load(library).run(FEED).values()
    assert (normal.dtype, classes.dtype) == ("float64", "int32")
    for x in ((wide - 2) / 3, normal):
        assert np.quantile(x, [0.0228, 0.5, 0.8413]) == pytest.approx([-2, 0, 1], abs=0.05)
    for x in ((shifted + 1) / 4, uniform):
        assert 0 <= x.min() < x.max() < 1
        assert np.quantile(x, [0.1, 0.5, 0.9]) == pytest.approx([0.1, 0.5, 0.9], abs=0.01)
    assert flags.mean() == pytest.approx(0.3, abs=0.01)
    assert np.bincount(classes[0]) / COUNT == pytest.approx([0.1, 0, 0.6, 0.3], abs=0.01)
    related = np.corrcoef([wide, normal, shifted, uniform, flags, np.roll(uniform, 1)])
    assert np.abs(related - np.eye(6)).max() < 0.03


def test_a_seed_repeats_the_runs_on_any_number_of_threads(library):
    def draw(loaded):
        return next(iter(loaded.run(FEED).values()))

    one, two = tvmprec.load(library, 1), tvmprec.load(library, 2)
    first, second = draw(one), draw(one)
    assert np.array_equal(draw(two), first) and not np.array_equal(first, second)
    one.seed(7), two.seed(7)
    assert np.array_equal(seven := draw(one), draw(two)) and not np.array_equal(seven, first)
    with pytest.raises(tvmprec.Error, match="seed"):
        one.seed(-1)


def test_each_trip_of_a_loop_draws_anew(tmp_path):
    source = model(
        """g (int64 n) => (float[N,2] y) {
            y = Loop(n, yes) <body = step (int64 i, bool c) => (bool d, float[2] r) {
                d = Identity(c)  r = RandomUniform<shape=[2]>()
            }>
        }""",
        yes=True,
    )
    library = tvmprec.load(tvmprec.compile(source, tmp_path / "model.so").library)
    assert np.unique(library.run({"n": 9})["y"]).size == 18


def test_noise_does_not_count_as_error(tmp_path):
    text = """g (float[4,32] x) => (float[4,32] y) {
        n = RandomNormalLike(x)  s = Add(x, n)  y = MatMul(s, w)
    }"""
    source, samples = (
        model(text, w=weights(32, 32)),
        [{"x": weights(4, 32, seed=n)} for n in range(9)],
    )
    report = tvmprec.compile(source, tmp_path / "model.so", precision="int8", calibration=samples)
    assert report.errors["y"] < 0.03
    assert tvmprec.compare(source, report.library, samples).outputs["y"] < 0.03
