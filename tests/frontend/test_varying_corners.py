"""Sizes that are awkward in only some runs: empty, 1, or valid only where a branch guards them."""

import numpy as np
import pytest

import tvmprec
from tests.support.calls import normal, op
from tests.support.graphs import model, weights
from tests.support.ranged import assert_ranged, check
from tvmprec import Dim

NUMBERS = {"zero": 0, "one": 1, "first": [0], "next": [1], "three": [3], "flat": [-1]}


def test_a_fixed_length_at_a_start_that_varies(tmp_path):
    last, tail = (op("Slice", "x", [-n], [2**62], [1]) for n in (1, 3))
    cases = [op("Relu", last), op("Sub", "x", last), op("Neg", tail)]
    assert_ranged(cases, {"x": (2, "t", 8)}, {"t": Dim(3, 40)}, [(3,), (40,), (9,)], tmp_path)


GUARDED = """g (float[N,32] x) => (float[] y) {{
    count = Size(x)  few = Less(count, least)
    y = If(few) <then_branch = t () => (float[] a) {{ a = Identity(blank) }},
        else_branch = e () => (float[] b) {{ m = MatMul(x, w)  {} }}>
}}"""


@pytest.mark.parametrize(
    ("precision", "body"),
    [
        ("fp32", "at = ArgMax<axis=0>(m)  b = Cast<to=1>(at)"),
        ("fp32", "b, at = TopK<axis=0>(m, three)"),
        ("bf16", "top, at = TopK<axis=0>(m, three)  b = MatMul(top, w)"),
    ],
)
def test_a_branch_that_is_not_taken_needs_nothing(tmp_path, precision, body):
    source = model(
        GUARDED.format(body), least=96, blank=np.zeros((1, 32)), w=weights(32, 32), **NUMBERS
    )
    feeds = [{"x": normal(n, 32)} for n in (0, 9, 2, 3)]
    tolerance = 1e-4 if precision == "fp32" else 0.05
    check(source, feeds, tmp_path, tolerance, shapes={"x": (Dim(0, 9), 32)}, precision=precision)


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_samples_follow_their_branch(tmp_path, precision):
    text = GUARDED.format("top, at = TopK<axis=0>(m, three)  b = MatMul(top, w)")
    source = model(text, least=96, blank=np.ones((1, 32)), w=weights(32, 32), **NUMBERS)
    samples = [{"x": normal(n % 10, 32, seed=n)} for n in range(40)]
    options = {"max_error": 0.2} if precision == "auto" else {}
    options |= {"shapes": {"x": (Dim(0, 9), 32)}, "precision": precision, "calibration": samples}
    library = check(source, samples[:10], tmp_path, 0.1, **options)
    found = tvmprec.compare(source, library.report.library, samples)
    assert max(layer.error for layer in found.layers) < 0.1


def test_a_branch_that_is_taken_checks_its_sizes(tmp_path):
    text = GUARDED.format("[best] b, at = TopK<axis=0>(m, three)")
    source = model(text, least=1, blank=np.zeros((1, 32)), w=weights(32, 32), **NUMBERS)
    library = check(source, [{"x": normal(0, 32)}], tmp_path, shapes={"x": (Dim(0, 9), 32)})
    with pytest.raises(tvmprec.Error, match=r"best.*k is 3, of 2"):
        library.run({"x": normal(2, 32)})


def repeated(body, trips="trips"):
    return f"""Loop({trips}, yes, start) <body = step (int64 i, bool c, float[4] s)
        => (bool go, float[4] t) {{ {body} }}>"""


@pytest.mark.parametrize(
    "branch",
    [
        "a = " + repeated("go = Identity(c)  r = Gather(x, d)  u = Add(s, r)  t = Tanh(u)"),
        "a = " + repeated("go = Identity(c)  k = Add(i, d)  r = Gather(x, k)  t = Add(s, r)"),
        "a = " + repeated("k = Add(i, zero)  go = Less(k, d)  t = Tanh(s)", '""'),
        """k = Mul(d, d)  r = Range(zero, k, one)  f = Cast<to=1>(r)  m = ReduceMax(f)
        a = Mul(start, m)""",
        """k = Add(order, d)  r = Gather(x, k)  u = Unsqueeze(r, next)
        all, last = GRU<hidden_size=4>(u, w, w)  a = Reshape(last, flat)""",
    ],
)
def test_a_branch_that_is_not_taken_skips_its_loops_and_lengths(tmp_path, branch):
    text = f"""g (float[12,4] x, float[4] start, int64 d) => (float[4] y) {{
        small = Less(d, five)
        y = If(small) <then_branch = t () => (float[4] a) {{ {branch} }},
            else_branch = e () => (float[4] b) {{ b = Neg(start) }}>
    }}"""
    known = {"five": 5, "order": np.arange(8), "w": weights(1, 12, 4)}
    feeds = [{"x": normal(12, 4), "start": normal(4), "d": np.array(d)} for d in (9999, 2, 9999, 4)]
    check(model(text, trips=8, yes=True, **known, **NUMBERS), feeds, tmp_path)


