import numpy as np
import pytest
import torch
from torch import nn

import bndiag
from bndiag import BndiagError
from bndiag.explain.rounding import measure
from tests.docs import ROOT
from tests.graphs import Graph, chain, images, make_constant
from tests.nets import batch, small_net
from tests.reading import alarms, only, scanned, skipped_text

pytestmark = pytest.mark.gpu
BACKENDS = ["torch", "onnxruntime"]


@pytest.fixture
def constant_channels(tmp_path):
    """Sixty-four channels with x = mean, about 5, and variance 1.2e-37."""
    mean = np.linspace(4.5, 5.5, 64, dtype=np.float32)
    graph = Graph((2, 64, 8, 8))
    graph.norm("x", channels=64, mean=mean, variance=np.full(64, 1.2e-37, np.float32))
    return graph.save(tmp_path), np.broadcast_to(mean[:, None, None], (2, 64, 8, 8)).copy()


def errors(report):
    found = {layout.layout: (layout.kernel, layout.max_abs_error) for layout in report.layers[0].layouts}
    print(report.run.backend, report.run.device, found)
    return found


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_channel_last_kernel_cancels(constant_channels, backend):
    report = scanned(*constant_channels, backend=backend, device="cuda")
    assert "in channels_first but" in only(report, "cancellation").message
    found = errors(report)
    kernels = ["cuDNN"] * 2 if backend == "torch" else ["onnxruntime CUDA", "onnxruntime CUDA, prefer_nhwc"]
    assert [kernel for kernel, _ in found.values()] == kernels
    assert found["channels_first"][1] < 1e-11
    assert 3e-5 < found["channels_last"][1] < 1e-3
    assert 3e-5 < errors(scanned(*constant_channels, backend=backend, device="cpu"))["channels_first"][1] < 1e-3


