"""What a user gets from pip, away from the checkout."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).parents[2]
LEFTOVERS = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
test (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }
"""
RUN = "print(tvmprec.load('model.so').run({'x': [[1.0, 10.0]]})['y'].tolist())"


def python(*arguments, cwd, path=None):
    environment = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def files(folder):
    return {
        Path(parent, name).relative_to(folder)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if Path(parent).name != "__pycache__"
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging")
    # From a copy, since a build writes into its source and trusts what an earlier one left there.
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=LEFTOVERS)
    # With neither --sdist nor --wheel, the wheel is built from the sdist.
    python("-m", "build", "--no-isolation", "--outdir", "dist", source, cwd=folder)
    shutil.rmtree(source)
    (wheel,) = folder.glob("dist/*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel, cwd=folder)
    return folder / "site"


@pytest.fixture(scope="module")
def workplace(site, tmp_path_factory):
    """A folder with a library that the installed copy compiled."""
    folder = tmp_path_factory.mktemp("workplace")
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
    python("-c", "import tvmprec; tvmprec.compile('model.onnx', 'model.so')", cwd=folder, path=site)
    return folder


def test_wheel_holds_the_whole_package_and_nothing_else(site):
    assert Path("schedules/cpu/__init__.py") in files(site / "tvmprec")
    assert files(site / "tvmprec") == files(ROOT / "tvmprec")
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "tvmprec",
    }


def test_installed_copy_compiles_and_runs(site, workplace):
    script = f"""
import sys, tvmprec
tvmprec.compile
{RUN}
for name, module in sys.modules.items():
    if name.partition('.')[0] == 'tvmprec':
        print(module.__file__)
"""
    result, *imported = python("-c", script, cwd=workplace, path=site)
    assert result == "[[31.0, 42.0]]"
    assert str(site / "tvmprec/schedules/__init__.py") in imported
    assert all(Path(file).is_relative_to(site) for file in imported)


def test_installed_command_runs(site, workplace):
    lines = python(site / "bin/tvmprec", "inspect", "model.so", cwd=workplace, path=site)
    assert "MatMul" in "".join(lines)


def test_loading_imports_neither_tvm_nor_onnx(site, workplace):
    script = f"import sys, tvmprec; {RUN}; print(*sys.modules)"
    result, modules = python("-c", script, cwd=workplace, path=site)
    assert result == "[[31.0, 42.0]]"
    assert not {"tvm", "tvm_ffi", "onnx"} & set(modules.split())


@pytest.fixture(scope="module")
def device(site, workplace, tmp_path_factory):
    """Runs Python with nothing but NumPy beside what `pip install --no-deps` gave."""
    packages = tmp_path_factory.mktemp("device")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{packages}"}

    def run(*arguments, stderr=subprocess.PIPE):
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(
            command,
            cwd=workplace,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    return run


def test_a_device_with_only_numpy_loads_benches_and_inspects(device):
    assert device("-c", f"import tvmprec; {RUN}").stdout == "[[31.0, 42.0]]\n"
    assert (
        "Median" in device("-m", "tvmprec", "bench", "model.so", "--seconds=0", "--profile").stdout
    )
    assert "MatMul" in device("-m", "tvmprec", "inspect", "model.so").stdout


def test_a_device_with_only_numpy_runs_on_a_terminal(device, workplace):
    np.savez(workplace / "x.npz", x=np.float32([[1, 10]]))
    screen, terminal = pty.openpty()
    with os.fdopen(screen), os.fdopen(terminal):
        result = device(
            "-m", "tvmprec", "run", "model.so", "--inputs=x.npz", "-o", "y.npz", stderr=terminal
        )
    assert result.returncode == 0
    assert np.load(workplace / "y.npz")["y"].tolist() == [[31, 42]]


def test_a_device_with_only_numpy_says_what_compiling_lacks(device):
    result = device("-m", "tvmprec", "compile", "model.onnx", "-o", "other.so")
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert "Install tvmprec with its dependencies" in message
