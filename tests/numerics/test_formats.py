import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bndiag.numerics.formats import BF16, FP16, FP32, FP64, TF32, subnormal_mask
from bndiag.runtimes.devices import round_to_tf32

CASES = [(FP64, np.float64), (FP32, np.float32), (FP16, np.float16), (BF16, ml_dtypes.bfloat16)]


@pytest.mark.parametrize(("fmt", "dtype"), CASES)
def test_limits_are_those_of_the_dtype(fmt, dtype):
    info = ml_dtypes.finfo(dtype)
    assert (fmt.largest, fmt.smallest_normal) == (float(info.max), float(info.smallest_normal))
    assert fmt.unit_roundoff == float(info.eps) / 2


@pytest.mark.parametrize(("fmt", "dtype"), CASES)
@given(st.floats(width=32, allow_nan=False) | st.sampled_from([65519.0, 65520.0, 2.0**-25, 3 * 2.0**-25]))
def test_rounding_agrees_with_a_cast(fmt, dtype, value):
    with np.errstate(over="ignore"):
        assert fmt.round(np.array(value)) == float(np.float64(value).astype(dtype))


@pytest.mark.parametrize(("fmt", "dtype"), CASES)
def test_subnormals_are_told_by_their_bits(fmt, dtype):
    info = ml_dtypes.finfo(dtype)
    values = np.array([0, info.smallest_subnormal, -info.smallest_subnormal, info.smallest_normal, np.nan], dtype)
    assert subnormal_mask(values).tolist() == [False, True, True, False, False]


def test_subnormals_are_seen_while_the_cpu_flushes_them():
    values = np.array([1e-40, 1.2e-37], np.float32)
    torch.set_flush_denormal(True)
    try:
        assert subnormal_mask(values).tolist() == [True, False]
    finally:
        torch.set_flush_denormal(False)


@given(st.floats(2.0**-10, 2.0**15, width=32))
def test_tf32_keeps_as_many_digits_as_fp16(value):
    rounded = round_to_tf32(torch.tensor([value])).item()
    assert rounded == float(np.float16(rounded))
    assert abs(rounded - value) <= TF32.ulp(np.array(value)) / 2
