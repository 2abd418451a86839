"""A quantized weight's operations, against the same ones on its values."""

import numpy as np
import pytest

from tvmprec.ir.weights import QuantizedWeight


@pytest.mark.parametrize("group", [(7, 5), (1, 5), (7, 1), (3, 1), (1, 2), (4, 3)])
def test_each_operation_keeps_the_values(group):
    rng, rows, columns = (
        np.random.default_rng(0),
        np.arange(7) // group[0],
        np.arange(5) // group[1],
    )
    groups = rows[-1] + 1, columns[-1] + 1
    steps, zeros = rng.integers(0, 256, (7, 5), "uint8"), rng.integers(0, 256, groups, "int32")
    scales, factors = rng.normal(size=groups).astype("float32"), rng.normal(size=5)
    values = (steps - zeros[np.ix_(rows, columns)]) * scales[np.ix_(rows, columns)]
    weight = QuantizedWeight.of(QuantizedWeight(steps, scales, zeros, group, 8).call())
    np.testing.assert_allclose(weight.values(), values, 1e-6)
    np.testing.assert_allclose(weight.transposed((1, 0)).values(), values.T, 1e-6)
    np.testing.assert_allclose(weight.scaled(factors, 1).values(), values * factors, 1e-6)
    if group[0] == 7:
        np.testing.assert_allclose(weight.centred() * weight.channel_scales(1), values, 1e-6)
    else:
        assert weight.channel_scales(1) is None


def test_a_channel_gets_a_zero_point_only_if_it_needs_one():
    whole = np.array([[-128, 127], [0, 255], [-255, 0]])
    weight = QuantizedWeight.in_int8(whole, np.ones(3), 0)
    assert weight.zeros.ravel().tolist() == [0, -128, 127]
    np.testing.assert_array_equal(weight.values(), whole)
    assert QuantizedWeight.in_int8(np.array([[-1, 255]]), np.ones(1), 0) is None
