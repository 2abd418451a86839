"""What needs no compiler is answered before TVM and ONNX, which take seconds to import."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tvmprec
from tests.support.graphs import model

COMPILE, TUNE = "compile net.onnx -o x.so", "tune net.onnx --logs logs --minutes 1"
ADAPT = "adapt net.onnx -o x.onnx --data data.npz"
ANSWERED = [
    "--help",
    "--version",
    "compile --help",
    "inspect net.so",
    "bench net.so --seconds 0 --profile",
    "run net.so --inputs data.npz -o y.npz",
]
REFUSED = {
    "compile absent.onnx -o x.so": "absent.onnx",
    "compile . -o x.so": "directory",
    "compile net.onnx -o x.h": "NAME.so",
    f"{COMPILE} --fast": "--fast",
    f"{COMPILE} --target z80": "z80",
    f"{COMPILE} --precision int3": "int3",
    f"{COMPILE} --precision auto": "--max-error",
    f"{COMPILE} --max-error 0.1": "auto",
    f"{COMPILE} --override stem=int3": "int3",
    f"{COMPILE} --calibration absent.npz": "absent.npz",
    f"{COMPILE} --calibration absent --mean 0.5": "absent",
    f"{COMPILE} --calibration ''": "empty",
    f"{COMPILE} --percentile 5": "percentile",
    f"{COMPILE} --plan absent.json": "absent.json",
    f"{COMPILE} --logs absent": "absent",
    f"{COMPILE} --report x.txt": "NAME.html",
    f"{COMPILE} --prefix 1a": "C name",
    f"{COMPILE} --threads -1": "threads",
    f"{TUNE} --target z80": "z80",
    f"{TUNE} --minutes 0": "minutes",
    f"{TUNE} --key k": "--tracker",
    "tune absent.onnx --logs logs --minutes 1": "absent.onnx",
    "calibrate absent.onnx --calibration data.npz -o x.npz": "absent.onnx",
    "calibrate net.onnx --calibration absent.npz -o x.npz": "absent.npz",
    "compare absent.onnx net.so --inputs data.npz": "absent.onnx",
    "compare net.onnx absent.so --inputs data.npz": "absent.so",
    "compare net.onnx net.so --inputs absent.npz": "absent.npz",
    f"{ADAPT} --target z80": "z80",
    f"{ADAPT} --steps 0": "steps",
    f"{ADAPT} --data absent.npz": "absent.npz",
    "adapt absent.onnx -o x.onnx --data data.npz": "absent.onnx",
    "inspect absent.onnx": "absent.onnx",
}
# One process runs them all. It stops each such import, so that only the culprit fails.
SCRIPT = """
import contextlib, io, json, sys
from tvmprec.cli import main

class Imported(BaseException):
    pass

class Watch:
    def find_spec(self, name, *_):
        if name in ("onnx", "tvm", "tvm_ffi"):
            raise Imported

sys.meta_path.insert(0, Watch())
outcomes = []
for words in json.loads(sys.argv[1]):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
        except Imported:
            status = "imported TVM or ONNX"
    outcomes.append([status, err.getvalue()])
assert not {"onnx", "tvm", "tvm_ffi"} & set(sys.modules)
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("start"), [*ANSWERED, *REFUSED]
    onnx.save(model("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }"), folder / "net.onnx")
    np.savez(folder / "data.npz", x=np.ones((1, 4), "float32"))
    tvmprec.compile(folder / "net.onnx", folder / "net.so")
    command = [sys.executable, "-c", SCRIPT, json.dumps(list(map(shlex.split, lines)))]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    printed = subprocess.check_output(command, cwd=folder, env=environment)
    return dict(zip(lines, json.loads(printed), strict=True))


@pytest.mark.parametrize("line", ANSWERED)
def test_it_is_answered_without_tvm(outcomes, line):
    assert outcomes[line] == [0, ""]


@pytest.mark.parametrize("line", REFUSED)
def test_it_is_refused_without_tvm(outcomes, line):
    status, message = outcomes[line]
    assert status in (1, 2)
    assert REFUSED[line] in message
