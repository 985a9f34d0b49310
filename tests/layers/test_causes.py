"""Planted faults in the norms without stored statistics. The other side is always torch's own run."""

import numpy as np
import pytest
import torch
from torch import nn

import bndiag
from bndiag.explain.search.screening import Screen
from tests import normed
from tests.graphs import run_onnx
from tests.normed import FORMS, WIDTH, Net, Written, exported, outputs_of, rows
from tests.reading import alarms, causes, compared, findings, only, scanned, skipped_text

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
X = rows(4)


def layer_norms(*epsilons):
    return Net(*(nn.LayerNorm(WIDTH, each) for each in epsilons))


def rules(report):
    return [(rule, cause) for rule, _, cause in causes(report)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["LayerNorm", "GroupNorm", "InstanceNorm", "llama", "bert", "tensorflow"])
def test_one_epsilon_is_fitted_from_the_outputs_and_repaired(tmp_path, form, device):
    make = FORMS[form][1]
    port, dump = Net(make(), make(), make()), outputs_of(Net(make(), make(1e-3), make()), X)
    path = exported(port, tmp_path)
    for model in (port, path):
        (finding,) = (
            finding for finding in compared(model, ref=dump, device=device).findings if finding.severity == "error"
        )
        assert (finding.rule, finding.fitted_epsilon, "norms.1" in finding.layer) == ("epsilon-mismatch", 1e-3, True)
    bndiag.fix(path, tmp_path / "fixed.onnx", ref=dump, device=device)
    np.testing.assert_allclose(run_onnx(tmp_path / "fixed.onnx", {"x": X})[0], dump["output"], atol=3e-6)


def test_an_epsilon_near_0_is_not_taken_for_another_formula(monkeypatch):
    """All forms of it compute the same there, so chance decides which one the screen ranks first."""
    ranked = Screen.guesses

    def formulas_first(screen):
        return [
            guesses for guesses in ranked(screen) if all(guess.variant.cause == "outside-root" for guess in guesses)
        ]

    monkeypatch.setattr(Screen, "guesses", formulas_first)
    report = compared(layer_norms(1e-12, 1e-3, 1e-12), ref=outputs_of(layer_norms(1e-12, 1e-12, 1e-12), X))
    assert rules(report) == [("epsilon-mismatch", "epsilon")]


def test_an_epsilon_in_every_layer_is_one_finding(tmp_path):
    port, original = layer_norms(1e-5, 1e-5, 1e-5), layer_norms(1e-3, 1e-3, 1e-3)
    path = exported(port, tmp_path, 13)
    for ref in (outputs_of(original, X), original, exported(original, tmp_path / "original.onnx")):
        assert only(compared(path, X, ref=ref), "epsilon-mismatch").fitted_epsilon == pytest.approx(1e-3)


@pytest.mark.parametrize("epsilon", [1e-3, 3e-4])
def test_an_epsilon_is_not_taken_for_a_gain_before_the_norm(tmp_path, epsilon):
    port, original = layer_norms(1e-5), layer_norms(epsilon)
    for net in (port, original):
        for parameter in net.linears[0].parameters():
            parameter.data *= 0.02
    report = compared(exported(port, tmp_path), ref=outputs_of(original, X))
    assert (rules(report), report.findings[0].fitted_epsilon) == ([("epsilon-mismatch", "epsilon")], epsilon)


