"""Inputs that are read where they lie or are bound, and outputs in the caller's arrays."""

import mmap

import numpy as np
import pytest

import tvmprec
from tests.support import graphs
from tests.support.graphs import weights
from tests.support.guarded import between_guards

SHAPE = (1, 8, 48, 64)


def network():
    text = """g (float[1,8,48,64] x, float[1,8,48,64] z) => (float[] y, float[] joined) {
        y = Conv<pads=[1,1,1,1]>(x, w) s = Sin(z) t = Mul(s, y) joined = Concat<axis=1>(t, x) }"""
    return graphs.model(text, w=weights(8, 8, 3, 3))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    (feed,) = graphs.random_samples(network(), 1)
    library = tvmprec.compile(network(), tmp_path_factory.mktemp("b") / "model.so").library
    return library, feed, [x[0] for x in graphs.reference(network(), [feed])]


def assert_right(outputs, want):
    for got, expected in zip(outputs.values(), want, strict=True):
        assert graphs.relative_error(got, expected) < 1e-5


@pytest.mark.parametrize("offset", [0, 1, 8, 24, mmap.PAGESIZE - 256, mmap.PAGESIZE - 8])
def test_any_place_between_unreadable_pages(case, offset):
    library, feed, want = case
    inputs = {name: between_guards(x, offset) for name, x in feed.items()}
    out = {
        k: between_guards(np.zeros_like(x), offset)
        for k, x in zip(("y", "joined"), want, strict=True)
    }
    with tvmprec.load(library) as model:
        outputs = model.run(inputs, out=out)
        assert all(outputs[name] is array for name, array in out.items())
        assert_right(model.run(inputs), want)
    assert_right(out, want)
    assert all(np.array_equal(inputs[name], feed[name]) for name in feed)


def test_results_are_new_arrays_and_may_overwrite_an_input(case):
    library, feed, want = case
    with tvmprec.load(library) as model:
        earlier = [model.run(feed) for _ in range(3)]
        model.run({name: -x for name, x in feed.items()})
        x = between_guards(feed["x"], 64)
        earlier.append(model.run(feed | {"x": x}, out={"y": x}))
        larger = np.zeros((2, 8, 48, 65), "float32")
        earlier.append(model.run(feed, out={"y": larger}))
    assert np.shares_memory(earlier[-1]["y"], larger)
    for outputs in earlier:
        assert_right(outputs, want)


def test_a_bound_input_is_a_copy_that_a_run_may_replace(case):
    library, feed, want = case
    with tvmprec.load(library) as model:
        model.bind({"z": (z := feed["z"].copy())})
        z[...] = 0
        assert not model.run({"x": feed["x"], "z": z})["joined"][:, :8].any()
        model.reset()
        assert_right(model.run({"x": feed["x"]}), want)
        model.bind({"z": None})
        with pytest.raises(tvmprec.Error, match="inputs are 'x'"):
            model.run({"x": feed["x"]})


def test_refusals(case):
    library, feed, want = case
    frozen, whole = np.zeros(SHAPE, "float32"), np.zeros_like(want[1])
    frozen.flags.writeable = False
    with tvmprec.load(library) as model:
        for message, out in [
            ("no output 'x'", {"x": whole}),
            ("array of float32", {"y": np.zeros(SHAPE)}),
            ("writable", {"y": frozen}),
            ("contiguous", {"y": whole[:, ::2]}),
            ("shape of 4 axes", {"y": whole[0]}),
            ("1x7x48x64. Give one of 1x8x48x64", {"y": whole[:, :7]}),
            ("overlaps", {"y": whole[:, :8], "joined": whole}),
            ("must be", [whole]),
        ]:
            with pytest.raises(tvmprec.Error, match=message):
                model.run(feed, out=out)
        for message, inputs in [("no input 'y'", {"y": whole}), ("Pass 1x8x48x64", {"x": whole})]:
            with pytest.raises(tvmprec.Error, match=message):
                model.bind(inputs)
        assert_right(model.run(feed), want)
