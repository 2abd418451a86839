"""Attention, normalization and GELU, as exporters write them."""

import graphs
import numpy as np
import pytest
from graphs import check, weights

import tvmprec

TOKENS, WIDTH, HEADS = 19, 48, 3
NORM = {
    "whole": "{y} = LayerNormalization({x}, gamma, beta)",
    "pieces": """{y}m = ReduceMean({x}, last) {y}c = Sub({x}, {y}m) {y}s = Pow({y}c, two)
        {y}v = ReduceMean({y}s, last) {y}e = Add({y}v, epsilon) {y}d = Sqrt({y}e)
        {y}u = Div({y}c, {y}d) {y}g = Mul({y}u, gamma) {y} = Add({y}g, beta)""",
}
GELU = {
    "whole": "active = Gelu(up)",
    "pieces": """g1 = Div(up, root2) g2 = Erf(g1) g3 = Add(g2, one) g4 = Mul(up, g3)
        active = Mul(g4, half)""",
}
SCORES = {
    "whole": """qt = Transpose<perm=[0,2,1,3]>(qh) k1 = Transpose<perm=[0,2,1,3]>(kh)
        k2 = Reshape(k1, stacked) k3 = Transpose<perm=[0,2,1]>(k2) kt = Reshape(k3, unstacked)
        qs = Mul(qt, half) ks = Mul(kt, half) raw = MatMul(qs, ks)
        masked = Where(keep, raw, minus_infinity) soft = Softmax(masked)
        empty = IsNaN(soft) p = Where(empty, zero, soft)""",
    "pieces": """qt = Transpose<perm=[0,2,1,3]>(qh) kt = Transpose<perm=[0,2,3,1]>(kh)
        raw = MatMul(qt, kt) scaled = Div(raw, four) penalty = Where(keep, zero, lowest)
        masked = Add(scaled, penalty) p = Softmax(masked)""",
}


def block(style, outputs="float[] y", head="y = Identity(out)"):
    projections = " ".join(
        f"{n}m = MatMul(x, w{n}) {n} = Add({n}m, b{n}) {n}h = Reshape({n}, heads)" for n in "qkv"
    )
    text = f"""block (float[2,{TOKENS},{WIDTH}] x, bool[2,1,1,{TOKENS}] keep) => ({outputs}) {{
        {projections} {SCORES[style]}
        vt = Transpose<perm=[0,2,1,3]>(vh) mixed = MatMul(p, vt)
        merged = Transpose<perm=[0,2,1,3]>(mixed) flat = Reshape(merged, tokens)
        projected = MatMul(flat, wo) first = Add(projected, x)
        {NORM[style].format(x="first", y="normed")}
        raised = MatMul(normed, wu) up = Add(raised, bu) {GELU[style]}
        down = MatMul(active, wd) second = Add(down, normed)
        {NORM[style].format(x="second", y="out")}
        {head} }}"""
    depth = WIDTH // HEADS
    constants = {f"w{n}": weights(WIDTH, WIDTH, seed=at) for at, n in enumerate("qkvo")}
    constants |= {f"b{n}": weights(WIDTH, seed=at) for at, n in enumerate("qkv")}
    constants |= {"wu": weights(WIDTH, 100), "bu": weights(100), "wd": weights(100, WIDTH)}
    constants |= {"gamma": 1 + weights(WIDTH), "beta": weights(WIDTH, seed=9), "epsilon": 1e-5}
    constants |= {"heads": [2, TOKENS, HEADS, depth], "tokens": [2, TOKENS, WIDTH], "last": [-1]}
    constants |= {"stacked": [2 * HEADS, TOKENS, depth], "unstacked": [2, HEADS, depth, TOKENS]}
    constants |= {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "four": 4.0, "root2": 2**0.5}
    constants |= {"lowest": np.finfo("float32").min, "minus_infinity": -np.inf}
    constants |= {"token": 3, "start": [2], "stop": [5], "axis": [1]}
    return graphs.model(text, 20, **constants)


