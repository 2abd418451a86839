"""Each refusal names its cause and the way out, and leaves existing files as they were."""

import errno
import shutil
import signal

import numpy as np
import onnx
import pytest

import tvmprec
from tests.support.graphs import check, model, results, weights
from tvmprec.passes.channels_last import _Converter

DENSE = "g (float[1,8] pixels) => (float[1,4] y) { y = MatMul(pixels, w) }"
DYNAMIC = "g (float[N,8] a, float[N,8] b) => (float[N,8] y) { y = Add(a, b) }"
SAMPLE = {"pixels": np.ones((1, 8), "float32")}


def dense(seed=0):
    return model(DENSE, w=weights(8, 4, seed=seed))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    """Holds an earlier output, which the test must leave as it is."""
    (folder := tmp_path / "out").mkdir()
    (folder / "model.so").write_text("the old library")
    (folder / "model.h").write_text("the old header")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


@pytest.fixture
def refuses(folder):
    def attempt(message, source, **options):
        with pytest.raises(tvmprec.Error, match=message):
            tvmprec.compile(source, folder / "model.so", **options)

    return attempt


def test_missing_file(refuses, tmp_path):
    refuses(r"absent\.onnx.*No such file.*Check the path", tmp_path / "absent.onnx")
    refuses("directory", tmp_path)
    refuses("path or an onnx.ModelProto", dense().SerializeToString())


def test_file_truncated_anywhere(refuses, tmp_path):
    whole = dense().SerializeToString()
    for kept in range(len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:kept])
        refuses(r"cut\.onnx.*truncated.*again", tmp_path / "cut.onnx")


@pytest.mark.parametrize("data", [b"PK\x03\x04 weights", b"<html>404</html>", bytes(range(256))])
def test_file_that_is_not_onnx(refuses, data, tmp_path):
    (tmp_path / "net.onnx").write_bytes(data)
    refuses(r"net\.onnx.*not.*ONNX", tmp_path / "net.onnx")


def test_external_weights_are_read_and_missed(refuses, tmp_path):
    path = tmp_path / "net.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="w.data", size_threshold=0)
    (got,) = results(tvmprec.compile(path, tmp_path / "net.so").library, [SAMPLE])
    assert np.allclose(got, weights(8, 4).sum(0), atol=1e-6)
    refuses("'w'.*external", onnx.load(path, load_external_data=False))
    (tmp_path / "w.data").write_bytes(b"short")
    refuses("external weights", path)
    (tmp_path / "w.data").unlink()
    refuses(r"external weights.*w\.data", path)


def test_all_unsupported_operators_are_listed_at_once(refuses):
    text = """g (float[N,2] x, bool p) => (float d, int64[2,?] z) {
        a = my.Thing(x)
        z = my.Other(a)
        d = If(p) <
            then_branch = t () => (float u) { u = Det(x) },
            else_branch = e () => (float v) { v = my.Last() }>
    }"""
    listed = r"my\.Thing \(node 'a'\).*my\.Other \(node 'z'\).*Det.*my\.Last.*Export"
    refuses(listed, model(text), shapes={"x": (2, 2)})


