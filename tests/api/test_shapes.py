"""Several shapes in one library, and shapes that come from the data."""

import ctypes

import numpy as np
import pytest
from PIL import Image

import tvmprec
from tests.support.graphs import TOLERANCE, model, reference, relative_error, weights
from tvmprec.cli import main


def encoder():
    return model(
        """g (float[batch,length,64] x, float[batch,length,1] mask) => (float[batch,length,32] y) {
            h = MatMul(x, w)  r = Relu(h)  m = Mul(r, mask)  y = MatMul(m, v)
        }""",
        w=weights(64, 512),
        v=weights(512, 32),
    )


def cnn():
    return model(
        """g (float[n,3,h,w] x) => (float[n,64,h,w] y) {
            a = Conv<pads=[1,1,1,1]>(x, first)  b = Relu(a)  y = Conv<pads=[1,1,1,1]>(b, second)
        }""",
        first=weights(64, 3, 3, 3),
        second=weights(64, 64, 3, 3),
    )


def tokens(batch, length, seed=0):
    rng = np.random.default_rng([batch, length, seed])
    x = rng.normal(size=(batch, length, 64)).astype("float32")
    return {"x": x, "mask": rng.integers(1, 3, (batch, length, 1)).astype("float32")}


def assert_right(onnx_model, library, samples, precision="fp32"):
    with tvmprec.load(library, threads=2) as loaded:
        for sample in samples:
            (want,), (got,) = reference(onnx_model, [sample]), loaded.run(sample).values()
            assert relative_error(got, want[0]) <= 2 * TOLERANCE[precision]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    shapes = [{"x": (1, 8, 64)}, {"x": (1, 33, 64)}, {"x": (4, 8, 64)}]
    return tvmprec.compile(encoder(), tmp_path_factory.mktemp("three") / "m.so", shapes=shapes)


def test_run_picks_by_shape_and_lists_the_choices(three):
    assert_right(encoder(), three.library, [tokens(4, 8), tokens(1, 33), tokens(1, 8)] * 2)
    with pytest.raises(tvmprec.Error, match=r"'x' 1x9x64.*1x8x64.*1x33x64.*4x8x64"):
        tvmprec.load(three.library).run(tokens(1, 9))
    with pytest.raises(tvmprec.Error, match="pass one of"):
        tvmprec.load(three.library).run(tokens(1, 8) | {"mask": tokens(4, 8)["mask"]})


def test_c_describes_each_variant(three):
    class Tensor(ctypes.Structure):
        _fields_ = [("data", ctypes.c_void_p), ("shape", ctypes.POINTER(ctypes.c_int64))]
        _fields_ += [("rank", ctypes.c_int32), ("dtype", ctypes.c_int32)]

    library, tensor = ctypes.CDLL(three.library), Tensor()
    library.tvmprec_variant_output.restype = ctypes.c_char_p
    assert library.tvmprec_variant_count() == 3
    assert library.tvmprec_variant_output(1, 0, ctypes.byref(tensor)) == b"y"
    assert tensor.shape[: tensor.rank] == [1, 33, 32]
    assert library.tvmprec_variant_output(3, 0, None) is None
    assert "4x8x32" in three.header.read_text()


def test_weights_are_stored_once_whichever_algorithm_reads_them(tmp_path):
    shapes = [{"x": (1, 3, 2, 2)}, {"x": (2, 3, 24, 24)}]
    report = tvmprec.compile(cnn(), tmp_path / "m.so", shapes=shapes)
    info = tvmprec.inspect(report.library)
    assert "winograd" not in info["layers"][-1]["kernel"]
    assert "winograd" in info["other_variants"][0]["layers"][-1]["kernel"]
    assert info["weight_bytes"] < 1.1 * 4 * 64 * 67 * 9
    rng = np.random.default_rng(0)
    assert_right(cnn(), report.library, [{"x": rng.random(s["x"], "float32")} for s in shapes])


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_a_generator_gives_its_shapes_and_calibrates_them_all(tmp_path, precision):
    samples = [tokens(*shape, seed) for seed in range(3) for shape in ((1, 5), (2, 16))]
    report = tvmprec.compile(
        encoder(),
        tmp_path / "m.so",
        precision=precision,
        calibration=iter(samples),
        max_error=0.05 if precision == "auto" else None,
        report=tmp_path / "report.json",
    )
    assert [shapes["x"] for shapes in report.shapes] == [(1, 5, 64), (2, 16, 64)]
    assert_right(encoder(), report.library, samples, "int8")
    assert tvmprec.compare(encoder(), report.library, samples).outputs["y"] < 0.05


def test_ranges_cover_the_samples_of_every_shape(tmp_path):
    rng = np.random.default_rng(0)
    quiet, loud = (rng.random((1, 3, n, n), "float32") * gain for n, gain in ((4, 1), (6, 50)))
    samples = [{"x": quiet}, {"x": loud}]
    report = tvmprec.compile(cnn(), tmp_path / "m.so", precision="int8", calibration=samples)
    assert_right(cnn(), report.library, samples[1:], "int8")