def samples():
    """One sequence is padded in part, and sometimes the other wholly."""
    rng = np.random.default_rng(0)
    lengths = np.array([[TOKENS - at, at % 3 * 5] for at in range(6)])
    keeps = np.arange(TOKENS) < lengths[:, :, None, None, None]
    return [{"x": rng.normal(size=(2, TOKENS, WIDTH)).astype("f4"), "keep": keep} for keep in keeps]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "int8"])
@pytest.mark.parametrize("style", ["whole", "pieces"])
def test_a_block_is_seven_layers(tmp_path, style, precision):
    report = check(block(style), tmp_path, precision, samples())
    products = [
        layer for layer in report.layers if layer.op == "MatMul" and "attention" not in layer.kernel
    ]
    assert [layer.precision for layer in products] == [precision] * 4
    assert {"qm", "km", "vm"} <= set(products[0].nodes)
    assert {"Erf", "Gelu"} & set(products[2].fused)
    assert sum("attention" in layer.kernel for layer in report.layers) == 1
    assert len([layer for layer in report.layers if layer.name != "penalty"]) == 7


def test_an_override_keeps_projections_apart_and_so_does_its_plan(tmp_path):
    model = block("whole")
    report = check(model, tmp_path, "bf16", samples(), overrides={"km": "fp32"})
    precisions = {layer.name: layer.precision for layer in report.layers}
    assert [precisions[name] for name in ("qm", "km", "vm")] == ["bf16", "fp32", "bf16"]
    assert tvmprec.compile(model, tmp_path / "again.so", plan=report.plan).layers == report.layers


@pytest.mark.parametrize(
    "head", ["y = Gather<axis=1>(out, token)", "y = Slice(out, start, stop, axis)"]
)
def test_only_the_tokens_that_are_read_are_computed(tmp_path, head):
    report = check(block("whole", head=head), tmp_path, "fp32", samples())
    rows = 2 * (1 if "Gather" in head else 3)
    assert {x.name: x.operations for x in report.layers}["down"] == 2 * rows * 100 * WIDTH


def test_a_slice_does_not_part_a_convolution_from_its_epilogue(tmp_path):
    text = """g (float[1,4,6,6] x) => (float[] y) {
        c = Conv(x, w) r = Relu(c) y = Slice(r, start, stop, axis) }"""
    model = graphs.model(text, w=weights(8, 4, 3, 3), start=[2], stop=[5], axis=[1])
    assert check(model, tmp_path).layers[0].fused == ["Relu"]


def test_inner_tensors_with_a_second_reader_stay_whole(tmp_path):
    outputs = "float[] y, float[] p, float[] k, float[] g2, float[] normedc, float[] down"
    check(block("pieces", outputs, "y = Gather<axis=1>(out, token)"), tmp_path, "fp32", samples())


@pytest.mark.parametrize(("tokens", "depth"), [(197, 64), (128, 32), (1, 8), (77, 5)])
def test_attention_at_full_size(tmp_path, tokens, depth):
    """LLVM keeps the loops of a large kernel, and so reorders other things than in a small one."""
    text = f"""g (float[3,{tokens},{depth}] q, float[1,{tokens + 7},{depth}] k) => (float[] y) {{
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, k) }}"""
    assert "attention" in check(graphs.model(text), tmp_path).layers[0].kernel


def test_near_misses_are_not_taken_for_gelu(tmp_path):
    text = """g (float[4,16] x, float[4,16] z) => (float[] a, float[] b, float[] c) {
        s = Div(x, root2) e = Erf(s) t = Add(e, one) m = Mul(z, t) a = Mul(m, half)
        s2 = Mul(x, half) e2 = Erf(s2) t2 = Add(e2, one) m2 = Mul(x, t2) b = Mul(m2, half)
        s3 = Div(x, root2) e3 = Erf(s3) t3 = Add(e3, half) m3 = Mul(x, t3) c = Mul(m3, half) }"""
    check(graphs.model(text, one=1.0, half=0.5, root2=2**0.5), tmp_path)