def test_dynamic_axis(refuses, tmp_path):
    refuses(r"'a'.*Nx8.*shapes=.*--shape a=1x8.*'b'", model(DYNAMIC))
    sample = {"a": np.ones((3, 8), "float32"), "b": np.ones((3, 8), "float32")}
    check(model(DYNAMIC), tmp_path, samples=[sample], shapes={"a": (3, 8)})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c": (1, 8)}, "'c'.*'a', 'b'"),
        ({"a": (1, 9)}, "'a' as Nx8.*1x9"),
        ({"a": (8,)}, "'a' as Nx8"),
        ({"a": (-1, 8)}, "'a'.*-1x8"),
        ({"a": "1x8"}, "'a'.*whole numbers"),
        ({"a": (2, 8), "b": (3, 8)}, r"'y' \(Add\).*input shapes"),
        ((1, 8), "input: shape"),
    ],
)
def test_wrong_shapes(refuses, shapes, message):
    refuses(message, model(DYNAMIC), shapes=shapes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2] x) => (float[2] y) { y = Add(x, lost) }", "'y'.*'lost'"),
        ("(float[2] x) => (float[2] y) { z = Relu(x) }", "'y'"),
        ("(float[2] x) => (float[2] y) { y = Add(x, z) z = Relu(y) }", "cycle"),
        ("(float[2] x) => (float[2] y) { y = Relu(x) y = Neg(x) }", "'y' again"),
        ("(float[2] x) => (int64[2] y) { y = Relu(x) }", "'y'.*declared"),
        ("(float[2] x) => (float[2] y) { y = Add(x) }", r"'y' \(Add\)"),
        ("(float[2] x, int64[2] n) => (float[2] y) { y = Add(x, n) }", r"'y' \(Add\)"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "'x'.*string.*float32"),
        ("(seq(float[2]) x) => (float[2] y) { y = Relu(x) }", "'x'.*sequence"),
    ],
)
def test_ill_formed_graph(refuses, text, message):
    refuses(message, model(f"g {text}"))


@pytest.mark.parametrize("name", [b"FIRST", b"INNER", b"LAST", b"NODE"])
def test_a_name_that_is_not_utf8(refuses, name, tmp_path):
    source = model("g (float[2] FIRST) => (float[2] LAST) { INNER = Exp(FIRST) LAST = Neg(INNER) }")
    source.graph.node[0].name = "NODE"
    path = tmp_path / "latin.onnx"
    path.write_bytes(source.SerializeToString().replace(name, b"\xe9" * len(name)))
    refuses("xe9.* is not UTF-8", path)


def test_two_inputs_of_one_name(refuses):
    refuses(
        "two inputs named 'x'", model("g (float[2] x, float[2] x) => (float[2] y) {y = Neg(x)}")
    )


@pytest.mark.parametrize("opset", [6, 99])
def test_opset_out_of_range(refuses, opset):
    (source := dense()).opset_import[0].version = opset
    refuses(f"opset {opset}.*from 7", source)


def test_int8_without_data(refuses):
    refuses(r"int8 needs calibration.*--calibration", dense(), precision="int8")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_data_of_the_wrong_name_or_shape(refuses, precision):
    wrong_name, wrong_shape = {"image": SAMPLE["pixels"]}, {"pixels": np.ones((1, 9))}
    refuses("'image'.*'pixels'", dense(), precision=precision, calibration=[wrong_name])
    refuses("'pixels'.*1x9.*1x8", dense(), precision=precision, calibration=[wrong_shape])


def test_an_output_that_cannot_be_written(folder, tmp_path):
    onnx.save(dense(), source := tmp_path / "net")
    for output in (folder, folder / "model.so" / "x.so", folder / "model.h", source, ""):
        with pytest.raises(tvmprec.Error, match=r"output|Cannot write"):
            tvmprec.compile(source, output)


def test_interrupted_while_calibrating(folder):
    def stream():
        yield SAMPLE
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tvmprec.compile(dense(), folder / "model.so", precision="int8", calibration=stream())


def test_interrupted_inside_a_tvm_pass(folder, monkeypatch):
    monkeypatch.setattr(_Converter, "run", lambda _: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tvmprec.compile(dense(), folder / "model.so")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("cause", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), tvmprec.Error)],
)
def test_stopped_while_writing(folder, monkeypatch, cause, raised):
    copy = shutil.copy

    def copy_a_part(source, target):
        if folder not in target.parents:
            return copy(source, target)
        target.write_text("a part")
        raise cause

    monkeypatch.setattr(shutil, "copy", copy_a_part)
    with pytest.raises(raised):
        tvmprec.compile(dense(), folder / "model.so")


def test_recompiling_over_a_loaded_library(tmp_path):
    path, loaded = tmp_path / "new folder" / "model.so", []
    for seed in range(2):
        source = dense(seed)
        tvmprec.compile(source, path)
        assert source == dense(seed)
        loaded.append(tvmprec.load(path))
    for seed, each in enumerate(loaded):
        assert np.allclose(each.run(SAMPLE)["y"], weights(8, 4, seed=seed).sum(0), atol=1e-6)
