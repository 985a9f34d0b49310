"""Another model as the reference."""

import pytest
import torch

from tests.ports import DAMAGE, FORMULAS, damaged, export, other_side, random_net, sample_inputs
from tests.reading import alarms, causes, compared, skipped_text

NET, X = random_net(0), sample_inputs(0)


def with_epsilon(*indices):
    return damaged(NET, lambda bn: setattr(bn, "eps", 1e-3), *indices)


def reference(form, net, folder):
    if form == "onnx":
        return export(net, folder / "ref.onnx")
    torch.save(net, folder / "ref.pt")
    return net if form == "live" else folder / "ref.pt"


FORMS = ["onnx", "live", "pickled"]


@pytest.mark.parametrize("form", FORMS)
def test_the_same_model_passes(tmp_path, form):
    report = compared(NET, X, ref=reference(form, NET, tmp_path), static=form == "pickled")
    skipped = ["static"] * 2 if form == "pickled" else []
    assert (report.status, alarms(report), [skip.kind for skip in report.skipped]) == ("passed", [], skipped)
    assert report.drift is None if form == "pickled" else report.drift.relative_error < 2e-6


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_each_difference_is_measured_at_the_output(tmp_path, form):
    other = with_epsilon(1)
    report = compared(NET, X, ref=reference(form, other, tmp_path))
    assert (causes(report), report.findings[0].fitted_epsilon) == ([("epsilon-mismatch", "1.bn", "epsilon")], 1e-3)
    expected = ((NET(X) - other(X)).norm() / other(X).norm()).item()
    if form == "pickled":
        assert f"causes a drift of {expected:.1e}" in report.findings[0].message
    else:
        assert report.drift.relative_error == pytest.approx(expected, rel=1e-3)
    everywhere = compared(NET, X, ref=reference(form, with_epsilon(*range(5)), tmp_path))
    assert causes(everywhere) == [("epsilon-mismatch", None, "epsilon")]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fault", DAMAGE)
def test_each_damage_is_named(tmp_path, form, fault):
    change, rule, cause = DAMAGE[fault]
    assert causes(compared(damaged(NET, change, 3), X, ref=reference(form, NET, tmp_path))) == [(rule, "3.bn", cause)]


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_other_values_and_other_weights(tmp_path, form):
    path = reference(form, NET, tmp_path)
    report = compared(damaged(NET, lambda bn: bn.bias[2:4].add_(0.1), 3), X, ref=path)
    assert [(finding.rule, finding.layer, finding.channels) for finding in report.findings[:1]] == [
        ("parameter-mismatch", "3.bn", (2, 3))
    ]
    port = damaged(NET, None)
    port[1].conv.weight[:, 0, 0] *= 1.5
    assert [finding[0] for finding in causes(compared(port, X, ref=path))] == ["weight-mismatch"]


@torch.no_grad()
def test_the_same_function_in_other_numbers_passes(tmp_path):
    port = damaged(NET, None)
    port[1].bn.running_var.add_(1e-5).div_(16).sub_(1e-5), port[1].bn.weight.div_(4)
    assert compared(port, ref=reference("pickled", NET, tmp_path), static=True).status == "passed"
    port[2].bn.running_mean.sub_(port[2].conv.bias), port[2].conv.bias.zero_()
    assert compared(port, X, ref=NET).status == "passed"


def test_a_folded_model_against_its_original(tmp_path):
    report = compared(export(with_epsilon(2), tmp_path / "folded.onnx", fold=True), X, ref=NET)
    assert [finding[:2] for finding in causes(report)] == [("epsilon-mismatch", "/2/conv/Conv")]
    assert causes(compared(tmp_path / "folded.onnx", X, ref=reference("pickled", NET, tmp_path))) == causes(report)


def test_an_epsilon_that_the_reference_does_not_store_is_not_guessed(tmp_path):
    torch.save(NET.state_dict(), tmp_path / "ref.pth")
    report = compared(with_epsilon(*range(5)), ref=tmp_path / "ref.pth", static=True)
    assert (causes(report), "epsilon in 5 layers" in skipped_text(report)) == ([], True)
    assert (
        compared(with_epsilon(1), X, ref=tmp_path / "ref.pth", assume_epsilon=1e-5).findings[0].fitted_epsilon == 1e-5
    )


def test_two_files_of_weights_are_compared_without_a_drift(tmp_path):
    torch.save(damaged(NET, DAMAGE["swapped"][0], 0).state_dict(), tmp_path / "port.pth")
    report = compared(tmp_path / "port.pth", ref=reference("pickled", NET, tmp_path))
    assert (causes(report), report.drift) == ([("parameter-mismatch", "0.bn", "swapped")], None)


@pytest.mark.gpu
@pytest.mark.parametrize("kept", ["all", "relus", "ends"])
@pytest.mark.parametrize("as_onnx", [False, True])
def test_on_a_gpu(tmp_path, kept, as_onnx):
    model = export(NET, tmp_path / "model.onnx") if as_onnx else NET
    assert alarms(compared(model, ref=other_side(NET, X, kept=kept), device="cuda")) == []
    for fault in ("epsilon", "scale ignored", "batch"):
        report = compared(model, ref=other_side(NET, X, {2: FORMULAS[fault][0]}, kept), device="cuda")
        assert (report.run.device, [finding[0] for finding in causes(report)]) == ("cuda:0", [FORMULAS[fault][1]])
    assert causes(compared(model, X, ref=with_epsilon(1), device="cuda"))[0][0] == "epsilon-mismatch"
    folded = export(with_epsilon(2), tmp_path / "folded.onnx", fold=True)
    assert causes(compared(folded, X, ref=NET, device="cuda"))[0][0] == "epsilon-mismatch"


def test_a_module_that_takes_token_numbers_can_be_the_reference():
    net = torch.nn.Sequential(torch.nn.Embedding(20, 8), torch.nn.Linear(8, 4)).eval()
    assert compared(net, torch.arange(12).reshape(2, 6), ref=net).status == "passed"
