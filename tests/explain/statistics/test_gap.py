"""Stored statistics against fresh ones, on a small net that is trained here. torch gives the expected figures."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import bndiag
from bndiag.reports.html_report import to_html
from bndiag.testing import assert_no_drift
from sample_models.digits import build
from tests.digits import digits, norms
from tests.docs import ROOT
from tests.reading import alarms, only

X, Y = F.avg_pool2d(digits()[0], 3), digits()[1]
TRAINING, x, y = 1200, X[1200:1400], Y[1200:1400]


@cache
def trained(momentum=0.1, batch=64, steps=150, rate=1e-2):
    torch.manual_seed(0)
    net = build()
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps)
    for norm in norms(net):
        norm.momentum = momentum
    for rows in torch.randint(TRAINING, (steps, batch)):
        optimizer.zero_grad()
        F.cross_entropy(net(X[rows]), Y[rows]).backward()
        optimizer.step()
        schedule.step()
    return net.eval()


def lagging():
    return trained(momentum=0.003)


def of_single_samples():
    return trained(momentum=0.01, batch=1, steps=2500, rate=5e-3)


def with_grown_weights():
    net = copy.deepcopy(trained())
    net.b3.conv.weight.data *= 6
    return net


def after_dropout():
    net = copy.deepcopy(trained())
    for norm in norms(net)[1:]:
        norm.running_var *= 3.5
    return net


def accuracy(net, inputs=x, labels=y):
    return (net(inputs).argmax(1) == labels).double().mean().item()


def scan(net, inputs=x, **options):
    return bndiag.scan(net, inputs, **options).models[0]


def test_each_way_has_the_accuracy_that_torch_gives_it():
    net, training = lagging(), copy.deepcopy(lagging()).train()
    gap = scan(net, labels=y, batch_size=50).statistics
    by_batch, alone = (lambda inputs, size=size: torch.cat([*map(training, inputs.split(size))]) for size in (50, 1))
    expected = [accuracy(training), accuracy(by_batch), accuracy(alone)]
    assert [other.score.reference for other in gap.others] == pytest.approx(expected)
    assert gap.on("fresh").score.model == pytest.approx(accuracy(net))
    assert gap.on("fresh").predictions.changed == (net(x).argmax(1) != training(x).argmax(1)).sum()


@pytest.mark.parametrize(
    ("net", "inputs", "cause"),
    [
        (lagging, x, "lag"),
        (lambda: trained(momentum=0.0), x, "never-moved"),
        (trained, x / 3 + 1, "other-data"),
        (with_grown_weights, x, "weights-changed"),
        (after_dropout, x, "dropout"),
        (of_single_samples, x, "small-batches"),
    ],
)
def test_a_loss_is_an_error_with_labels_and_a_warning_without(net, inputs, cause):
    proved, suspected = (only(scan(net(), inputs, **options), "stale-statistics") for options in ({"labels": y}, {}))
    assert (proved.severity, proved.cause) == ("error", cause)
    assert (suspected.severity, suspected.cause, "--labels" in suspected.remedy) == ("warning", cause, True)


def test_the_one_stale_layer_has_the_gap_and_is_drawn():
    report = bndiag.scan(with_grown_weights(), x, labels=y)
    gap = report.models[0].statistics
    assert (gap.layers[0].id, gap.layers[0].share > 0.8, gap.substitution.confirmed) == ("b3.bn", True, True)
    seen = with_grown_weights().b3.conv(with_grown_weights().train()[:2](x)).var((0, 2, 3), correction=0)
    assert gap.layers[0].seen_variance == pytest.approx(seen.tolist(), rel=1e-3)
    assert "Stored against seen statistics: b3.bn" in to_html(report)


@pytest.mark.parametrize("rows", [slice(None), slice(8), y.argsort(), y == 3, y < 2, y >= 5])
def test_a_sound_model_is_quiet_on_any_choice_of_samples(rows):
    assert alarms(scan(trained(), x[rows])) == alarms(scan(trained(), x[rows], labels=y[rows])) == []


def test_a_loss_within_max_drop_is_no_error():
    assert alarms(scan(lagging(), labels=y, max_drop=1)) == []


def test_a_data_loader_gives_its_labels_in_the_order_that_it_shuffles():
    with pytest.raises(AssertionError, match=f"accuracy {accuracy(lagging()):.1%} as stored"):
        assert_no_drift(lagging(), DataLoader(TensorDataset(x, y), 64, shuffle=True))
    rows = [{"input": sample, "label": label, "file": "a.png"} for sample, label in zip(x, y, strict=True)]
    assert scan(trained(), DataLoader(rows, 64)).drift.score.model == pytest.approx(accuracy(trained()))


def test_a_data_loader_without_tensors_is_refused():
    with pytest.raises(bndiag.BndiagError, match="gives no tensors"):
        scan(trained(), DataLoader(["a", "b"]))


@pytest.mark.parametrize("is_folded", [False, True])
def test_an_export_has_the_gap_of_its_module(tmp_path, is_folded):
    torch.save(lagging().state_dict(), source := tmp_path / "net.pth")
    options = {"do_constant_folding": is_folded, "input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(lagging(), (x,), tmp_path / "net.onnx", dynamo=False, **options)
    report = scan(tmp_path / "net.onnx", labels=y, source=source if is_folded else None)
    assert report.statistics.on("fresh").score.reference == pytest.approx(accuracy(copy.deepcopy(lagging()).train()))
    assert only(report, "stale-statistics").cause == "lag"


def test_a_live_module_is_recalibrated_into_a_copy():
    before = accuracy(lagging(), X[1400:], Y[1400:])
    fixed = bndiag.recalibrate(lagging(), DataLoader(TensorDataset(x, y), 64))
    assert accuracy(lagging(), X[1400:], Y[1400:]) == before < 0.8
    assert accuracy(fixed, X[1400:], Y[1400:]) > 0.95


def test_fix_reports_the_accuracy_on_samples_that_it_held_back(tmp_path):
    torch.save(lagging().state_dict(), tmp_path / "net.pth")
    options = {"recalibrate": True, "labels": y, "factory": f"{ROOT}/sample_models/digits.py:build()"}
    found = bndiag.fix(tmp_path / "net.pth", tmp_path / "fixed.pth", x, **options).models[0].repair.recalibration
    assert found.score.model == pytest.approx(accuracy(lagging()))
    assert (found.score.reference > 0.95, found.after.relative_error < found.before.relative_error / 3) == (True, True)


@pytest.mark.parametrize(
    ("net", "rows", "has_labels", "reason"),
    [
        (trained, y < 2, True, "would fall from"),
        (trained, y < 2, False, "only some classes"),
        (of_single_samples, slice(None), True, "each sample's own"),
    ],
)
def test_a_recalibration_that_would_not_help_writes_nothing(tmp_path, net, rows, has_labels, reason):
    torch.save(net().state_dict(), tmp_path / "net.pth")
    options = {"recalibrate": True, "labels": y[rows] if has_labels else None, "factory": build}
    with pytest.raises(bndiag.BndiagError, match=reason):
        bndiag.fix(tmp_path / "net.pth", tmp_path / "fixed.pth", x[rows], **options)
    assert not (tmp_path / "fixed.pth").exists()


def test_the_trend_has_the_gap_of_every_checkpoint(tmp_path):
    for epoch, net in enumerate((lagging(), trained())):
        torch.save(net.state_dict(), tmp_path / f"epoch{epoch}.pth")
    report = bndiag.scan(tmp_path, x, trend=True, labels=y, factory=build)
    assert report.trend.stale == (True, False)
    assert [gap.score.model for gap in report.trend.gaps] == pytest.approx([accuracy(lagging()), accuracy(trained())])
    assert "on stored statistics" in to_html(report)


def test_hundreds_of_dead_channels_are_one_note():
    net = nn.Sequential(nn.BatchNorm1d(90), nn.BatchNorm1d(90)).eval()
    for norm in net:
        norm.running_var[:80] = 1e-9
    note = only(bndiag.scan(net, static=True).models[0], "dead-channel")
    assert (note.layer, note.channels, "160 channels in 2 layers" in note.message) == (None, (), True)


@pytest.mark.gpu
def test_the_gap_on_a_gpu():
    report = scan(copy.deepcopy(lagging()).cuda(), x.cuda(), labels=y.cuda(), device="cuda")
    assert report.statistics.on("fresh").score.reference == pytest.approx(accuracy(copy.deepcopy(lagging()).train()))
    assert (only(report, "stale-statistics").cause, len(report.statistics.layers)) == ("lag", 4)
    fixed = bndiag.recalibrate(copy.deepcopy(lagging()).cuda(), DataLoader(TensorDataset(x, y), 64), device="cuda")
    assert accuracy(fixed, x.cuda(), y.cuda()) > 0.95


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x, y=None):
        return self.norm(x if y is None else x * y)


@pytest.mark.parametrize("as_dicts", [False, True])
def test_a_data_loader_keeps_an_optional_input_and_its_shapes(as_dicts):
    pairs = list(zip(*torch.randn(2, 8, 4), strict=True))
    loader = DataLoader([{"x": a, "y": b} for a, b in pairs] if as_dicts else pairs, 8)
    assert scan(Masked().eval(), loader).run.inputs.endswith("x 8x4, y 8x4")


def test_labels_beside_a_loader_that_shuffles_are_refused():
    with pytest.raises(bndiag.BndiagError, match="may shuffle"):
        scan(trained(), DataLoader(x, 32, shuffle=True), labels=y)
    assert scan(trained(), DataLoader(x, 32), labels=y).drift.score.model == pytest.approx(accuracy(trained()))


@cache
def regressor():
    torch.manual_seed(0)
    inputs = torch.randn(400, 4)
    targets = inputs[:, :1] * 3 + inputs[:, 1:2].abs()
    net = nn.Sequential(
        nn.Linear(4, 16),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Linear(16, 16),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Linear(16, 1),
    )
    optimizer = torch.optim.Adam(net.parameters(), 3e-2)
    for _ in range(150):
        optimizer.zero_grad()
        F.mse_loss(net(inputs), targets).backward()
        optimizer.step()
    return net.eval(), inputs, targets


def test_a_regressors_targets_score_it():
    net, inputs, targets = regressor()
    (net := copy.deepcopy(net))[1].running_mean += 0.5
    report = scan(net, DataLoader(TensorDataset(inputs, targets), 50))
    explained = 1 - F.mse_loss(net(inputs), targets) / targets.var(correction=0)
    assert report.statistics.on("fresh").score.model == pytest.approx(explained.item(), rel=1e-4)
    assert only(report, "stale-statistics").severity == "error"
    assert [other.source for other in report.statistics.others] == ["fresh", "batch"]


@pytest.mark.parametrize("tensors", [1, 2])
def test_a_regressor_is_not_recalibrated_on_a_part_of_its_range(tensors):
    net, inputs, targets = regressor()
    high = inputs[:, 0] > 0.5
    with pytest.raises(bndiag.BndiagError, match="failed its verification"):
        bndiag.recalibrate(net, DataLoader(TensorDataset(*(inputs[high], targets[high])[:tensors]), 32))


def test_a_large_model_is_measured_on_some_of_the_samples(monkeypatch, tmp_path):
    monkeypatch.setattr("bndiag.explain.statistics.gap._BUDGET", 0)
    np.save(tmp_path / "x.npy", x)
    report = scan(lagging(), tmp_path / "x.npy", batch_size=64)
    assert (report.statistics.samples, report.statistics.batch_size) == (32, 32)
    assert only(report, "stale-statistics").cause == "lag"


def test_a_model_that_needs_float64_has_no_gap_from_rounding():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.BatchNorm2d(16, momentum=None)).double()
    x = torch.randn(16, 16, 24, 24, dtype=torch.float64) + 1e9
    net(x)
    assert scan(net.eval(), x).statistics.on("fresh").relative_error < 1e-3
