"""What docs/architecture.md says of adding things: each takes one new definition and one line in a list."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import bndiag
from bndiag.errors import CannotRun
from bndiag.explain.causes import layer
from bndiag.explain.causes.variant import Variant, dividing_by
from bndiag.options.runtimes import RUNTIMES
from bndiag.runtimes.runtime import Engine, Runtime
from tests.graphs import chain, images, run_onnx
from tests.reading import causes

X = images(4)


class EvaluatorEngine(Engine):
    def __init__(self, source, target):
        self.target, self._evaluator = target, ReferenceEvaluator(str(source.path))

    def run(self, inputs, keep, replace, optimize):
        if replace:
            raise CannotRun("it cannot replace a value")
        feeds = {name: each.numpy() for name, each in inputs.items()}
        values = self._evaluator.run(None, feeds, intermediate=True)
        return {name: torch.tensor(values[name]) for name in (*inputs, *keep)}


class Evaluator(Runtime):
    package = "onnx"

    def engine(self, source, steps):
        return EvaluatorEngine(source, self.target)


@pytest.fixture
def evaluator(monkeypatch):
    monkeypatch.setitem(RUNTIMES, "evaluator", f"{__name__}:Evaluator")
    return {"backend": "evaluator", "device": "cpu"}


def test_a_new_runtime_is_scanned_and_compared(tmp_path, evaluator):
    path = chain().save(tmp_path / "model.onnx")
    (report,) = bndiag.scan(path, X, **evaluator).models
    assert (report.run.backend, report.run.versions["evaluator"]) == ("evaluator", onnx.__version__)
    assert 0 < report.drift.relative_error < 1e-5
    (report,) = bndiag.compare(path, X, ref=chain(epsilon=1e-2).save(tmp_path / "other.onnx"), **evaluator).models
    assert (report.status, report.findings[0].fitted_epsilon) == ("failed", 1e-2)


def test_torch_stands_in_for_what_a_new_runtime_cannot_do(tmp_path, evaluator):
    (report,) = bndiag.scan(chain().save(tmp_path), X, precision="fp16", **evaluator).models
    assert report.run.backend == "torch"
    assert "it does not convert to fp16" in report.run.assumptions[0]
    with pytest.raises(bndiag.BndiagError, match="--kernel"):
        bndiag.probe(**evaluator)


def test_a_new_cause_is_fitted_named_and_repaired(tmp_path):
    original, port = chain(), chain().save(tmp_path / "port.onnx")
    original.weights["bn1.variance"] = (original.weights["bn1.variance"] + np.float32(1e-5)) ** 0.8 - np.float32(1e-5)
    (expected,) = original.run(X, "head_out")
    dump = {"input": X, "output": expected}
    power = Variant(
        "other-power",
        "divides by (variance + epsilon) to the power {}",
        lambda p, exponent: dividing_by((p.variance + p.epsilon) ** exponent, p),
        starts=(0.3, 0.45, 0.55, 1.0),
    )
    layer.VARIANTS.append(power)
    try:
        (report,) = bndiag.compare(port, ref=dump, device="cpu").models
        bndiag.fix(port, tmp_path / "fixed.onnx", ref=dump, device="cpu")
    finally:
        layer.VARIANTS.remove(power)
    assert causes(report) == [("parameter-mismatch", "bn1", "other-power")]
    assert "to the power 0.4" in report.findings[0].message
    np.testing.assert_allclose(run_onnx(tmp_path / "fixed.onnx", {"x": X})[0], expected, atol=1e-5)
