"""Modules under torch.compile, with fake quantisers, and with their own cuDNN settings."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import bndiag
from bndiag.runtimes.devices import tf32
from tests.nets import batch, small_net
from tests.reading import alarms, causes, compared, scanned, skipped_text

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.ao.quantization|reduce_range|quantize_per_|quantized tensor)")


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.01, "failed")])
def test_a_compiled_module_is_recorded_eagerly_and_judged_as_compiled(factor, status):
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return lambda *inputs: [each * factor for each in graph(*inputs)]

    torch.compiler.reset()
    (report,) = bndiag.gate(torch.compile(small_net(), backend=compiler), batch(), device="cpu", strict=True).models
    assert (report.status, len(graphs)) == (status, 1)
    assert report.drift.relative_error == pytest.approx(factor - 1, abs=1e-5)
    assert all(layer.share is not None for layer in report.layers)


def trained_with_quantizers(version, calibrated=True):
    """Version 1 has fused observers."""
    net = nn.Sequential(quantization.QuantStub(), *small_net(), quantization.DeQuantStub()).train()
    net.qconfig = quantization.get_default_qat_qconfig("x86", version)
    quantization.prepare_qat(net, inplace=True).eval()
    if calibrated:
        net(batch())
    return net


def drift_by_torch(net, x):
    frozen = copy.deepcopy(net).apply(quantization.disable_observer)
    with torch.no_grad():
        rounded, plain = frozen(x), frozen.apply(quantization.disable_fake_quant)(x)
    return float((rounded - plain).norm() / plain.norm())


@pytest.mark.parametrize("version", [0, 1])
def test_fake_quantization_is_measured_against_float(version):
    net, x = trained_with_quantizers(version), 1.1 * batch()
    before = copy.deepcopy(net.state_dict())
    (report,) = bndiag.gate(net, x, device="cpu", strict=True).models
    assert (report.status, report.run.precision, alarms(report)) == ("passed", "int8", [])
    assert report.drift.relative_error == pytest.approx(drift_by_torch(net, x), rel=1e-3)
    assert report.drift.shares["fake quantisers"] == pytest.approx(1, abs=0.1)
    assert all(each.equal(before[name]) for name, each in net.state_dict().items())


@pytest.mark.parametrize(
    ("quantizer", "step"),
    [("activation_post_process", "1.activation_post_process"), ("weight_fake_quant", "1:convolution")],
)
def test_a_coarse_quantizer_is_named(quantizer, step):
    net = trained_with_quantizers(0).apply(quantization.disable_observer)
    getattr(net[1], quantizer).scale.mul_(100)
    for report in (scanned(net, batch()), compared(net, batch(), ref=small_net())):
        assert causes(report) == [("quantization-error", step, "fake-quantizer")]


def test_quantizers_that_are_off_or_blank_hide_nothing():
    off = scanned(trained_with_quantizers(1).apply(quantization.disable_fake_quant), batch())
    assert (off.run.precision, off.run.tolerance, skipped_text(off)) == ("fp32", 1e-4, "")
    blank = scanned(trained_with_quantizers(1, calibrated=False), batch())
    assert blank.drift.relative_error == pytest.approx(drift_by_torch(trained_with_quantizers(1), batch()), rel=1e-3)
    assert any("had seen no data" in note for note in blank.run.assumptions)


class WithFlags(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return self.net(x)


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_cudnn_flags_work_during_the_run_and_after_it(precision):
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    assert skipped_text(scanned(WithFlags().eval(), batch(), precision=precision)) == ""
    WithFlags()(batch())
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == before


class Around(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


def compiler_with(change):
    return lambda graph, _: lambda *inputs: [change(each) for each in graph(*inputs)]


def gated(net, **options):
    return bndiag.gate(net.eval(), batch(), device="cpu", **options).models[0]


@pytest.mark.parametrize("how", ["whole", "part", "method"])
@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.05, "failed")])
def test_a_module_that_is_compiled_in_place_is_judged_as_compiled(how, factor, status):
    torch.compiler.reset()
    net, compiler = Around(Around(small_net())), compiler_with(lambda y: y * factor)
    if how == "method":
        net.forward = torch.compile(net.forward, backend=compiler)
    else:
        (net if how == "whole" else net.net).compile(backend=compiler)
    report = gated(net)
    assert (report.status, skipped_text(report)) == (status, "")


def test_torchs_limit_on_recompiling_hides_nothing():
    torch.compiler.reset()
    with torch._dynamo.config.patch(cache_size_limit=1):
        nets = [torch.compile(Around(small_net()), backend=compiler_with(lambda y: y * 1.05)) for _ in range(2)]
        assert [gated(each).status for each in nets] == ["failed", "failed"]


def test_compiled_code_that_changes_from_call_to_call_is_judged():
    torch.compiler.reset()
    calls = itertools.count(1)
    net = torch.compile(small_net(), backend=compiler_with(lambda y: y + next(calls)))
    assert gated(net).status == "failed"
    report = gated(net, precision="tf32")
    assert (report.status, "needs a GPU" in report.error) == ("error", True)


def test_learnable_quantizers_are_frozen_too():
    net = nn.Sequential(small_net(), _LearnableFakeQuantize(quantization.MovingAverageMinMaxObserver)).eval()
    net(batch() / 10)
    report = scanned(net, batch())
    assert skipped_text(report) == ""
    net[1].toggle_observer_update(False)
    assert report.drift.relative_error == pytest.approx(drift_by_torch(net, batch()), rel=1e-3)


class ReadingFlags(Around):
    def forward(self, x):
        return self.net(x) if torch.backends.cuda.matmul.allow_tf32 in (True, False) else x


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize("setting", ["highest", "high", "medium"])
def test_the_matmul_flag_can_be_read_during_the_run_and_after_it(precision, setting):
    with tf32(False):  # which restores the flags for the other tests
        torch.set_float32_matmul_precision(setting)
        assert gated(ReadingFlags(small_net()), precision=precision).status == "passed"
        assert torch.get_float32_matmul_precision() == setting
