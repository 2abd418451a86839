"""A C program that was written against the release's header."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tvmprec
from tests.release.common import SMALL_SHAPES, STORED, images, relative_error

PROGRAM = Path(__file__).with_name("program.c")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With today's library and header."""
    made = tmp_path_factory.mktemp("c")
    tvmprec.compile(STORED / "small.onnx", made / "small.so", shapes=SMALL_SHAPES)
    return made


def test_the_program_makes_every_call_of_the_header():
    declared, called = (
        set(re.findall(r"\btvmprec_\w+(?=\()", path.read_text()))
        for path in (STORED / "small.h", PROGRAM)
    )
    assert declared == called and len(called) == 16


@pytest.mark.parametrize("header", ["stored", "today's"])
def test_the_program_runs_on_todays_library(folder, header):
    """With the stored header, it stands for a binary that was built before the upgrade."""
    target = f"{platform.machine()}-linux-gnu.2.17"
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target]
    flags = ["-std=c99", "-Wall", "-Werror", "-fno-sanitize=undefined"]
    include = f"-I{STORED if header == 'stored' else folder}"
    subprocess.run(
        [*compiler, *flags, include, PROGRAM, folder / "small.so", "-o", "a"], check=True
    )
    x = images()[:2]
    process = subprocess.run(
        ["./a"], input=x.tobytes(), env={"LD_LIBRARY_PATH": folder}, capture_output=True, timeout=60
    )
    assert process.returncode == 0, process.stderr.decode()
    (want,) = ReferenceEvaluator("small.onnx").run(None, {"x": x})
    assert relative_error(np.frombuffer(process.stdout, "float32").reshape(2, 4), want) < 1e-5
