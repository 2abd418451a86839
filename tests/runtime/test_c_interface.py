"""A compiled library as a C program sees it."""

import functools
import platform
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from elftools.elf.elffile import ELFFile
from onnx import TensorProto, helper

import tvmprec
from tests.support.c_programs import (
    SOURCES,
    build,
    call,
    compile_network,
    make_model,
    needs,
    network,
    sample,
)

EXAMPLE = Path(__file__).parents[2] / "examples/c/run.c"
ARM_ROOT = Path("/usr/aarch64-linux-gnu")
PRECISIONS = ["fp32", "bf16", "int8"]


def one_node(op, x="x", y="y"):
    ports = [[(name, TensorProto.FLOAT, [4])] for name in (x, y)]
    return make_model([helper.make_node(op, [x], [y])], *ports)


def python_outputs(library):
    with tvmprec.load(library) as model:
        return [array.tobytes() for array in model.run(sample()).values()]


def run_example(program, folder, emulator=()):
    inputs, outputs = sample(), [folder / "scores", folder / "features"]
    for name, array in inputs.items():
        array.tofile(folder / name)
    call(*emulator, program, *(folder / name for name in inputs), *outputs)
    return [path.read_bytes() for path in outputs]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return functools.cache(lambda kind: compile_network(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def example(library):
    return functools.cache(lambda precision: build(EXAMPLE, library(precision)))


@pytest.fixture(scope="module")
def caller(library):
    flags = ["-std=gnu11", "-pthread", "-rdynamic"]
    return functools.cache(lambda kind: build(SOURCES / "caller.c", library(kind), flags=flags))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_example_gets_the_same_bits_as_python(library, example, precision, tmp_path):
    with tvmprec.load(library(precision)) as model:
        assert precision in {layer.precision for layer in model.layers}
    assert run_example(example(precision), tmp_path) == python_outputs(library(precision))


def test_example_names_the_files_that_it_needs(example):
    assert b"<image> <ids> <scores> <features>" in call(example("fp32"), status=1).stderr


@pytest.mark.parametrize("excess", [-1, 1])
def test_example_refuses_a_file_of_the_wrong_size(example, excess, tmp_path):
    (tmp_path / "image").write_bytes(bytes(sample()["image"].nbytes + excess))
    result = call(example("fp32"), "image", "ids", "scores", "features", status=1, cwd=tmp_path)
    assert result.stderr.startswith(b"image: its size")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_inputs_may_be_misaligned(library, caller, precision):
    data = b"".join(array.tobytes() for array in sample().values())
    result = call(caller(precision), "misaligned", input=data)
    assert result.stdout == b"".join(python_outputs(library(precision)))


MISTAKES = {
    "type": "'image'.* type 11.* type 1",
    "second-type": "'ids'.* type 1.* type 7",
    "shape": "'image'.* 1x8x12x13.* 1x8x12x12",
    "rank": r"'image'.* 1x8x12\b.* 1x8x12x12",
    "negative-rank": "'image'.* 1x8x12x12",
    "input-count": "2 inputs.* 1 and 2",
    "output-count": "2 outputs.* 2 and 1",
    "null-data": "'image' has no data",
    "null-shape": "'image'.* 1x8x12x12",
    "null-model": "NULL",
    "null-inputs": "NULL",
    "null-outputs": "NULL",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_call_fails_with_a_message_and_leaves_the_handle_usable(caller, mistake):
    status, message = call(caller("fp32"), mistake).stdout.decode().split(" ", 1)
    assert int(status) != 0
    assert re.search(MISTAKES[mistake], message)


def test_last_error_is_per_thread(caller):
    at_start, on_other, on_main = call(caller("fp32"), "threads").stdout.decode().splitlines()
    assert at_start == ""
    assert "NULL" in on_other
    assert "-1 threads" in on_main


@pytest.mark.parametrize("precision", PRECISIONS)
def test_running_does_not_allocate(caller, precision):
    in_create, in_runs = map(int, call(caller(precision), "allocations").stdout.split())
    assert in_create > 0  # The counter does see the library's calls.
    assert in_runs == 0


def test_runs_of_changing_sizes_do_not_allocate(tmp_path):
    source = network()
    for axis in (2, 3):
        source.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"side{axis}"
    shapes = {"image": (1, 8, tvmprec.Dim(3, 20), tvmprec.Dim(5, 9))}
    tvmprec.compile(source, tmp_path / "model.so", shapes=shapes)
    program = build(SOURCES / "caller.c", tmp_path / "model.so", flags=["-std=c11", "-pthread"])
    assert call(program, "allocations").stdout.split()[1] == b"0"


def test_two_prefixes_link_into_one_program(tmp_path):
    libraries = [
        tvmprec.compile(one_node(op), tmp_path / f"{prefix}.so", prefix=prefix).library
        for prefix, op in [("first", "Abs"), ("second", "Neg")]
    ]
    result = call(build(SOURCES / "two_models.c", *libraries))
    assert result.stdout.splitlines() == [b"2 1 1 2", b"-2 -1 -1 -2"]


@pytest.mark.parametrize("flags", [["-std=c99"], ["-std=c++11", "-x", "c++"]], ids=["C99", "C++11"])
def test_header_compiles_whatever_the_tensors_are_called(flags, tmp_path):
    names = ["\"in\" */ 'put' /* %s ??/", "größe\n出力 \\n tvmprec_x\\"]
    library = tvmprec.compile(one_node("Relu", *names), tmp_path / "model.so").library
    result = call(build(SOURCES / "names.c", library, flags=flags))
    assert result.stdout.decode().split("\0") == names


@pytest.mark.parametrize("precision", PRECISIONS)
def test_library_exports_only_what_its_header_declares(library, precision):
    header = library(precision).with_suffix(".h").read_text()
    with library(precision).open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert "tvmprec_run" in exported
    assert exported == set(re.findall(r"\b(tvmprec_\w+)\(", header))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_library_needs_only_the_c_library(library, precision):
    with library(precision).open("rb") as file:
        tags = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        needed = {tag.needed.partition(".")[0] for tag in tags}
    assert {"libc"} <= needed <= {"libc", "libm", "libpthread", "libdl"}


def test_library_of_one_layer_is_small(tmp_path):
    model = make_model(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        [("x", TensorProto.FLOAT, [4, 16])],
        [("y", TensorProto.FLOAT, [4, 16])],
        [("w", np.ones((16, 16), np.float32))],
    )
    assert tvmprec.compile(model, tmp_path / "model.so").library.stat().st_size < 100_000


@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs the host's x86-64 libc")
def test_create_names_the_features_that_the_cpu_lacks(tmp_path):
    library = tvmprec.compile(one_node("Relu"), tmp_path / "model.so", target="x86-avx512-bf16")
    program = build(EXAMPLE, library.library)
    result = call("qemu-x86_64", "-cpu", "Haswell", program, "x", "y", status=1)
    message = result.stderr.decode().splitlines()[-1]  # After the emulator's own warnings.
    assert "lacks" in message
    assert "avx512_bf16" in message
    assert "avx2" not in message


@needs("qemu-aarch64")
@pytest.mark.skipif(
    not (ARM_ROOT / "lib/libc.so.6").exists(), reason="libc6-arm64-cross is not installed"
)
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-5), ("bf16", 0.01), ("int8", 0.04)])
def test_arm_library_matches_onnx_runtime(precision, bound, tmp_path):
    program = build(EXAMPLE, compile_network(tmp_path, precision, "arm-neon"), machine="aarch64")
    # The A53 has nothing beyond the baseline that this target promises to stay within.
    outputs = run_example(program, tmp_path, ["qemu-aarch64", "-cpu", "cortex-a53", "-L", ARM_ROOT])
    references = onnxruntime.InferenceSession(network().SerializeToString()).run(None, sample())
    for output, reference in zip(outputs, references, strict=True):
        error = np.frombuffer(output, np.float32) - reference.ravel()
        assert np.linalg.norm(error) < bound * np.linalg.norm(reference)
