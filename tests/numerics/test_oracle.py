"""The oracle against the standard library's decimal arithmetic."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bndiag.numerics import double_double
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.oracle import Oracle

numbers = st.floats(-1e6, 1e6).filter(lambda x: x == 0 or abs(x) > 1e-30)


def oracle(scale=1.0, bias=0.0, mean=0.0, variance=1.0, epsilon=1e-5):
    return Oracle(Parameters(*(np.array([each]) for each in (scale, bias, mean, variance)), epsilon))


@given(numbers, numbers, numbers, numbers, st.floats(0, 1e8))
def test_mpmath_and_double_double_hold_thirty_digits(x, scale, bias, mean, variance):
    layer = oracle(scale, bias, mean, variance)
    bulk = double_double.normalize(np.array([x]), mean, layer.gain_high, layer.gain_low, bias)
    with localcontext(prec=80):
        product = (Decimal(x) - Decimal(mean)) * Decimal(scale) / (Decimal(variance) + Decimal.from_float(1e-5)).sqrt()
        for high, low in (layer.outputs(0, np.array([x])), bulk):
            error = Decimal(high[0]) + Decimal(low[0]) - (product + Decimal(bias))
            assert abs(error) <= Decimal("1e-30") * max(abs(product), abs(Decimal(bias)))


def test_a_constant_channel_gives_its_bias():
    high, low = oracle(bias=0.3, mean=1000.1, variance=1.2e-37).outputs(0, np.array([1000.1]))
    assert (high[0], low[0]) == (0.3, 0)


@pytest.mark.parametrize(
    ("variance", "expected"),
    [(0.0, [np.nan, np.inf]), (-1.0, [np.nan, np.nan]), (np.inf, [0, 0]), (np.nan, [np.nan] * 2)],
)
def test_a_bad_root_gives_what_ieee_754_does(variance, expected):
    np.testing.assert_array_equal(oracle(variance=variance, epsilon=0.0).outputs(0, np.array([0.0, 1.0]))[0], expected)


def test_batch_statistics_survive_a_huge_mean():
    batch = np.array([1e15 - 1, 1e15 + 1])
    assert oracle(epsilon=0.0).outputs(0, batch, training=True)[0].tolist() == [-1, 1]
