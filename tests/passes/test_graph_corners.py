"""Graphs that break what the passes and the templates would like to assume."""

import numpy as np
import pytest

from tests.support.graphs import check, model, random_samples, weights


@pytest.mark.parametrize("op", ["Add", "Mul"])
def test_a_uniform_constant_spreads_a_reduction_over_its_row(op, tmp_path):
    text = f"""g (float[5,100] x) => (float[5,100] y) {{
        m = ReduceMean<axes=[-1]>(x)
        y = {op}(m, c)
    }}"""
    check(model(text, c=np.ones(100)), tmp_path)


def test_attention_weights_that_are_the_same_along_a_row(tmp_path):
    text = """g (float[2,9,8] q, float[2,8,20] k, float[2,20,8] v) => (float[2,9,8] y) {
        s = MatMul(q, k)
        m = ReduceMax<axes=[-1]>(s)
        p = Add(m, c)
        y = MatMul(p, v)
    }"""
    check(model(text, c=np.zeros(20)), tmp_path)


def test_a_projection_of_one_column_that_its_bias_widens(tmp_path):
    text = """g (float[1,12,8] x) => (float[1,2,12,8] y) {
        a = MatMul(x, wq)
        q = Add(a, b)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        r = Reshape(q, split)
        h = Transpose<perm=[0,2,1,3]>(r)
        u = Reshape(k, split)
        t = Transpose<perm=[0,2,3,1]>(u)
        s = MatMul(h, t)
        p = Softmax(s)
        y = MatMul(p, v)
    }"""
    constants = {"wq": weights(8, 1), "wk": weights(8, 8), "wv": weights(8, 8, seed=1)}
    check(model(text, b=weights(8), split=[1, 12, 2, 4], **constants), tmp_path)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_winograd_with_a_residual_and_a_gate_for_each_pixel(precision, tmp_path):
    text = """g (float[2,64,27,30] x, float[2,1,27,30] gate) => (float[2,64,27,30] y) {
        c = Conv<pads=[1,1,1,1]>(x, w)
        r = Add(x, c)
        m = Mul(r, gate)
        s = Sub(rows, m)
        y = Conv(s, mix)
    }"""
    constants = {"w": weights(64, 64, 3, 3), "mix": weights(64, 64, 1, 1), "rows": weights(27, 1)}
    tolerance = {"int8": 0.1}.get(precision, {"fp32": 1e-5}.get(precision))
    check(model(text, **constants), tmp_path, precision, tolerance=tolerance)


def test_a_row_kernel_with_several_results_inside_a_branch(tmp_path):
    text = """g (float[197,64] x, float gate) => (float[197,64] y, float[197,1] m) {
        flag = Greater(gate, zero)
        m = ReduceMean<axes=[-1]>(x)
        y = If(flag) <
            then_branch = a () => (float[197,64] p) {
                d = Sub(x, m) e = Softmax(d) p = MatMul(e, w)
            },
            else_branch = b () => (float[197,64] q) {
                f = Softmax(x) h = MatMul(f, w) q = Add(h, f)
            }
        >
    }"""
    graph = model(text, zero=0.0, w=weights(64, 64))
    check(graph, tmp_path, samples=random_samples(graph, 8))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_scaled_tensor_is_both_operand_and_residual(precision, tmp_path):
    text = """g (float[20,32] x) => (float[20,32] y) {
        s = Mul(x, c)
        p = MatMul(s, w)
        y = Add(p, s)
    }"""
    check(model(text, c=weights(32), w=weights(32, 32)), tmp_path, precision)


def test_a_comparison_leaves_a_row_kernel_and_enters_an_epilogue(tmp_path):
    text = """g (float[9,100] x) => (float[9,100] y, float[9,100] z) {
        m = ReduceMean<axes=[-1]>(x)
        above = Greater(x, m)
        positive = Greater(m, zeros)
        p = MatMul(x, w)
        y = Where(above, p, x)
        z = Cast<to=1>(positive)
    }"""
    check(model(text, zeros=np.zeros(100), w=weights(100, 100)), tmp_path)


def test_a_product_of_a_vector_and_of_scalars(tmp_path):
    text = """g (float[40] x, float[3,40] b) => (float[40] y, float[3] z, float d) {
        p = MatMul(x, w)
        s = Softmax(p)
        y = Add(s, x)
        z = MatMul(b, y)
        d = MatMul(y, x)
    }"""
    check(model(text, w=weights(40, 40)), tmp_path)


def test_a_product_of_reduced_scores_is_not_attention(tmp_path):
    text = """g (float[2,9,8] q, float[2,8,20] k, float[2,1,8] v) => (float[2,9,8] y) {
        s = MatMul(q, k)
        m = ReduceMax<axes=[-1]>(s)
        y = MatMul(m, v)
    }"""
    check(model(text), tmp_path)


def test_rows_longer_than_a_stack(tmp_path):
    text = """g (float[2,3000000] x, float[3,64] q, float[64,40000] k, float[40000,64] v)
        => (float[2,3000000] y, float[3,64] z) {
        y = Softmax(x)
        s = MatMul(q, k)
        p = Softmax(s)
        z = MatMul(p, v)
    }"""
    graph = model(text)
    check(graph, tmp_path, samples=random_samples(graph, 1), tolerance=1e-3)


def test_attention_with_constant_queries_and_shared_keys(tmp_path):
    text = """g (float[3,197,64] x) => (float[5,3,64] y) {
        k = Transpose<perm=[0,2,1]>(x)
        s = MatMul(q, k)
        p = Softmax(s)
        a = MatMul(p, x)
        y = Transpose<perm=[1,0,2]>(a)
    }"""
    check(model(text, q=weights(64, 5).T), tmp_path)


def test_attention_whose_operands_repeat_one_row(tmp_path):
    text = """g (float[1,4,1] q, float[4,1,12] k, float[12,1] v) => (float[4,4,1] y) {
        s = MatMul(q, k)
        p = Softmax(s)
        y = MatMul(p, v)
    }"""
    check(model(text), tmp_path)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "double"])
def test_planes_of_other_types(dtype, tmp_path):
    text = f"""g ({dtype}[2,3,5,37] x) => ({dtype}[2,7,39,3] y) {{
        t = Transpose<perm=[0,2,3,1]>(x)
        y = Pad(t, pads)
    }}"""
    check(model(text, pads=[0, 1, 1, 0] * 2), tmp_path)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_full_epilogue_leaves_room_for_the_weights(precision, tmp_path):
    products = [f"p{n} = Conv(x, w{n})" for n in range(34)]
    sums = [f"s{n + 1} = Add(s{n}, p{n})" for n in range(34)]
    body = " ".join([*products, "s0 = Conv(x, w0)", *sums])
    constants = {f"w{n}": weights(8, 8, 1, seed=n) for n in range(34)}
    graph = model(f"g (float[1,8,2] x) => (float[1,8,2] s34) {{ {body} }}", **constants)
    layers = {layer.name: layer for layer in check(graph, tmp_path, precision).layers}
    assert "conv" in layers["s0"].kernel


@pytest.mark.parametrize("shape", ["4,4", "4,8", "3,16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_scaled_rows_that_are_wholly_masked(tmp_path, shape, axis):
    net = model(
        f"""g (float[{shape}] x) => (float[{shape}] y) {{
            s = Mul(x, c)  y = Softmax<axis={axis}>(s)
        }}""",
        c=0.17677,
    )
    extents = [int(n) for n in shape.split(",")]
    masked = [{"x": np.full(extents, x, "float32")} for x in (-3.4e38, -1e30, -3e20, -1.1e12)]
    check(net, tmp_path, samples=masked)
