"""A convolution stores through the shuffle that follows it, and does the work on that map."""

import numpy as np
import pytest

from tests.support import graphs, ranged
from tests.support.calls import normal
from tests.support.graphs import check, weights
from tests.support.templates import Layers, wide_target
from tvmprec import Dim
from tvmprec.schedules import targets


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_convolution_stores_through_its_shuffle_and_into_a_skip(tmp_path, precision):
    layers, pads, shuffle = Layers(), "pads=[1,0,1,1]", 'DepthToSpace<blocksize=2, mode="CRD">'
    for grow, shape in [
        ("ConvTranspose<strides=[2,2]>(c@, t@, b@)", (16, 20, 2, 2)),
        (f"ConvTranspose<strides=[2,3], {pads}>(c@, t@, b@)", (16, 20, 4, 5)),
        (f"Conv<pads=[1,1,1,1]>(c@, t@) u@ = {shuffle}(g@)", (80, 16, 3, 3)),
    ]:  # fmt: skip
        body = f"""c@ = Conv(x@, w@) {"g" if "Depth" in grow else "u"}@ = {grow}
            s@ = Sigmoid(u@) a@ = Mul(u@, s@) skip@ = Conv(a@, k@) p@ = Conv(skip@, k@)
            j@ = Concat<axis=1>(p@, skip@) y@ = Conv(j@, v@)"""
        constants = {"t": weights(*shape), "b": weights(20), "k": weights(20, 20, 1, 1)}
        layers.add(
            (2, 16, 16, 17), body, w=weights(16, 16, 1, 1), v=weights(16, 40, 1, 1), **constants
        )
    report = check(
        layers.model(),
        tmp_path,
        precision,
        tolerance=0.05 if precision == "int8" else 1e-5,
        target="x86-sse2",
    )
    assert not [x.name for x in report.layers if "generic" in x.kernel or "concat" in x.kernel]
    check(layers.model(), tmp_path, precision, tolerance=0.05 if precision == "int8" else 1e-5)


@pytest.mark.parametrize("height", [9, Dim(1, 12)])
def test_a_bare_shuffle_is_stored_straight_into_a_concatenation(tmp_path, height):
    text = """g (float[2,16,h,7] x) => (float[] y) {
        u = ConvTranspose<strides=[2,3]>(x, t, b) p = Conv(u, k) j = Concat<axis=1>(p, u)
        y = Conv(j, v) }"""
    sizes = {"t": (16, 24, 2, 3), "b": (24,), "k": (24, 24, 1, 1), "v": (16, 48, 1, 1)}
    model = graphs.model(text, **{name: weights(*shape) for name, shape in sizes.items()})
    samples, shapes = [{"x": weights(2, 16, 9, 7).astype("float32")}], {"x": (2, 16, height, 7)}
    report = check(model, tmp_path, samples=samples, shapes=shapes, tolerance=1e-5)
    assert not [x.name for x in report.layers if x.kernel.endswith(("generic", "concat"))]


def upscaler(side, mode, resize, window=3):
    """What follows its shuffle reads operands of every shape."""
    text = f"""g (float[2,3,h,w] x, float[2,1,1,1] gain) => (float[] y) {{
        a = Conv(x, stem) c = Conv<pads={[window // 2] * 4}>(a, last, bias)
        d = DepthToSpace<blocksize={side}, mode="{mode}">(c)
        u = Resize<mode="{resize}">(x, , scales) s = Add(u, d) m = Mul(s, tint)
        t = Tanh(m) y = Mul(t, gain) }}"""
    filters = 3 * side**2
    sizes = {"stem": (32, 3, 1, 1), "last": (filters, 32, window, window), "bias": (filters,)}
    constants = {name: weights(*shape) for name, shape in sizes.items()}
    return graphs.model(text, scales=[1.0, 1.0, side, side], tint=weights(3, 1, 1), **constants)


UPSCALERS = [(2, "DCR", "cubic", 1), (3, "CRD", "nearest", 3), (4, "CRD", "linear", 3)]


@pytest.mark.parametrize(
    ("options", "precision"), list(zip(UPSCALERS, ["bf16", "int8", "fp32"], strict=True))
)
@pytest.mark.parametrize("target", ["native", "wide"])
def test_an_upscaler_ends_in_its_convolution(tmp_path, monkeypatch, options, precision, target):
    wide_target(monkeypatch)
    if not targets.runs_on_host(targets.find_target(target)):
        pytest.skip(f"this CPU cannot run {target}")
    samples = [{"x": normal(2, 3, 19, 22), "gain": normal(2, 1, 1, 1)}]
    shapes = {"x": (2, 3, 19, 22)}
    report = check(upscaler(*options), tmp_path, precision, samples, shapes=shapes, target=target)
    assert report.layers[-1].name == "c"


@pytest.mark.parametrize("options", UPSCALERS)
def test_an_upscaler_of_any_size(tmp_path, options):
    sizes = [(1, 1), (5, 30), (21, 13), (24, 30)]
    feeds = [{"x": normal(2, 3, *size), "gain": normal(2, 1, 1, 1)} for size in sizes]
    shapes = {"x": (2, 3, Dim(1, 24, 24), Dim(1, 30, 30))}
    library = ranged.check(upscaler(*options), feeds, tmp_path, shapes=shapes)
    assert library.model.layers[-1].name == "c"


@pytest.mark.parametrize("height", [9, Dim(2, 12)])
def test_a_cropped_map_meets_other_tensors(tmp_path, height):
    """Runs that a crop drops must read nothing outside them."""
    text = """g (float[2,16,h,7] x) => (float[] y, float[] image) {
        u = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, t) r = Resize(x, , twice)
        s = Add(u, r) a = Relu(s) y = Conv(a, k)
        c = Conv(x, planes) d = DepthToSpace<blocksize=4, mode="CRD">(c)
        e = Slice(d, starts, ends, axes) n = Sub(e, ramp) image = Where(mask, e, n) }"""
    sizes = {"t": (16, 16, 4, 4), "k": (16, 16, 1, 1), "planes": (32, 16, 1, 1), "ramp": (2, 1, 22)}
    model = graphs.model(
        text, twice=[1.0, 1.0, 2.0, 2.0], starts=[3, 2], ends=[-1, -4], axes=[2, 3],
        mask=np.arange(22) % 3 == 0, **{k: weights(*x) for k, x in sizes.items()},
    )  # fmt: skip
    feeds = [{"x": normal(2, 16, h, 7)} for h in ([9] if isinstance(height, int) else [2, 7, 12])]
    library = ranged.check(model, feeds, tmp_path, shapes={"x": (2, 16, height, 7)})
    assert {x.name for x in library.model.layers} <= {"u", "r", "y", "c"}
