"""Subnormal weights of products are stored as zeros."""

import numpy as np
import pytest

import tvmprec
from tests.support.calls import build, op
from tests.support.graphs import results


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_subnormal_weights_are_flushed(precision, tmp_path):
    diagonal = np.array([-(2.0**-127), 2.0**-126])  # The second is the least normal number.
    cases = [
        op("Conv", "x", np.diag(diagonal).reshape(2, 2, 1, 1)),
        op("Conv", "x", diagonal.reshape(2, 1, 1, 1), group=2),
        op("MatMul", "x", np.diag(diagonal)),
        op("MatMul", np.diag(diagonal), "x"),
    ]
    inputs = {"x": np.full((1, 2, 2, 2), 2.0**126, "float32")}
    made = tvmprec.compile(build(cases, 17, inputs), tmp_path / "model.so", precision=precision)
    for got in results(made.library, [inputs]):
        assert sorted(got.ravel()) == [0] * 4 + [1] * 4