@pytest.mark.parametrize(
    ("flag", "branch", "other"),
    [
        ("Greater(i, zero)", "q = Div(d, i)  a = Cast<to=1>(q)", "b = ReduceMax<keepdims=0>(s)"),
        ("Less(i, most)", "k = Add(i, one)  a = Gather(start, k)", "b = Cast<to=1>(i)"),
        ("Greater(i, d)", "a = Gather(x, d)", "b = Neg(s)"),
    ],
)
def test_a_branch_in_a_loop_guards_each_trip(tmp_path, flag, branch, other):
    body = f"""go = Identity(c)  flag = {flag}
        f = If(flag) <then_branch = t () => (float[] a) {{ {branch} }},
            else_branch = e () => (float[] b) {{ {other} }}>
        t = Add(s, f)"""
    text = f"g (float[12,4] x, float[4] start, int64 d) => (float[4] y) {{ y = {repeated(body)} }}"
    feeds = [{"x": normal(12, 4), "start": normal(4), "d": np.array(d)} for d in (99, 2)]
    check(model(text, trips=8, yes=True, most=3, **NUMBERS), feeds, tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "e = Add(u, next)  h = Slice(x, u, e, first)  f = Squeeze(h)",
        "e = Add(u, three)  h = Slice(x, u, e, first)  f = ReduceMax<axes=[0]>(h)",
        "e = Add(u, next)  h = Slice(x, first, e, first)  q = Squeeze(h)  f = ReduceMax(q)",
        "n = Gather(table, i)  r = Range(zero, n, one)  q = Cast<to=1>(r)  f = ReduceMax(q)",
        """late = Greater(i, zero)  f = If(late) <
            then_branch = t () => (float[4] a) {
                e = Sub(u, next)  h = Slice(x, e, u, first)  a = Squeeze(h, first) },
            else_branch = o () => (float[4] b) { b = Neg(s) }>""",
    ],
)
def test_sizes_that_differ_from_one_of_a_fixed_number_of_trips_to_the_next(tmp_path, body):
    text = f"""g (float[6,4] x, float[4] start) => (float[4] y) {{
        y = Loop(trips, yes, start) <body = step (int64 i, bool c, float[4] s)
            => (bool d, float[4] next_s) {{
            d = Identity(c)  u = Unsqueeze(i, first)  {body}
            sum = Add(s, f)  next_s = Reshape(sum, flat) }}>
    }}"""
    source = model(text, trips=6, yes=True, table=3000 + np.arange(6) ** 2, **NUMBERS)
    check(source, [{"x": normal(6, 4), "start": normal(4)}], tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        """count, r = Loop(trips, yes, zero, x) <body = step (int64 i, bool c, int64 n, float[4] s)
            => (bool d, int64 m, float[4] t) { d = Identity(c)  m = Add(n, many)  t = Tanh(s) }>""",
        """total, r = Loop(trips, yes, half, x) <body = step (int64 i, bool c, float n, float[4] s)
            => (bool d, float m, float[4] t) { d = Identity(c)  m = Add(n, n)  t = Tanh(s) }>
        whole = Cast<to=7>(total)  count = Mul(whole, many)""",
        """r, all = Loop(trips, yes, x) <body = step (int64 i, bool c, float[4] s)
            => (bool d, float[4] t, int64 m) { d = Identity(c)  m = Mul(i, many)  t = Tanh(s) }>
        count = ReduceSum<keepdims=0>(all)""",
        """rows = Expand(x, shape)  count, r = Scan(zero, x, rows) <num_scan_inputs=1,
            body = step (int64 n, float[4] s, float[4] row) => (int64 m, float[4] t) {
                m = Add(n, many)  t = Mul(s, row) }>""",
    ],
)
def test_a_counter_of_fixed_trips_is_a_fixed_size(tmp_path, nodes):
    text = f"""g (float[4] x) => (float[N] y) {{
        {nodes}  repeats = Unsqueeze(count, first)  y = Tile(r, repeats)
    }}"""
    source = model(text, trips=6, yes=True, many=500, half=0.5, shape=[6, 4], **NUMBERS)
    library = check(source, [{"x": normal(4)}], tmp_path)
    assert library.model.outputs[0].shape == library.run({"x": normal(4)})["y"].shape


def test_a_squeeze_without_axes_may_meet_a_length_of_one(tmp_path):
    text = """g (float[5] x) => (float[] y) {
        n = NonZero(x)  t = Transpose(n)  i = Squeeze(t)  j = Reshape(i, flat)  y = Gather(x, j)
    }"""
    feeds = [{"x": np.float32(x)} for x in ([1, 0, 2, 0, 3], [0, 0, 1, 0, 0], [0] * 5)]
    check(model(text, flat=[-1]), feeds, tmp_path)
    copying = check(model(text, flat=[0]), feeds[:1], tmp_path)
    with pytest.raises(tvmprec.Error, match="names no axes"):
        copying.run(feeds[1])


def test_a_tensor_that_calibration_saw_only_empty_stays_in_floats(tmp_path):
    text = """g (float[40,32] x) => (float[] y) {
        g = Gather<axis=1>(x, zero)  c = Greater(g, low)  s = Compress<axis=0>(x, c)
        r = Relu(s)  [head] y = MatMul(r, w)
    }"""
    source = model(text, zero=0, low=0.0, w=weights(32, 16))
    samples = [{"x": -abs(normal(40, 32, seed=seed))} for seed in range(3)]
    feeds = [{"x": normal(40, 32)}]
    library = check(source, feeds, tmp_path, precision="int8", calibration=samples)
    assert "empty in every" in next(x for x in library.report.layers if x.name == "head").reason


def test_a_range_of_floats_with_no_count_fails(tmp_path):
    source = model("g (float a, float b, float d) => (float[N] y) { y = Range(a, b, d) }")
    loaded = tvmprec.load(tvmprec.compile(source, tmp_path / "m.so").library)
    for ends in [(0.0, 1.0, 0.0), (0.0, np.nan, 1.0), (0.0, 1e30, 1.0)]:
        with pytest.raises(tvmprec.Error, match="max_length"):
            loaded.run(dict(zip("abd", ends, strict=True)))
    assert loaded.run({"a": 3.0, "b": 1.0, "d": 1.0})["y"].size == 0
