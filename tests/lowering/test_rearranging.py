"""Shuffles, transposes and windows, which a slow kernel would let dominate a model."""

import numpy as np
import pytest

import tvmprec
from tests.support import graphs
from tests.support.graphs import check, weights
from tests.support.templates import Layers
from tvmprec import Dim


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_shuffles_between_convolutions(tmp_path, precision):
    layers = Layers()
    for channels, groups in [(116, 2), (48, 3), (10, 5)]:
        layers.add(
            (2, 8, 5, 7),
            """c@ = Conv(x@, w@) r@ = Reshape(c@, split@) t@ = Transpose<perm=[0,2,1,3,4]>(r@)
            s@ = Reshape(t@, whole@) y@ = Conv(s@, v@)""",
            w=weights(channels, 8, 1, 1),
            v=weights(9, channels, 1, 1),
            split=[2, groups, -1, 5, 7],
            whole=[2, channels, 5, 7],
        )
    for mode, side, channels in [("CRD", 4, 3), ("DCR", 2, 16), ("CRD", 3, 8)]:
        layers.add(
            (1, channels, 9, 40),
            f"""c@ = Conv(x@, w@) d@ = DepthToSpace<blocksize={side}, mode="{mode}">(c@)
            u@ = Resize<mode="linear">(x@, , scales@) y@ = Add(d@, u@)""",
            w=weights(channels * side**2, channels, 1, 1),
            scales=[1.0, 1.0, side, side],
        )
    body = "s@ = SpaceToDepth<blocksize=2>(x@) y@ = Conv(s@, w@)"
    layers.add((1, 3, 12, 64), body, w=weights(8, 12, 1, 1))
    check(layers.model(), tmp_path, precision)


def test_a_block_with_channels_last_inside_needs_no_transposition(tmp_path):
    text = """g (float[1,16,6,6] x) => (float[] y) {
        a = Conv(x, w) t = Transpose<perm=[0,2,3,1]>(a) n = LayerNormalization(t, gain)
        b = Transpose<perm=[0,3,1,2]>(n) u = Transpose<perm=[0,2,3,1]>(b) m = MatMul(u, dense)
        f = Transpose<perm=[0,3,1,2]>(m) r = Add(f, b) c = Conv(r, w) y = GlobalAveragePool(c) }"""
    model = graphs.model(text, w=weights(16, 16, 1, 1), gain=np.ones(16), dense=weights(16, 16))
    kernels = {x.name: x.kernel for x in check(model, tmp_path).layers}
    assert "generic" not in kernels["m"] + kernels["c"] + kernels["n"]


def test_a_window_far_larger_than_its_map_and_norms_over_a_map(tmp_path):
    layers = Layers()
    pool = "c@ = Conv(x@, w@) y@ = {}Pool<kernel_shape=[{}], strides=[{}], ceil_mode=1>(c@)"
    for kind in ("Average", "Max"):
        layers.add((1, 4, 7, 9), pool.format(kind, "99,8", "99,8"), w=weights(20, 4, 1, 1))
    norm = "c@ = Conv(x@, w@) y@ = InstanceNormalization(c@, g@, g@)"
    layers.add((2, 4, 17, 19), norm, w=weights(20, 4, 1, 1), g=weights(20))
    check(layers.model(), tmp_path)


def test_short_last_axes_that_are_broadcast_or_reversed(tmp_path):
    layers = Layers()
    layers.add(
        (1, 3, 32, 32),
        "s@ = Sub(x@, m@) y@ = Conv(s@, w@)",
        m=weights(1, 3, 1, 1),
        w=weights(8, 3, 3, 3),
    )
    layers.add((64, 4), "y@ = Mul(x@, c@)", c=weights(4))
    layers.add((64, 4), "y@ = Mul(x@, c@)", c=weights(64, 1))
    layers.add((64, 1), "y@ = Expand(x@, sizes@)", sizes=[64, 3])
    layers.add((9, 16, 3), "y@ = Slice(x@, back@, end@, back@, back@)", back=[-1], end=[-9])
    layers.add((48, 2), 'y@ = Pad<mode="reflect">(x@, pads@)', pads=[0, 1, 0, 1])
    check(layers.model(), tmp_path)


def test_softmax_down_columns_and_attention_for_one_row(tmp_path):
    layers = Layers()
    layers.add((2, 5, 7, 11), "y@ = Softmax<axis=1>(x@)")
    body = """q@ = Slice(x@, zero@, one@, one@) k@ = Transpose<perm=[0,2,1]>(x@)
        s@ = MatMul(q@, k@) p@ = Softmax(s@) y@ = MatMul(p@, x@)"""
    layers.add((3, 37, 32), body, zero=[0], one=[1])
    kernels = " ".join(x.kernel for x in check(layers.model(), tmp_path, tolerance=1e-5).layers)
    assert "columns" in kernels and "attention 1x" in kernels


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_signal_of_any_length_is_stretched_and_cropped(tmp_path, precision):
    text = """g (float[1,16,n] x) => (float[] y, float[] row) {
        u = ConvTranspose<strides=[2], pads=[1,1]>(x, t) c = Conv(u, w) r = Relu(c)
        s = Slice(r, one, back, two) y = Conv(s, w) y0 = ReduceMean(y)
        n = Shape<start=2>(x) m = Sub(n, one) a = Add(table, y0) row = Slice(a, m, n, one) }"""
    constants = {"t": weights(16, 16, 4), "w": weights(16, 16, 1), "table": weights(1, 40, 8)}
    model = graphs.model(text, one=[1], two=[2], back=[-1], **constants)
    samples = [{"x": weights(1, 16, n).astype("float32") * 9} for n in (5, 40)]
    shapes, bound = {"x": (1, 16, Dim(5, 40))}, 0.05 if precision == "int8" else 1e-5
    library = tvmprec.compile(
        model, tmp_path / "m.so", precision=precision, calibration=samples, shapes=shapes
    ).library
    for sample in samples:
        pairs = zip(
            graphs.results(library, [sample]), graphs.reference(model, [sample]), strict=True
        )
        assert all(graphs.relative_error(*pair) < bound for pair in pairs)


@pytest.mark.parametrize("kind", ["float", "float16", "uint8", "int64", "bool"])
def test_a_table_picks_along_the_last_axis(tmp_path, kind):
    text = f"g ({kind}[3,50] x) => ({kind}[] y) {{ y = Gather<axis=1>(x, places) }}"
    rng = np.random.default_rng(0)
    model = graphs.model(text, places=(places := rng.integers(-50, 50, 64)))
    x = rng.integers(0, 2 if kind == "bool" else 200, (3, 50))
    x = x.astype("float32" if kind == "float" else kind)
    report = tvmprec.compile(model, tmp_path / "m.so")
    np.testing.assert_array_equal(graphs.results(report.library, [{"x": x}])[0][0], x[:, places])
