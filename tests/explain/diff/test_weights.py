"""Weights that are not the reference's, with a run and without."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import bndiag
from tests.architectures import architecture
from tests.decoders import Decoder, exported, sentences, unseen_drift
from tests.graphs import run_onnx
from tests.nets import randomized
from tests.reading import alarms, compared, findings, scanned

X = sentences()


@torch.no_grad()
def faulty(fault, fused=False):
    net = Decoder()
    first, second = net.blocks[:2]
    if fault == "not loaded":
        second.k.reset_parameters()
    elif fault == "trained on":
        second.down.weight.add_(0.01 * torch.randn_like(second.down.weight))
    elif fault == "another checkpoint":
        net = Decoder(seed=1)
    elif fault:
        pairs = {"q and k": (second.q, second.k), "gate and up": (second.gate, second.up)}
        a, b = pairs.get(fault, (first.out, second.out))
        a.weight, b.weight = b.weight, a.weight
    for block in net.blocks if fused else ():
        block.fused = True
        block.fuse()
    return net


FAULTS = {
    "not loaded": ("not-loaded", "blocks.1.k.weight is unrelated"),
    "trained on": ("values", "blocks.1.down.weight differs"),
    "q and k": ("exchanged", "in the place of blocks.1.q.weight it holds the reference's blocks.1.k.weight"),
    "gate and up": ("exchanged", "in the place of blocks.1.gate.weight it holds the reference's blocks.1.up.weight"),
    "two blocks": ("exchanged", "in the place of blocks.0.out.weight it holds the reference's blocks.1.out.weight"),
    "another checkpoint": ("other-checkpoint", "are unrelated"),
}


def only_error(report):
    (finding,) = (finding for finding in report.findings if finding.severity == "error")
    assert finding.rule == "weight-mismatch"
    return finding


def saved(net, path):
    torch.save(net.state_dict(), path)
    return path


@pytest.mark.parametrize("fault", FAULTS)
def test_each_is_named_as_the_user_knows_it_and_transplanted(fault, tmp_path):
    port, net, (cause, words) = exported(faulty(fault), tmp_path / "port.onnx"), Decoder(), FAULTS[fault]
    for report in (compared(port, X, ref=net), compared(port, ref=saved(net, tmp_path / "a.pth"), static=True)):
        assert (only_error(report).cause, words in only_error(report).message) == (cause, True)
    bndiag.fix(port, tmp_path / "fixed.onnx", X, ref=net, device="cpu")
    assert unseen_drift(tmp_path / "fixed.onnx", net) < 1e-5


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.slow] * (name != "q and k")) for name in FAULTS]
)
def test_a_checkpoint_gets_the_weights(fault, tmp_path):
    port, net = saved(faulty(fault), tmp_path / "port.pth"), Decoder()
    bndiag.fix(port, tmp_path / "fixed.pth", X, ref=net, factory="tests.decoders:Decoder", device="cpu")
    torch.testing.assert_close(torch.load(tmp_path / "fixed.pth"), net.state_dict())


@pytest.mark.parametrize("model_is_fused", [False, True])
def test_through_fused_q_k_and_v(model_is_fused, tmp_path):
    net = faulty("", not model_is_fused)
    sound = exported(faulty("", model_is_fused), tmp_path / "sound.onnx")
    assert alarms(compared(sound, X, ref=net)) == []
    assert alarms(compared(sound, ref=saved(net, tmp_path / "a.pth"), static=True)) == []
    port = exported(faulty("not loaded", model_is_fused), tmp_path / "port.onnx")
    assert only_error(compared(port, X, ref=net)).cause == "not-loaded"
    assert compared(port, ref=tmp_path / "a.pth", static=True).status == "failed"
    bndiag.fix(port, tmp_path / "fixed.onnx", X, ref=net, device="cpu")
    assert unseen_drift(tmp_path / "fixed.onnx", net) < 1e-5


@pytest.mark.parametrize("static", [False, True])
def test_through_quantisation(static, tmp_path):
    reference = saved(Decoder(), tmp_path / "a.pth") if static else Decoder()
    for fault in ("", "not loaded"):
        quantize_dynamic(exported(faulty(fault), tmp_path / "float.onnx"), tmp_path / "int8.onnx")
        report = compared(tmp_path / "int8.onnx", None if static else X, ref=reference, static=static)
        named = [finding.message for finding in report.findings if finding.rule == "weight-mismatch"]
        assert ["blocks.1.k.weight is unrelated" in each for each in named] == [True] * bool(fault)


@torch.no_grad()
def test_through_folding(tmp_path):
    real = architecture("resnet")
    port, bare = real.copy(), saved(real.net, tmp_path / "a.pth")
    port.layer2[0].conv2.reset_parameters()
    path = real.export(tmp_path / "port.onnx", port, dynamo=False, input_names=["x"])
    for report in (compared(path, real.inputs, ref=real.net), compared(path, ref=bare, static=True)):
        assert only_error(report).message.startswith("layer2.0.conv2.weight is unrelated")
        assert len(alarms(report)) == 1
    for parameter in port.parameters():
        parameter.add_(0.02 * parameter.std() * torch.randn_like(parameter))
    path = real.export(tmp_path / "port.onnx", port, dynamo=False, input_names=["x"])
    for report in (compared(path, real.inputs, ref=real.net), compared(path, ref=bare, static=True)):
        assert only_error(report).cause == "other-checkpoint"
    bndiag.fix(path, tmp_path / "fixed.onnx", real.inputs, ref=real.net, device="cpu")
    assert real.drift(tmp_path / "fixed.onnx") < 1e-4


@torch.no_grad()
def test_statistics_that_alone_have_moved_are_one_finding():
    real = architecture("resnet")
    port = real.copy().train()
    port(**real.draw(8))
    (finding,) = (
        finding for finding in compared(port.eval(), real.inputs, ref=real.net).findings if finding.severity == "error"
    )
    assert (finding.rule, finding.cause, len(finding.steps)) == ("parameter-mismatch", "statistics", 22)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.head = kind(5, 8, bidirectional=True), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.cell(x)[0])


@pytest.mark.parametrize(("kind", "order"), [(nn.LSTM, [0, 2, 1, 3]), (nn.GRU, [1, 0, 2])])
@torch.no_grad()
def test_gates_in_another_order(kind, order, tmp_path):
    net, port, x = Recurrent(kind).eval(), Recurrent(kind).eval(), torch.randn(6, 2, 5)
    for parameter in port.cell.parameters():
        parameter.copy_(parameter.unflatten(0, (len(order), -1))[order].flatten(0, 1))
    torch.onnx.export(port, (x,), path := tmp_path / "port.onnx", input_names=["x"], dynamo=False)
    for model, reference in ((path, net), (port, net), (path, {"x": x.numpy(), "output": net(x).numpy()})):
        found = [
            (finding.rule, finding.cause) for finding in compared(model, x, ref=reference).findings if finding.fails
        ]
        assert found == [("weight-layout", "gate-order")]
    bndiag.fix(path, tmp_path / "fixed.onnx", x, ref=net, device="cpu")
    np.testing.assert_allclose(run_onnx(onnx.load(tmp_path / "fixed.onnx"), {"x": x.numpy()})[0], net(x), atol=1e-5)


@pytest.mark.parametrize(("kind", "name"), [(nn.LSTM, "weight_hh_l0_reverse"), (nn.GRU, "bias_hh_l0")])
@torch.no_grad()
def test_a_recurrent_weight_is_named_and_repaired_from_the_module(kind, name, tmp_path):
    net, port, x = Recurrent(kind).eval(), Recurrent(kind).eval(), torch.randn(6, 2, 5)
    getattr(port.cell, name).normal_()
    torch.onnx.export(port, (x,), path := tmp_path / "port.onnx", input_names=["x"], dynamo=False)
    (finding,) = (finding for finding in compared(path, x, ref=net).findings if finding.fails)
    assert (finding.rule, f"cell.{name[:4]}" in finding.message) == ("weight-mismatch", True)
    bndiag.fix(path, tmp_path / "fixed.onnx", x, ref=net, device="cpu")
    np.testing.assert_allclose(run_onnx(tmp_path / "fixed.onnx", {"x": -x.numpy()})[0], net(-x), atol=1e-5)


def test_a_norm_beside_the_only_part_with_matrices_is_of_the_net(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).eval()
    torch.save(net.state_dict(), tmp_path / "net.pt")
    torch.onnx.export(net, (torch.ones(2, 8),), tmp_path / "net.onnx", dynamo=False)
    with pytest.raises(bndiag.BndiagError, match="pass --ref-factory"):
        bndiag.compare(tmp_path / "net.onnx", ref=tmp_path / "net.pt")
    assert bndiag.compare(tmp_path / "net.onnx", ref=tmp_path / "net.pt", static=True).models[0].status == "passed"


def test_an_odd_epsilon_that_the_reference_has_too_is_no_warning_in_fp16(tmp_path):
    blocks = [(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, eps=eps)) for eps in (1e-3, 1e-3, 1e-3, 1e-5)]
    net, x = randomized(nn.Sequential(*(layer for block in blocks for layer in block))).eval(), torch.randn(2, 4, 6, 6)
    torch.onnx.export(net, (x,), path := tmp_path / "net.onnx", dynamo=False, do_constant_folding=False)
    odd = [finding.severity for finding in findings(scanned(path, x), "epsilon-mismatch")]
    beside = findings(compared(path, x, ref=net, precision="fp16"), "epsilon-mismatch")
    assert (odd, [finding.severity for finding in beside]) == (["warning"], ["note"])
