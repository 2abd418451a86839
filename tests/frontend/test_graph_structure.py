"""Branches, loops, functions, sequences and odd outputs."""

import itertools
import re

import numpy as np
import onnx
import pytest
from onnx import helper, parser

import tvmprec
from tests.support.calls import assert_matches, normal, same
from tests.support.graphs import check, model, random_samples, reference, results, weights


def test_branches_nested_and_constant(tmp_path):
    branching = model(
        """g (bool p, bool[1] q, float[1,4,5,5] x)
            => (float[1,4,5,5] y, float z, float[1,4,5,5] k) {
            y, z = If(p) <
                then_branch = a () => (float[1,4,5,5] t, float u) {
                    c = Conv<pads=[1,1,1,1]>(x, w)
                    t = If(q) <
                        then_branch = aa () => (float[1,4,5,5] r) { r = Relu(c) },
                        else_branch = ab () => (float[1,4,5,5] r) { r = Add(c, x) }>
                    u = Constant<value=float {1}>()
                },
                else_branch = b () => (float[1,4,5,5] t, float u) {
                    t = Identity(x)
                    u = ReduceMax<keepdims=0>(x)
                }>
            size = Size(x)
            is_large = Greater(size, ten)
            k = If(is_large) <
                then_branch = d () => (float[1,4,5,5] n) { n = Neg(y) },
                else_branch = e () => (float[1,4,5,5] n) { n = Mul(y, y) }>
        }""",
        w=weights(4, 4, 3, 3),
        ten=10,
    )
    samples = [
        {"p": np.array(p), "q": np.array([q]), "x": normal(1, 4, 5, 5, seed=seed)}
        for seed, (p, q) in enumerate(itertools.product([True, False], repeat=2))
    ]
    assert_matches(branching, samples, tmp_path)


def test_an_index_is_checked_at_run_time_only_where_it_is_used(tmp_path):
    guarded = model(
        """g (bool p, int64[2] i) => (float[2,3] y) {
            y = If(p) <
                then_branch = a () => (float[2,3] t) { t = Gather(table, i) },
                else_branch = b () => (float[2,3] e) { e = Identity(other) }>
        }""",
        table=(table := normal(4, 3)),
        other=(other := normal(2, 3)),
    )
    with tvmprec.load(tvmprec.compile(guarded, tmp_path / "model.so").library) as loaded:
        for index in (4, -5, 2**32):
            with pytest.raises(tvmprec.Error, match=r"'t'.*out of range"):
                loaded.run({"p": True, "i": [0, index]})
        assert np.array_equal(loaded.run({"p": False, "i": [0, 4]})["y"], other)
        assert np.array_equal(loaded.run({"p": True, "i": [-4, 3]})["y"], table[[0, 3]])


def test_loops_scans_and_sequences(tmp_path):
    looping = model(
        """g (float[3,4] x, bool p)
            => (float[4] sum, float[4,3] every, float[3,4] y, float[9,4] all) {
            sum, every = Scan(zeros, x) <
                num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
                body = step (float[4] before, float[4] row) => (float[4] after, float[4] shown) {
                    mixed = MatMul(before, w)
                    after = Add(mixed, row)
                    shown = Tanh(after)
                }>
            none = SequenceEmpty()
            y, list = Loop(nine, yes, x, none) <
                body = trip (int64 i, bool go, float[3,4] a, seq(float) s)
                    => (bool on, float[3,4] b, seq(float) t) {
                    on = Less(i, two)
                    rows = SplitToSequence<keepdims=0>(x)
                    own = SequenceAt(rows, i)
                    b = If(p) <
                        then_branch = u () => (float[3,4] r) { r = Mul(a, own) },
                        else_branch = v () => (float[3,4] r) { r = Sub(a, sum) }>
                    t = SequenceInsert(s, b)
                }>
            all = ConcatFromSequence<axis=0>(list)
        }""",
        zeros=np.zeros(4),
        w=weights(4, 4),
        nine=9,
        two=2,
        yes=True,
    )
    samples = [{"x": normal(3, 4), "p": np.array(p)} for p in (True, False)]
    assert_matches(looping, samples, tmp_path)


def test_empty_tensors(tmp_path):
    empty = model(
        """g (float[N,3] past, float[2,3] x) => (float[2,3] y, float[3] top, float[0,2] none) {
            scaled = Relu(past)
            y = Concat<axis=0>(scaled, x)
            top = ReduceMax<axes=[0], keepdims=0>(scaled)
            nothing = Slice(x, one, one)
            none = MatMul(nothing, w)
        }""",
        one=[1],
        w=weights(3, 2),
    )
    sample = {"past": normal(0, 3), "x": normal(2, 3)}
    library = tvmprec.compile(empty, tmp_path / "model.so", shapes={"past": (0, 3)}).library
    assert all(map(same, results(library, [sample]), reference(empty, [sample])))


