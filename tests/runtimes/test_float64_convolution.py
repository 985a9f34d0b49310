import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bndiag.runtimes.float64_convolution import as_matrix_product


def pair(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(pair(1, 3), pair(1, 3), pair(0, 2), pair(1, 2), st.booleans())
def test_values_and_gradients_are_those_of_conv2d(device, kernel, strides, pads, gaps, biased):
    random = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64, generator=random).to(device).requires_grad_()
        for shape in ((2, 3, 7, 6), (4, 3, *kernel), (4,))
    )
    operands = x, weight, bias if biased else None, strides, pads, gaps
    results = as_matrix_product(*operands), torch.conv2d(*operands)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), x) for result in results))
