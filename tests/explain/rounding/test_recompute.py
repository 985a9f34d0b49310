import mpmath
import numpy as np
import pytest
import torch

from bndiag.explain.rounding.recompute import ExactLayer
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.oracle import Oracle
from tests.graphs import Graph, chain, images, make_constant, random_parameters
from tests.reading import layer, scanned


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exact", [False, True])
def test_the_figures_are_those_of_plain_mpmath(tmp_path, dtype, exact):
    graph, p, x = Graph(dtype=dtype), random_parameters(dtype=dtype), images().astype(dtype)
    p["mean"][2] = x[:, 2] = 1000.1
    graph.norm("x", **p)
    (y,) = graph.run(x)
    errors, sizes = np.empty(x.shape), np.empty(x.shape)
    with mpmath.workdps(50):
        for at in np.ndindex(x.shape):
            scale, bias, mean, variance = (mpmath.mpf(float(each[at[1]])) for each in p.values())
            value = (float(x[at]) - mean) * scale / mpmath.sqrt(variance + float(np.float32(1e-5))) + bias
            errors[at], sizes[at] = abs(float(y[at]) - value), abs(value)
    floor = np.maximum(np.abs(p["scale"]), np.abs(p["bias"]))[:, None, None]
    ulps = errors / np.spacing(np.maximum(sizes, floor).astype(dtype))

    (found,) = scanned(graph.save(tmp_path), x, exact=exact).layers
    assert found.local_error == pytest.approx(np.linalg.norm(errors) / np.linalg.norm(sizes), rel=1e-6, abs=0)
    assert found.max_abs_error == pytest.approx(errors.max(), rel=1e-6, abs=0)
    assert found.error_ulps == pytest.approx(ulps.max(), rel=1e-6)
    assert (found.worst_channel, found.elements) == (2, x.size)
    assert found.term_ulps < 4 < found.error_ulps
    assert found.mpmath_checked == x.size if exact else 0 < found.mpmath_checked < x.size


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_both_layouts_are_recomputed(tmp_path, backend):
    found = layer(scanned(make_constant(chain(), 1).save(tmp_path), images(), backend=backend), "bn1")
    assert [(layout.layout, layout.worst_channel) for layout in found.layouts] == [
        ("channels_first", 1),
        ("channels_last", 1),
    ]
    assert found.layouts[0].relative_error == found.local_error


def test_exact_reports_its_progress_to_the_end(tmp_path):
    calls = []
    run = scanned(chain().save(tmp_path), exact=True, progress=lambda *call: calls.append(call)).run
    assert [call for call in calls if call[0] == "mpmath"][-1] == ("mpmath", run.elements, run.elements)


@pytest.mark.parametrize("training", [False, True])
def test_mpmath_catches_a_wrong_bulk_result(training):
    oracle = Oracle(Parameters(*random_parameters(dtype=np.float64).values(), 1e-5))
    x, random = torch.from_numpy(images()), np.random.default_rng(0)
    exact = ExactLayer(oracle, x, training)
    reduction = exact.start(x)()
    assert exact.spot_check(reduction, random)
    reduction.bulk[:] *= 1 + 1e-9
    assert not exact.spot_check(reduction, random)
