"""The error that a compile measures, and its warning."""

import shlex

import numpy as np
import onnx
import pytest

import tvmprec
from tests.support import graphs
from tests.support.architectures import Net, run, small_cnn
from tests.support.graphs import random_samples
from tvmprec.calibration import blame, check
from tvmprec.calibration.output_errors import OutputErrors
from tvmprec.cli import main
from tvmprec.schedules.targets import find_target, runs_on_host

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
AWKWARD = "-it's $x"


def cancelling(before=1, after=1, name=AWKWARD):
    """One product takes a large offset away again, and 16 bits keep little else of its operand."""
    net, y = Net(x=(16, 32)), "x"
    for _ in range(before - 1):
        y = net.gemm(y, 32)
    y, weights = net.op("Gemm", y, net.random(32, 32), np.full(32, 300.0)), net.random(32, 32)
    y = net.op("Gemm", y, weights - weights.mean(0), name=name)
    for at in range(after):
        y = net.gemm(y, 32, name=f"y{at}")
    return net.model(y)


def test_the_error_is_the_librarys_and_needs_no_other_build(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "on_host", None)
    report, errors = run(small_cnn(), tmp_path, "int8")
    assert report.errors == pytest.approx(errors, rel=1e-3)
    assert run(small_cnn(), tmp_path)[0].errors == {"fc": 0.0}
    assert tvmprec.compile(small_cnn(), tmp_path / "m.so", plan=report.plan).errors == {}


def test_a_plan_for_another_target_is_measured_here_on_an_endless_stream(tmp_path):
    model, samples = small_cnn(), random_samples(small_cnn())
    report, errors = run(model, tmp_path, "bf16", calibration=None)
    target = next(t for t in ("arm-neon", "x86-avx2") if not runs_on_host(find_target(t)))
    endless = (samples[at % 4] for at in range(1 << 60))
    other = tvmprec.compile(
        model, tmp_path / "m.so", plan=report.plan, calibration=endless, target=target
    )
    assert other.errors == pytest.approx(errors, rel=0.3)


def test_the_line_in_the_warning_can_be_pasted(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(cancelling(), "m.onnx")
    np.savez("x.npz", x=random_samples(cancelling())[0]["x"])
    line = shlex.split("compile m.onnx -o m.so --precision bf16 --calibration x.npz")
    with pytest.warns(UserWarning, match="'y0' has an error of 0.*comes from \"-it's") as told:
        tvmprec.compile("m.onnx", "m.so", precision="bf16", calibration="x.npz")
    assert main([*line, *shlex.split(str(told[0].message).splitlines()[-1])]) == 0
    printed = capsys.readouterr()
    (row,) = (x.split() for x in printed.out.splitlines() if x.startswith("y0 "))
    assert 0 < float(row[1]) < 0.1 and not printed.err


def test_a_large_model_is_searched_by_halves_and_auto_is_the_last_resort(tmp_path, monkeypatch):
    monkeypatch.setattr(blame, "_MOST_WORK", 0)
    monkeypatch.setattr(blame, "_FEWEST_RUNS", 8)
    monkeypatch.setattr(check, "_MARGIN", 0)
    with pytest.warns(UserWarning, match="from 'bad'. .*\n  --precision auto --max-error 0.05$"):
        run(cancelling(6, 5, "bad"), tmp_path, "bf16")


def test_a_deep_models_culprit_is_named_by_estimate_with_no_further_build(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_MOST_TO_SWITCH", 3)
    monkeypatch.setattr(check, "suspects", None)
    with pytest.warns(UserWarning, match="noisiest layers are 'bad', .*\n  --precision auto"):
        run(cancelling(2, 2, "bad"), tmp_path, "int8", overrides={"bad": "int8"})


def test_compare_says_which_shares_are_those_of_a_group(tmp_path, monkeypatch):
    monkeypatch.setattr(blame, "_MOST_WORK", 0)
    monkeypatch.setattr(blame, "_FEWEST_RUNS", 8)
    model = cancelling(6, 5, "bad")
    library = tvmprec.compile(model, tmp_path / "m.so", precision="bf16").library
    found = tvmprec.compare(model, library, random_samples(model, 1))
    groups = {x.name: x.group for x in found.layers}
    assert found.culprits == ["bad"] and groups["bad"] == 1 < max(groups.values())


def test_each_shape_and_outputs_of_run_time_length_are_measured(tmp_path):
    text = """g (float[N,8] x) => (float[N,8] y, int64[2,K] where) {
        h = MatMul(x, w) y = MatMul(h, w) big = Greater(x, one) where = NonZero(big) }"""
    model, rng = graphs.model(text, w=graphs.weights(8, 8), one=1.0), np.random.default_rng(0)
    samples = [{"x": rng.normal(size=(rows, 8)).astype("float32")} for rows in (4, 4, 6)]
    shapes = [{"x": (4, 8)}, {"x": (6, 8)}]
    report = tvmprec.compile(
        model, tmp_path / "m.so", precision="int8", calibration=samples, shapes=shapes
    )
    with tvmprec.load(report.library) as loaded:
        got = np.vstack([loaded.run(x)["y"] for x in samples])
    want = np.vstack([graphs.reference(model, [x])[0][0] for x in samples])
    assert report.errors == pytest.approx({"y": graphs.relative_error(got, want), "where": 0}, 1e-3)


@pytest.mark.parametrize(
    ("got", "want", "fault"),
    [
        ([1.0, -np.inf], [1.05, -np.inf], None),
        ([1.0, np.nan], [1.0, 2.0], "NaN or infinities that fp32 does not"),
        ([1.0, 2.0, 3.0], [1.0, 2.0], "another length"),
        ([1000, 2001], [1000, 2000], "50% of its integers differ"),
        (np.uint8([200, 101]), np.uint8([201, 100]), None),
        ([True, False], [True, True], "an error of 0.71"),
        (np.zeros(0), np.zeros(0), None),
    ],
)
def test_what_counts_as_too_far(got, want, fault):
    errors = OutputErrors()
    errors.add({"y": np.array(got)}, {"y": np.array(want)})
    assert [fault in text for text in errors.faults(0.1)] == [True] * bool(fault)
