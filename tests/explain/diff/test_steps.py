"""Faults in the source of a model, for which no catalogue has a name."""

import pytest
import torch
from torch import nn

import bndiag
from tests.decoders import Decoder, exported, sentences, unseen_drift
from tests.graphs import chain, images
from tests.nets import randomized
from tests.reading import alarms, causes, compared

X = sentences()
MISTAKES = {
    "no residual": ("missing", "add"),
    "no scale": ("missing", "div"),
    "no mask": ("missing", "masked_fill"),
    "skipped": ("missing", "layer norm"),
    "repeated": ("extra", ""),
    "norm after": ("order", "layer norm"),
    "other scale": ("constant", "div"),
}


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_one_fault_is_one_finding_and_is_cured_at_every_size(mistake, tmp_path):
    port, net = exported(Decoder(mistake), tmp_path / "port.onnx"), Decoder()
    (finding,) = errors(compared(port, X, ref=net))
    cause, step = MISTAKES[mistake]
    assert (finding.rule, finding.cause, finding.module_path[:8]) == ("graph-mismatch", cause, "blocks.1")
    assert step in "".join(step.computes for step in finding.other_steps)
    assert all(step.source.startswith("decoders.py:") for step in finding.other_steps)
    bndiag.fix(port, tmp_path / "fixed.onnx", X, ref=net, device="cpu")
    assert unseen_drift(port, net) > 1e-2 > 1e-5 > unseen_drift(tmp_path / "fixed.onnx", net)


def test_the_default_exporter_gives_source_lines_and_steps_to_transplant(tmp_path):
    port, net = exported(Decoder("repeated"), tmp_path / "port.onnx", dynamo=True), Decoder("no mask")
    found = {finding.cause: finding for finding in errors(compared(port, X, ref=net))}
    assert all(step.source.startswith("decoders.py:") for step in found["extra"].model_steps)
    port, net = exported(Decoder("skipped"), tmp_path / "port.onnx", dynamo=True), Decoder()
    bndiag.fix(port, tmp_path / "fixed.onnx", X, ref=net, device="cpu")
    assert unseen_drift(tmp_path / "fixed.onnx", net) < 1e-5


@pytest.mark.parametrize("mistake", ["skipped", "no mask", "norm after"])
@pytest.mark.slow
def test_between_two_files_and_between_two_modules(mistake, tmp_path):
    port, net = exported(Decoder(mistake), tmp_path / "port.onnx"), Decoder()
    original, expected = exported(net, tmp_path / "original.onnx"), [("graph-mismatch", MISTAKES[mistake][0])]
    for report in (compared(port, X, ref=original), compared(Decoder(mistake), X, ref=net)):
        assert [(finding.rule, finding.cause) for finding in errors(report)] == expected
    (suspect,) = errors(compared(net, X, actual=port))
    assert ("the suspect" in suspect.message, "the port" in suspect.remedy) == (True, True)
    bndiag.fix(port, tmp_path / "fixed.onnx", X, ref=original, device="cpu")
    assert unseen_drift(tmp_path / "fixed.onnx", net) < 1e-5


def test_a_mistake_in_every_block_is_one_finding(tmp_path):
    (finding,) = errors(compared(exported(Decoder("no scale", everywhere=True), tmp_path / "a.onnx"), X, ref=Decoder()))
    assert "likewise in 2 more places" in finding.message


def test_the_terminal_shows_both_sides_and_a_checkpoint_gets_the_lines(cli, tmp_path):
    torch.save(Decoder().state_dict(), weights := tmp_path / "weights.pth")
    torch.save({name: torch.from_numpy(array) for name, array in X.items()}, tmp_path / "x.pt")
    sides = ["--factory", f"{__name__}:without_scale", "--ref", weights, "--ref-factory", "tests.decoders:Decoder"]
    words = cli("compare", weights, *sides, "--input", tmp_path / "x.pt").words
    assert "the model the other side (no step) div(other=2.82843) [decoders.py:" in words
    words = cli("fix", weights, *sides, "--input", tmp_path / "x.pt", "--dry-run").words
    assert "# blocks.1: add: # div(other=2.82843) (blocks.1, decoders.py:" in words


def without_scale():
    return Decoder("no scale")


def test_swapped_inputs_are_one_finding_against_a_model_and_a_dump(tmp_path):
    x, net = {"tokens": X["mask"][:, ::-1].copy(), "mask": X["mask"]}, Decoder()
    port = exported(net, tmp_path / "port.onnx", names=("mask", "tokens"))
    dump = {**x, "output": net(*map(torch.from_numpy, x.values())).detach().numpy()}
    assert (
        causes(compared(port, x, ref=net)) == causes(compared(port, ref=dump)) == [("input-mismatch", None, "swapped")]
    )
    bndiag.fix(port, tmp_path / "fixed.onnx", x, ref=net, device="cpu")
    assert unseen_drift(tmp_path / "fixed.onnx", net) < 1e-5


def test_a_step_that_torch_exports_wrongly_is_written_anew(tmp_path):
    net = randomized(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AvgPool2d(2, divisor_override=3), nn.Conv2d(4, 4, 1))).eval()
    x, wrong = torch.randn(2, 3, 10, 10), nn.Sequential(net[0], nn.AvgPool2d(2), net[2])
    torch.onnx.export(wrong, (x,), port := tmp_path / "port.onnx", verbose=False)
    (finding,) = errors(compared(port, x, ref=net))
    assert (finding.rule, finding.module_path, "divisor_override=3" in finding.message) == (
        "pooling-mismatch",
        "1",
        True,
    )
    assert bndiag.fix(port, tmp_path / "fixed.onnx", x, ref=net, device="cpu").models[0].status == "passed"


def test_a_factor_that_has_moved_on_is_no_fault_beside_a_real_one(tmp_path):
    """The first convolution's result is doubled, and the second one's weights are halved."""
    port = chain()
    port.weights["bn1.scale"] *= 2
    port.weights["bn1.bias"] *= 2
    port.weights["conv2.weight"] /= 2
    original = chain().save(tmp_path / "original.onnx")
    assert alarms(compared(port.save(tmp_path), images(2), ref=original)) == []
    port.weights["head.bias"] += 1
    assert alarms(compared(port.save(tmp_path), images(2), ref=original)) == [("weight-mismatch", "head")]


@pytest.mark.gpu
@pytest.mark.parametrize("mistake", ["skipped", "no mask", "norm after"])
def test_on_a_gpu(mistake, tmp_path):
    port, net = exported(Decoder(mistake), tmp_path / "port.onnx"), Decoder()
    report = compared(port, X, ref=net, device="cuda")
    assert (report.run.exact_device, [finding.cause for finding in errors(report)]) == (
        "cuda:0",
        [MISTAKES[mistake][0]],
    )
    bndiag.fix(port, tmp_path / "fixed.onnx", X, ref=net, device="cuda")
    assert unseen_drift(tmp_path / "fixed.onnx", net) < 1e-5