@pytest.mark.parametrize("side", ["outputs", "model"])
@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        (nn.LayerNorm(WIDTH), Written(normed.unbiased), ("variance-formula", "unbiased")),
        (Written(normed.unbiased), nn.LayerNorm(WIDTH), ("variance-formula", "biased")),
        (nn.LayerNorm(WIDTH), Written(normed.by_std), ("variance-formula", "unbiased")),
        (nn.LayerNorm(WIDTH, bias=False), Written(normed.llama), ("variance-formula", "mean-not-subtracted")),
        (nn.GroupNorm(3, WIDTH), nn.GroupNorm(4, WIDTH), ("variance-formula", "groups")),
        (nn.InstanceNorm2d(WIDTH, affine=True), nn.GroupNorm(1, WIDTH), ("variance-formula", "groups")),
        (nn.LayerNorm(WIDTH, 1e-2), Written(normed.outside, epsilon=1e-2), ("epsilon-formula", "outside-root")),
        (Written(normed.llama), Written(normed.gemma), ("parameter-mismatch", "scale-plus-one")),
    ],
    ids=lambda each: each[1] if isinstance(each, tuple) else "",
)
def test_other_formulas_are_named(tmp_path, own, other, expected, side):
    port, original = Net(nn.LayerNorm(WIDTH), own), Net(nn.LayerNorm(WIDTH), other)
    for model in (port, exported(port, tmp_path)):
        report = compared(model, X, ref=original if side == "model" else outputs_of(original, X))
        assert rules(report) == [expected]
        assert "norms.1" in causes(report)[0][1]


def test_a_scale_that_is_stored_less_1_is_repaired(tmp_path):
    dump = outputs_of(Net(Written(normed.gemma)), X)
    bndiag.fix(exported(Net(Written(normed.llama)), tmp_path), tmp_path / "fixed.onnx", ref=dump, device="cpu")
    np.testing.assert_allclose(run_onnx(tmp_path / "fixed.onnx", {"x": X})[0], dump["output"], atol=3e-6)


def test_a_fault_without_a_name_gets_none():
    def by_mean_size(x, m):
        centred = x - normed.mean(x)
        return centred / (1.25 * normed.mean(centred.abs())) * m.weight + m.bias

    report = compared(layer_norms(1e-5), ref=outputs_of(Net(Written(by_mean_size)), X))
    assert [rule for rule, _ in rules(report)] == ["unexplained-drift"]


def test_two_forms_of_one_norm_agree(tmp_path):
    original = Net(Written(normed.tensorflow), Written(normed.bert))
    report = compared(exported(layer_norms(1e-5, 1e-5), tmp_path, 13), X, ref=original, strict=True)
    assert (report.status, alarms(report)) == ("passed", [])


@pytest.mark.parametrize("device", DEVICES)
def test_squares_that_overflow_fp16_are_named_and_kept_in_fp32(tmp_path, device):
    x, net = rows(4, size=400), Net(Written(normed.narrow_rms), nn.LayerNorm(WIDTH))
    path = exported(net, tmp_path)
    assert only(scanned(path, x, device=device), "precision-overflow").severity == "note"
    for model in (net, path):
        report = scanned(model, x, precision="fp16", device=device, backend="torch")
        assert rules(report) == [("precision-overflow", "square")]
    fixed = bndiag.fix(path, tmp_path / "half.onnx", x, precision="fp16", convert=True, device=device)
    assert fixed.models[0].status == "passed"
    assert compared(tmp_path / "half.onnx", x, ref=path, backend="torch", device=device).status == "passed"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["LayerNorm", "llama"])
def test_a_norm_that_squares_in_fp32_does_not_overflow(form, device):
    assert alarms(scanned(Net(FORMS[form][1]()), rows(4, size=400), precision="fp16", device=device)) == []


@pytest.mark.parametrize("device", DEVICES)
def test_an_epsilon_that_fp16_loses_on_a_constant_row(tmp_path, device):
    x, net = rows(), Net(Written(normed.bert, epsilon=1e-12))
    x[0, 0, 0], net.linears[0].bias.data[:] = 0, 0
    assert rules(scanned(net, x, precision="fp16", device=device)) == [("zero-denominator", "constant-row")]
    assert only(scanned(exported(net, tmp_path), x, device=device), "zero-denominator").severity == "note"
    assert findings(scanned(net, rows(), precision="fp16", device=device), "zero-denominator") == []


