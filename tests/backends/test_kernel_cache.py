"""A library is the same, byte for byte, whatever state the cache is in."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tvmprec
from tests.support import fake_gpu, graphs
from tests.support.graphs import weights
from tvmprec.backends import cpu, nvrtc
from tvmprec.backends.kernel_cache import KernelCache
from tvmprec.cli import main
from tvmprec.export import zig
from tvmprec.schedules import builder
from tvmprec.schedules.cuda.builder import GpuBuilder
from tvmprec.schedules.kernel import Kernel, Stage

# Templates of one stage and of several, one with scratch, and a generic kernel.
NET = graphs.model(
    """g (float[1,64,24,24] x) => (float[] y) {
        [wide] a = Conv<pads=[1,1,1,1]>(x, w)
        [thin] b = Conv(a, v)
        c = Sin(b)
        y = Softmax(c)
    }""",
    w=weights(64, 64, 3, 3),
    v=weights(8, 64, 1, 1),
)
SMALL = graphs.model("g (float[4,8] x) => (float[] y) { y = MatMul(x, w) }", w=weights(8, 8))


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """An empty cache. Gives a function that lists it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/tvmprec/kernels/*"))


@pytest.fixture
def work(monkeypatch):
    """The names of the slow steps that have run."""
    done = []

    def note(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, **k: done.append(name) or real(*x, **k))

    note(cpu, "write_object")
    note(zig, "zig_cc")  # of the runtime; linking has the function under its own name
    note(nvrtc, "_compiled")
    note(builder.Builder, "finish")
    note(GpuBuilder, "finish")
    return done


def built(model=SMALL, **options):
    return tvmprec.compile(model, "model.so", **options).library.read_bytes()


@pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512-bf16", "arm-dotprod", "cuda-sm80"])
def test_hits_give_the_same_library_with_no_code_generation(work, entries, target):
    if target.startswith("cuda"):
        fake_gpu.needs_nvrtc()
    options = {"target": target, "precision": "bf16" if "bf16" in target else "fp32"}
    uncached = built(NET, cache=False, **options)
    assert entries() == []
    assert built(NET, **options) == uncached
    work.clear()
    assert built(NET, **options) == uncached
    # The stage that measures the peak is written anyway, but is not compiled.
    assert work == ["finish"]


def test_targets_do_not_share_kernels():
    targets = ("x86-avx512", "x86-avx512-vnni", "x86-avx2", "x86-sse2")
    assert [built(target=x) for x in targets] == [built(target=x, cache=False) for x in targets]


def test_a_changed_override_builds_only_the_kernels_that_it_changes(work):
    samples = graphs.random_samples(NET, 1)
    plan = tvmprec.compile(NET, "model.so", precision="int8", calibration=samples).plan
    options = {"plan": plan, "overrides": {"thin": "bf16"}}
    work.clear()
    changed, some = built(NET, **options), work.count("write_object")
    work.clear()
    assert built(NET, cache=False, **options) == changed
    assert 0 < some < work.count("write_object")


def test_zeros_of_either_sign_keep_their_own_kernels():
    for zero in (0.0, -0.0):
        model = graphs.model("g (float[8] x) => (float[8] y) { y = Mul(x, zero) }", zero=zero)
        built(model)
        ((result,),) = graphs.results("model.so", [{"x": np.ones(8, "float32")}])
        assert np.all(np.signbit(result) == np.signbit(zero))


def test_processes_that_compile_at_once_fill_it_for_a_third(work):
    onnx.save(NET, "net.onnx")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tvmprec", "compile", "net.onnx", "-o", f"{seed}.so"],
            env=environment | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert Path("1.so").read_bytes() == Path("2.so").read_bytes() == built(NET)
    assert "write_object" not in work


def test_damaged_entries_are_rebuilt(entries):
    sound, contents = built(), [path.read_bytes() for path in entries()]
    for path, content in zip(entries(), contents, strict=True):
        middle = len(content) // 2
        path.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
    assert built() == sound
    assert [path.read_bytes() for path in entries()] == contents


def test_losing_the_folder_in_the_middle_does_no_harm(monkeypatch):
    sound, engine = built(), cpu.CpuBackend.engine
    monkeypatch.setattr(cpu.CpuBackend, "engine", lambda *x: shutil.rmtree("cache") or engine(*x))
    assert built() == sound


def test_an_unwritable_folder_only_costs_time():
    Path("cache").write_text("Not even root can make a folder in here.")
    assert built() == built(cache=False)


def test_zig_gets_a_missing_folder_made_and_does_without_a_bad_one(tmp_path, monkeypatch):
    tried = []

    def run(command, env, **_):
        tried.append(Path(env["ZIG_GLOBAL_CACHE_DIR"]))
        return subprocess.CompletedProcess(command, int(len(tried) == 1))

    monkeypatch.delenv("ZIG_GLOBAL_CACHE_DIR")
    monkeypatch.setattr(subprocess, "run", run)
    zig.zig_cc([], tmp_path / "scratch")
    assert tried == [tmp_path / "cache/zig", tmp_path / "scratch/cache"]
    assert tried[0].is_dir()


@pytest.mark.parametrize(
    "line",
    [
        "compile net.onnx -o other.so --precision int8 --calibration data.npz",
        "calibrate net.onnx --calibration data.npz -o seen.npz",
        "compare net.onnx model.so --inputs data.npz",
        "adapt net.onnx -o new.onnx --data data.npz --steps 1 --precision bf16",
    ],
    ids=lambda line: line.split()[0],
)
def test_the_flag_turns_it_off(entries, line):
    onnx.save(SMALL, "net.onnx")
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(8, 8)).astype("float32"))
    built(cache=False)
    assert main([*line.split(), "--no-cache"]) == 0
    assert entries() == []


def test_the_option_is_true_or_false():
    with pytest.raises(tvmprec.Error, match="True or False"):
        built(cache="folder")


def test_a_kernel_that_would_not_come_back_whole_is_not_stored(entries):
    @dataclasses.dataclass(frozen=True)
    class Richer(Stage):
        more: int

    cache = KernelCache(object(), "target", lambda symbol, _: symbol.encode())
    for key, stage, count in [(1, Richer(None, 1, 0, 5), 0), (2, Stage(None, 1, 0), 1)]:
        (kept,) = cache.kernel(key, lambda stage=stage: Kernel("label", (stage,))).stages
        assert cache.code(kept).data == cache.code(kept).symbol.encode()
        assert len(entries()) == count
