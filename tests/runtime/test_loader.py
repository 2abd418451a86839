"""`tvmprec.load`: conversions, threads, processes and damaged files."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tvmprec
from tests.support.graphs import model, weights
from tvmprec.runtime import loader

W = weights(256, 256)
X = np.random.default_rng(0).normal(size=(64, 256)).astype("float32")
SAMPLE = {"x": X, "n": np.array([1, 2], "int32")}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    text = """g (float[64,256] x, int32[2] n) => (float[64,256] y, int32[2] m) {
        y = MatMul(x, w)
        m = Neg(n)
    }"""
    return tvmprec.compile(model(text, w=W), tmp_path_factory.mktemp("loader") / "m.so").library


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    text = "g (float[64,256] x, int32[2] n) => (float[64,256] z) { z = Neg(x) }"
    return tvmprec.compile(model(text), tmp_path_factory.mktemp("other") / "m.so").library


@pytest.fixture
def loaded(library):
    with tvmprec.load(library, threads=2) as opened:
        yield opened


def is_right(loaded, x=X):
    return np.allclose(loaded.run(SAMPLE | {"x": x})["y"], np.asarray(x) @ W, atol=1e-4)


def test_outputs_are_new_arrays_in_the_graphs_order(loaded):
    first = loaded.run(dict(reversed(SAMPLE.items())))
    loaded.run({"x": -X, "n": [5, 6]})
    loaded.close()
    assert [(name, a.dtype) for name, a in first.items()] == [("y", "float32"), ("m", "int32")]
    assert np.allclose(first["y"], X @ W, atol=1e-4)
    assert first["m"].tolist() == [-1, -2]


def test_any_layout_and_width_of_floats_is_taken(loaded):
    misaligned = np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(X.shape)
    layouts = [np.asfortranarray(X), X[::-1], np.broadcast_to(X[0], X.shape), misaligned]
    for x in [*layouts, X.astype(">f4"), X.astype("float64"), X.astype("float16"), X.tolist()]:
        assert is_right(loaded, x)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "inputs are 'x', 'n'"),
        (SAMPLE | {"extra": X}, "'extra'"),
        (SAMPLE | {"x": X.T}, "'x'.*256x64.*64x256"),
        (SAMPLE | {"x": X[None]}, "'x'.*1x64x256"),
        (SAMPLE | {"x": X.astype("uint8")}, "'x'.*uint8.*float32"),
        (SAMPLE | {"x": X.astype("complex64")}, "'x'.*complex64"),
        (SAMPLE | {"x": None}, "'x'"),
        (SAMPLE | {"n": [1, [2]]}, "'n'"),
        (SAMPLE | {"n": [1.5, 2]}, "'n'.*int32"),
        (SAMPLE | {"n": [2**31, 0]}, "'n'.*int32"),
        ([X], "input name"),
    ],
)
def test_wrong_inputs_are_refused_and_leave_the_model_usable(loaded, inputs, message):
    with pytest.raises(tvmprec.Error, match=message):
        loaded.run(inputs)
    assert is_right(loaded)


@pytest.mark.parametrize("threads", [-1, 1.5, "2", 2**32])
def test_a_wrong_thread_count_is_refused(library, threads):
    with pytest.raises(tvmprec.Error, match="threads"):
        tvmprec.load(library, threads=threads)


def test_threads_share_a_model(loaded):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda at: is_right(loaded, X + at / 50), range(100)))


@pytest.mark.parametrize("name", ["run", "run_into"])
def test_other_threads_run_meanwhile(loaded, name):
    """With forced switches off, the watcher can only run when the library's call lets it."""
    call, seen, inside, done = loaded._calls[name], threading.Event(), [], threading.Event()

    def marked(*arguments):
        inside.append(True)
        try:
            return call(*arguments)
        finally:
            inside.clear()

    def watch():
        while not done.wait(1e-4):
            if inside:
                seen.set()

    loaded._takes_arrays = name == "run_into"  # Else only the first run would call `run`.
    loaded._calls[name], interval = marked, sys.getswitchinterval()
    sys.setswitchinterval(1000)
    (watcher := threading.Thread(target=watch)).start()
    try:
        assert any(loaded.run(SAMPLE) and seen.is_set() for _ in range(10_000))
    finally:
        done.set()
        watcher.join()
        sys.setswitchinterval(interval)


def test_closing_or_dropping_frees_the_threads_and_the_file(library, tmp_path):
    path = shutil.copy(library, tmp_path / "copy.so")
    closed, dropped = tvmprec.load(path, threads=2), tvmprec.load(path, threads=2)
    closed.close()
    closed.close()
    with pytest.raises(tvmprec.Error, match="closed"):
        closed.run(SAMPLE)
    assert is_right(dropped)
    del dropped
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_run_a_model_that_was_busy_when_it_forked(loaded):
    want = loaded.run(SAMPLE)["y"]
    with loaded._lock:  # As a thread in `run` holds it.
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                is_same = np.array_equal(loaded.run(SAMPLE)["y"], want)
                loaded.close()
                os._exit(0 if is_same else 1)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert is_right(loaded)


