"""Equal layers share a kernel, and each call brings its own scales, zero points and extents."""

import numpy as np
import pytest

import tvmprec
from tests.support import graphs, quantized
from tests.support.fake_gpu import gpu  # noqa: F401
from tests.support.graphs import check, weights
from tests.support.templates import Layers
from tvmprec.export import link
from tvmprec.schedules.targets import find_target, runs_on_host

PADDED = "pads=[1,1,1,1]"
# From x@ to y@, with the shape of x@ and of the weights. Each has a template or a step of its own.
BLOCKS = {
    "residual": (f"c@ = Conv<{PADDED}>(x@, w@) y@ = Add(c@, x@)", (1, 16, 6, 6), (16, 16, 3, 3)),
    "depthwise": (f"y@ = Conv<group=16, {PADDED}>(x@, w@)", (1, 16, 6, 7), (16, 1, 3, 3)),
    "image": (f"y@ = Conv<{PADDED}>(x@, w@)", (1, 3, 6, 6), (8, 3, 3, 3)),
    "thin": (f"y@ = Conv<{PADDED}>(x@, w@)", (1, 6, 6, 6), (8, 6, 3, 3)),
    "pools": (
        f"""c@ = Conv(x@, w@) m@ = MaxPool<kernel_shape=[2,2]>(c@) d@ = Conv(m@, w@)
            y@ = AveragePool<kernel_shape=[3,3], {PADDED}, count_include_pad=1>(d@)""",
        (1, 16, 7, 7),
        (16, 16, 1, 1),
    ),
    "sum": (
        "c@ = Conv(x@, w@) m@ = MaxPool<kernel_shape=[1,1]>(c@) a@ = Add(x@, c@) y@ = Add(a@, m@)",
        (1, 16, 5, 5),
        (16, 16, 1, 1),
    ),
    "concat": (
        "c@ = Conv(x@, w@) d@ = Conv(c@, w@) y@ = Concat<axis=1>(c@, d@)",
        (1, 16, 4, 4),
        (16, 16, 1, 1),
    ),
    "softmax": ("m@ = MatMul(x@, w@) y@ = Softmax(m@)", (5, 16), (16, 16)),
}
CHAINED = (
    f"c@ = Conv(x@, w@) y@ = Conv<group=96, {PADDED}>(c@, d@)",
    (1, 8, 56, 56),
    (96, 8, 1, 1),
)

on_a_cpu = pytest.mark.parametrize("target", ["x86-avx2"], indirect=True)


@pytest.fixture(params=["x86-avx2", "cuda-sm80"])
def target(request):
    if request.param.startswith("cuda"):
        request.getfixturevalue("gpu")
    elif not runs_on_host(find_target(request.param)):
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@pytest.fixture
def programs(monkeypatch):
    """The latest that was linked in each precision."""
    found, real = {}, link.program_source

    def program_source(program, memory, info):
        found[info.precision] = program
        return real(program, memory, info)

    monkeypatch.setattr(link, "program_source", program_source)
    return found


def kernels(program):
    return {call.stage for call in program.routines[0].calls}


def copies_of(blocks, count):
    """Copies side by side, and samples that give each a range of its own around zero."""
    layers = Layers()
    for copy in range(count):
        for body, shape, weight_shape in blocks:
            # The same signs and proportions, so that all get the same form of instruction.
            constants = {"w": weights(*weight_shape) * (0.7 + 0.4 * copy)}
            constants |= {"d": weights(96, 1, 3, 3)} if "group=96" in body else {}
            layers.add(shape, body, **constants)
    model = layers.model()
    moved = [
        {name: x * (1.3 + at / 16) + at / 50 for at, (name, x) in enumerate(sample.items())}
        for sample in graphs.random_samples(model)
    ]
    return model, moved


@on_a_cpu
def test_a_deeper_model_has_no_more_kernels(tmp_path, target, programs):
    counts = []
    for depth in (4, 10):
        lines = [
            f"c{n} = Conv<{PADDED}>(x{n}, w{n}) x{n + 1} = Add(c{n}, x{n})" for n in range(depth)
        ]
        constants = {f"w{n}": weights(16, 16, 3, 3, seed=n) * (0.2 + n / 50) for n in range(depth)}
        text = f"g (float[1,16,6,6] x0) => (float[] x{depth}) {{ {' '.join(lines)} }}"
        check(graphs.model(text, **constants), tmp_path, "int8", tolerance=0.05, target=target)
        calls = programs["int8"].routines[0].calls
        assert len({call.parameters for call in calls}) >= depth
        counts.append(len(kernels(programs["int8"])))
    assert counts[0] == counts[1]


def test_copies_of_a_calibrated_layer_share_its_kernels(tmp_path, target, programs):
    blocks = [*BLOCKS.values(), *([] if "cuda" in target else [CHAINED])]
    model, samples = copies_of(blocks, 3)
    report = check(model, tmp_path, "int8", samples, tolerance=0.05, target=target)
    assert "cuda" in target or any("into depthwise" in layer.kernel for layer in report.layers)
    assert_each_kernel_serves_every_copy(programs["int8"], 3)


@on_a_cpu
def test_copies_of_a_quantized_layer_share_its_kernels(tmp_path, target, programs):
    """A quantized file rounds around every addition and pool too."""
    original, samples = copies_of([BLOCKS[x] for x in ("residual", "pools", "sum", "softmax")], 2)
    model = quantized.quantize(original, samples, tmp_path, "QDQ", "uint8", "int8", True)
    report = tvmprec.compile(model, tmp_path / "model.so", target=target)
    pairs = graphs.results(report.library, samples), quantized.exact_reference(model, samples)
    for got, want in zip(*pairs, strict=True):
        assert graphs.relative_error(got, want) < 2e-3  # A tie may round either way.
    assert_each_kernel_serves_every_copy(programs[report.plan.precision], 2)


def assert_each_kernel_serves_every_copy(program, count):
    calls = program.routines[0].calls
    for stage in kernels(program):
        own = [call for call in calls if call.stage == stage]
        assert len(own) % count == 0, own[0].label


def test_tables_of_any_length_share_a_gather(tmp_path, target, programs):
    text = """g (int64[3] i, int64[3] j) => (float[] y, float[] z) {
        y = Gather(short, i) z = Gather(long, j) }"""
    tables = {"short": weights(5, 8).astype("f4"), "long": weights(9, 8).astype("f4")}
    report = tvmprec.compile(graphs.model(text, **tables), tmp_path / "m.so", target=target)
    assert len(kernels(programs["fp32"])) == 1
    i, j = np.array([4, -1, -5]), np.array([8, -1, -9])
    with tvmprec.load(report.library) as loaded:
        got = loaded.run({"i": i, "j": j})
        np.testing.assert_array_equal(got["y"], tables["short"][i])
        np.testing.assert_array_equal(got["z"], tables["long"][j])
        with pytest.raises(tvmprec.Error, match="out of range"):
            loaded.run({"i": np.array([0, 5, 0]), "j": j})
