"""`adapt` and calibration on real MPI ranks."""

import contextlib
import sys

import numpy as np
import onnx
import pytest

import tvmprec
from tests.support.graphs import model, relative_error, weights
from tests.support.training import arrays_of, forward, launch, shifted_samples, small_cnn, trained
from tvmprec.support.ranks import together

# One job does all the training, so that TVM is imported once.
_JOB = """
import json, sys
import tvmprec
from tvmprec.cli import main
from tvmprec.support.ranks import team, together

def work():
    for line in sys.argv[1:]:
        assert main(line.split()) == 0
    options = dict(steps=5, lr=0.05, momentum=0.9, precision="fp16", overrides={"fc3": "fp32"})
    return tvmprec.adapt("lenet.onnx", "lenet8.onnx", data="digits.npz", **options), team().size

result, size = together(work)
assert result.workers == size == 8 and len(result.losses) == 5
"""
_TRAINING = "--steps 10 --lr 0.02 --momentum 0.5"


def lenet5():
    return model(
        """net (float[1,1,28,28] x) => (float[1,10] y) {
            [conv1] a = Conv<pads=[2,2,2,2]>(x, w1, b1)
            b = Tanh(a)
            c = AveragePool<kernel_shape=[2,2], strides=[2,2]>(b)
            [conv2] d = Conv(c, w2, b2)
            e = Tanh(d)
            f = AveragePool<kernel_shape=[2,2], strides=[2,2]>(e)
            g = Flatten(f)
            [fc1] h = Gemm<transB=1>(g, w3, b3)
            i = Tanh(h)
            [fc2] j = Gemm<transB=1>(i, w4, b4)
            k = Tanh(j)
            [fc3] y = Gemm<transB=1>(k, w5, b5)
        }""",
        w1=weights(6, 1, 5, 5), b1=weights(6), w2=weights(16, 6, 5, 5), b2=weights(16),
        w3=weights(400, 120).T, b3=weights(120), w4=weights(120, 84).T, b4=weights(84),
        w5=weights(84, 10).T, b5=weights(10),
    )  # fmt: skip


def digits():
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=(16, 1, 28, 28)).astype("float32"), "label": np.arange(16) % 10}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    onnx.save(small_cnn(), folder / "cnn.onnx")
    onnx.save(lenet5(), folder / "lenet.onnx")
    for name, data in {
        "16": shifted_samples(),
        "13": shifted_samples(13),
        "digits": digits(),
    }.items():
        np.savez(folder / name, **data)
    np.savez(folder / "2", **shifted_samples(2))
    return folder


@pytest.fixture(scope="module")
def eight(folder):
    done = launch(
        folder, "-c", _JOB,
        "adapt cnn.onnx -o estimated8.onnx --data 16.npz",
        f"adapt cnn.onnx -o trained8.onnx --data 16.npz {_TRAINING}",
        f"adapt cnn.onnx -o uneven8.onnx --data 13.npz {_TRAINING}",
        ranks=8,
    )  # fmt: skip
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("on 8 workers") == 3
    return folder


def assert_equal_to_5_decimals(got, want):
    assert list(got) == list(want)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=0, atol=1e-5, err_msg=name)


def test_batch_norm_over_8_workers_equals_one(eight):
    net, data = small_cnn(), shifted_samples()
    tvmprec.adapt(net, eight / "estimated1.onnx", data=data)
    got, want = arrays_of(eight / "estimated8.onnx"), arrays_of(net)
    assert_equal_to_5_decimals(got, arrays_of(eight / "estimated1.onnx"))
    values, _ = forward(net, want, data["x"])
    for suffix, x in (("1", values["a"]), ("2", values["d"])):
        want |= {f"mean{suffix}": x.mean((0, 2, 3)), f"var{suffix}": x.var((0, 2, 3))}
    assert_equal_to_5_decimals(got, want)