def test_a_shape_without_samples_is_pointed_out(tmp_path):
    shapes = [{"x": (1, 5, 64)}, {"x": (3, 5, 64)}, {"x": (1, 9, 64)}]
    with pytest.warns(UserWarning, match="No calibration sample is like 'x' 1x9x64") as caught:
        tvmprec.calibrate(encoder(), [tokens(1, 5)], shapes=shapes)
    assert len(caught) == 1  # Another batch of the same samples has the same ranges.


def test_shapes_agree_on_merging_the_projections_of_attention(tmp_path):
    """Only the longer one is recognized as attention, and the values do not fit fp16."""
    net = model(
        """g (float[1,length,32] x) => (float[1,length,32] y) {
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            qh = Reshape(q, heads)  kh = Reshape(k, heads)  vh = Reshape(v, heads)
            qt = Transpose<perm=[0,2,1,3]>(qh)  kt = Transpose<perm=[0,2,3,1]>(kh)
            vt = Transpose<perm=[0,2,1,3]>(vh)
            s = MatMul(qt, kt)  p = Softmax(s)  o = MatMul(p, vt)
            ot = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(ot, rows)
        }""",
        wq=weights(32, 32) / 4,
        wk=weights(32, 32, seed=1),
        wv=weights(32, 32, seed=2) * 1e6,
        heads=[1, -1, 2, 16],
        rows=[1, -1, 32],
    )
    shapes, rng = [{"x": (1, 4, 32)}, {"x": (1, 16, 32)}], np.random.default_rng(0)
    report = tvmprec.compile(net, tmp_path / "m.so", precision="fp16", shapes=shapes)
    assert_right(
        net, report.library, [{"x": rng.random(x["x"], "float32")} for x in shapes], "fp16"
    )
    assert tvmprec.inspect(report.library)["weight_bytes"] < 32 * 32 * (2 + 2 + 4) + 1024


def test_a_node_may_do_nothing_at_the_first_shape(tmp_path):
    net = model(
        """g (float[1,length,64] x) => (float[1,kept,8] y) {
            h = MatMul(x, w)  s = Slice(h, start, stop, axis)  y = MatMul(s, v)
        }""",
        w=weights(64, 16),
        v=weights(16, 8),
        start=[0],
        stop=[6],
        axis=[1],
    )
    samples, static = (
        [{"x": tokens(1, n)["x"]} for n in (4, 9)],
        tvmprec.Quantization(row_scales=False),
    )
    options = {"precision": "int8", "calibration": samples, "quantization": static}
    assert_right(net, tvmprec.compile(net, tmp_path / "m.so", **options).library, samples, "int8")


def test_axis_0_is_not_always_the_batch(tmp_path):
    def compiled(axis):
        net = model(
            f"g (float[{axis},1,4] x) => (float[{axis},1,4] y) {{ y = Softmax<axis=0>(x) }}"
        )
        data = {"x": np.ones((10, 1, 4), "float32")}
        return tvmprec.compile(net, tmp_path / "m.so", calibration=data).shapes

    assert compiled("seq_len") == [{"x": (10, 1, 4)}]
    with pytest.warns(UserWarning, match="--shape x=10x1x4"):
        assert compiled("unk__7") == [{"x": (1, 1, 4)}]


def test_a_file_of_rows_gives_a_batch_of_one_and_photos_their_crop(tmp_path):
    np.savez(tmp_path / "rows.npz", **tokens(6, 10))
    rows = tvmprec.compile(encoder(), tmp_path / "m.so", calibration=tmp_path / "rows.npz")
    assert rows.shapes == [{"x": (1, 10, 64), "mask": (1, 10, 1)}]
    Image.new("RGB", (20, 20)).save(tmp_path / "photo.png")
    photos = tvmprec.Images(tmp_path, resize=16, crop=(8, 12))
    assert tvmprec.compile(cnn(), tmp_path / "m.so", calibration=photos).shapes == [
        {"x": (1, 3, 8, 12)}
    ]
    with pytest.raises(tvmprec.Error, match="dynamic axis"):
        tvmprec.compile(cnn(), tmp_path / "m.so", calibration=tvmprec.Images(tmp_path))


def test_too_many_shapes_are_refused(tmp_path):
    with pytest.raises(tvmprec.Error, match="at most 32"):
        tvmprec.compile(
            encoder(), tmp_path / "m.so", shapes=[{"x": (n, 1, 64)} for n in range(1, 99)]
        )


def test_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(encoder().SerializeToString())
    (tmp_path / "data").mkdir()
    samples = [tokens(1, 3), tokens(1, 7)]
    for at, sample in enumerate(samples):
        np.savez(f"data/{at}.npz", **sample)
    np.savez("other.npz", **tokens(1, 4))
    assert (
        main(["compile", "m.onnx", "-o", "m.so", "--shape", "x=1x3x64", "--shape", "x=1x7x64"]) == 0
    )
    assert main(["run", "m.so", "--inputs", "data", "-o", "out.npz"]) == 0
    for at, sample in enumerate(samples):
        want = reference(encoder(), [sample])[0][0]
        assert relative_error(np.load("out.npz")[f"y/{at}"], want) < 1e-5
    timing = tvmprec.bench("m.so", seconds=0, inputs="data/1.npz")
    assert timing.layers[0][0].operations == 2 * 7 * 64 * 512
    assert main(["run", "m.so", "--inputs", "other.npz", "-o", "out.npz"]) == 1
    assert "1x7x64" in capsys.readouterr().err
