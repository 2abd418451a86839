"""Loops stay loops: with any count, with a condition, nested, and with state that grows."""

import numpy as np
import pytest

import tvmprec
from tests.support.calls import normal
from tests.support.graphs import model, weights
from tests.support.ranged import check
from tvmprec import Dim
from tvmprec.frontend.importer import import_model
from tvmprec.pipeline import reading


def counted(declared="int64 n", **constants):
    """The two carried tensors trade places, so neither may be overwritten before it is read."""
    text = f"""g (float[2,8] x{", " * bool(declared)}{declared})
        => (float[2,8] a, float[2,8] b, float[N,2,8] all) {{
        a, b, all = Loop(n, yes, x, x) <body = step (int64 i, bool c, float[2,8] p, float[2,8] q)
            => (bool d, float[2,8] r, float[2,8] s, float[2,8] t) {{
            d = Identity(c)  m = MatMul(q, w)  k = Cast<to=1>(i)  h = Add(m, k)
            r = Sin(h)  s = Identity(p)  t = Neg(p)
        }}>
    }}"""
    return model(text, w=weights(8, 8) / 2, yes=True, **constants)


def test_a_count_that_is_an_input(tmp_path):
    feeds = [{"x": normal(2, 8), "n": np.array(n)} for n in (3, 40, 0, 1)]
    library = check(counted(), feeds, tmp_path, max_length=40).model
    assert library.outputs[2].shape == (40, 2, 8)
    with pytest.raises(tvmprec.Error, match=r"\(Loop\).* of 41, and max_length is 40"):
        library.run(feeds[0] | {"n": np.array(41)})
    assert library.run(feeds[0] | {"n": np.array(-5)})["all"].shape == (0, 2, 8)


def test_code_does_not_grow_with_a_known_count_and_shapes_stay_fixed(tmp_path):
    short, long = (tvmprec.compile(counted("", n=n), tmp_path / f"{n}.so") for n in (9, 3000))
    assert abs(long.size - short.size) < 5000
    assert tvmprec.load(long.library).outputs[2].shape == (3000, 2, 8)
    check(counted("", n=9), [{"x": normal(2, 8)}], tmp_path)


HALVING = model(
    """g (float[3] x) => (float[3] y, float[N] sizes) {
        y, sizes = Loop(, yes, x) <body = step (int64 i, bool c, float[3] p)
            => (bool d, float[3] q, float size) {
            q = Mul(p, half)  size = ReduceL1<keepdims=0>(q)  d = Greater(size, half)
        }>
    }""",
    yes=True,
    half=0.5,
)


def test_a_condition_ends_a_loop_and_max_length_an_endless_one(tmp_path):
    feeds = [{"x": np.full(3, x, "f4")} for x in (100, 0, 1e5)]
    library = check(HALVING, feeds, tmp_path, max_length=20).model
    assert library.run(feeds[2])["sizes"].shape == (20,)
    for value in (2e5, np.inf):
        with pytest.raises(tvmprec.Error, match=r"\(Loop\).*max_length is 20"):
            library.run({"x": np.full(3, value, "f4")})
    assert library.run(feeds[1])["sizes"].shape == (1,)


def test_nested_loops_and_a_tensor_that_grows(tmp_path):
    source = model(
        """g (float[4] x, int64 n) => (float[N] y) {
            y = Loop(n, yes, none) <body = outer (int64 i, bool c, float[K] so_far)
                => (bool d, float[M] longer) {
                d = Identity(c)
                last, terms = Loop(i, yes, x) <body = inner (int64 j, bool e, float[4] p)
                    => (bool f, float[4] q, float term) {
                    f = Identity(e)  q = Cos(p)  term = ReduceSum<keepdims=0>(q)
                }>
                total = ReduceSum(terms)
                longer = Concat<axis=0>(so_far, last, total)
            }>
        }""",
        yes=True,
        none=np.zeros(0),
    )
    feeds = [{"x": normal(4), "n": np.array(n)} for n in (5, 0, 1, 12)]
    library = check(source, feeds, tmp_path, max_length=60).model
    with pytest.raises(tvmprec.Error, match="grows to 65, and max_length allows 60"):
        library.run(feeds[0] | {"n": np.array(13)})


def test_scan_along_an_axis_that_varies(tmp_path):
    source = model(
        """g (float[N,L,3] x, float[N,3] first) => (float[N,3] last, float[N,3,L] all) {
            last, all = Scan(first, x) <
                num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                scan_output_axes=[-1], scan_output_directions=[1],
                body = step (float[N,3] p, float[N,3] row) => (float[N,3] q, float[N,3] r) {
                    s = Add(p, row)  q = Tanh(s)  r = Neg(q)
                }>
        }"""
    )
    feeds = [{"x": normal(n, k, 3), "first": normal(n, 3)} for n, k in ((1, 1), (4, 30), (2, 7))]
    check(source, feeds, tmp_path, shapes={"x": (Dim(1, 4), Dim(1, 30), 3)})


