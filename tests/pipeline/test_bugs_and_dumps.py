"""What helps to find a compiler bug: an error that owns up to it, and the IR after each pass."""

import pytest

import tvmprec
from tests.support import graphs
from tvmprec.cli import main
from tvmprec.pipeline.phases import PASSES, Phase, Settings

MODEL = graphs.model(
    "g (float[1,4,6,6] x) => (float[] y) { c = Conv(x, w) y = Relu(c) }",
    w=graphs.weights(8, 4, 3, 3),
)


@pytest.mark.internal_error
@pytest.mark.parametrize(
    ("broken", "doing"),
    [
        ("tvmprec.frontend.ops.linear.sliding", r"converting node 'c' \(Conv\)"),
        ("tvmprec.passes.fold_affine.is_weight", "running the pass FoldAffine"),
        ("tvmprec.lowering.templates._window", "making the kernel of node 'c'"),
    ],
)
def test_a_bug_is_not_blamed_on_the_model(tmp_path, monkeypatch, broken, doing):
    bug = ValueError("a slip")

    def fail(*_):
        raise bug

    monkeypatch.setattr(broken, fail)
    with pytest.raises(tvmprec.Error, match=f"{doing}.*a slip.*a bug in tvmprec") as caught:
        tvmprec.compile(MODEL, tmp_path / "model.so")
    assert caught.value.__cause__ is bug
    assert "Export" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_the_dump_has_each_pass_of_the_library_once(tmp_path):
    """Calibration runs passes too, on a library that is thrown away."""
    graphs.check(MODEL, tmp_path, "int8", dump_ir=tmp_path / "new" / "ir")
    files = sorted((tmp_path / "new" / "ir").iterdir())
    names = ["Import", *(make(Settings()).name for at, make in PASSES if at is not Phase.OBSERVE)]
    assert [path.stem.partition("-")[2] for path in files] == names
    texts = dict(zip(names, (path.read_text() for path in files), strict=True))
    assert "quantize" not in texts["Import"] and "quantized_weight" in texts["LowerPrecision"]
    assert "'y': 'y', 'c'" in texts["AssignLayers"]


def test_operators_that_hold_a_function_are_dumped_with_it(tmp_path):
    text = """g (float[1,9,8] x, int64[1,9,2] i) => (float[] y) {
        t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) p = Softmax(s) a = MatMul(p, x)
        y = GatherElements<axis=2>(a, i) }"""
    tvmprec.compile(graphs.model(text), tmp_path / "model.so", dump_ir=tmp_path)
    last = max(tmp_path.glob("*.txt")).read_text()
    assert all(
        part in last for part in ("fused_attention", "def weighting", "softmax", "def loops")
    )


def test_a_dump_folder_that_is_a_file_is_refused(tmp_path, capsys):
    (model := tmp_path / "m.onnx").write_bytes(MODEL.SerializeToString())
    assert main(["compile", str(model), "-o", str(tmp_path / "m.so"), "--dump-ir", str(model)]) == 1
    assert "is not a writable folder" in capsys.readouterr().err
    assert model.read_bytes() == MODEL.SerializeToString()
