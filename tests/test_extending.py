"""What docs/architecture.md says of adding things: each takes one new definition and one line in a list."""

import copy

import mpmath
import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import bndiag
from bndiag import layers
from bndiag.comparison.causes import layer
from bndiag.comparison.causes.variant import Variant, dividing_by
from bndiag.errors import CannotRun
from bndiag.layers.norm import Norm
from bndiag.options.settings import RUNTIMES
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


class LayerNorm(Norm):
    name, onnx_operator = "layer_norm", "LayerNormalization"

    def channel_count(self, shape):
        return shape[-1]

    def groups(self, x, channel_count):
        return x.reshape(1, -1, channel_count)

    def channels(self, x, channel_count):
        return x.reshape(-1, channel_count, 1)


@pytest.fixture
def layer_norms(monkeypatch):
    monkeypatch.setattr(layers, "NORMS", [*layers.NORMS, LayerNorm])


def with_layer_norm(epsilon):
    graph = chain(1)
    scale, bias = np.linspace(0.5, 1.5, 6, dtype=np.float32), np.linspace(-1, 1, 6, dtype=np.float32)
    graph.conv(graph.add("LayerNormalization", "head_out", scale, bias, name="ln", epsilon=epsilon), name="last")
    return graph, scale, bias


@pytest.mark.usefixtures("layer_norms")
@pytest.mark.parametrize("exact", [False, True])
def test_a_new_kind_of_norm_is_measured_against_mpmath(tmp_path, exact):
    graph, scale, bias = with_layer_norm(0.125)
    x, y = (each.reshape(-1, 6).tolist() for each in graph.run(X, "head_out", "ln_out"))
    errors = []
    with mpmath.workdps(50):
        for inputs, outputs in zip(x, y, strict=True):
            mean = mpmath.fsum(inputs) / 6
            root = mpmath.sqrt(mpmath.fsum((each - mean) ** 2 for each in inputs) / 6 + 0.125)
            terms = zip(inputs, outputs, scale.tolist(), bias.tolist(), strict=True)
            errors += [float(abs(out - ((each - mean) / root * gain + shift))) for each, out, gain, shift in terms]
    (report,) = bndiag.scan(graph.save(tmp_path), X, device="cpu", exact=exact).models
    (found,) = report.layers_without_statistics
    assert found.max_abs_error == pytest.approx(max(errors), rel=1e-6, abs=0)
    assert found.mpmath_checked == (len(errors) if exact else 6)
    assert found.share is not None
    assert "batch-statistics" not in [each.rule for each in report.findings]


@pytest.mark.usefixtures("layer_norms")
def test_its_epsilon_is_fitted_and_repaired(tmp_path):
    port, (expected,) = with_layer_norm(1e-5)[0].save(tmp_path / "port.onnx"), with_layer_norm(1e-2)[0].run(X)
    (report,) = bndiag.compare(port, ref={"input": X, "output": expected}, device="cpu").models
    assert (causes(report), report.findings[0].fitted_epsilon) == ([("epsilon-mismatch", "ln", "epsilon")], 1e-2)
    bndiag.fix(port, tmp_path / "fixed.onnx", ref={"input": X, "output": expected}, device="cpu")
    np.testing.assert_allclose(run_onnx(tmp_path / "fixed.onnx", {"x": X})[0], expected, atol=1e-5)


@pytest.mark.usefixtures("layer_norms")
def test_it_is_found_in_pytorch_too():
    torch.manual_seed(0)
    port = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.LayerNorm(6), torch.nn.Linear(6, 3)).eval()
    original = copy.deepcopy(port)
    original[1].eps = 1e-2
    (report,) = bndiag.compare(port, X, ref=original, device="cpu").models
    assert [(each.rule, each.fitted_epsilon) for each in report.findings[:1]] == [("epsilon-mismatch", 1e-2)]
    assert 0 < report.layers_without_statistics[0].local_error < 1e-6
    assert report.findings[0].layer == "1"
