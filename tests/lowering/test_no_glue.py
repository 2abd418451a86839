"""Work that neighbours take over: concatenation, transposes, and a depthwise layer's source."""

import numpy as np
import pytest

from tests.support.graphs import check, dims, model, random_samples, results, weights


def kernels(report):
    return [layer.kernel for layer in report.layers]


@pytest.mark.parametrize(
    ("precision", "batch", "axis"), [("fp32", 2, 1), ("int8", 2, 1), ("bf16", 1, 2)]
)
def test_producers_write_into_a_concatenation(tmp_path, precision, batch, axis):
    shape = [batch, 13, 9, 9]
    shape[axis] *= 4
    net = model(
        f"""g (float[{batch},5,9,9] x) => (float[{dims(shape)}] y) {{
            s = Conv(x, stem)  a = Conv(s, p)  b = Conv<pads=[1,1,1,1]>(s, q)
            c = Conv<pads=[1,1,1,1], group=13>(s, r)
            d = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(s)
            j = Concat<axis={axis}>(a, b, c, d)  y = Conv(j, last)
        }}""",
        stem=weights(13, 5, 1, 1),
        p=weights(13, 13, 1, 1),
        q=weights(13, 13, 3, 3),
        r=weights(13, 1, 3, 3),
        last=weights(shape[1], shape[1], 1, 1),
    )
    report = check(net, tmp_path, precision)
    assert not any("concat" in kernel for kernel in kernels(report))
    assert [layer.fused for layer in report.layers].count(["Concat"]) == 1


def test_a_concatenation_copies_the_parts_that_others_read(tmp_path):
    net = model(
        """g (float[1,4,6,6] x) => (float[1,28,6,6] y, float[1,8,6,6] b) {
            a = Conv(x, p)  b = Conv(x, q)  twice = Conv(x, r)
            y = Concat<axis=1>(twice, b, a, twice)
        }""",
        p=weights(12, 4, 1, 1),
        q=weights(8, 4, 1, 1),
        r=weights(4, 4, 1, 1),
    )
    assert any("concat" in kernel for kernel in kernels(check(net, tmp_path)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_weights_take_over_the_transpose_before_a_flatten(tmp_path, precision):
    net = model(
        """g (float[2,3,6,5] x) => (float[2,10] y) {
            c = Conv(x, w)  f = Flatten(c)  y = Gemm(f, v)
        }""",
        w=weights(8, 3, 3, 3),
        v=weights(96, 10),
    )
    assert not any("generic" in kernel for kernel in kernels(check(net, tmp_path, precision)))


def test_patches_become_tokens_without_a_kernel(tmp_path):
    net = model(
        """g (float[2,3,8,8] x) => (float[2,4,5] y, float[2,16,7] z) {
            c = Conv<strides=[4,4]>(x, w)  r = Reshape(c, shape)
            t = Transpose<perm=[0,2,1]>(r)  y = MatMul(t, v)  z = MatMul(r, u)
        }""",
        w=weights(16, 3, 4, 4),
        shape=[2, 16, 4],
        v=weights(16, 5),
        u=weights(4, 7),
    )
    assert sum("generic" in kernel for kernel in kernels(check(net, tmp_path))) == 1  # For z.


@pytest.mark.parametrize(
    ("precision", "first", "window"),
    [
        ("int8", 1, "pads=[1,1,1,1]"),
        ("bf16", 3, "pads=[0,0,1,1], strides=[2,2]"),
        ("fp32", 1, "pads=[5,2,5,2], dilations=[2,2]"),
        ("bf16", 1, "strides=[4,1]"),
    ],
)
def test_a_depthwise_layer_makes_its_source_row_by_row(tmp_path, precision, first, window):
    net = model(
        f"""g (float[2,3,101,67] x) => (float[2,43,h,w] y) {{
            a = Conv(x, w, bias)  r = Relu(a)  y = Conv<group=43, {window}>(r, d, bias)
        }}""",
        w=weights(43, 3, first, first),
        d=weights(43, 1, 3, 3),
        bias=np.linspace(-1, 1, 43),
    )
    samples = random_samples(net, 2)
    report = check(net, tmp_path, precision, samples)
    assert "into depthwise" in report.layers[0].kernel and "Conv" in report.layers[0].fused
    np.testing.assert_array_equal(*(results(report.library, samples, n) for n in (1, 2)))


def test_the_rows_between_them_are_not_rounded_to_16_bits(tmp_path):
    """The depthwise layer takes off a bias of 1,024, beside which bf16 would lose the image."""
    net = model(
        """g (float[1,3,96,96] x) => (float[1,64,96,95] y) {
            a = Conv(x, w, bias)  y = Conv<group=64>(a, d)
        }""",
        w=weights(64, 3, 1, 1),
        bias=np.full(64, 1024.0),
        d=np.tile([1.0, -1.0], (64, 1, 1, 1)),
    )
    assert {layer.precision for layer in check(net, tmp_path, "bf16").layers} == {"bf16"}


def test_layers_in_two_precisions_stay_apart(tmp_path):
    net = model(
        """g (float[1,3,96,96] x) => (float[1,64,94,94] y) {
            a = Conv(x, w)  y = Conv<group=64>(a, d)
        }""",
        w=weights(64, 3, 1, 1),
        d=weights(64, 1, 3, 3),
    )
    report = check(net, tmp_path, "int8", overrides={"a": "fp32"})
    assert [layer.precision for layer in report.layers] == ["fp32", "int8"]
