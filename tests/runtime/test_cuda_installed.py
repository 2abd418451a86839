"""Compiling where TVM finds a driver and the CUDA 13 runtime, and so loads its own CUDA support."""

import os
import sys

import onnx
from elftools.elf.elffile import ELFFile

import tvmprec
from tests.support import fake_gpu
from tests.support.c_programs import call, needs
from tests.support.graphs import model

SCRIPT = """
import os, tvm, tvmprec
assert tvm.get_global_func("ffi.Module.create.cuda", allow_missing=True), "the stubs did not load"
tvmprec.compile("m.onnx", "there.so", target="cuda-sm80", cache=False)
assert "TVM_COMPILE_FORCE_FALLBACK" not in os.environ
"""


def install_stubs(folder):
    """Every call that TVM knows is there, and fails with "no device"."""
    with fake_gpu.packaged("apache-tvm", "libtvm_runtime_cuda.so").open("rb") as file:
        names = [x.name for x in ELFFile(file).get_section_by_name(".dynsym").iter_symbols()]
    calls = [f"int {name}() {{ return 100; }}" for name in names if name.startswith("cu")]
    (folder / "stub.c").write_text("\n".join(calls))
    for name in ("libcuda.so.1", "libcudart.so.13"):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver"]
        call("gcc", *flags, "stub.c", "-o", name, cwd=folder)


@needs("gcc")
def test_an_installed_cuda_does_not_change_the_library(tmp_path, monkeypatch):
    fake_gpu.needs_nvrtc()
    install_stubs(tmp_path)
    onnx.save(model("g (float[8] x) => (float[8] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    here = tvmprec.compile(tmp_path / "m.onnx", tmp_path / "here.so", target="cuda-sm80").library
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    call(sys.executable, "-c", SCRIPT, cwd=tmp_path)
    assert (tmp_path / "there.so").read_bytes() == here.read_bytes()
