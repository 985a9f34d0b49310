"""Embedding tables, of which a run reads only some rows."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bndiag
from tests.graphs import run_onnx
from tests.nets import randomized
from tests.quantizers import quantized
from tests.reading import compared

TOKENS = torch.tensor([[1, 5, 2, 7, 3, 4], [6, 2, 9, 1, 8, 5]])


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.positions, self.head = nn.Embedding(50, 16), nn.Embedding(20, 16), nn.Linear(16, 4)
        self.first = 0

    def forward(self, tokens):
        return self.head((self.words(tokens) + self.positions(self.first + torch.arange(tokens.shape[1]))).tanh())


def exported(net, path, is_open=True):
    axes = {"tokens": [0, 1]} if is_open else None
    torch.onnx.export(net.eval(), (TOKENS,), path, input_names=["tokens"], dynamic_axes=axes, dynamo=False)
    return path


def errors(report):
    return [(finding.rule, finding.cause) for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize(("as_file", "table"), [(False, "words"), (True, "words"), (False, "positions")])
def test_rows_that_the_inputs_do_not_read(as_file, table, tmp_path):
    net, port = Embedder().eval(), Embedder()
    rows = len(weight := getattr(port, table).weight.data)
    weight[-2:] = 0
    path, reference = exported(port, tmp_path / "port.onnx"), exported(net, tmp_path / "net.onnx") if as_file else net
    report = compared(path, TOKENS, ref=reference)
    assert (report.status, errors(report)) == ("failed", [("weight-mismatch", "not-loaded")])
    assert (
        f"{table}.weight is not the reference's in 2 of {rows} rows ({rows - 2}, {rows - 1})"
        in report.findings[0].message
    )
    bndiag.fix(path, tmp_path / "fixed.onnx", TOKENS, ref=reference, device="cpu")
    last = torch.arange(30, 50)[None]
    (actual,) = run_onnx(tmp_path / "fixed.onnx", {"tokens": last.numpy()})
    np.testing.assert_allclose(actual, net(last).detach(), atol=1e-5)


def test_rows_that_the_inputs_do_not_read_in_a_quantised_table(tmp_path):
    net, port = Embedder().eval(), Embedder()
    port.words.weight.data[48:] = 0
    sound, wrong = (quantized(exported(model, tmp_path / f"{at}.onnx"), None) for at, model in enumerate((net, port)))
    assert compared(sound, TOKENS, ref=net).status == "passed"
    assert errors(compared(wrong, TOKENS, ref=net)) == [("weight-mismatch", "not-loaded")]


@pytest.mark.parametrize(("as_file", "is_open"), [(False, True), (True, True), (True, False)])
def test_a_table_of_positions_that_was_not_loaded(as_file, is_open, tmp_path):
    net, port = Embedder().eval(), Embedder()
    port.positions.weight.data.normal_()
    reference = exported(net, tmp_path / "net.onnx") if as_file else net
    report = compared(exported(port, tmp_path / "port.onnx", is_open), TOKENS, ref=reference)
    assert errors(report) == [("weight-mismatch", "not-loaded")]
    assert "positions.weight is unrelated" in report.findings[0].message


def test_other_positions_in_the_right_table_are_no_wrong_weight(tmp_path):
    port = Embedder()
    port.first = 2
    report = compared(exported(port, tmp_path / "port.onnx"), TOKENS, ref=exported(Embedder(), tmp_path / "net.onnx"))
    assert [rule for rule, _ in errors(report)] == ["graph-mismatch"]


def test_a_folded_batch_norm_that_was_not_loaded_is_repaired_from_the_module(tmp_path):
    net = randomized(nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 3))).eval()
    port, x = copy.deepcopy(net), torch.randn(2, 3, 9, 9)
    port[1].reset_parameters()
    torch.onnx.export(port, (x,), path := tmp_path / "port.onnx", input_names=["x"], dynamo=False)
    bndiag.fix(path, tmp_path / "fixed.onnx", x, ref=net, device="cpu")
    np.testing.assert_allclose(run_onnx(tmp_path / "fixed.onnx", {"x": -x.numpy()})[0], net(-x).detach(), atol=1e-5)


def test_steps_that_look_alike_are_shown_with_their_arithmetic_on_sizes(tmp_path):
    port = Embedder()
    port.first = 2
    (finding, *_) = compared(exported(port, tmp_path / "port.onnx"), TOKENS, ref=Embedder().eval()).findings
    assert finding.severity == "error"
    assert "=2)" in finding.message


def test_a_repair_may_limit_the_length_as_the_reference_does(tmp_path):
    net, port = Embedder().eval(), Embedder()
    port.forward = lambda tokens: port.head(port.words(tokens).tanh())
    reference, fixed = exported(net, tmp_path / "net.onnx"), tmp_path / "fixed.onnx"
    bndiag.fix(exported(port, tmp_path / "port.onnx"), fixed, TOKENS, ref=reference, device="cpu")
    np.testing.assert_allclose(run_onnx(fixed, {"tokens": TOKENS.numpy()})[0], net(TOKENS).detach(), atol=1e-5)


class TwoLookups(Embedder):
    def forward(self, tokens):
        return self.head(self.words(tokens) * self.words(tokens.flip(1)).tanh())


def test_a_shared_table_is_repaired_for_each_lookup(tmp_path):
    net, port, last = TwoLookups().eval(), TwoLookups(), torch.arange(44, 50)[None]
    port.words.weight.data[48:] = 0
    bndiag.fix(exported(port, tmp_path / "port.onnx"), fixed := tmp_path / "fixed.onnx", TOKENS, ref=net, device="cpu")
    np.testing.assert_allclose(run_onnx(fixed, {"tokens": last.numpy()})[0], net(last).detach(), atol=1e-5)


class Causal(Embedder):
    def __init__(self, fill):
        super().__init__()
        self.register_buffer("mask", torch.full((20, 20), fill).triu(1) + torch.arange(20) / 8)

    def forward(self, tokens):
        x, length = self.words(tokens), tokens.shape[1]
        return (x @ x.transpose(1, 2) / 16 + self.mask[:length, :length]).softmax(-1) @ x


def test_a_mask_with_another_fill_is_no_wrong_table(tmp_path):
    report = compared(exported(Causal(-np.inf), tmp_path / "port.onnx"), TOKENS, ref=Causal(-1e9).eval())
    assert (report.status, errors(report)) == ("passed", [])


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.words = nn.Linear(16, 4), nn.Embedding(50, 16)

    def forward(self, tokens):
        return self.head(self.words(tokens))


def test_a_module_gets_tokens_whatever_its_first_layer_is(tmp_path):
    net, port = HeadFirst().eval(), HeadFirst()
    port.head.bias.data += 1
    reports = (compared(exported(model, tmp_path / "model.onnx"), TOKENS, ref=net) for model in (net, port))
    assert [report.status for report in reports] == ["passed", "failed"]


class Conditioned(Embedder):
    def forward(self, tokens):
        return self.head(tokens + self.words.weight[0])


def test_a_module_gets_floats_although_its_first_layer_is_a_table(tmp_path):
    net, x = Conditioned().eval(), torch.randn(2, 16)
    torch.onnx.export(net, (x,), path := tmp_path / "model.onnx", dynamo=False)
    assert compared(path, x, ref=net).status == "passed"
