"""The search for causes stops when its budget is spent, and tells what it knows as it goes."""

import numpy as np
import pytest

import bndiag
from bndiag.explain import explainer
from bndiag.explain.causes import segment
from bndiag.options.settings import NEWS
from tests.benchmarks.workloads import many_outputs
from tests.graphs import chain, images, run_onnx
from tests.reading import causes, compared, skipped_text


@pytest.fixture
def port(tmp_path):
    """A model, and the output that it gives with the scale and the bias of one layer exchanged."""
    original, x = chain(6), images(4)
    weights = original.weights
    weights["bn3.scale"], weights["bn3.bias"] = weights["bn3.bias"], weights["bn3.scale"]
    return chain(6).save(tmp_path), {"x": x, "output": run_onnx(original.model(), {"x": x})[0]}


def test_it_says_what_to_dump_and_thorough_goes_on(port, monkeypatch):
    for module, name in ((explainer, "_LEAST_WORK"), (explainer, "_LEAST_RUNS"), (segment, "_LEAST_RUNS")):
        monkeypatch.setattr(module, name, 1)
    stopped = compared(port[0], ref=port[1])
    assert (stopped.status, "--thorough" in skipped_text(stopped)) == ("failed", True)
    assert "to narrow it down, dump" in stopped.findings[0].message
    assert ("no known cause" in stopped.findings[0].message, "--thorough" in stopped.findings[0].remedy) == (
        False,
        True,
    )
    assert [cause[:2] for cause in causes(compared(port[0], ref=port[1], thorough=True))] == [
        ("parameter-mismatch", "bn3")
    ]


def test_the_verdict_comes_before_the_causes(port):
    told = []
    compared(port[0], ref=port[1], progress=lambda task, *_: told.append(task))
    verdict, cause, *_ = (task for task in told if task.startswith(NEWS))
    assert ("over the tolerance" in verdict, "parameter-mismatch at bn3" in cause) == (True, True)


def test_a_comparison_that_passes_measures_the_layers_only_if_asked(tmp_path):
    path, x = chain().save(tmp_path), images(2)
    dump = {"x": x, "output": run_onnx(path, {"x": x})[0]}
    brief, whole = (bndiag.compare(path, ref=dump, all=every, device="cpu").models[0] for every in (False, True))
    assert (brief.status, {layer.local_error for layer in brief.layers}) == ("passed", {None})
    assert all(0 < layer.local_error < 1e-6 for layer in whole.layers)


def test_among_many_outputs_a_wrong_one_is_found(tmp_path):
    model, reference = many_outputs(tmp_path, 80)
    x = np.ones((2, 16), np.float32)
    dump = {"x": x} | {f"output_{place}": y for place, y in enumerate(run_onnx(reference, {"x": x}))}
    dump["output_40"] = 2 * dump["output_40"]
    assert compared(model, ref=dump).coverage.different == ("a40",)
