"""What the user is told when the machine, not the model, is at fault, and how briefly."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import tvmprec
from tests.support.graphs import model
from tvmprec.cli import commands, main
from tvmprec.export.zig import zig_cc

# The fault strikes in the first slow import, as it does NumPy's.
START = """
import resource, signal, sys

class Fault:
    def find_spec(self, name, *_):
        if name == "numpy":
            try:
                exec(sys.argv[1])
            finally:
                raise ImportError("failed to map segment")

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Fault())
from tvmprec.cli import main
sys.exit(main(["--help"]))
"""


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("signal.raise_signal(signal.SIGINT)", 130, "interrupted"),
        ("resource.setrlimit(resource.RLIMIT_AS, (2**28, 2**28))", 1, "256 MB. Raise `ulimit -v`"),
    ],
)
def test_a_fault_during_the_imports_is_one_line(fault, status, words):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", START, fault]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert words in done.stderr


@pytest.fixture
def told(monkeypatch, capsys):
    def run(command):
        monkeypatch.setattr(commands, "inspect_command", lambda _: command())
        main(["inspect", "any"])
        return capsys.readouterr().err

    return run


def test_a_full_temporary_folder_is_named(told, monkeypatch, tmp_path):
    def write():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert "TMPDIR" not in told(write)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert f"{tempfile.gettempdir()!r} is full" in told(write)
    with pytest.raises(tvmprec.Error, match="TMPDIR"):
        relu = model("g (float[4] x) => (float[4] y) { y = Relu(x) }")
        tvmprec.compile(relu, tmp_path / "m.so", cache=False)


def test_having_no_temporary_folder_is_named(told, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    assert "TMPDIR" in told(tempfile.mkdtemp)


@pytest.mark.parametrize(
    ("status", "said", "cause"),
    [
        (1, "warning: a\n" * 99 + "error: unable to open: AccessDenied\n", r"AccessDenied\)\.$"),
        (1, "error: NoSpaceLeft", "TMPDIR"),
        (-signal.SIGBUS, "", "TMPDIR"),
        (-signal.SIGKILL, "", "Killed"),
    ],
    ids=["denied", "full", "full and mapped", "killed"],
)
def test_a_failed_link_names_its_own_cause(status, said, cause, monkeypatch, tmp_path):
    done = subprocess.CompletedProcess([], status, "", said)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: done)
    with pytest.raises(tvmprec.Error, match=cause):
        zig_cc([], tmp_path)


def test_a_repeated_warning_is_shown_once(told):
    def warn():
        warnings.simplefilter("always")
        for text in "abab":
            warnings.warn(text, stacklevel=1)

    assert told(warn) == "tvmprec: a\ntvmprec: b\n"


@pytest.mark.parametrize("text", ["x" * 9999, "x " * 9999, "x\n" * 99, "\x1b[2J"], ids=len)
def test_a_refusal_is_short_whatever_it_quotes(text, capsys):
    message = str(tvmprec.Error(f"The node {text} is wrong. Do this."))
    assert message.startswith("The node")
    assert message.endswith("is wrong. Do this.")
    with pytest.raises(SystemExit):
        main(["inspect", "any", text])
    for each in (message, capsys.readouterr().err.strip()):
        assert each.isprintable()
        assert len(each) < 1100
