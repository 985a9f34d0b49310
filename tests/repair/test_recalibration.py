"""fix --recalibrate, judged by torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bndiag
from bndiag import BndiagError
from bndiag.explain.statistics import layer_by_layer
from bndiag.repair.repairs import recalibration
from tests.nets import batch, randomized
from tests.repair.test_fix import X, fixed, output_of, overflowing

SAMPLES = batch(48) * torch.linspace(0.5, 2, 48)[:, None, None, None]
"""Sorted by their size, so that no batch stands for all."""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def deep_net():
    """Its statistics are far from what it sees, in every layer."""
    units = ((nn.Conv2d(6 if at else 3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.Hardswish()) for at in range(24))
    net = randomized(nn.Sequential(*(module for unit in units for module in unit)))
    for norm in net[1::3]:
        norm.running_var *= 9
        norm.bias.data += 2  # Nearly linear, it is not chaotic.
    return net


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = deep_net()[:12]

    def forward(self, x):
        return self.tower(x) - self.tower(3 * x.flip(3) + 1)


@torch.no_grad()
def worst_gap(net):
    """In deviations, between what a layer stores and what it sees on the samples."""
    seen, net = {}, copy.deepcopy(net).double().eval()
    for norm in (module for module in net.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.register_forward_pre_hook(lambda norm, inputs: seen.setdefault(norm, []).append(inputs[0]))
    net(SAMPLES.double())
    gaps = []
    for norm, inputs in seen.items():
        deviation, mean = torch.std_mean(torch.cat(inputs), (0, 2, 3), correction=0)
        gaps += [(mean - norm.running_mean).abs() / deviation, (norm.running_var.sqrt() / deviation - 1).abs()]
    return torch.cat(gaps).max().item()


def recalibrated(build, folder, **options):
    torch.save(build().state_dict(), folder / "net.pt")
    np.save(folder / "x.npy", SAMPLES)
    options = {"factory": f"{__name__}:{build.__name__}", "recalibrate": True, "force": True, **options}
    report, output = fixed(folder / "net.pt", folder / "x.npy", **options)
    (net := build()).load_state_dict(torch.load(output))
    return report, net


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("build", [pytest.param(deep_net, marks=pytest.mark.slow), Siamese])
def test_each_layer_sees_what_it_stores_at_any_batch_size(tmp_path, build, device):
    nets = [recalibrated(build, tmp_path, batch_size=size, device=device)[1] for size in (48, 10)]
    assert max(map(worst_gap, nets)) < 1e-3
    torch.testing.assert_close(*(net.state_dict() for net in nets), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_samples_that_wait_in_temporary_files(tmp_path, monkeypatch, device):
    monkeypatch.setattr(layer_by_layer, "_MOST_BYTES", 0)
    monkeypatch.setattr("bndiag.exact.spilling._LEAST_BYTES", 1)
    assert worst_gap(recalibrated(Siamese, tmp_path, batch_size=16, device=device)[1]) < 1e-3


def test_the_later_layers_allow_for_one_that_is_skipped(tmp_path):
    report, net = recalibrated(deep_net, tmp_path, skip=["recalibration:1"])
    assert torch.equal(net[1].running_var, deep_net()[1].running_var)
    assert "each re-estimated layer sees the statistics that it stores" in " ".join(report.repair.proved)


def test_statistics_that_a_fresh_run_does_not_see_are_not_written(tmp_path, monkeypatch):
    real = recalibration.run_layer_by_layer
    halved = lambda estimate: lambda name, inputs: estimate(name, (x / 2 for x in inputs))  # noqa: E731
    monkeypatch.setattr(recalibration, "run_layer_by_layer", lambda *args: real(*args[:-1], halved(args[-1])))
    with pytest.raises(BndiagError, match="would see statistics"):
        recalibrated(Siamese, tmp_path)


def test_a_variance_that_was_rescaled_for_fp16_stays_so(tmp_path):
    _, rescaled = fixed(overflowing().save(tmp_path), X, precision="fp16")
    samples = np.random.default_rng(1).standard_normal((64, *X.shape[1:])).astype(np.float32) * 1.3
    (report,) = bndiag.fix(rescaled, tmp_path / "new.onnx", samples, recalibrate=True, device="cpu").models
    expected = overflowing().calibrate(samples).run(samples)[0]
    assert report.repair.changes
    assert np.linalg.norm(output_of(tmp_path / "new.onnx", samples) - expected) < 0.05 * np.linalg.norm(expected)


def pixel_net():
    """Its variances lie just under a converter's limit, as if they had been rescaled."""
    net = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3)).eval()
    net[0].running_mean.fill_(120)
    net[0].running_var.fill_(3400)
    return net


def test_a_stale_variance_is_not_taken_for_a_rescaled_one(tmp_path):
    x = 300 * SAMPLES + 500
    torch.save(pixel_net().state_dict(), tmp_path / "net.pt")
    _, output = fixed(tmp_path / "net.pt", x, factory=f"{__name__}:pixel_net", recalibrate=True)
    torch.testing.assert_close(torch.load(output)["0.running_var"], x.var((0, 2, 3), correction=0), rtol=1e-3, atol=0)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again = deep_net()[:3], deep_net()[3:6]

    def forward(self, x):
        return self.again(self.again(self.first(x)))


def test_a_layer_that_feeds_itself_is_left_alone(tmp_path):
    report, net = recalibrated(Recurrent, tmp_path)
    assert worst_gap(net.first) < 1e-3
    torch.testing.assert_close(net.again.state_dict(), Recurrent().again.state_dict())
    assert any("feeds itself" in skipped.reason for skipped in report.skipped)


def short_net():
    return deep_net()[:6]


def test_without_labels_it_gives_the_gap_and_claims_no_accuracy(tmp_path):
    report, net = recalibrated(short_net, tmp_path)
    with torch.no_grad():
        old, new = short_net()(SAMPLES), net(SAMPLES)
    assert report.repair.recalibration.before.relative_error == pytest.approx(
        ((new - old).norm() / new.norm()).item(), rel=1e-3
    )
    assert "that it is more accurate (pass --labels)" in report.repair.not_proved


def test_statistics_that_the_reference_has_are_kept(tmp_path):
    torch.save(short_net().state_dict(), tmp_path / "reference.pt")
    with pytest.raises(BndiagError, match="would not have the reference's statistics"):
        recalibrated(short_net, tmp_path, ref=tmp_path / "reference.pt")


def test_a_folded_export_cannot_be_recalibrated(tmp_path):
    torch.onnx.export(short_net(), (SAMPLES,), tmp_path / "net.onnx", dynamo=False)
    torch.save(short_net().state_dict(), tmp_path / "net.pt")
    for source in (None, tmp_path / "net.pt"):
        with pytest.raises(BndiagError, match="recalibrate the checkpoint"):
            fixed(tmp_path / "net.onnx", SAMPLES, source=source, recalibrate=True)
