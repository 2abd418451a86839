"""A group norm between convolutions keeps the channels last."""

import re

import pytest

import tvmprec
from tests.support import graphs
from tests.support.calls import normal
from tests.support.graphs import weights
from tvmprec import Dim

# As PyTorch exports it, and as one node.
MODEL = graphs.model(
    """g (float[N,3,H,W] x) => (float[] y, float[] grouped) {
        a = Conv(x, first, bias)  shape = Shape(a)
        b = Reshape(a, groups)  c = InstanceNormalization(b, by_group, by_group)
        d = Reshape(c, shape)  e = Mul(d, gain)  f = Conv(e, second)
        h = GroupNormalization<num_groups=3>(f, scale, scale)  y = Conv(h, third)
        i = Reshape(f, groups)  m = ReduceMean(i, last)  grouped = Sub(i, m)
    }""",
    21,
    first=weights(24, 3, 1, 1),
    bias=30 + weights(24),
    groups=[0, 4, -1],
    by_group=1 + weights(4),
    gain=weights(24, 1, 1),
    second=weights(24, 24, 1, 1),
    scale=1 + weights(24),
    third=weights(1, 24, 1, 1),
    last=[2],
)


@pytest.mark.parametrize("shape", [(2, 3, 17, 20), (Dim(1, 2), 3, Dim(1, 40), Dim(1, 40))])
def test_group_norms_need_no_transposes(tmp_path, shape):
    report = tvmprec.compile(MODEL, tmp_path / "m.so", shapes={"x": shape})
    kernels = {layer.name: layer.kernel for layer in report.layers}
    assert not re.search("generic|transpose", kernels["a"])
    samples = [{"x": normal(2, 3, 17, 20)}]
    results = graphs.results(report.library, samples)
    for got, want in zip(results, graphs.reference(MODEL, samples), strict=True):
        assert graphs.relative_error(got, want) < 2e-5
