"""The gradients that `adapt` trains with, read from the weights after one step."""

import math

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import tvmprec
from tests.support.graphs import model, relative_error, weights
from tests.support.training import arrays_of, cross_entropy, norm_weights, trained

_LARGE_RATE = 64  # So that the step is not lost in the weights' own rounding.


def gradients(net, data, folder, **options):
    output = folder / "out.onnx"
    result = tvmprec.adapt(net, output, data=data, steps=1, lr=_LARGE_RATE, **options)
    before, after = arrays_of(net), arrays_of(output)
    return result, {name: (before[name] - after[name]) / _LARGE_RATE for name in before}


def labelled(count, classes, *shape):
    rng = np.random.default_rng(count)
    x = rng.normal(size=(count, *shape)).astype("float32")
    return {"x": x, "label": rng.integers(classes, size=count)}


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"), [("fp16", "float16", 1e-3), ("bf16", "bfloat16", 8e-3)]
)
def test_conv_then_prelu_in_16_bits(tmp_path, precision, dtype, tolerance):
    net = model(
        """net (float[N,3,6,6] x) => (float[N,80] y) {
            [conv] a = Conv(x, w, b)
            p = PRelu(a, slope)
            y = Flatten(p)
        }""",
        w=weights(5, 3, 3, 3), b=weights(5), slope=np.linspace(-0.5, 0.5, 5).reshape(5, 1, 1),
    )  # fmt: skip
    data = labelled(4, 80, 3, 6, 6)
    result, got = gradients(net, data, tmp_path, precision=precision)
    after, losses = trained(net, data, 1, 1, 0, {"conv": dtype})
    for name, before in arrays_of(net).items():
        assert relative_error(got[name], before - after[name]) < tolerance, name
    # The forward pass rounds exactly as the reference does, and not as fp32 would.
    assert (
        abs(result.losses[0] - losses[0]) < abs(trained(net, data, 1, 1, 0)[1][0] - losses[0]) / 5
    )


def test_a_gradient_that_overflows_fp16_lowers_the_loss_scale(tmp_path):
    net = model(
        """net (float[N,4] x) => (float[N,3] y) {
            [first] a = Gemm<transB=1>(x, w1, b1)
            [last] y = Gemm<transB=1>(a, w2, b2)
        }""",
        w1=weights(4, 4) / 1e3, b1=np.zeros(4), w2=weights(3, 4) * 1e3, b2=np.zeros(3),
    )  # fmt: skip
    data = labelled(2, 3, 4)
    _, got = gradients(net, data, tmp_path, precision="fp16")
    after, _ = trained(net, data, 1, 1, 0, dict.fromkeys(("first", "last"), "float16"))
    assert np.abs(got["b1"]).max() * 2**12 > 65504
    for name, before in arrays_of(net).items():
        assert relative_error(got[name], before - after[name]) < 2e-3, name


class Erf(OpRun):
    """ONNX's own rounds to float32."""

    def _run(self, x):
        return (np.vectorize(math.erf)(x),)


def loss_in_float64(net, data):
    """As a function of the initializers, from ONNX's reference evaluator."""
    graph = onnx.GraphProto.FromString(net.graph.SerializeToString())
    floats = [x.name for x in graph.initializer if x.data_type == TensorProto.FLOAT]
    others = {x.name: numpy_helper.to_array(x) for x in graph.initializer if x.name not in floats}
    del graph.initializer[:]
    graph.input.extend(map(helper.make_empty_tensor_value_info, [*floats, *others]))
    evaluator = ReferenceEvaluator(graph, opsets={"": 17}, new_ops=[Erf])

    def loss(arrays):
        feeds = arrays | others
        scores = [
            evaluator.run(None, feeds | {"x": x[None].astype("float64")})[0] for x in data["x"]
        ]
        return cross_entropy(np.concatenate(scores), data["label"])[0]

    return loss


def check_against_differences(net, data, folder, fixed=()):
    result, got = gradients(net, data, folder, freeze_statistics=True)
    arrays, loss, rng = arrays_of(net), loss_in_float64(net, data), np.random.default_rng(0)
    assert result.losses[0] == pytest.approx(loss(arrays), rel=1e-5)
    assert set(result.changed) == set(arrays) - set(fixed)
    for name in result.changed:
        direction, step = rng.normal(size=arrays[name].shape), 1e-7
        ends = [loss(arrays | {name: arrays[name] + sign * step * direction}) for sign in (1, -1)]
        slope = (ends[0] - ends[1]) / (2 * step)
        assert abs((got[name] * direction).sum() - slope) < 1e-4 * np.linalg.norm(got[name]), name


