"""Modules that use more of torch than plain operators."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

from tests.reading import alarms, compared, scanned

X = torch.randn(3, 6, 16, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.dense, self.middle, self.norm = nn.Linear(16, 16), middle, nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.middle(self.dense(x)))


def branching(x):
    return torch.cond(x.abs().sum() > 0, torch.relu, torch.cos, (x,))


def flexible(x):
    return flex_attention(
        *[x[:, None]] * 3, score_mod=lambda score, batch, head, query, key: score + (query - key) / 10
    )


def grouped(x):
    heads = x.view(3, 6, 4, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, 2:], enable_gqa=True).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("middle", [branching, flexible, grouped])
def test_every_step_is_recomputed(middle):
    report = scanned(Net(middle).eval(), X)
    assert (0 < report.drift.relative_error < 1e-6, alarms(report), report.run.assumptions) == (True, [], ())


def test_an_encoder_with_a_padding_mask_is_its_export(tmp_path):
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    inputs = {"src": X, "src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [4], [2]])}
    torch.onnx.export(net, (), tmp_path / "net.onnx", kwargs=inputs, verbose=False)
    assert scanned(net, inputs).drift.relative_error < 1e-6
    assert (compared(tmp_path / "net.onnx", inputs, ref=net).status, net.use_nested_tensor) == ("passed", True)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(16, 16)

    def forward(self, x, state):
        return torch.tanh(self.dense(x) + state)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.kept = Cell(), 0

    def forward(self, x):
        self.kept = self.cell(x, self.kept)
        return self.kept


def test_a_module_that_keeps_its_state_is_compared_by_the_part_that_was_exported(tmp_path):
    net, path = Stateful().eval(), tmp_path / "cell.onnx"
    torch.onnx.export(net.cell, (X[0], X[1]), path, dynamo=False, input_names=["input", "state"])
    for report in (compared(path, ref=net), compared(net, ref=path)):
        assert (report.status, any("its part cell runs" in note for note in report.run.assumptions)) == ("passed", True)
    net.cell.dense.bias.data += 1
    assert compared(path, ref=net).status == "failed"
