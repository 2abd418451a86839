"""The commands, as a user types them."""

import contextlib
import io
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support.graphs import model, reference, relative_error, weights
from tvmprec.cli import main

NET = """g (float[N,3,8,8] pixels) => (float[N,5] file) {
    [stem] c = Conv<pads=[1,1,1,1]>(pixels, w)
    r = Relu(c)
    p = GlobalAveragePool(r)
    f = Flatten(p)
    [head] file = MatMul(f, v)
}"""
PHOTOS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), "uint8")
PIXELS = ((PHOTOS / 255 - [0.4, 0.5, 0.6]) / 0.25).transpose(0, 3, 1, 2).astype("float32")
SHAPE = "--shape pixels=1x3x8x8"
PROGRAM = [sys.executable, "-m", "tvmprec"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "TERM": "xterm"}


def tvmprec(line):
    """Gives the exit status, the standard output and the standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
    return status, out.getvalue(), err.getvalue()


def printed(line):
    status, out, err = tvmprec(line)
    assert (status, err) == (0, "")
    return out


@pytest.fixture(scope="module", autouse=True)
def compiled(tmp_path_factory):
    """Works in a folder with a model, its data and its library. Gives what `compile` printed."""
    with contextlib.chdir(tmp_path_factory.mktemp("cli")):
        onnx.save(model(NET, w=weights(16, 3, 3, 3), v=weights(16, 5)), "net.onnx")
        np.savez("data.npz", pixels=PIXELS, label=np.arange(4))
        Path("photos").mkdir()
        for at, photo in enumerate(PHOTOS):
            Image.fromarray(photo).save(f"photos/{at}.png")
        yield printed(f"compile net.onnx -o net.so {SHAPE}")


def error_of(library, data="data.npz", rows=4):
    printed(f"run {library} --inputs {data} -o result.npz")
    with np.load("result.npz") as result:
        want = reference("net.onnx", [{"pixels": PIXELS[:rows]}])[0][0]
        return relative_error(result["file"], want)


def test_compile_ends_with_a_summary(compiled):
    assert all(word in compiled for word in ("Conv", "fp32", "net.so", "KB", "net.h"))
    assert Path("net.h").exists()


def test_run_on_arrays_and_photos():
    assert error_of("net.so") < 1e-6
    assert error_of("net.so", "photos --mean 0.4,0.5,0.6 --std 0.25 --threads 1") < 1e-6
    assert error_of("net.so", "photos/0.png --mean '[0.4, 0.5, 0.6]' --std .25", rows=1) < 1e-6


def test_a_warning_is_one_plain_line():
    status, _, err = tvmprec("run net.so --inputs photos -o result.npz")
    assert (status, err.count("\n")) == (0, 1)
    assert err.startswith("tvmprec: Reading the images")


def test_bench_profile():
    out = printed("bench net.so --profile --threads 1 --seconds 0 --inputs data.npz")
    assert all(word in out for word in ("stem", "head", "Median"))


def test_inspect_a_library():
    assert all(word in printed("inspect net.so") for word in ("1x3x8x8", "stem", "Conv+Relu"))
    described = json.loads(printed("inspect net.so --json"))
    assert described["outputs"] == [{"name": "file", "dtype": "float32", "shape": [1, 5]}]


def test_inspect_a_model():
    assert all(word in printed("inspect net.onnx") for word in ("Nx3x8x8", "Conv", "--shape"))
    assert "2x16x8x8" in printed("inspect net.onnx --tensors --shape pixels=2,3,8,8")
    assert json.loads(printed("inspect net.onnx --json"))["operators"]["Relu"] == 1
    onnx.save(model("g (float[2,2] x) => (float y) { y = Det(x) }"), "det.onnx")
    assert "Unsupported: 'Det'" in printed("inspect det.onnx")


def test_calibrate_then_compile_to_int8():
    photos = "--calibration photos --mean 0.4,0.5,0.6 --std 0.25"
    assert "4 samples" in printed(f"calibrate net.onnx {SHAPE} {photos} -o seen.npz")
    both = "--calibration seen.npz --calibration data.npz"
    assert "8 samples" in printed(f"calibrate net.onnx {SHAPE} {both} -o seen.npz")
    options = "--precision INT8 --calibration seen.npz --override head=fp32 --save-plan plan.json"
    assert "int8" in printed(f"compile net.onnx -o int8/net.so {SHAPE} {options}")
    assert 1e-5 < error_of("int8/net.so") < 3e-2
    assert "stem" in json.loads(Path("plan.json").read_text())["layers"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("compile net.onnx", "--output"),
        ("compile absent.onnx -o x.so", "absent.onnx"),
        ("compile net.onnx -o x.so", SHAPE),
        ("compile net.onnx -o x.so --shape 1x3x8x8", "pixels=1x3x224x224"),
        ("compile net.onnx -o x.so" + " --shape a=1" * 2 + " --shape b=1" * 3, "equally many"),
        (f"compile net.onnx -o x.so {SHAPE} --precision int3", "int8"),
        (f"compile net.onnx -o x.so {SHAPE} --precision int8", "--calibration"),
        (f"compile net.onnx -o x.so {SHAPE} --calibration ''", "empty"),
        (f"compile net.onnx -o x.so {SHAPE} --target z80", "native"),
        (f"compile net.onnx -o x.so {SHAPE} --override stem", "op:Conv=int8"),
        (f"compile net.onnx -o x.so {SHAPE} --tensor nothing", "nothing"),
        (f"compile net.onnx -o x.so {SHAPE} --save-plan x.h", "x.h"),
        ("run net.onnx --inputs data.npz -o x.npz", "tvmprec compile"),
        ("run net.so --inputs absent -o x.npz", "absent"),
        ("run net.so --inputs net.onnx -o x.npz", "net.onnx"),
        ("run net.so --inputs data.npz -o data.npz", "also an input"),
        ("run net.so --inputs data.npz --mean 0.5 -o x.npz", "images"),
        ("run net.so --inputs photos --resize big -o x.npz", "256"),
        (f"run net.so --inputs {'x' * 300} -o x.npz", "too long"),
        ("bench net.so --threads -1", "threads"),
        ("inspect data.npz", "data.npz"),
        ("inspect photos", "photos"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_refusal_is_one_line(line, cause):
    status, out, err = tvmprec(line)
    assert status in (1, 2)
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert not list(Path().glob("x.*"))


def on_terminal(line, stop_at=None, stop=None):
    """Gives the exit status, and what the terminal showed."""
    ours, theirs = pty.openpty()
    command, shown = [*PROGRAM, *shlex.split(line)], b""
    # A background job ignores SIGINT, and its children would too.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=ENVIRONMENT) as process:
        signal.signal(signal.SIGINT, before)
        os.close(theirs)
        with contextlib.suppress(OSError):  # How a terminal ends.
            while chunk := os.read(ours, 4096):
                shown += chunk
                if stop_at and stop_at in shown:
                    process.send_signal(stop)
                    stop_at = None
    os.close(ours)
    return process.returncode, shown.decode()


def test_progress_shows_on_a_terminal():
    status, shown = on_terminal(f"compile net.onnx -o shown.so {SHAPE}")
    assert status == 0
    assert shown.index("Reading the model") < shown.index("linking") < shown.index("Wrote")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_an_interrupt_keeps_the_output_and_restores_the_cursor(stop):
    before = Path("net.so").read_bytes()
    line = f"compile net.onnx -o net.so {SHAPE} --precision int8 --calibration data.npz"
    status, shown = on_terminal(line, b"Rewriting", stop)
    assert status == 128 + stop
    assert "Traceback" not in shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l")
    assert Path("net.so").read_bytes() == before


def test_a_closed_pipe_is_not_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*PROGRAM, "inspect", "net.so"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=ENVIRONMENT)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