def test_bags_that_are_gathered_in_a_sequence(tmp_path):
    """As PyTorch exports EmbeddingBag."""
    source = model(
        """g (float[L,4] rows, int64[B] offsets) => (float[B,4] y) {
            bags = Size(offsets)  length = Shape<end=1>(rows)
            ends = Concat<axis=0>(offsets, length)
            empty = SequenceEmpty()  go = Less(zero, bags)
            n, parts = Loop(, go, zero, empty) <body = step
                (int64 i, bool c, int64 at, seq(float) old)
                => (bool d, int64 next, seq(float) new) {
                a = Reshape(at, minus)  b = Add(a, one)  e = Add(b, one)
                start = Slice(ends, a, b)  end = Slice(ends, b, e)  is_empty = Equal(start, end)
                part = If(is_empty) <
                    then_branch = t () => (float[1,4] p) { p = Identity(blank) },
                    else_branch = f () => (float[1,4] q) {
                        own = Slice(rows, start, end)  q = ReduceMax<axes=[0]>(own)
                    }>
                new = SequenceInsert(old, part)  next = Add(at, one)  d = Less(next, bags)
            }>
            y = ConcatFromSequence<axis=0>(parts)
        }""",
        zero=0,
        one=1,
        minus=[-1],
        blank=np.zeros((1, 4)),
    )
    runs = [(9, [0, 2, 2, 7]), (1, [0]), (20, [0, 19, 20])]
    feeds = [{"rows": normal(n, 4), "offsets": np.array(offsets)} for n, offsets in runs]
    check(source, feeds, tmp_path, shapes={"rows": (Dim(1, 20), 4), "offsets": (Dim(1, 5),)})


def test_branches_of_different_lengths(tmp_path):
    source = model(
        """g (float[L] x, bool twice) => (float[N] y) {
            z = If(twice) <
                then_branch = t () => (float[A] a) { a = Concat<axis=0>(x, x) },
                else_branch = f () => (float[B] b) { b = Slice(x, one, three) }>
            y = Neg(z)
        }""",
        one=[1],
        three=[3],
    )
    feeds = [{"x": normal(n), "twice": np.array(c)} for n in (1, 9) for c in (True, False)]
    check(source, feeds, tmp_path, shapes={"x": (Dim(1, 9),)})


@pytest.mark.parametrize("precision, tolerance", [("bf16", 0.03), ("int8", 0.08)])
def test_a_recurrent_layer_in_lower_precisions(tmp_path, precision, tolerance):
    source = model(
        """g (float[L,1,32] x) => (float[L,1,1,16] y) {
            a = MatMul(x, first)  h = LSTM<hidden_size=32>(a, w, r)  y = MatMul(h, last)
        }""",
        first=weights(32, 32),
        w=weights(32, 128).T[None],
        r=weights(32, 128, seed=1).T[None],
        last=weights(32, 16),
    )
    feeds = [{"x": normal(n, 1, 32)} for n in (1, 12, 50, 7)]
    shapes = {"x": (Dim(1, 50), 1, 32)}
    report = tvmprec.compile(
        source, tmp_path / "m.so", precision=precision, calibration=feeds, shapes=shapes
    )
    assert precision in {layer.precision for layer in report.layers}
    assert 0 < report.errors["y"] < tolerance
    assert tvmprec.compare(source, report.library, feeds).outputs["y"] == pytest.approx(
        report.errors["y"]
    )


def test_what_was_stored_for_unrolled_steps_still_applies(tmp_path, monkeypatch):
    """CUDA makes such plans, and the first release made such statistics."""
    source = model(
        """g (float[6,2,32] x) => (float[6,2,16] y) {
            h = LSTM<hidden_size=32>(x, w, r)  s = Squeeze(h, one)  y = MatMul(s, v)
        }""",
        w=weights(32, 128).T[None],
        r=weights(32, 128, seed=1).T[None],
        v=weights(32, 16),
        one=[1],
    )
    feeds = [{"x": normal(6, 2, 32, seed=seed)} for seed in range(8)]
    int8 = {"precision": "int8", "output": tmp_path / "m.so"}
    plan = tvmprec.compile(source, **int8, target="cuda-sm80", calibration=feeds).plan
    with monkeypatch.context() as patch:
        patch.setattr(reading, "import_model", lambda *given, **_: import_model(*given))
        old = tvmprec.calibrate(source, feeds[:4])
    new = tvmprec.calibrate(source, feeds[4:])
    assert old.tensors.keys() != new.tensors.keys()
    for stored in ({"plan": plan}, {"calibration": old}, {"calibration": old.merge(new)}):
        report = tvmprec.compile(source, **int8, **stored)
        assert [layer.precision for layer in report.layers] == ["int8", "fp32", "int8"]
        assert tvmprec.compare(source, report.library, feeds).outputs["y"] < 0.05