def test_10_steps_on_8_workers_equal_one(eight):
    net, data = small_cnn(), shifted_samples()
    result = tvmprec.adapt(net, eight / "trained1.onnx", data=data, steps=10, lr=0.02, momentum=0.5)
    got, (want, losses) = arrays_of(eight / "trained8.onnx"), trained(net, data, 10, 0.02, 0.5)
    assert_equal_to_5_decimals(got, arrays_of(eight / "trained1.onnx"))
    assert_equal_to_5_decimals(got, want)
    np.testing.assert_allclose(result.losses, losses, rtol=1e-5)


def test_workers_may_get_unequal_shares(eight):
    want, _ = trained(small_cnn(), shifted_samples(13), 10, 0.02, 0.5)
    assert_equal_to_5_decimals(arrays_of(eight / "uneven8.onnx"), want)


def test_lenet5_trains_in_fp16_on_8_workers(eight):
    net, got = lenet5(), arrays_of(eight / "lenet8.onnx")
    low = dict.fromkeys(("conv1", "conv2", "fc1", "fc2"), "float16")
    want, losses = trained(net, digits(), 5, 0.05, 0.9, low)
    assert losses[-1] < losses[0] - 0.3
    for name, before in arrays_of(net).items():
        assert relative_error(got[name] - before, want[name] - before) < 3e-3, name
        assert (got[name] != got[name].astype("float16")).any()  # The master weights are fp32.


def test_calibration_on_8_ranks_gives_the_plan_of_one(folder):
    options = "--precision int8 --calibration 13.npz -o cnn.so --save-plan plan8.json"
    done = launch(folder, "-m", "tvmprec", "compile", "cnn.onnx", *options.split(), ranks=8)
    assert (done.returncode, done.stderr, done.stdout.count("Wrote")) == (0, "", 1)
    report = tvmprec.compile(
        folder / "cnn.onnx", folder / "one.so", precision="int8", calibration=folder / "13.npz"
    )
    assert (folder / "plan8.json").read_text() == report.plan.to_json()
    assert report.plan.tensors["c"].means


def test_fewer_samples_than_workers_are_refused_once(folder):
    done = launch(
        folder, *["-m", "tvmprec", "adapt", "cnn.onnx", "-o", "no.onnx", "--data", "2.npz"], ranks=3
    )
    assert done.returncode == 1
    assert done.stderr.startswith("tvmprec: There are fewer samples (2) than workers (3).")
    assert done.stderr.count("\n") == 1
    assert not (folder / "no.onnx").exists()


def test_workers_with_different_commands_are_refused(folder):
    job = """if True:
        import os, sys
        from tvmprec.cli import main
        sys.exit(main(["compile", "cnn.onnx", "-o", f"own{os.environ['PMI_RANK']}.so"]))
    """
    done = launch(folder, "-c", job, ranks=2)
    assert done.returncode == 1
    assert done.stderr.startswith("tvmprec: Workers 0 and 1 were given different commands")
    assert not list(folder.glob("own*"))


def test_one_failed_worker_ends_the_job(folder):
    job = """if True:
        import numpy
        from tvmprec.support.ranks import Workers, team, together

        def step(_, count):
            team().sum(numpy.zeros(count))

        together(lambda: Workers(str, "").each(step, [1, 1, 2**50]))
    """
    done = launch(folder, "-c", job, ranks=3)
    assert done.returncode != 0
    assert "tvmprec: Worker 2 of 3 failed. MemoryError" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4", True),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=4", False),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=4 OMPI_COMM_WORLD_SIZE=1", False),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4", False),
    ],
)
def test_a_slurm_step_is_one_job_only_with_mpi(variables, joins, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    with pytest.raises(tvmprec.Error, match="need MPI") if joins else contextlib.nullcontext():
        together(lambda: None)


def test_a_single_process_needs_no_mpi_and_the_compiler_no_training(folder):
    job = """if True:
        import sys, tvmprec.cli, tvmprec.api.compile, tvmprec.support.ranks
        assert tvmprec.support.ranks.together(lambda: tvmprec.support.ranks.team().size) == 1
        assert not {"mpi4py", "tvmprec.adaptation"} & set(sys.modules)
    """
    assert launch(folder, "-c", job).returncode == 0