def test_the_native_kernel_does_not_cancel(constant_channels, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    for kernel, error in errors(scanned(*constant_channels, backend="torch", device="cuda")).values():
        assert (kernel, error < 1e-11) == ("torch native CUDA", True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("precision", "low", "high"),
    [("fp32", 1e-8, 3e-6), ("tf32", 5e-5, 5e-3), ("fp16", 1e-4, 1e-2), ("bf16", 1e-3, 0.1)],
)
def test_each_precision_runs_on_the_real_kernels(tmp_path, backend, precision, low, high):
    path, x = chain(channels=64).save(tmp_path), images(8, shape=(64, 6, 6))
    report = scanned(path, x, backend=backend, device="cuda", precision=precision)
    assert report.run.backend == ("torch" if precision == "bf16" else backend)
    assert (report.run.device, report.run.exact_device, report.run.simulated) == ("cuda:0", "cuda:0", False)
    assert (alarms(report), skipped_text(report)) == ([], "")
    assert low < report.drift.relative_error < high
    assert report.drift.explained == pytest.approx(1, abs=0.05)
    assert ("Rounding to TF32" in report.drift.summary) == (precision == "tf32")


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_overflowing_variance_is_confirmed_by_substitution(tmp_path, backend):
    graph = chain()
    for key, factor in (("conv1.weight", 2e3), ("conv1.bias", 2e3), ("bn1.mean", 2e3), ("bn1.variance", 4e6)):
        graph.weights[key][2] *= factor
    report = scanned(graph.save(tmp_path), images(), backend=backend, device="cuda", precision="fp16")
    assert alarms(report) == [("precision-overflow", "bn1")]
    assert report.drift.substitutions[0].confirmed


def test_a_channel_last_module_loses_its_bias_and_is_blamed():
    net = small_net().to(memory_format=torch.channels_last)
    with torch.no_grad():
        net[0].weight[1], net[0].bias[1], net[1].running_mean[1], net[1].running_var[1] = 0, 900.7, 900.7, 1.2e-37
        net[1].bias[1] = 0.3
    report = scanned(net, batch(), device="cuda")
    assert only(report, "cancellation").severity == "error"
    assert next(net.parameters()).device.type == "cpu"


def test_auto_takes_the_gpu_and_mpmath_agrees_with_it(tmp_path):
    run = scanned(make_constant(chain(), 0).save(tmp_path), device="auto", exact=True).run
    assert (run.backend, run.device, run.mpmath_checked) == ("onnxruntime", "cuda:0", run.elements)
    torch.save(small_net().state_dict(), tmp_path / "net.pth")
    assert scanned(tmp_path / "net.pth", device="auto").layers[0].layouts[0].kernel == "cuDNN"


def test_a_fall_back_to_the_cpu_is_never_called_a_gpu_run(tmp_path):
    graph = Graph((2, 4, 2, 2, 2, 2))  # cuDNN takes five axes at most
    graph.norm("x")
    x = images(shape=(4, 2, 2, 2, 2))
    report = scanned(graph.save(tmp_path), x, device="auto")
    assert report.run.device == "cpu"
    assert "cuda:0 was tried first" in report.run.assumptions[0]
    with pytest.raises(BndiagError):
        scanned(graph.save(tmp_path), x, device="cuda")


def test_a_gpu_that_is_not_there():
    with pytest.raises(BndiagError, match="the last GPU"):
        scanned(nn.BatchNorm2d(3), device=f"cuda:{torch.cuda.device_count()}")


def test_a_kernel_that_would_crash_is_not_called(tmp_path):
    graph = Graph((2, 4, 6), dtype=np.float16)
    graph.norm("x")
    report = scanned(graph.save(tmp_path), device="cuda")
    assert (report.run.backend, "rank 4" in skipped_text(report)) == ("onnxruntime", True)


def test_out_of_memory_the_batches_get_smaller(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "batch_elements", lambda _: 2**30)  # as for a model far larger than its input
    path, x = chain(8, shape=("n", 4, "h", "w")).save(tmp_path), images(64, shape=(4, 256, 256))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        report = scanned(path, x, device="cuda", backend="torch")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert any("ran out of memory" in note for note in report.run.assumptions)
    assert (report.layers[0].elements, report.drift.explained) == (x.size, pytest.approx(1, abs=0.05))


@pytest.mark.parametrize("backend", BACKENDS)
def test_channels_last_is_foreseen_proved_and_repaired(tmp_path, backend):
    path, options = ROOT / "sample_models/constant_channel.onnx", {"backend": backend, "device": "cuda"}
    (first,) = bndiag.gate(path, **options).models
    (last,) = bndiag.gate(path, layout="channels-last", **options).models
    found, (foreseen,) = only(last, "cancellation"), first.drift.reruns
    print(backend, only(first, "cancellation").message, last.drift.relative_error, last.drift.summary)
    assert (first.status, last.status, last.run.backend, found.severity) == ("passed", "failed", backend, "error")
    assert (last.drift.substitutions[0].layers, last.drift.substitutions[0].confirmed) == ((found.layer,), True)
    assert foreseen.drift_after == pytest.approx(last.drift.outputs[0].traced_error, rel=0.1)
    bndiag.fix(path, tmp_path / "fixed.onnx", layout="channels-last", **options)
    (fixed,) = bndiag.gate(tmp_path / "fixed.onnx", layout="channels-last", **options).models
    print(fixed.drift.relative_error)
    assert (fixed.status, alarms(fixed)) == ("passed", [])


def test_the_cuda_providers_options_are_passed_and_understood(tmp_path):
    path, x = chain(channels=64).save(tmp_path), images(8, shape=(64, 6, 6))
    report = scanned(path, x, device="auto", provider="cuda:use_tf32=1,prefer_nhwc=1")
    assert (report.run.precision, report.run.layout, report.run.device) == ("tf32", "channels_last", "cuda:0")
    assert (list(report.run.placement), 5e-5 < report.drift.relative_error < 5e-3) == (["CUDAExecutionProvider"], True)
    for provider in ("cuda:no_such_option=1", "tensorrt"):
        with pytest.raises(BndiagError, match="--provider"):
            scanned(path, x, device="auto", provider=provider)


def test_a_provider_without_a_kernel_for_any_node_is_refused(tmp_path):
    graph = Graph()
    graph.add("Det", "x")
    with pytest.raises(BndiagError, match="takes no node"):
        scanned(graph.save(tmp_path), images(), device="auto", provider="cuda")
