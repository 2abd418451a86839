"""Ranges, and the statistics that they are chosen from."""

import json
import tracemalloc

import numpy as np
import pytest

import tvmprec
from tests.support.architectures import Net, beyond, layer_of, lenet, run, small_cnn
from tests.support.graphs import TOLERANCE, random_samples
from tvmprec import Quantization, Statistics
from tvmprec.precision.ranges import choose_range


def one_product(rows=4096):
    net = Net(x=(rows, 16))
    return net.model(net.gemm("x", 16, name="y"))


@pytest.fixture(scope="module")
def tailed():
    """Samples with long tails, and their statistics."""
    values = np.random.default_rng(0).laplace(size=(16, 4096, 16)).astype("float32")
    values[0, 0, 0] = 30
    samples = [{"x": x} for x in values]
    return values, samples, tvmprec.calibrate(one_product(), samples)


def squared_error(values, low, high):
    step = (high - low) / 255
    return np.square(np.rint(values.clip(low, high) / step) * step - values).sum()


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "entropy"])
def test_each_method_finds_its_range(tmp_path, tailed, method):
    values, samples, statistics = tailed
    options = Quantization(ranges=method, percentile=99.99)
    report, errors = run(
        one_product(), tmp_path, "int8", samples, calibration=statistics, quantization=options
    )
    low, high = report.plan.tensors["x"].range
    assert errors["y"] < (0.04 if method == "minmax" else 0.03)
    if method == "minmax":
        assert (low, high) == pytest.approx((values.min(), values.max()))
    elif method == "percentile":
        assert (low, high) == pytest.approx(np.percentile(values, [0.01, 99.99]), rel=1 / 64)
    elif method == "mse":
        best = min(squared_error(values, -a, b) for a in range(8, 15, 2) for b in range(8, 24, 2))
        assert squared_error(values, low, high) < 1.02 * best
    else:
        assert 6 < -low < 16 and 6 < high < 16


@pytest.mark.parametrize("method", ["cautious", "minmax", "percentile", "entropy"])
def test_each_method_copes_with_constant_sparse_and_negative_tensors(tmp_path, method):
    rng, size = np.random.default_rng(0), (64, 16)
    sample = {
        "zero": np.zeros(size),
        "constant": np.full(size, 3),
        "negative": -rng.uniform(1, 2, size),
        "binary": rng.integers(0, 2, size),
        "levels": rng.integers(-3, 4, size),
        "sparse": rng.uniform(size=size) * (rng.uniform(size=size) < 0.01),
        "huge": rng.normal(size=size) * 1e30,
    }
    net = Net(**dict.fromkeys(sample, size))
    model = net.model(*(net.matmul(name, 16, name=f"of_{name}") for name in sample))
    samples = [{name: x.astype("float32") for name, x in sample.items()}]
    _, errors = run(model, tmp_path, "int8", samples, quantization=Quantization(ranges=method))
    assert not beyond(errors, TOLERANCE["int8"])


def test_the_default_range_spares_rare_strong_responses(tailed):
    values, _, statistics = tailed
    default, mse = (
        choose_range(statistics.tensors["x"], options)
        for options in (Quantization(), Quantization(ranges="mse"))
    )
    clipped = [np.square(values - values.clip(*ends)).sum() for ends in (default, mse)]
    assert clipped[0] < clipped[1] / 4
    assert squared_error(values, *default) <= squared_error(values, values.min(), values.max())


def test_infinities_do_not_poison_a_range(tmp_path):
    net = Net(x=(8, 16), mask=(8, 16))
    masked = net.op("Add", net.gemm("x", 16), "mask", name="masked")
    model = net.model(
        net.gemm(net.op("Relu", net.op("Concat", masked, "x", axis=0, name="cat")), 8)
    )
    mask = np.where(np.arange(128).reshape(8, 16) % 5, 0, -np.inf).astype("float32")
    samples = [x | {"mask": mask} for x in random_samples(model)]
    report, errors = run(model, tmp_path, "int8", samples, quantization=Quantization(full=True))
    assert not beyond(errors, TOLERANCE["int8"])
    assert 1 < -report.plan.tensors["masked"].range[0] < 6
    assert "infinities" in layer_of(report, "cat").reason


def test_merged_and_saved_statistics_give_the_library_that_the_data_gives(tmp_path):
    model, samples = small_cnn(), random_samples(small_cnn(), 6)
    first = tvmprec.calibrate(model, samples[:2])
    counts = first.tensors["x"].counts.copy()
    first.merge(tvmprec.calibrate(model, iter(samples[2:]))).save(tmp_path / "seen.npz")
    np.testing.assert_array_equal(first.tensors["x"].counts, counts)
    merged = Statistics.load(tmp_path / "seen.npz")
    assert merged.samples == 6
    assert merged.tensors["x"].high == max(x["x"].max() for x in samples)
    direct, errors = run(model, tmp_path / "a", "int8", samples)
    reused, _ = run(model, tmp_path / "b", "int8", samples, calibration=tmp_path / "seen.npz")
    assert not beyond(errors, TOLERANCE["int8"])
    assert reused.plan == direct.plan
    assert reused.library.read_bytes() == direct.library.read_bytes()


def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        tracemalloc.start()
        stream = ({"x": np.full((4096, 16), at, "float32")} for at in range(count))
        tvmprec.calibrate(one_product(), stream)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    few = peak(10)
    assert peak(200) < 1.2 * few


def test_statistics_that_do_not_fit_are_refused(tmp_path, tailed):
    statistics, path = tailed[2], tmp_path / "seen.npz"
    with pytest.raises(tvmprec.Error, match="of another model"):
        tvmprec.compile(lenet(), tmp_path / "m.so", precision="int8", calibration=statistics)
    with pytest.raises(tvmprec.Error, match="cannot be merged"):
        statistics.merge(Statistics("other", 1, statistics.tensors))
    with pytest.raises(tvmprec.Error, match="cannot be merged"):
        statistics.merge(path)
    statistics.save(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(tvmprec.Error, match="holds no statistics"):
        Statistics.load(path)
    np.savez(path, tvmprec_statistics=json.dumps({"format_version": 2}))
    with pytest.raises(tvmprec.Error, match="Upgrade"):
        Statistics.load(path)


def test_statistics_that_miss_a_tensor_are_refused(tmp_path):
    statistics = tvmprec.calibrate(small_cnn(), random_samples(small_cnn()))
    with pytest.raises(tvmprec.Error, match="no int8 range for 'norm1'"):
        overrides = {"conv1": "fp32", "relu1": "int8"}
        run(small_cnn(), tmp_path, "int8", calibration=statistics, overrides=overrides)


def test_bad_data_is_refused(tmp_path):
    good = random_samples(small_cnn(), 2)
    (tmp_path / "empty").mkdir()
    for data, message in [
        (None, "int8 needs calibration data"),
        ([], "no samples"),
        (tmp_path / "empty", "empty"),
        ([*good, {"x": good[0]["x"] * np.nan}], "Sample 2 has NaN in 'x'"),
    ]:
        with pytest.raises(tvmprec.Error, match=message):
            tvmprec.compile(small_cnn(), tmp_path / "m.so", precision="int8", calibration=data)
    assert not (tmp_path / "m.so").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": "kl"}, "'kl' is unknown.*'entropy'"),
        ({"percentile": 0.999}, "above 50"),
        ({"full": "no"}, "True or False"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tvmprec.Error, match=message):
        Quantization(**options)