@pytest.mark.parametrize("device", DEVICES)
def test_a_one_pass_variance_cancels(tmp_path, device):
    nets = [Net(Written(each)) for each in (normed.one_pass, normed.bert)]
    for net in nets:
        net.linears[0].bias.data += 100
    for model in (nets[0], exported(nets[0], tmp_path)):
        assert rules(scanned(model, X, device=device)) == [("cancellation", "one-pass")]
    assert causes(scanned(nets[1], X, device=device)) == []
    dump = outputs_of(nets[0], X) | {"norm": nets[0].norms[0](nets[0].linears[0](torch.tensor(X))).detach().numpy()}
    assert rules(compared(nets[1], ref=dump, device=device)) == [("cancellation", "one-pass")]


def test_an_odd_epsilon_counts_within_its_kind():
    mixed = Net(*(nn.LayerNorm(WIDTH, 1e-12) for _ in range(9)), nn.GroupNorm(2, WIDTH), nn.BatchNorm2d(WIDTH))
    assert findings(scanned(mixed, static=True), "epsilon-mismatch") == []
    mixed.norms[4].eps = 1e-5
    assert only(scanned(mixed, static=True), "epsilon-mismatch").layer == "norms.4"


def test_a_pickled_module_gets_its_epsilon(tmp_path):
    torch.save(layer_norms(1e-5, 1e-5), tmp_path / "net.pt")
    dump = outputs_of(layer_norms(1e-5, 1e-3), X)
    bndiag.fix(tmp_path / "net.pt", tmp_path / "fixed.pt", ref=dump, trust=True, device="cpu")
    assert [norm.eps for norm in torch.load(tmp_path / "fixed.pt", weights_only=False).norms] == [1e-5, 1e-3]


def test_a_module_that_may_cast_to_fp32_is_not_warned_of_a_constant_row():
    x, net = rows(), Net(Written(normed.llama, epsilon=1e-8))
    x[0, 0, 0], net.linears[0].bias.data[:] = 0, 0
    assert alarms(scanned(net, x)) == alarms(scanned(net, x, precision="fp16")) == []


def test_a_one_pass_variance_squares_its_input_with_the_mean():
    net = Net(Written(normed.one_pass))
    net.linears[0].bias.data += 300
    report, largest = scanned(net, X), net.linears[0](torch.tensor(X)).square().max().item()
    assert report.layers_without_statistics[0].max_square == pytest.approx(largest)
    assert rules(scanned(net, X, precision="fp16")) == [("precision-overflow", "square")]


class GemmaRMSNorm(Written):
    pass


def twice_the_scale(x, m):
    return x * torch.rsqrt(normed.mean(x * x) + m.variance_epsilon) * (2 * m.weight)


@pytest.mark.parametrize("form", [Written, GemmaRMSNorm])
@pytest.mark.parametrize("original", [Written(normed.llama), Written(normed.gemma, epsilon=1e-3)])
def test_a_pickled_module_that_adds_1_to_its_scale_is_repaired(tmp_path, form, original):
    torch.save(Net(form(normed.gemma)), tmp_path / "net.pt")
    dump = outputs_of(Net(original), X)
    bndiag.fix(tmp_path / "net.pt", tmp_path / "fixed.pt", ref=dump, trust=True, device="cpu")
    fixed = torch.load(tmp_path / "fixed.pt", weights_only=False)
    np.testing.assert_allclose(outputs_of(fixed, X)["output"], dump["output"], atol=3e-6)


def test_a_scale_that_a_module_computes_otherwise_is_left_alone(tmp_path):
    torch.save(Net(Written(twice_the_scale)), tmp_path / "net.pt")
    original = Net(Written(twice_the_scale))
    original.norms[0].weight.data += 0.5
    report = bndiag.fix(
        tmp_path / "net.pt", tmp_path / "fixed.pt", ref=outputs_of(original, X), trust=True, device="cpu"
    )
    assert "or computes it" in skipped_text(report.models[0])
