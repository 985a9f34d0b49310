"""The Triton kernels against torch's operators and against mpmath."""

import dataclasses

import numpy as np
import pytest
import torch

from bndiag.explain.rounding.recompute import ExactLayer
from bndiag.measures import error_sums, fused
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.oracle import Oracle
from tests.graphs import chain, images, make_constant, random_parameters
from tests.reading import alarms, scanned

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(fused, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(fused, "failures", [])


def layer_and_output(shape, dtype):
    p = random_parameters(shape[1], dtype=np.float64)
    p["mean"][1], p["variance"][1] = 300.0, 1e-37
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x[:, 1] = 300
    scale, bias, mean, variance = (torch.from_numpy(each).float().cuda() for each in p.values())
    x = x.to("cuda", dtype)
    y = torch.nn.functional.batch_norm(x.float(), mean, variance, scale, bias).to(dtype)
    return Oracle(Parameters(*p.values(), 1e-5)), x, y


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 5, 7, 7), (2, 3, 14, 14), (1, 2, 1500), (150, 3, 7, 7), (130, 2, 300), (9, 4)])
def test_the_residuals_are_mpmaths(shape, dtype):
    oracle, x, y = layer_and_output(shape, dtype)
    layer = ExactLayer(oracle, x, False)
    random = np.random.default_rng(0)
    found = layer.start(y)()
    assert ("_exact" in vars(layer), fused.failures) == (False, [])
    assert layer.spot_check(found, random)
    (expected,) = ExactLayer(oracle, x, False).start_residuals([y], random, True, lambda _: None)()
    np.testing.assert_allclose(dataclasses.astuple(found.residuals), dataclasses.astuple(expected), 1e-6, 1e-30)


def test_a_nan_is_not_passed_over():
    oracle, x, y = layer_and_output((2, 3, 8, 8), torch.float32)
    y[1, 2, 3, 4] = np.nan
    found = ExactLayer(oracle, x, False).start(y)()
    assert np.isnan(found.residuals.max_abs_error).tolist() == [False, False, True]


def test_differences_and_dot_products_of_tensors_in_unlike_layouts():
    exact = torch.randn(5, 70, 33, dtype=torch.float64, device="cuda")
    actual = exact.float().mT.contiguous().mT
    error, figures = error_sums.start_difference(actual, exact, keep=True)
    gap = actual - exact
    expected = torch.stack([gap.square().sum(), exact.square().sum(), actual.abs().max()])
    torch.testing.assert_close(figures, expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(error_sums.dot(exact, actual), (exact * actual).sum())
    assert (torch.equal(error, gap.float()), fused.failures) == (True, [])


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_a_scan_is_the_same_without_triton(tmp_path, backend, monkeypatch):
    path = make_constant(chain(), 1).save(tmp_path)
    with_triton = scanned(path, images(7), device="cuda", backend=backend, batch_size=2)
    assert not fused.failures
    monkeypatch.setattr("bndiag.measures.triton_kernels.batch_norm_rows", None)
    without = scanned(path, images(7), device="cuda", backend=backend, batch_size=2)
    assert (len(fused.failures), alarms(with_triton)) == (1, alarms(without))
    for a, b in zip(with_triton.layers, without.layers, strict=True):
        for key in ("share", "local_error", "accumulated_error", "error_ulps", "term_ulps"):
            assert getattr(a, key) == pytest.approx(getattr(b, key), rel=1e-5)
