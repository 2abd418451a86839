"""Runs a library on an emulated CPU, through the C example."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvmprec
from tvmprec.schedules.targets import find_target

EXAMPLE = Path(__file__).parents[2] / "examples/c/run.c"


def emulator(machine, cpu):
    if not shutil.which(f"qemu-{machine}"):
        pytest.skip(f"qemu-{machine} is not installed")
    root = Path("/" if machine == platform.machine() else f"/usr/{machine}-linux-gnu")
    if not (root / "lib").exists():
        pytest.skip(f"there is no C library for {machine}")
    return [f"qemu-{machine}", "-cpu", cpu, "-L", root]


def start(library, cpu, sample):
    """Gives the finished process. Tensors are files beside the library."""
    folder, info = library.parent, tvmprec.inspect(library)
    machine = find_target(info["target"]).machine
    command = [*emulator(machine, cpu), folder / "run"]
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.2.17"]
    subprocess.run([*compiler, "-O2", "-I.", EXAMPLE, library, "-o", "run"], cwd=folder, check=True)
    for at, tensor in enumerate(info["inputs"]):
        shape = np.shape(sample[tensor["name"]])
        np.asarray(sample[tensor["name"]], tensor["dtype"]).tofile(folder / f"input{at}")
        command += ["--shape", "x".join(map(str, shape))] * ("ranges" in tensor) + [f"input{at}"]
    command += [f"output{at}" for at in range(len(info["outputs"]))]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)


def results(library, cpu, sample, shapes=None):
    """As `graphs.results` gives them for one sample. Outputs that vary need their `shapes`."""
    process = start(library, cpu, sample)
    assert process.returncode == 0, process.stderr
    outputs = tvmprec.inspect(library)["outputs"]
    shapes = shapes or [(1, *tensor["shape"]) for tensor in outputs]
    return [
        np.fromfile(library.parent / f"output{at}", tensor["dtype"]).reshape(shapes[at])
        for at, tensor in enumerate(outputs)
    ]
