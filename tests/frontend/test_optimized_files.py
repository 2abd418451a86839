"""The operators that ONNX Runtime's optimizer writes, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tvmprec
from tests.support.calls import assert_family, build, normal, op
from tests.support.graphs import check, model, weights


def fused(name, *inputs, **attributes):
    return op(f"com.microsoft.{name}", *inputs, **attributes)


def integers(*values):
    return np.array(values, "int32")


INPUTS = {
    "image": normal(1, 4, 5, 5),
    "a": 3 * normal(3, 8),
    "x": normal(2, 3, 8),
    "other": normal(2, 3, 8, seed=1),
    "memory": normal(2, 5, 8),
    "split": normal(2, 2, 5, 4),
    "past": normal(2, 2, 2, 2, 4),
    "old": normal(2, 2, 2, 4),
    "ids": integers([0, 4, 2], [3, 3, 1]),
    "mask": integers([1, 0, 1], [0, 1, 1]),
    "cube": (normal(2, 3, 3) > 0).astype("int32"),
    "ends": integers(2, 3),
    "spans": integers(2, 3, 0, 1),
}
GAMMA, BETA, BIAS = (weights(8, seed=seed) for seed in range(3))
FILTERS, QKV = (weights(4, 4, 3, 3), weights(4)), (weights(8, 24), weights(24))
TABLES = [weights(5, 8, seed=seed) for seed in range(3)]


def attention(*inputs, **attributes):
    return fused("Attention", "x", *QKV, *inputs, num_heads=2, **attributes)


def multi_head(*inputs, **attributes):
    return fused("MultiHeadAttention", "x", *inputs, num_heads=2, **attributes)


# fmt: off
FAMILIES = {
    "products": [
        fused("FusedConv", "image", *FILTERS, "image", activation="Relu", pads=[1, 1, 1, 1]),
        fused("FusedConv", "image", *FILTERS, activation="Clip", activation_params=[-0.2, 0.5]),
        fused("FusedConv", "image", FILTERS[0], activation="HardSigmoid", strides=[2, 2],
              activation_params=[0.3, 0.4]),
        fused("FusedGemm", "a", weights(8, 8), BIAS, activation="LeakyRelu", activation_alpha=0.3,
              alpha=0.5, beta=2.0, transB=1),
        fused("FusedMatMul", "x", weights(4, 8), transB=1, alpha=0.25),
        fused("FusedMatMul", "x", "other", transA=1),
        fused("FusedMatMul", "x", "other", transBatchA=1, transBatchB=1, transB=1),
        fused("FusedMatMul", normal(2, 3), normal(4, 3), transB=1),
        fused("Gelu", "a"),
        fused("BiasGelu", "a", BIAS),
        fused("FastGelu", "a", BIAS),
        fused("QuickGelu", "a"),
    ],
    "norms": [
        op("LayerNormalization", "x", GAMMA, BETA, epsilon=0.1),
        op("LayerNormalization", normal(2, 8), GAMMA, BETA),
        op("SimplifiedLayerNormalization", "x", GAMMA, epsilon=0.1),
        fused("SkipLayerNormalization", "x", "other", GAMMA, BETA, BIAS, epsilon=0.1),
        fused("SkipSimplifiedLayerNormalization", "x", "a", GAMMA, BIAS),
        fused("EmbedLayerNormalization", "ids", "mask", *TABLES, GAMMA, BETA, "mask", outputs=3),
        fused("EmbedLayerNormalization", "ids", None, *TABLES[:2], None, GAMMA, BETA, None, "ids",
              outputs=2),
    ],
    "attention": [
        attention("spans", scale=0.3),
        attention("cube", None, normal(1, 2, 3, 3), mask_filter_value=-2.0),
        attention("mask", unidirectional=1, mask_filter_value=-2.0),
        attention(None, "past", unidirectional=1, outputs=2),
        fused("Attention", "x", weights(8, 20), weights(20), "ends", num_heads=2,
              qkv_hidden_sizes=[4, 4, 12]),
        multi_head("memory", "memory", QKV[1], "ends"),
        multi_head("split", "split", QKV[1]),
        multi_head("other", "x", QKV[1], None, normal(2, 1, 3, 5), "old", "old", unidirectional=1,
                   outputs=3),
    ],
}
# fmt: on


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_operators_match_onnx_runtime(family, tmp_path):
    assert_family(FAMILIES[family], 13, tmp_path, INPUTS)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(do_rotary=1), "do_rotary=1"),
        (attention(past_present_share_buffer=1), "share_buffer=1"),
        (attention(np.ones((2, 1, 3, 3), "int32")), "a mask of the shape 2x1x3x3"),
        (attention(np.ones((2, 4), "int32")), "input 3 is 2x4"),
        (multi_head(), "packed"),
        (multi_head("memory", "memory", unidirectional=1), "different lengths"),
        (multi_head("x", "x", outputs=4), "its output"),
        (fused("FusedConv", "image", *FILTERS, "image"), "input 3 is 1x4x5x5, not 1x4x3x3"),
        (fused("FusedConv", "image", *FILTERS, activation="Clip"), "activation_params"),
        (fused("FusedGemm", "a", weights(8, 8), activation="ScaledTanh"), "ScaledTanh"),
        (fused("FusedMatMul", "x", "x"), "not valid"),
        (fused("BiasGelu", "a"), "lacks an input"),
        (fused("QuickGelu", "a", beta=1.0), "'beta'"),
        (fused("SkipLayerNormalization", "x", "x", GAMMA, outputs=2), "its output"),
        (op("com.microsoft.nchwc.Conv", "image", *FILTERS), "one machine.*ORT_ENABLE_EXTENDED"),
    ],
)
def test_other_forms_are_refused(case, message, tmp_path):
    with pytest.raises(tvmprec.Error, match=message):
        tvmprec.compile(build([case], 13, INPUTS), tmp_path / "model.so")


def encoder():
    text = """g (int32[1,16] ids, int32[1,16] mask) => (float[1,16,16] y, float[1,16,16] total) {
        e, n = com.microsoft.EmbedLayerNormalization(ids, , table, table, , gamma, beta, mask)
        a = com.microsoft.Attention<num_heads=2>(e, qkv, qkv_bias, n)
        p = MatMul(a, w)
        y, "", "", total = com.microsoft.SkipLayerNormalization(p, e, gamma, beta, beta)
    }"""
    made = model(
        text, 13, table=weights(20, 16), gamma=1 + weights(16), beta=weights(16, seed=1),
        qkv=weights(16, 48), qkv_bias=weights(48), w=weights(16, 16),
    )  # fmt: skip
    made.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    ids = np.arange(16, dtype="int32")[None]
    return made, [{"ids": ids + n, "mask": (ids < 12 + n).astype("int32")} for n in range(4)]


def test_an_encoder_fuses_and_quantizes_like_the_plain_one(tmp_path):
    source, samples = encoder()
    report = check(source, tmp_path, "int8", samples, overrides={"op:MatMul": "int8"})
    layers = {layer.name: layer for layer in report.layers}
    assert layers["a (input)"].precision == layers["p"].precision == "int8"
    assert "attention" in layers["a"].kernel
    with tvmprec.load(report.library) as loaded, pytest.raises(tvmprec.Error, match="words"):
        loaded.run(samples[0] | {"ids": samples[0]["ids"] - 1})


def test_results_keep_the_16_bits_of_their_inputs(tmp_path):
    half = {"x": normal(3, 8).astype("float16")}
    source = build([op("Add", fused("QuickGelu", "x"), "x")], 13, half)
    check(source, tmp_path, samples=[half], tolerance=2e-3, calibration=None)


def test_a_file_that_the_optimizer_wrote(tmp_path):
    text = """g (float[1,8,6,6] x) => (float[1,4] y) {
        c = Conv(x, w)  r = Relu(c)  f = Flatten(r)  g = Gemm(f, v)  y = Tanh(g) }"""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "optimized.onnx")
    plain = model(text, w=weights(8, 8, 1, 1), v=weights(288, 4))
    onnxruntime.InferenceSession(plain.SerializeToString(), options)
    assert {"FusedConv", "FusedGemm"} <= tvmprec.inspect(path)["operators"].keys()
    overrides = {"op:Conv": "bf16", "op:FusedGemm": "bf16"}
    report = check(onnx.load(path), tmp_path, tolerance=0.01, overrides=overrides)
    assert [layer.precision for layer in report.layers].count("bf16") == 2


def test_adapting_asks_for_the_original(tmp_path):
    source, samples = encoder()
    with pytest.raises(tvmprec.Error, match=r"optimizer wrote.*made from"):
        tvmprec.adapt(source, tmp_path / "adapted.onnx", data=samples, steps=1)
