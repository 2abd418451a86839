"""Each family of operators on axes that vary, at the ends of their ranges and between."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.support.calls import BIG, conv, op
from tests.support.graphs import weights
from tests.support.ranged import assert_ranged
from tvmprec import Dim

IMAGE = {"x": ("n", 4, "h", "w")}
SIDES = {"n": Dim(1, 3), "h": Dim(3, 40), "w": Dim(3, 70)}
IMAGES = [(1, 3, 3), (3, 40, 70), (2, 8, 17), (1, 13, 32), (1, 4, 5)]
ROWS = {"a": ("n", "l", 6), "b": ("n", "l", 6)}
LENGTHS = {"n": Dim(1, 4), "l": Dim(1, 70)}
TEXTS = [(1, 1), (4, 70), (2, 2), (3, 17), (1, 33)]
SHAPE = op("Shape", "a")
LENGTH, LENGTHS_1D = op("Gather", SHAPE, 1), op("Gather", SHAPE, [1])


def shape(*parts):
    return op("Concat", *([x] if isinstance(x, int) else x for x in parts), axis=0)


def test_convolutions(tmp_path):
    cases = [
        conv(8, 4, 3, 3),
        conv(20, 4, 3, 3, pads=[1, 0, 2, 1], strides=[2, 3]),
        conv(4, 1, 3, 3, group=4, pads=[1] * 4),
        conv(6, 2, 3, 3, group=2, dilations=[2, 2], pads=[2] * 4),
        conv(8, 4, 3, 3, auto_pad="SAME_UPPER", strides=[2, 2]),
        conv(4, 1, 5, 4, auto_pad="SAME_LOWER", strides=[3, 1], group=4),
        conv(64, 64, 3, 3, x=op("Relu", conv(64, 4, 1, 1)), pads=[1] * 4),
        conv(4, 5, 4, 4, kind="ConvTranspose", strides=[2, 2], pads=[1] * 4),
        conv(4, 3, 3, 2, kind="ConvTranspose", strides=[2, 3], group=2, output_padding=[1, 0]),
        conv(4, 2, 3, 3, kind="ConvTranspose", strides=[2, 2], auto_pad="SAME_UPPER"),
    ]
    assert_ranged(cases, IMAGE, SIDES, IMAGES, tmp_path)


def test_pools_and_norms(tmp_path):
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    cases = [
        op("MaxPool", "x", **window, pads=[1] * 4),
        op("MaxPool", "x", **window, ceil_mode=1, outputs=2),
        op("MaxPool", "x", **window, auto_pad="SAME_UPPER"),
        op("AveragePool", "x", **window, pads=[1, 0, 1, 2]),
        op("AveragePool", "x", **window, pads=[1] * 4, ceil_mode=1, count_include_pad=1),
        op("AveragePool", "x", **window, auto_pad="SAME_LOWER"),
        op("LpPool", "x", **window),
        *(
            op(kind, op("Transpose", "x", perm=[0, 2, 1, 3]), **window, pads=[1] * 4)
            for kind in ("AveragePool", "MaxPool")
        ),
        *(op(f"Global{kind}Pool", "x") for kind in ("Average", "Lp", "Max")),
        op("InstanceNormalization", "x", weights(4), weights(4, seed=1), epsilon=0.1),
        op("LRN", "x", size=3),
        op("DepthToSpace", "x", blocksize=2),
    ]
    assert_ranged(cases, IMAGE, SIDES, IMAGES, tmp_path)


def test_resizing(tmp_path):
    sides = op("Cast", op("Shape", "x", start=2), to=1)
    scaled = op("Cast", op("Floor", op("Mul", sides, [0.7, 1.5])), to=7)
    sizes = op("Concat", op("Shape", "x", end=2), scaled, axis=0)
    mode = "coordinate_transformation_mode"
    cases = [
        op("Resize", "x", None, [1.0, 1, 2, 2], nearest_mode="floor", **{mode: "asymmetric"}),
        op("Resize", "x", None, [1.0, 1, 0.7, 1.6]),
        op("Resize", "x", None, None, sizes),
        op("Resize", "x", None, None, sizes, mode="linear", **{mode: "align_corners"}),
        op("Resize", "x", None, None, [5, 9], axes=[2, 3], mode="cubic", exclude_outside=1),
        op("Resize", "x", None, op("Div", [8.0, 8], sides), axes=[2, 3], mode="linear"),
        op("GridSample", "x", op("Transpose", op("Slice", "x", [0], [2], [1]), perm=[0, 2, 3, 1])),
    ]
    assert_ranged(cases, IMAGE, SIDES, IMAGES, tmp_path)


def test_arithmetic_on_shapes(tmp_path):
    steps, ones = op("Range", 0, LENGTH, 1), numpy_helper.from_array(np.ones(1, "int32"))
    as_float = op("Cast", LENGTH, to=1)
    cases = [
        SHAPE,
        op("Size", "a"),
        op("Div", "a", op("Sqrt", as_float)),
        op("Range", LENGTH, -3, -2),
        op("Range", 0.5, as_float, 0.25),
        op("Less", op("Unsqueeze", steps, [1]), steps),
        op("ConstantOfShape", op("Add", op("Div", SHAPE, 2), op("Mod", SHAPE, 3)), value=ones),
        op("Expand", weights(6), op("Where", op("Equal", SHAPE, -1), 1, SHAPE)),
        op("Reshape", "a", shape(-1, op("Mul", LENGTHS_1D, 2), 3)),
        op("Reshape", "a", [0, 0, 2, -1]),
        op("Flatten", "a", axis=2),
        op("Tile", "a", shape(1, 2, LENGTHS_1D)),
        op("Add", "a", op("Slice", weights(100, 6), [0], LENGTHS_1D)),
        op("Trilu", op("MatMul", "a", op("Transpose", "b", perm=[0, 2, 1])), upper=0),
        op("OneHot", steps, LENGTH, [0.0, 1]),
    ]
    assert_ranged(cases, ROWS, LENGTHS, TEXTS, tmp_path)


def test_cutting_and_padding(tmp_path):
    ends = [(1, BIG, 1), (0, -1, 1), (-3, 50, 2), (-1, -BIG, -1), (20, 2, -3), (5, 9, 1)]
    longer = op("Concat", "a", "b", "a", axis=1)
    cases = [
        *(op("Slice", "a", [start], [end], [1], [step]) for start, end, step in ends),
        op("Slice", "a", op("Div", LENGTHS_1D, 2), LENGTHS_1D, [1]),
        op("Split", longer, shape(LENGTHS_1D, op("Mul", LENGTHS_1D, 2)), axis=1, outputs=2),
        op("Split", longer, axis=1, num_outputs=3, outputs=3),
        op("Pad", "a", [0, 2, 1, 0, 1, 0], 0.5),
        op("Pad", "a", shape(0, LENGTHS_1D, -1, 0, -1, 0)),
        *(op("Pad", longer, [0, 2, 0, 0, 1, 0], mode=x) for x in ("edge", "reflect", "wrap")),
        op("Gather", "a", -1, axis=1),
        op("Gather", "a", [0, 0], axis=1),
        op("GatherElements", "a", op("ArgMax", "b", axis=1), axis=1),
        op("ScatterElements", "a", op("ArgMin", "b", axis=1), op("ReduceSum", "b", [1]), axis=1),
        op("Concat", "a", op("Slice", "b", [0], [0], [2]), "b", axis=2),
    ]
    assert_ranged(cases, ROWS, LENGTHS, TEXTS, tmp_path)


def test_reductions_and_products(tmp_path):
    rows = op("Transpose", "a", perm=[0, 2, 1])
    cases = [
        *(
            op(f"Reduce{x}", y, [z])
            for x in ("Mean", "Max", "L2")
            for y, z in (("a", 1), (rows, 2))
        ),
        op("ReduceSum", "a", keepdims=0),
        op("ArgMax", rows, axis=2, select_last_index=1),
        op("Softmax", rows),
        op("LogSoftmax", "a", axis=1),
        op("CumSum", "a", 1, reverse=1),
        op("CumSum", rows, 1),
        op("TopK", rows, op("Min", LENGTHS_1D, [5]), outputs=2),
        op("MatMul", rows, "b"),
        op("MatMul", op("Tanh", op("MatMul", "a", weights(6, 70))), weights(70, 3)),
        op("Einsum", "a", "b", equation="nlc,mlc->nm"),
        op("LayerNormalization", "a", weights(6), epsilon=0.1),
    ]
    assert_ranged(cases, ROWS, LENGTHS, TEXTS, tmp_path)


def test_attention(tmp_path):
    inputs = {"q": ("n", 4, "l", 8), "k": ("n", 2, "m", 8), "v": ("n", 2, "m", 8), "t": ("l", "m")}
    cases = [
        op("Attention", "q", "k", "v"),
        op("Attention", "q", "k", "v", "t"),
        op("Attention", "q", "q", "q", is_causal=1),
    ]
    ranges, runs = LENGTHS | {"m": Dim(1, 90)}, [(1, 1, 1), (4, 70, 90), (2, 5, 33), (1, 17, 16)]
    assert_ranged(cases, inputs, ranges, runs, tmp_path, opset=23)


def test_an_axis_may_be_empty(tmp_path):
    rows = op("Transpose", "a", perm=[0, 2, 1])
    cases = [
        op("Relu", op("MatMul", "a", weights(6, 20))),
        op("MatMul", rows, "b"),
        *(op(f"Reduce{x}", y, [z]) for x in ("Sum", "Max") for y, z in (("a", 1), (rows, 2))),
        op("Softmax", rows),
        op("Concat", "a", "b", axis=1),
        op("Pad", "a", [0, 1, 0, 0, 1, 0], 2.0),
        op("CumSum", "a", 1),
        op("NonZero", op("Greater", "a", 0.0)),
    ]
    assert_ranged(cases, ROWS, LENGTHS | {"l": Dim(0, 20)}, [(2, 3), (2, 0), (4, 20)], tmp_path)


@pytest.mark.parametrize("kind, gates", [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_steps(tmp_path, kind, gates):
    def layer(directions, *more, **attributes):
        shapes = [(directions, gates * 5, n) for n in (6, 5)] + [(directions, gates * 10)]
        operands = [weights(*x, seed=at) for at, x in enumerate(shapes)]
        outputs = 2 + (kind == "LSTM")
        return op(kind, "x", *operands, *more, hidden_size=5, outputs=outputs, **attributes)

    inputs = {
        "x": ("l", "n", 6),
        "state": (2, "n", 5),
        "lengths": lambda n, **sizes: np.arange(n, dtype="int32") % sizes["l"] + 1,
    }
    cases = [layer(1), layer(2, "lengths", "state", direction="bidirectional")]
    assert_ranged(cases, inputs, LENGTHS, TEXTS, tmp_path, axes={"lengths": ["n"]})


def test_lengths_that_the_data_decides(tmp_path):
    flags = op("Greater", op("Gather", op("Gather", "a", 0), 0, axis=1), 0.0)
    rows = op("Compress", op("Gather", "b", 0), flags, axis=0)
    count, rounded = op("Shape", rows, end=1), op("Round", "a")
    places = op("Transpose", op("NonZero", op("Less", "a", 0.3)))
    cases = [
        op("Softmax", op("MatMul", rows, weights(6, 9)), axis=0),
        op("MatMul", op("Transpose", rows), rows),
        op("ReduceSum", rows, [0]),
        op("Concat", rows, weights(2, 6), rows, axis=0),
        op("Pad", rows, shape(0, 0, op("Sub", [80], count), 0)),
        op("Expand", 1.5, shape(count, count)),
        op("ScatterND", "a", places, op("Exp", op("GatherND", "b", places))),
        op("Range", 0, op("ReduceSum", op("Cast", flags, to=7), keepdims=0), 1),
        op("Unique", rounded, outputs=4),
        op("Unique", op("Sign", op("Slice", "a", [0], [2], [2])), axis=1, sorted=0, outputs=4),
        conv(3, 6, 3, x=op("Unsqueeze", op("Transpose", op("Pad", rows, [1, 0, 2, 0])), [0])),
    ]
    assert_ranged(cases, ROWS, LENGTHS, TEXTS, tmp_path)


def test_suppression_of_any_number_of_boxes(tmp_path):
    chosen = op("NonMaxSuppression", op("Abs", "boxes"), "scores", [20], [0.3], [0.1])
    inputs = {"boxes": ("n", "l", 4), "scores": ("n", 2, "l")}
    assert_ranged([chosen, op("ReduceSum", chosen, [0])], inputs, LENGTHS, TEXTS, tmp_path)
