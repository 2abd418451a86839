"""Quantized operators in their corners, against ONNX's reference evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tvmprec
from tests.support import graphs
from tvmprec.precision.weights import recover_steps

RANDOM = np.random.default_rng(0)


def integers(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def check(model, folder, *samples, **options):
    """Integers must be equal. Gives the layers by name."""
    report = tvmprec.compile(model, folder / "model.so", **options)
    evaluator = ReferenceEvaluator(model)
    with tvmprec.load(report.library) as library:
        for sample in samples:
            pairs = zip(library.run(sample).items(), evaluator.run(None, sample), strict=True)
            for (name, got), want in pairs:
                tolerance = 2e-6 * np.abs(want).max() if want.dtype.kind == "f" else 0
                np.testing.assert_allclose(got, want, 0, tolerance, err_msg=name, strict=True)
    return {layer.name: layer for layer in report.layers}


def test_quantizing_and_dequantizing_in_every_layout(tmp_path):
    model = graphs.model(
        """g (float[3,8] x, float s) => (
            uint8[3,8] odd, int8[3,8] rows, int16[3,8] wide, uint8[3,8] blocks, uint8[3,8] late,
            float[3,8] a, float[3,8] b, float[3,8] c, float[3,8] d, float[3,8] other
        ) {
            odd = QuantizeLinear(x, two, three)
            rows = QuantizeLinear<axis=0>(x, scales, zeros)
            wide = QuantizeLinear<output_dtype=5>(x, small)
            blocks = QuantizeLinear<axis=1, block_size=3>(x, square, square_zeros)
            late = QuantizeLinear(x, s)
            a = DequantizeLinear<axis=-2>(rows, scales, zeros)
            b = DequantizeLinear(wide, small)
            c = DequantizeLinear<axis=1, block_size=3>(blocks, square, square_zeros)
            d = DequantizeLinear(late, s)
            other = DequantizeLinear(odd, small, seven)
        }""",
        21, two=2.0, three=np.uint8(3), seven=np.uint8(7), small=0.01, scales=[0.5, 3.0, 7.0],
        zeros=np.int8([-5, 0, 100]), square=RANDOM.uniform(1, 4, (3, 3)),
        square_zeros=integers("uint8", 3, 3),
    )  # fmt: skip
    ties = np.float32([*range(-10, 12), -1e4, 1e4]).reshape(3, 8)
    check(model, tmp_path, {"x": ties, "s": np.array(0.7, "float32")})


def test_dynamic_quantization_of_any_sign(tmp_path):
    model = graphs.model(
        """g (float[5,16] x) => (uint8[5,16] y, float scale, uint8 zero) {
            y, scale, zero = DynamicQuantizeLinear(x)
        }"""
    )
    x = RANDOM.normal(size=(5, 16)).astype("float32")
    check(model, tmp_path, {"x": x}, {"x": np.abs(x)}, {"x": -np.abs(x)})


@pytest.mark.parametrize("target", ["native", "x86-sse2"])
def test_extreme_weights_never_saturate(target, tmp_path):
    """The sums pass 2**24, so those that are read as integers must not go through float32."""
    signed, unsigned = integers("int8", 1100, 9), integers("uint8", 1100, 9)
    signed[:, :2], unsigned[:, :2] = (127, -128), (255, 0)
    model = graphs.model(
        """g (uint8[3,1100] x, uint8 z) => (int32[3,9] whole, float[3,9] a, float[3,9] b) {
            whole = MatMulInteger(x, signed)
            known = MatMulInteger(x, signed, three)
            late = MatMulInteger(x, unsigned, z, zeros)
            a = Cast<to=1>(known)
            b = Cast<to=1>(late)
        }""",
        signed=signed, unsigned=unsigned, three=np.uint8(3),
        zeros=np.uint8([0, 255, 0, 255, 128, 1, 100, 200, 127]),
    )  # fmt: skip
    x = integers("uint8", 3, 1100)
    x[0] = 255
    x[0, 0] = 254
    layers = check(model, tmp_path, {"x": x, "z": np.array(9, "uint8")}, target=target)
    assert (layers["known"].precision, layers["late"].precision) == ("int8", "int8")
    assert "integers" in layers["whole"].reason


def test_an_offset_that_is_no_8_bit_zero_point(tmp_path):
    model = graphs.model(
        """g (int8[2,8] x, uint8[2,8] u) => (float[2,4] a, float[2,4] b) {
            wide_x = Cast<to=6>(x)
            wide_u = Cast<to=6>(u)
            lowered = Sub(wide_x, high)
            raised = Sub(wide_u, low)
            first = MatMul(lowered, w)
            second = MatMul(raised, w)
            a = Cast<to=1>(first)
            b = Cast<to=1>(second)
        }""",
        w=np.arange(32, dtype="int32").reshape(8, 4), high=np.int32(128), low=np.int32(-3),
    )  # fmt: skip
    x = np.arange(-120, 120, 15, dtype="int8").reshape(2, 8)
    check(model, tmp_path, {"x": x, "u": x.view("uint8")})


def test_padding_holds_the_zero_point(tmp_path):
    model = graphs.model(
        """g (int8[1,4,5,6] x, int8 z) => (
            int32[1,6,5,3] whole, float[1,6,5,3] a, float[1,6,5,3] b
        ) {
            whole = ConvInteger<pads=[2,0,0,1], strides=[1,2], group=2>(x, w, z, own)
            known = ConvInteger<pads=[2,0,0,1], strides=[1,2], group=2>(x, w, own, own)
            late = ConvInteger<pads=[2,0,0,1], strides=[1,2], group=2>(x, w, z, own)
            a = Cast<to=1>(known)
            b = Cast<to=1>(late)
        }""",
        w=integers("int8", 6, 2, 3, 3), own=np.int8(-70),
    )  # fmt: skip
    layers = check(model, tmp_path, {"x": integers("int8", 1, 4, 5, 6), "z": np.array(55, "int8")})
    assert (layers["known"].precision, layers["late"].precision) == ("int8", "int8")


def test_a_trained_model_that_rounds_only_ahead_of_products(tmp_path):
    """As frameworks export it: float weights, batch norm still apart, and a late rounding."""
    model = graphs.model(
        """g (float[1,8,6,6] x) => (float[1,5] y) {
            q = QuantizeLinear(x, s, zero)
            rounded = DequantizeLinear(q, s, zero)
            steps = QuantizeLinear<axis=0>(w, scales, zeros)
            filters = DequantizeLinear<axis=0>(steps, scales, zeros)
            conv = Conv(rounded, filters)
            normal = BatchNormalization(conv, gamma, beta, beta, variance)
            active = Relu(normal)
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(active)
            flat = Flatten(pooled)
            q2 = QuantizeLinear(flat, s, zero)
            rounded2 = DequantizeLinear(q2, s, zero)
            matrix = DequantizeLinear(stored, s)
            turned = Transpose(matrix)
            y = MatMul(rounded2, turned)
        }""",
        21, s=0.03, zero=np.int8(0), w=graphs.weights(8, 8, 3, 3), zeros=np.zeros(8, "int8"),
        scales=RANDOM.uniform(0.002, 0.004, 8), gamma=RANDOM.normal(size=8),
        beta=graphs.weights(8), variance=np.ones(8), stored=integers("int8", 5, 32),
    )  # fmt: skip
    layers = check(model, tmp_path, *graphs.random_samples(model, 1))
    assert {name: x.precision for name, x in layers.items()} == dict.fromkeys(
        ("conv", "pooled", "y"), "int8"
    )


def test_tensors_of_different_scales_are_not_joined_in_one(tmp_path):
    model = graphs.model(
        """g (float[2,8] x) => (float[2,4] y) {
            q = QuantizeLinear(x, s, zero)
            rounded = DequantizeLinear(q, s, zero)
            joined = Concat<axis=1>(rounded, x)
            y = MatMul(joined, w)
        }""",
        s=0.001, zero=np.uint8(128), w=graphs.weights(16, 4),
    )  # fmt: skip
    layers = {x.name: x for x in graphs.check(model, tmp_path, "int8").layers}
    assert (layers["joined"].precision, layers["y"].precision) == ("fp32", "int8")
    assert "different scales" in layers["joined"].reason


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("q = QuantizeLinear<output_dtype=22>(x, s)", "int4"),
        ("q = QuantizeLinear<axis=0>(x, several)", "scales"),
    ],
)
def test_refusals_name_the_node(node, cause, tmp_path):
    text = f"g (float[2,8] x) => (float[2,8] y) {{ {node}  y = DequantizeLinear(q, s) }}"
    with pytest.raises(tvmprec.Error, match=f"'q'.*({cause}|not valid)"):
        tvmprec.compile(graphs.model(text, 21, s=0.1, several=np.ones(3)), tmp_path / "model.so")


@pytest.mark.parametrize("length", [1, 2, 9, 300])
def test_the_steps_of_weights_are_found_from_their_values(length):
    steps = integers("uint8", 500, 1, length).astype("float32") - integers("uint8", 500, 1, 1)
    steps[0] = 0
    rows = steps * np.exp(RANDOM.uniform(-20, 5, (500, 1, 1))).astype("float32")
    np.testing.assert_allclose(recover_steps(rows, 0).values(), rows, 1e-6)
    assert recover_steps(np.concatenate([rows, rows * np.float32(1.0001)], 2), 0) is None
