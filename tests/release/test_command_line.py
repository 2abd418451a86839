"""Each command, as a user of the release types it. test_listings.py covers the other flags."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvmprec
from tests.release.common import skip_unless_host_runs_target, stored_json
from tvmprec.cli import main  # The entry point of the `tvmprec` script.

EXPECTED = stored_json("expected.json")["small"]
SHAPE = "--shape x=1x3x8x8"
IMAGES = "--resize 10 --crop 8x8 --scale 2 --mean 1,2,3 --std 4 --channel-order bgr"
TRAINING = (
    "--data data.npz --batch 4 --lr 0.05 --momentum 0.8 --precision int8 --override /y=fp32 "
    f"{SHAPE} --target x86-avx2 --seed 3 --checkpoint small.checkpoint.npz --checkpoint-every 1"
)


@pytest.fixture
def command(capsys):
    """Gives what was printed: the result, or else the refusal."""

    def run(line, status=0):
        returned, printed = main(shlex.split(line)), capsys.readouterr()
        assert returned == status, printed.err
        return printed.err if status else printed.out

    return run


def test_calibrate_and_compile(command, photo):
    options = f"{SHAPE} --override /y=bf16 {IMAGES}"
    command(f"calibrate small.onnx --calibration photos -o a.npz {options}")
    command("calibrate small.onnx --calibration a.npz --calibration a.npz -o seen.npz")
    seen, pixels = tvmprec.Statistics.load("seen.npz"), (photo[1:9, 2:10, ::-1] / 2 - (1, 2, 3)) / 4
    assert (seen.samples, seen.tensors["x"].high) == (2, pixels.max())

    printed = command(
        f"compile small.onnx -o a.so --precision int8 --calibration seen.npz {SHAPE} "
        "--override op:Gemm=bf16 --target x86-avx2 --save-plan plan.json --prefix net "
        "--ranges percentile --percentile 100 --activations int8 --weights per-tensor --full "
        "--no-bias-correction --no-equalization --no-row-scales"
    )
    plan = json.loads(Path("plan.json").read_text())
    assert "a.so" in printed and "net_run(" in Path("a.h").read_text()
    assert [layer["precision"] for layer in plan["layers"].values()] == ["int8", "bf16"]
    assert plan["weights"] == "per-tensor" and "means" not in plan["tensors"]["x"]
    assert plan["tensors"]["x"]["range"] == pytest.approx([-pixels.max(), pixels.max()], rel=0.02)

    command(
        f"compile small.onnx --output b.so --plan plan.json {SHAPE} --shape x=2x3x8x8 "
        "--target x86-avx2 --tensor active --tensor y --logs logs --threads 1"
    )
    described = json.loads(command("inspect b.so --json"))
    assert (described["target"], described["precision"]) == ("x86-avx2", "int8")
    assert [x["name"] for x in described["other_variants"][0]["outputs"]] == ["active", "y"]


def test_run_and_bench(command, photo):
    skip_unless_host_runs_target()
    command("run small.so --inputs data.npz -o result.npz --threads 1")
    with np.load("result.npz") as result:
        np.testing.assert_allclose(result["y"], EXPECTED["y"], atol=1e-5)
    printed = command(f"bench small.so --inputs photos {IMAGES} --threads 1 --seconds 0 --profile")
    assert "/stem" in printed and "Median" in printed


def test_inspect(command):
    assert "x86-avx2" in command("inspect small.so")
    assert "active" in command(f"inspect small.onnx --tensors {SHAPE}")


def test_adapt(command):
    assert "step 2" in command(f"adapt small.onnx -o adapted.onnx --steps 2 {TRAINING}")
    assert "QuantizeLinear" in tvmprec.inspect("adapted.onnx")["operators"]
    line = f"adapt small.onnx -o other.onnx --steps 2 {TRAINING} --freeze-statistics"
    assert "differs in 'freeze_statistics'" in command(line, status=1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compare mixed.onnx small.so --inputs data.npz --report r.html", "another model"),
        ("compile small.onnx -o a.so --report report.txt", "report.txt"),
        ("compile small.onnx -o a.so --precision bf16 --max-error 0.1", "auto"),
        ("tune small.onnx --logs logs --minutes 1 --threads 1 --plan tuned.plan.json", "another"),
    ],
)
def test_slow_work_is_reached_and_refused_with_status_1(command, line, cause):
    assert cause in command(line, status=1)


def test_a_wrong_command_line_has_status_2():
    with pytest.raises(SystemExit) as exit_:
        main(["compile", "small.onnx"])
    assert exit_.value.code == 2


def test_the_module_runs_as_a_program():
    root = Path(tvmprec.__file__).parents[1]
    process = subprocess.run(
        [sys.executable, "-m", "tvmprec", "--version"], cwd=root, capture_output=True, text=True
    )
    assert process.returncode == 0 and process.stdout.strip(), process.stderr