def test_a_bare_file_name_is_found_in_the_working_folder(library, monkeypatch):
    monkeypatch.chdir(library.parent)
    assert is_right(tvmprec.load(library.name))


@pytest.mark.parametrize("name", ["$ORIGIN/m.so", "a/${LIB}.so", "$PLATFORM/$LIB"])
def test_a_path_may_hold_what_dlopen_expands(library, other, name, tmp_path):
    (path := tmp_path / name).parent.mkdir()
    first = tvmprec.load(shutil.copy(library, path))
    path.unlink()
    second = tvmprec.load(shutil.copy(other, path))
    assert is_right(first)
    assert np.array_equal(second.run(SAMPLE)["z"], -X)


def test_a_file_keeps_one_spelling(library, loaded, monkeypatch):
    """glibc would search all the earlier ones at each load."""
    names, dlopen = set(), ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: names.add(name) or dlopen(name))
    for _ in range(5):
        tvmprec.load(library).close()
    assert len(names - {None}) == 1


def test_a_link_that_is_switched_while_it_loads_and_back(library, other, tmp_path, monkeypatch):
    path, dlopen, original = tmp_path / "now.so", ctypes.CDLL, shutil.copy(library, tmp_path)

    def switch(to):
        path.unlink(missing_ok=True)
        path.symlink_to(to)

    switch(original)
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda name: switch(other) or dlopen(name))
        switched = tvmprec.load(path)
    switch(original)
    assert "z" in switched.run(SAMPLE)
    assert is_right(tvmprec.load(path))


@pytest.mark.parametrize(
    ("folder", "flags", "message"),
    [
        ("models", os.ST_NOEXEC, r"m\.so.*mounted noexec"),
        ("tvmprec-scratch", os.ST_NOEXEC, "temporary folder.*noexec.*TMPDIR"),
        ("models", 0, "ulimit -v"),
    ],
)
def test_a_failure_to_map_names_its_cause(library, folder, flags, message, tmp_path, monkeypatch):
    def dlopen(name):
        raise OSError(f"{name}: failed to map segment from shared object")

    (tmp_path / folder).mkdir()
    path = shutil.copy(library, tmp_path / folder)
    with monkeypatch.context() as patch, pytest.raises(tvmprec.Error, match=message) as refusal:
        patch.setattr(ctypes, "CDLL", dlopen)
        patch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=flags))
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        tvmprec.load(path)
    assert "this machine" not in str(refusal.value)


def test_a_library_that_is_replaced_while_it_loads(library, other, tmp_path, monkeypatch):
    path, read = shutil.copy(library, tmp_path / "copy.so"), loader._target_and_prefix

    def read_then_replace(path):
        info = read(path)
        Path(shutil.copy(other, tmp_path)).replace(path)
        return info

    monkeypatch.setattr(loader, "_target_and_prefix", read_then_replace)
    assert np.array_equal(tvmprec.load(path).run(SAMPLE)["z"], -X)


@pytest.mark.parametrize("kept", [0, 3, 30, 5000, -1])
def test_a_truncated_library_is_refused(library, kept, tmp_path):
    (tmp_path / "cut.so").write_bytes(library.read_bytes()[:kept])
    with pytest.raises(tvmprec.Error, match=r"cut\.so.*compile"):
        tvmprec.load(tmp_path / "cut.so")


def test_other_files_are_refused(library, tmp_path):
    foreign = np._core._multiarray_umath.__file__
    for path in (foreign, library.with_suffix(".h"), tmp_path, tmp_path / "absent.so"):
        with pytest.raises(tvmprec.Error, match=Path(path).name):
            tvmprec.load(path)
    with pytest.raises(tvmprec.Error, match="path"):
        tvmprec.load(None)


def test_a_library_for_another_machine_is_refused(library, tmp_path):
    data = bytearray(library.read_bytes())
    data[18] = 243  # ELF's number for RISC-V.
    (tmp_path / "other.so").write_bytes(data)
    with pytest.raises(tvmprec.Error, match=r"other\.so.*this machine") as refusal:
        tvmprec.load(tmp_path / "other.so")
    assert "No such file" not in str(refusal.value)


def test_running_needs_only_numpy(library, tmp_path):
    np.savez(tmp_path / "in.npz", **SAMPLE)
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["tvm", "tvm_ffi", "onnx", "PIL", "rich", "ml_dtypes"]))
from tvmprec.cli import main
library, folder = {str(library)!r}, {str(tmp_path)!r}
assert not main(["run", library, "--inputs", folder + "/in.npz", "-o", folder + "/out.npz"])
assert not main(["bench", library, "--seconds", "0"])
assert not main(["inspect", library])
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
