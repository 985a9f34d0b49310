"""The oracle against the standard library's decimal arithmetic."""

from decimal import Decimal, localcontext

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bndiag.numerics import double_double
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.oracle import Oracle, all_outputs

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


@given(st.lists(st.floats(width=32) | st.floats(), min_size=1, max_size=5), numbers, numbers, numbers)
def test_fixed_point_gives_what_mpmaths_own_operators_do(values, scale, bias, mean):
    high, _ = oracle(scale, bias, mean, 0.7).outputs(0, np.array(values))
    with mpmath.workprec(300):
        gain = scale / mpmath.sqrt(mpmath.mpf(0.7) + 1e-5)
        np.testing.assert_allclose(high, [float((mpmath.mpf(x) - mean) * gain + bias) for x in values], 1e-15, 1e-320)


@pytest.mark.parametrize(("scale", "variance"), [(1e-300, 1.0), (1.0, 1e300), (1e200, 1e-200), (0.0, 1.0)])
def test_gains_beyond_double_double(scale, variance):
    with localcontext(prec=80):
        expected = float(Decimal(scale) / Decimal(variance).sqrt())
    assert oracle(scale, variance=variance, epsilon=0.0).gain_high[0] == expected


def test_a_layer_that_is_shared_among_the_cores():
    rows, steps = np.random.default_rng(0).standard_normal((3, 30_000)), []
    layer = Oracle(Parameters(np.array([1.0, 2, 3]), np.array([4.0, 5, 6]), np.zeros(3), np.full(3, 4.0), 0.0))
    high, _ = all_outputs(layer, rows, False, steps.append)
    np.testing.assert_allclose(high, rows * [[0.5], [1], [1.5]] + [[4], [5], [6]], 1e-12)
    assert steps == [30_000] * 3