def test_every_form_of_window(tmp_path):
    net = model(
        """net (float[1,2,13,12] x) => (float[1,4] y) {
            a = Conv<pads=[1,1,1,1]>(x, w1)
            b = Conv<strides=[2,1], pads=[0,2,1,0], dilations=[1,2], group=2>(a, w2, b2)
            c = Conv<strides=[1,2], pads=[1,1,1,1], group=6>(b, w3)
            d = Conv<pads=[1,1,1,1]>(c, w4)
            e = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(d)
            f = AveragePool<kernel_shape=[2,3], pads=[1,1,0,1]>(e)
            g = Conv<strides=[3,3]>(f, w5)
            line = Reshape(g, three_axes)
            h = Conv<pads=[1,0]>(line, w6)
            i = GlobalMaxPool(h)
            y = Flatten(i)
        }""",
        w1=weights(4, 2, 3, 3), w2=weights(6, 2, 3, 2), b2=weights(6), w3=weights(6, 1, 3, 3),
        w4=weights(9, 6, 1, 1), w5=weights(6, 9, 3, 3), three_axes=[1, 2, 3], w6=weights(4, 2, 2),
    )  # fmt: skip
    check_against_differences(net, labelled(2, 4, 2, 13, 12), tmp_path, fixed=["three_axes"])


def test_gemm_tied_weights_and_constants_that_are_not_trained(tmp_path):
    fixed = {
        "three": 3.0,
        "raw": weights(2, 2, 2, 2),
        "left": weights(3, 2),
        "flipped": weights(3, 9),
    }
    fixed |= {"sizes": [1, 2, 4, 4], "rows": [1, 2, 9], "mask": weights(3, 3, seed=3)}
    net = model(
        """net (float[1,2,2,2] x) => (float[1,3] y) {
            a = Conv(x, w1)
            raised = Add(a, three)
            swish = Mul(a, raised)
            up = Resize<mode="linear">(swish, , , sizes)
            scaled = Div(raw, three)
            b = Conv(up, scaled)
            lines = Reshape(b, rows)
            mixed = MatMul(left, lines)
            turned = Transpose(flipped)
            c = MatMul(mixed, turned)
            same = Identity(c)
            scores = MatMul(c, same)
            masked = Add(scores, mask)
            flat = Flatten(masked)
            d = Gemm<alpha=0.5, beta=2.0>(flat, w2, b2)
            e = Gemm(d, tied)
            y = Gemm<transB=1>(e, tied)
        }""",
        **fixed, w1=weights(2, 2, 1, 1), w2=weights(9, 3), b2=weights(3), tied=weights(3, 3),
    )  # fmt: skip
    with pytest.warns(
        UserWarning, match="weights of 'b', 'c', 'mixed' stay|'b', 'mixed', 'c' stay"
    ):
        check_against_differences(net, labelled(3, 3, 2, 2, 2), tmp_path, fixed)


def test_activations_and_joins(tmp_path):
    fixed = {"zero": 0.0, "one": 1.0, "pads": [0, 0, 1, 0, 0, 0, 0, 1]}
    fixed |= {"starts": [4, 1], "ends": [0, 4], "axes": [2, 3], "steps": [-2, 1]}
    fixed |= {"mean": weights(3), "var": np.ones(3), "pixel_axes": [1, 2]}
    fixed |= {"gain": weights(2), "offset": weights(2, seed=1)}
    net = model(
        """net (float[1,2,4,4] x) => (float[1,3] y) {
            a = Conv(x, w1)
            n = BatchNormalization(a, scale, shift, mean, var)
            clipped = Clip(n, zero, one)
            swish = HardSwish(a)
            pooled = GlobalAveragePool(swish)
            gate = Sigmoid(pooled)
            gated = Mul(swish, gate)
            slopes = Unsqueeze(slope, pixel_axes)
            leaky = PRelu(n, slopes)
            joined = Add(clipped, leaky)
            soft = Softplus(joined)
            both = Concat<axis=1>(gated, soft)
            padded = Pad(both, pads)
            cut = Slice(padded, starts, ends, axes, steps)
            up = ConvTranspose<strides=[2,2]>(cut, w_up)
            even = InstanceNormalization(up, gain, offset)
            bent = Erf(even)
            most = ReduceMax<axes=[2]>(bent)
            flat = Flatten(most)
            product = MatMul(flat, w2)
            y = Add(b2, product)
        }""",
        **norm_weights("", 3) | fixed,
        w1=weights(3, 2, 1, 1), w2=weights(12, 3), b2=weights(3, seed=1),
        w_up=weights(6, 2, 2, 2), slope=weights(3, seed=2),
    )  # fmt: skip
    with pytest.warns(UserWarning, match="'even' stay as they are"):
        check_against_differences(net, labelled(2, 3, 2, 4, 4), tmp_path, fixed)