def test_local_functions(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17, "my": 1]>
        g (float[2,3] x) => (float[2,3] y) { h = my.Outer<a=0.5>(x) y = my.Outer<a=0.1>(h) }
        <domain: "my", opset_import: ["": 17, "my": 1]>
        Outer<a>(x) => (y) { h = my.Inner(x) y = LeakyRelu<alpha: float = @a>(h) }
        <domain: "my", opset_import: ["": 17]>
        Inner(x) => (y) { y = Add(x, x) }"""
    check(parser.parse_model(text), tmp_path)


def test_outputs_that_are_inputs_constants_or_repeated(tmp_path):
    odd = model(
        """g (float[2] x, float s, float[3] unused)
            => (float[2] x, float[2] c, float[2] y, float[2] same, float[2] y, float t) {
            y = Mul(x, s)
            same = Identity(y)
            t = Identity(s)
        }""",
        c=[1.0, 2.0],
    )
    with tvmprec.load(tvmprec.compile(odd, tmp_path / "model.so").library) as loaded:
        got = loaded.run({"x": [3.0, 4.0], "s": 2.0, "unused": np.zeros(3)})
    want = {"x": [3, 4], "c": [1, 2], "y": [6, 8], "same": [6, 8], "t": 2}
    assert [(name, array.tolist()) for name, array in got.items()] == list(want.items())


def test_odd_names(tmp_path):
    names = ["input.1", 'a "b"\\n */ %s??/', "0", "größe:0\n", "main", "x'"]
    nodes = [
        helper.make_node(kind, [source], [result], name="same name")
        for kind, (source, result) in zip(
            ["Relu", "Softmax", "Neg", "Transpose", "Exp"], itertools.pairwise(names), strict=True
        )
    ]
    ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3, 3]) for name in names]
    odd = helper.make_model_gen_version(
        helper.make_graph(nodes, "g", ports[:1], ports[1:]),
        opset_imports=[helper.make_opsetid("", 17)],
    )
    samples = random_samples(odd)
    want = reference(_without_node_names(odd), samples)
    with tvmprec.load(tvmprec.compile(odd, tmp_path / "model.so").library) as loaded:
        got = loaded.run(samples[0])
    assert list(got) == names[1:]
    assert all(same(got[name], array[0]) for name, array in zip(got, want, strict=True))


def _without_node_names(onnx_model):
    """ONNX Runtime refuses names that repeat."""
    copy = onnx.load_model_from_string(onnx_model.SerializeToString())
    for node in copy.graph.node:
        node.name = ""
    return copy


def choice(flag, first, second, result="y"):
    """Each body writes its result as `$`."""
    sides = (
        f"{side}_branch = g () => (float[1,4] {result}r) {{ {body.replace('$', result + 'r')} }}"
        for side, body in (("then", first), ("else", second))
    )
    return f"{result} = If({flag}) <{', '.join(sides)}>"


FITS = "$ = MatMul(x, w)"


def branching(body):
    text = f"g (float[1,N] x, bool p, bool q) => (y) {{ {body} }}"
    constants = {"w": weights(8, 4), "v": weights(6, 4), "k": weights(1, 1, 9), "first": [0]}
    return model(text, **constants, ninth=[8], two=2, yes=True)


def test_a_branch_for_other_shapes_fails_only_the_runs_that_take_it(tmp_path):
    nested = choice(
        "p", choice("q", "h = MatMul(x, v) $ = Relu(h)", FITS, "z") + " $ = Neg(z)", FITS
    )
    source, x = branching(nested), normal(1, 8)
    samples = [{"x": x, "p": np.array(p), "q": np.array(not p)} for p in (True, False)]
    with pytest.warns(UserWarning, match=r"then branch of node 'z'.*fails.*'h' \(MatMul\)"):
        # Calibration computes `z` in every run, whatever `p` is.
        report = check(source, tmp_path, "int8", samples, shapes={"x": (1, 8)})
    assert "int8" in {layer.precision for layer in report.layers}
    with tvmprec.load(report.library) as loaded:
        before = loaded.run(samples[0])["y"]
        with pytest.raises(tvmprec.Error, match=r"'z'.*branch"):
            loaded.run({"x": x, "p": True, "q": True})
        assert np.array_equal(loaded.run(samples[0])["y"], before)


@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        (choice("p", FITS, "u = Unsqueeze(x, first) c = Conv(u, k) $ = Flatten(c)"), None),
        (choice("p", FITS, "$ = Gather<axis=1>(x, ninth)"), None),
        (choice("p", FITS, "$ = Relu(x)"), None),
        (choice("p", FITS, choice("q", *["$ = MatMul(x, v)"] * 2, "z") + " $ = Neg(z)"), None),
        (choice("p", *["$ = MatMul(x, v)"] * 2), "'y'.*not valid.*MatMul"),
        (choice("yes", "$ = MatMul(x, v)", FITS), "MatMul.*not valid"),
        (choice("p", FITS, "$ = Dropout(x, , yes)"), "training mode"),
    ],
    ids=["window", "index", "result", "nested", "both", "always taken", "unsupported"],
)
def test_which_branches_count_as_not_fitting(body, refusal, tmp_path, recwarn):
    onnx.save(branching(body), tmp_path / "net.onnx")
    found = tvmprec.inspect(tmp_path / "net.onnx", shapes={"x": (1, 8)})["refusal"]
    assert re.search(refusal, found) if refusal else found is None
    assert any("else branch of node 'y'" in str(x.message) for x in recwarn) == (not refusal)
