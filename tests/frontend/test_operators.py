"""Each family of converters against ONNX Runtime. The cases of a family share one library."""

import numpy as np
import onnx
import pytest

import tvmprec
from tests.support.calls import BIG, INPUTS, assert_matches, build, conv, op
from tests.support.graphs import weights

CONV = op("Conv", "x", weights(8, 4, 3, 3), weights(8), pads=[1, 1, 1, 1])  # 1x8x7x6
POSITIVE = op("Add", op("Abs", "a"), 1.0)
NORM = (weights(4), weights(4, seed=1), weights(4, seed=2), abs(weights(4, seed=3)) + 0.1)


def deconv(*shape, **attributes):
    return conv(*shape, kind="ConvTranspose", **attributes)


def pools(x="x", **attributes):
    return [
        op("MaxPool", x, **attributes),
        op("AveragePool", x, **attributes),
        op("AveragePool", x, count_include_pad=1, **attributes),
    ]


def resize(scales=None, sizes=None, x="x", coordinates="half_pixel", **attributes):
    scales = scales and [1.0, 1.0, *scales]
    sizes = [[1, 4, *sizes]] if sizes else []
    attributes["coordinate_transformation_mode"] = coordinates
    return op("Resize", x, None, scales, *sizes, **attributes)


# Each is an opset and its cases.
# fmt: off
FAMILIES = {
    "unary": (20, [
        *(op(name, "a") for name in (
            "Abs", "Asinh", "Atan", "Celu", "Cos", "Cosh", "Elu", "Gelu", "HardSigmoid",
            "HardSwish", "Mish", "Neg", "Reciprocal", "Selu", "Sin", "Sinh", "Softsign", "Tan",
        )),
        *(op(name, POSITIVE) for name in ("Acosh", "Log", "Sqrt")),
        *(op(name, op("Softsign", "a")) for name in ("Acos", "Asin", "Atanh")),
        op("Gelu", "a", approximate="tanh"),
        op("Elu", "a", alpha=0.3),
        op("ThresholdedRelu", "a", alpha=0.2),
    ]),
    "extreme values": (20, [
        *(op(name, "edges") for name in (
            "Ceil", "Erf", "Exp", "Floor", "IsInf", "IsNaN", "LeakyRelu", "Log", "Relu", "Round",
            "Sigmoid", "Sign", "Softplus", "Tanh",
        )),
        *(op(name, op("Gather", "edges", [0, 0])) for name in ("ArgMax", "ReduceLogSumExp")),
        op("ReduceMax", op("Gather", "edges", [0, 0])),
        op("ReduceMin", op("Gather", "edges", [9] * 64), keepdims=0),
        op("ArgMax", op("Sub", "bytes", "bytes"), axis=1),
        op("IsInf", "edges", detect_negative=0),
        op("Cast", "edges", to=onnx.TensorProto.BOOL),
    ]),
    "broadcasting": (17, [
        *(op(name, "a", "v") for name in ("Add", "Sub", "Div", "Less", "GreaterOrEqual", "PRelu")),
        op("Sub", 1.0, "a"),
        op("Mul", "s", "s"),
        op("Mul", weights(2, 1, 1), "a"),
        *(op(name, "a", "v", "s") for name in ("Max", "Mean", "Sum")),
        op("Min", "a"),
        *(op("Pow", POSITIVE, power) for power in (3, 0.5, -1.0, "b")),
        op("Pow", 2.0, "a"),
        op("Clip", "a", None, "s"),
        op("Clip", "a", 1.0, -1.0),
        op("Where", op("Xor", "flags", op("Not", op("Greater", "b", 0.0))), "v", -np.inf),
        op("Dropout", "a", 0.5, outputs=2),
    ]),
    "other types": (17, [
        *(op(name, "double") for name in ("Exp", "Sigmoid", "Tanh", "Softmax", "ReduceMean")),
        op("MatMul", "double", op("Transpose", "double")),
        op("Add", "long", 2**60 + 1),
        op("Div", "long", 2),
        op("Div", "int", np.int32(-2)),
        op("Mod", "int", np.int32(-4)),
        op("Mod", "long", 4),
        op("Mod", "int", np.int32(4), fmod=1),
        op("Abs", "long"),
        op("Sign", "int"),
        op("Equal", "long", 2**40),
        op("Clip", "long", -5, 2**40),
        op("ReduceSum", "int", [1]),
        op("MatMul", "int", op("Transpose", "int")),
        op("Pad", "long", [0, 1, 0, 1], -3),
        op("Cast", op("Mul", "a", 5.0), to=onnx.TensorProto.INT32),
        op("Cast", "int", to=onnx.TensorProto.UINT8),
        op("Cast", "flags", to=onnx.TensorProto.FLOAT),
        op("CastLike", "bytes", "a"),
        op("MaxPool", "bytes", kernel_shape=[2, 2], pads=[1, 1, 0, 0]),
        op("Transpose", "flags"),
        op("Equal", "flags", op("Greater", "b", 0.0)),
    ]),
    "convolution": (17, [
        conv(5, 4, 2, 3, auto_pad="SAME_UPPER", strides=[2, 2]),
        conv(5, 4, 2, 3, auto_pad="SAME_LOWER", strides=[2, 2]),
        conv(5, 4, 3, 3, auto_pad="VALID", dilations=[2, 1]),
        conv(6, 2, 3, 3, group=2, pads=[0, 1, 2, 3], strides=[1, 3]),
        conv(8, 1, 3, 3, group=4),
        conv(3, 4, 1, 1, pads=[2, 2, 2, 2]),
        conv(3, 4, 3, x="line", pads=[2, 0], dilations=[2]),
        conv(3, 2, 2, 3, 2, x="cube", pads=[1, 0, 1, 0, 1, 0]),
        op("Conv", "x", "x", op("Reshape", "s", [1])),
    ]),
    "transposed convolution": (17, [
        op("ConvTranspose", "x", weights(4, 3, 2, 2), weights(3), strides=[2, 2]),
        deconv(4, 3, 3, 3, strides=[2, 3], pads=[1, 0, 1, 2], output_padding=[1, 2]),
        deconv(4, 3, 3, 2, group=2, dilations=[2, 1]),
        deconv(4, 1, 4, 4, group=4, strides=[2, 2], pads=[1, 1, 1, 1]),
        deconv(4, 2, 3, 3, strides=[2, 2], auto_pad="SAME_UPPER"),
        deconv(4, 2, 3, 3, strides=[2, 2], auto_pad="SAME_LOWER"),
        deconv(4, 2, 3, 3, strides=[2, 2], output_shape=[14, 12]),
        deconv(4, 2, 2, 2, strides=[3, 3], pads=[2, 0, 0, 3]),
        deconv(4, 2, 3, x="line", strides=[2]),
        deconv(4, 2, 1, 5, strides=[2, 2], pads=[3, 4, 0, 1], output_padding=[1, 0]),
        deconv(2, 3, 3, 2, 4, x="cube", strides=[2, 1, 3], pads=[1, 0, 2, 1, 1, 0]),
        op("ConvTranspose", "x", op("Reshape", "line", [4, 2, 3, 3]), strides=[2, 1], group=2),
    ]),
    "pooling": (19, [
        *pools(kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
        *pools(kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
        *pools(kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
        *pools(kernel_shape=[2, 2], dilations=[2, 3], pads=[1, 0, 0, 1]),
        *pools("line", kernel_shape=[4], strides=[3], auto_pad="SAME_UPPER"),
        *pools("cube", kernel_shape=[2, 2, 2], strides=[2, 2, 2], ceil_mode=1),
        op("GlobalAveragePool", "line"),
        op("GlobalMaxPool", "x"),
        op("GlobalLpPool", "x"),
        op("LpPool", "x", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 0], p=3),
        op("MaxPool", op("Round", "x"), kernel_shape=[3, 2], pads=[1, 1, 1, 0], outputs=2),
        op("MaxPool", "cube", kernel_shape=[2, 2, 2], storage_order=1, outputs=2),
    ]),
    "products": (17, [
        op("Gemm", "a", weights(4, 5), weights(4), transB=1, alpha=0.5, beta=2.0),
        op("Gemm", "a", "b", "v", transA=1, beta=0.5),
        op("Gemm", weights(2, 3), "a", weights(2, 1)),
        op("MatMul", "v", weights(5, 3)),
        op("MatMul", "a", "v"),
        op("MatMul", "v", "v"),
        op("MatMul", "x", weights(4, 6, 2)),
        op("MatMul", weights(3, 4), "line"),
    ]),
    "reductions": (18, [
        *(op(f"Reduce{name}", "line", [0, -1], keepdims=0) for name in (
            "L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare",
        )),
        op("ReduceLogSum", POSITIVE),
        op("ReduceLogSumExp", op("Mul", "a", 200.0), [1]),
        op("ReduceSum", "a", noop_with_empty_axes=1),
        op("ReduceMean", "x", [-1, -2], keepdims=0),
        op("ArgMax", op("Sign", "a"), axis=1, keepdims=0),
        op("ArgMin", op("Sign", "a")),
        op("ArgMax", op("Sign", "a"), axis=1, select_last_index=1),
        op("ReduceMax", op("Tile", "a", [1, 32])),
        op("ReduceMean", "int", [1]),
    ]),
    "normalization": (21, [
        op("Softmax", op("Mul", "line", 100.0), axis=1),
        op("LogSoftmax", "line", axis=0),
        op("BatchNormalization", "line", *NORM, epsilon=0.01),
        op("InstanceNormalization", "x", *NORM[:2]),
        op("GroupNormalization", "x", *NORM[:2], num_groups=2),
        op("LayerNormalization", "line", weights(4, 9), weights(4, 9), axis=1, outputs=3),
        op("Hardmax", op("Sign", "line"), axis=1),
        op("LpNormalization", "a", p=1, axis=0),
        op("LRN", "x", size=3, alpha=0.5),
    ]),
    "resize": (19, [
        *(resize([1.5, 0.5], nearest_mode=mode) for mode in (
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil",
        )),
        *(resize([1.7, 0.6], mode="linear", coordinates=mode) for mode in (
            "half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners",
        )),
        resize(sizes=[1, 9], mode="linear", coordinates="pytorch_half_pixel"),
        resize(sizes=[10, 13], coordinates="asymmetric", nearest_mode="floor"),
        resize([1.1, 2.0], mode="linear"),
        resize([2.0, 0.7], mode="cubic"),
        resize([2.0, 1.0], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
        resize([2.0, 2.0], x="bytes"),
        op("Resize", "x", None, None, [9, 3], axes=[3, 2]),
        resize(sizes=[2, 9], mode="linear", antialias=1, exclude_outside=1),
        resize([0.6, 0.5], mode="cubic", antialias=1),
        *(op("Resize", "x", None, None, [9, 4], axes=[2, 3], keep_aspect_ratio_policy=policy)
          for policy in ("not_larger", "not_smaller")),
        op("Resize", "x", [0, 0, 0.3, -0.2, 1, 1, 1.3, 0.8], None, [1, 4, 8, 5], mode="linear",
           coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0),
    ]),
    "rearranging": (19, [
        op("Reshape", "x", [0, -1, 3]),
        op("Reshape", "x", op("Concat", op("Shape", "x", end=2), [-1], axis=0)),
        *(op("Flatten", "line", axis=axis) for axis in (0, -1, 3)),
        op("Squeeze", "x"),
        op("Unsqueeze", "a", [-1, 0]),
        op("Transpose", "line"),
        op("Concat", "a", np.zeros((3, 0)), weights(3, 2), "a", axis=-1),
        op("Split", "a", axis=1, num_outputs=3, outputs=3),
        op("Split", "a", [1, 2], outputs=2),
        op("Expand", "v", [2, 3, 1]),
        op("Tile", "a", [2, 3]),
        op("Trilu", "a", 1, upper=0),
        op("DepthToSpace", "x", blocksize=2),
        op("SpaceToDepth", op("Slice", "x", [1], [7], [2]), blocksize=2),
        op("Size", "x"),
    ]),
    "picking": (19, [
        op("Slice", "x", [-1, 1], [-BIG, BIG], [3, 2], [-1, 2]),
        op("Slice", "a", [100], [0], [-1], [-3]),
        op("Concat", op("Slice", "a", [0], [0]), "b", axis=0),
        op("Gather", "a", -1, axis=1),
        op("Gather", "line", [[0, -2], [3, 3]], axis=1),
        op("Gather", weights(10, 3), "int"),
        op("GatherElements", "a", [[0, -1], [2, 2], [4, 1]], axis=1),
        op("GatherND", "line", [[[1]], [[-1]]], batch_dims=1),
        *(op("Pad", "a", [1, 2, 2, 3], mode=mode) for mode in ("edge", "reflect", "wrap")),
        op("Pad", "a", [1, -1, -1, 2], 1.5),
        op("Pad", "line", [2, 1], None, [-2]),
        op("Pad", "a", [1, 0, 0, 2], "s"),
    ]),
    "after a convolution": (19, [
        CONV,
        op("PRelu", CONV, weights(8, 1, 1)),
        op("Add", CONV, weights(6)),
        op("Sub", weights(7, 1), CONV),
        op("Add", CONV, weights(2, 1, 1, 1, 1)),
        op("Mul", CONV, op("Sigmoid", op("GlobalAveragePool", CONV))),
        op("Concat", CONV, "x", axis=-3),
        op("Split", CONV, [3, 5], axis=1, outputs=2),
        op("Slice", CONV, [1, -1], [6, 0], [1, -1], [2, -2]),
        op("Gather", CONV, 2, axis=1),
        op("Gather", CONV, [5, 0], axis=1),
        op("Softmax", CONV, axis=1),
        op("LogSoftmax", CONV, axis=-2),
        op("ArgMax", CONV, axis=1),
        op("ReduceMax", CONV, [1], keepdims=0),
        op("ReduceMean", CONV, [2]),
        op("Transpose", CONV, perm=[0, 2, 3, 1]),
        op("Transpose", CONV),
        op("Flatten", CONV),
        op("DepthToSpace", CONV, blocksize=2, mode="CRD"),
        op("InstanceNormalization", CONV, weights(8), weights(8)),
        op("MaxPool", op("Pad", CONV, [0, 0, 1, 1, 0, 0, 1, 1]), kernel_shape=[2, 2]),
        op("Pad", CONV, [0, 1, 0, 2, 0, 0, 1, 0], -1.0),
        conv(3, 8, 3, 3, x=op("Pad", CONV, [0, 0, 1, 1, 0, 0, 1, 1], mode="reflect")),
        resize([2.0, 2.0], x=CONV, mode="linear"),
        op("MatMul", CONV, weights(6, 2)),
        op("Greater", CONV, 0.0),
    ]),
    "opset 7": (7, [
        op("Softmax", "line"),
        op("LogSoftmax", "x", axis=2),
        op("Clip", "a", min=-0.5),
        op("Slice", "a", starts=[1, -3], ends=[100, -1]),
        op("Pad", "a", pads=[1, 0, 0, 2], value=2.0),
        op("Split", "a", axis=1, split=[2, 3], outputs=2),
        op("Squeeze", op("Unsqueeze", "a", axes=[0, 3]), axes=[0]),
        op("Unsqueeze", "a", axes=[3, 0]),
        op("ReduceSum", "a", axes=[0]),
        op("Dropout", "a", ratio=0.3),
        op("BatchNormalization", "x", *NORM, spatial=1, momentum=0.9),
        op("Upsample", "x", scales=[1.0, 1.0, 2.0, 3.0]),
        op("Upsample", "x", scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    ]),
    "opset 9": (9, [
        op("Softmax", "x", axis=1),
        op("Upsample", "x", [1.0, 1.0, 2.0, 1.5]),
        op("BatchNormalization", "x", *NORM, momentum=0.9),
    ]),
    "opset 10": (10, [
        op("Resize", "x", [1.0, 1.0, 0.6, 1.5]),
        op("Resize", "x", [1.0, 1.0, 0.6, 2.0], mode="linear"),
    ]),
    "opset 11": (11, [
        op("Resize", "x", np.zeros(0), np.zeros(0), [1, 4, 9, 4], mode="linear"),
        op("Resize", "x", np.zeros(0), [1.0, 1.0, 2.0, 2.0],
           coordinate_transformation_mode="tf_half_pixel_for_nn"),
        op("Softmax", CONV, axis=1),
    ]),
}
# fmt: on


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_match_onnx_runtime(family, tmp_path):
    opset, cases = FAMILIES[family]
    inputs = _inputs_of(opset)
    assert_matches(build(cases, opset, inputs), [inputs], tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_on_constants_match_onnx_runtime(family, tmp_path):
    opset, cases = FAMILIES[family]
    assert_matches(build(cases, opset, _inputs_of(opset), as_constants=True), [{}], tmp_path)


def _inputs_of(opset):
    return INPUTS if opset > 7 else {name: INPUTS[name] for name in ("x", "line", "a")}


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (op("BatchNormalization", "x", *NORM, training_mode=1, outputs=3), "training_mode"),
        (resize([2.0, 2.0], x="bytes", mode="linear"), "integers"),
        (op("RoiAlign", "x", np.ones((1, 4)), [0], sampling_ratio=65), "sampling_ratio"),
        (
            op("Slice", "a", [0], [1], [0], op("Gather", op("Reshape", "long", [-1]), [2])),
            "run time",
        ),
        (op("Reshape", "a", [4, 4]), "not valid"),
        (op("Add", "a", "x"), "not valid"),
        (conv(2, 3, 1, 1), "not valid"),
        (conv(2, 4, 9, 9), "larger"),
        (conv(2, 4, 8, 7), "larger"),
        (op("Gather", "a", [3]), "out of range"),
        (op("Div", "long", 0), "division"),
        (op("Mod", "long", 0), "division"),
        (op("Cast", "a", to=onnx.TensorProto.FLOAT8E5M2), "cast"),
        (op("Dropout", "a", 0.5, True), "training"),
        (op("Relu", "a", slope=2.0), "slope"),
    ],
)
def test_a_form_without_a_converter_is_refused_by_name(case, cause, tmp_path):
    with pytest.raises(tvmprec.Error, match=rf"Node '{case.op}\d+_0'.*{cause}"):
        tvmprec.compile(build([case], 19, INPUTS), tmp_path / "model.so")


def test_a_backward_slice_that_starts_too_early_keeps_the_first_element(tmp_path):
    cases = [op("Concat", op("Slice", "a", [-100], [-200], [1], [-1]), "b", axis=1)]
    assert_matches(build(cases, 17, INPUTS), [INPUTS], tmp_path)
    with pytest.raises(tvmprec.Error, match=r"Slice.*ONNX expects"):
        tvmprec.compile(build(cases, 17, INPUTS, as_constants=True), tmp_path / "model.so")
