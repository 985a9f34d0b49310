"""The other norms in a verdict: what they must not switch off, and what they must not fail."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import bndiag
from bndiag.reports.markdown import to_markdown
from tests import normed
from tests.normed import WIDTH, Net, Written, exported, rows
from tests.reading import alarms, compared, only, scanned, skipped_text


def gated(model, inputs=None, **options):
    return bndiag.gate(model, inputs, device="cpu", **options).models[0]


def test_a_layer_norm_does_not_vouch_for_folded_batch_norms(tmp_path):
    path = exported(
        Net(nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH)), nn.LayerNorm(WIDTH)), tmp_path
    )
    report = gated(path)
    assert (report.status, "--source" in report.error) == ("error", True)
    assert alarms(scanned(path)) == [("no-batch-norm", None)]
    assert gated(path, allow_no_batch_norm=True, fail_on="warning").status == "passed"


@pytest.mark.parametrize("bias", [True, False])
def test_a_weight_norm_is_no_sign_of_a_folded_batch_norm(tmp_path, bias):
    convolution = nn.utils.parametrizations.weight_norm(nn.Conv2d(WIDTH, WIDTH, 1, bias=bias), dim=None)
    path = exported(Net(convolution, nn.LayerNorm(WIDTH)), tmp_path)
    assert gated(path, fail_on="warning").status == "passed"


def beside_a_batch_norm(*others):
    net = Net(nn.BatchNorm2d(WIDTH), *others)
    net.norms[0].running_var.uniform_(0.5, 1.5)
    net.norms[0].running_mean.normal_()
    return net


@pytest.mark.parametrize("form", [nn.InstanceNorm2d, partial(nn.LayerNorm, elementwise_affine=False)])
def test_weights_are_compared_beside_a_norm_without_parameters(tmp_path, form):
    net = beside_a_batch_norm(form(WIDTH))
    path, saved = exported(net, tmp_path), tmp_path / "net.pt"
    for content in (net, net.state_dict()):
        torch.save(content, saved)
        assert compared(path, ref=saved, static=True).status == "passed"
    net.norms[1].eps = 0.125
    torch.save(net, saved)
    assert only(compared(path, ref=saved), "epsilon-mismatch").fitted_epsilon == 0.125


def test_a_norm_on_one_side_is_not_taken_for_a_folded_batch_norm(tmp_path):
    net = beside_a_batch_norm(nn.LayerNorm(WIDTH))
    path = exported(net, tmp_path)
    net.unused = nn.InstanceNorm2d(WIDTH)
    torch.save(net, tmp_path / "net.pt")
    report = compared(path, ref=tmp_path / "net.pt", static=True)
    assert (report.status, "epsilon in unused" in skipped_text(report)) == ("passed", True)


def test_a_class_name_counts_only_until_a_run_shows_no_such_norm():
    class RMSNorm(Written):
        pass

    net = Net(nn.LayerNorm(WIDTH), RMSNorm(lambda x, m: x / x.norm(dim=-1, keepdim=True)))
    net.unused = nn.LayerNorm(WIDTH)
    report = gated(net, rows(), strict=True)
    assert (report.status, [norm.id for norm in report.layers_without_statistics]) == ("passed", ["norms.0"])
    assert len(scanned(net, static=True).layers_without_statistics) == 3


@pytest.mark.parametrize(("is_onnx", "step"), [(True, "/norms.0/ReduceMean"), (False, "norms.0#2")])
def test_a_step_inside_a_norm_stands_for_the_norm(tmp_path, is_onnx, step):
    net = Net(Written(normed.one_pass), nn.LayerNorm(WIDTH))
    net.linears[0].bias.data += 100
    model, options = exported(net, tmp_path) if is_onnx else net, {"tolerance": 0.5, "fail_on": "warning"}
    assert gated(model, rows(), ignore=["cancellation:*norms.1*"], **options).status == "failed"
    assert gated(model, rows(), ignore=[f"cancellation:{step}"], **options).status == "passed"
    (detailed,) = (norm for norm in scanned(model, rows(), layer=step).layers_without_statistics if norm.channels)
    assert "norms.0" in detailed.id


def test_a_dump_may_hold_the_statistics_that_torchs_kernels_give():
    net, x = Net(nn.LayerNorm(WIDTH), nn.GroupNorm(3, WIDTH)).requires_grad_(False), rows()
    first, second = net.norms
    rowwise = torch.native_layer_norm(net.linears[0](torch.tensor(x)), (WIDTH,), first.weight, first.bias, first.eps)
    given = net.linears[1](rowwise[0].tanh())
    grouped = torch.native_group_norm(given, second.weight, second.bias, len(x), WIDTH, 3 * WIDTH, 3, second.eps)
    names = [f"norms.{index}{number}" for index in (0, 1) for number in ("", "#2", "#3")]
    dump = normed.outputs_of(net, x) | {name: each.numpy() for name, each in zip(names, rowwise + grouped, strict=True)}
    assert gated(net, ref=dump, strict=True).status == "passed"
    assert gated(net, ref=dump | {"norms.0#4": np.float32(x[:, 0] * 7)}, strict=True).status == "failed"


def test_the_markdown_table_of_layers_has_the_other_norms():
    report = bndiag.compare(
        Net(nn.LayerNorm(WIDTH)), ref=normed.outputs_of(Net(nn.LayerNorm(WIDTH, 0.125)), rows()), device="cpu"
    )
    assert "\n| norms.0 | " in to_markdown(report)
