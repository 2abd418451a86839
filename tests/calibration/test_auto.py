"""`precision="auto"`. The fastest mix depends on timing, so most of these check only its bound."""

import numpy as np
import pytest

import tvmprec
from tests.support.architectures import (
    Net,
    architecture,
    inception,
    layer_of,
    precisions,
    run,
    with_culprit,
)
from tests.support.graphs import TOLERANCE, random_samples, reference, relative_error, results
from tvmprec.calibration.switchboard import Switchboard

MODEL = with_culprit()
SAMPLES, UNSEEN = random_samples(MODEL, 30), random_samples(MODEL, 10, seed=2)


def auto(folder, model=MODEL, **options):
    options = {"calibration": SAMPLES} | options
    return tvmprec.compile(model, folder / "m.so", precision="auto", **options)


def unseen_error(report):
    return relative_error(results(report.library, UNSEEN)[0], reference(MODEL, UNSEEN)[0])


@pytest.fixture
def steady_times(monkeypatch):
    """On such small layers, a busy CPU may time bf16 below int8."""
    timed, seconds = Switchboard.seconds, {"fp32": 4e-3, "bf16": 2e-3, "int8": 1e-3}
    monkeypatch.setattr(Switchboard, "seconds", lambda *x: {v: seconds[v[1]] for v in timed(*x)})


def test_the_layer_that_breaks_the_bound_is_raised(tmp_path, steady_times):
    report = auto(tmp_path, max_error=0.04)
    assert unseen_error(report) <= 0.04
    assert layer_of(report, "fc2").precision != "int8"
    assert "accuracy" in layer_of(report, "fc2").reason
    assert "in int8" in report.summary and "10 held-out samples" in report.summary


def test_the_bound_holds_where_layers_share_tensors(tmp_path):
    model = architecture(inception)
    report, errors = run(model, tmp_path, "auto", random_samples(model, 24), max_error=0.004)
    assert max(errors.values()) <= 0.0044
    assert set(precisions(report).values()) != {"fp32"}


def test_a_metric_replaces_the_error(tmp_path, steady_times):
    labels = reference(MODEL, SAMPLES)[0].argmax(-1)

    def accuracy(model):
        return np.mean([model.run(x)["fc3"].argmax(-1) for x in SAMPLES] == labels)

    report = auto(tmp_path, metric=accuracy, max_drop=0.08)
    with tvmprec.load(report.library) as loaded:
        assert accuracy(loaded) >= 0.92
    assert layer_of(report, "fc2").precision != "int8"
    assert "in int8" in report.summary and "against 1 in fp32" in report.summary


def test_it_says_when_only_fp32_will_do(tmp_path):
    report = auto(tmp_path, max_error=1e-5)
    assert report.summary.startswith("Only fp32 will do")
    assert set(precisions(report).values()) == {"fp32"}
    assert unseen_error(report) <= TOLERANCE["fp32"]


def test_it_says_when_there_is_nothing_to_choose(tmp_path):
    net = Net(x=(16, 32))
    report = auto(tmp_path, net.model(net.op("Softmax", "x")), max_error=0.1)
    assert "nothing to choose" in report.summary


def test_overrides_stand(tmp_path):
    report = auto(tmp_path, max_error=0.04, overrides={"fc0": "fp32", "fc3": "fp16"})
    assert [precisions(report)[name] for name in ("fc0", "fc3")] == ["fp32", "fp16"]
    assert unseen_error(report) <= 0.04
    with pytest.raises(tvmprec.Error, match="overrides alone break the bound"):
        auto(tmp_path, max_error=0.04, overrides={"fc2": "int8"})


@pytest.mark.parametrize("target", ["x86-sse2", "arm-neon"])
def test_another_target_gets_only_what_is_faster_there(tmp_path, target):
    report = auto(tmp_path, max_error=0.04, target=target)
    assert report.target == target
    assert precisions(report)["fc2"] == "fp32" and "bf16" not in precisions(report).values()
    assert max(tvmprec.compare(MODEL, report.library, UNSEEN).outputs.values()) <= 0.04


def test_held_out_samples_are_not_calibrated_on(tmp_path):
    samples = [{"x": x["x"] * (100 if at == 1 else 1)} for at, x in enumerate(SAMPLES[:6])]
    report = auto(tmp_path, calibration=samples, max_error=0.04)
    assert report.plan.tensors["x"].range[1] < 6
    assert precisions(report)["fc0"] != "int8"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs one bound"),
        ({"metric": len}, "needs one bound"),
        ({"max_error": 0.1, "metric": len, "max_drop": 0.1}, "needs one bound"),
        ({"max_error": float("nan")}, "from 0 upwards"),
        ({"max_error": 0.1, "calibration": None}, "needs samples"),
        ({"max_error": 0.1, "calibration": SAMPLES[:1]}, "at least two"),
        ({"metric": lambda _: np.zeros(2), "max_drop": 0.1}, "must return a number"),
        ({"metric": lambda _: np.nan, "max_drop": 0.1}, "nan in fp32"),
    ],
)
def test_a_bad_bound_is_refused(tmp_path, options, message):
    with pytest.raises(tvmprec.Error, match=message):
        auto(tmp_path, **options)


def test_a_bound_without_auto_is_refused(tmp_path):
    with pytest.raises(tvmprec.Error, match="need precision='auto'"):
        tvmprec.compile(MODEL, tmp_path / "m.so", precision="bf16", max_error=0.1)
