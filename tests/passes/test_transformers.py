"""Attention, normalization and GELU, as exporters write them."""

import pytest

import tvmprec
from tests.support import graphs
from tests.support.graphs import check, weights
from tests.support.transformers import WIDTH, block, samples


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
