from importlib.util import find_spec

import onnxruntime
import pytest
import torch

from bndiag.errors import BndiagError
from bndiag.options.runtimes import Provider
from bndiag.options.settings import Settings
from bndiag.runtimes.onnxruntime import providers, runtime
from bndiag.runtimes.program import Target
from tests.graphs import chain, images
from tests.nets import batch, small_net
from tests.reading import alarms, scanned


def test_a_value_may_hold_commas_and_colons():
    found = Provider.parse("Tensorrt:trt_profile_min_shapes=x:1x3,y:1x2,trt_fp16_enable=1,library=a.so")
    assert found == Provider("Tensorrt", (("trt_profile_min_shapes", "x:1x3,y:1x2"), ("trt_fp16_enable", "1")), "a.so")


@pytest.mark.parametrize("name", ["cpu", "CPUExecutionProvider"])
def test_the_nodes_that_a_provider_took_are_reported(tmp_path, cli, name):
    path = chain(1).save(tmp_path)
    run = cli("gate", path, "--provider", name, "--format", "json").model["run"]
    assert (run["provider"], list(run["placement"])) == ("CPUExecutionProvider", ["CPUExecutionProvider"])
    assert "nodes CPUExecutionProvider took" in cli("scan", path, "--provider", name).words


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--provider", "Qnn"], "not installed"),
        (["--provider", "cpu:nonsense"], "NAME:KEY=VALUE"),
        (["--provider", "cpu", "--backend", "torch"], "drop one"),
        (["--provider", "cpu", "--precision", "bf16"], "no bf16"),
        (["--provider", "cpu", "--layout", "channels-last"], "channel-last"),
        (["--provider", "mine:library=mine.so"], "--trust"),
        (["--provider", "mine:library=mine.so", "--trust"], "does not load"),
        (["--layout", "nhwc"], "channels-last"),
    ],
)
def test_nothing_stands_in_for_a_provider(tmp_path, cli, options, words):
    cli("scan", chain(1).save(tmp_path), *options).assert_refused(words)


def test_a_provider_that_takes_no_node_is_refused(tmp_path, cli, monkeypatch):
    """This one is listed, but onnxruntime lacks it, and so only warns and runs on the CPU."""
    listed = onnxruntime.get_available_providers()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*listed, "XnnpackExecutionProvider"])
    with pytest.warns(UserWarning, match="Xnnpack"):
        cli("scan", chain(1).save(tmp_path), "--provider", "xnnpack").assert_refused("Xnnpack")


def test_a_module_has_no_provider():
    with pytest.raises(Exception, match="only ONNX models; drop --provider"):
        scanned(small_net(), batch(), provider="cpu")


@pytest.mark.skipif(not find_spec("onnxruntime_ep_webgpu"), reason="needs onnxruntime-ep-webgpu and Chromium")
def test_a_plug_in_provider_runs_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    monkeypatch.setenv("VK_ICD_FILENAMES", "/usr/lib/chromium/vk_swiftshader_icd.json")  # Vulkan on the CPU
    report = scanned(chain().save(tmp_path), images(4), provider="webgpu", device="auto")
    assert (report.run.device, alarms(report)) == ("WebGpuExecutionProvider", [])
    assert report.run.placement["WebGpuExecutionProvider"]
    assert all(0 < layer.local_error < 1e-5 for layer in report.layers)


@pytest.mark.parametrize(("switch", "precision"), [("", "tf32"), ("0", "fp32")])
def test_tensorrt_is_judged_in_tf32_unless_that_is_turned_off(monkeypatch, switch, precision):
    gpu = torch.device("cuda", 0)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", switch)
    monkeypatch.setattr(runtime, "chosen_provider", lambda _: (Provider.parse("TensorrtExecutionProvider"), gpu))
    target = runtime.OnnxRuntime(Target("onnxruntime", gpu, gpu, "fp32")).settled(Settings(provider="Tensorrt"))
    assert target.precision == precision


def test_a_plug_in_is_found_in_a_package_that_is_named_as_qualcomms(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_qnn.py").write_text("def get_library_path(): return 'its-own.so'")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BndiagError, match=r"does not load .*its-own\.so"):
        scanned(chain().save(tmp_path), provider="QNN")


def test_another_build_in_the_same_folder_is_a_clash(tmp_path, monkeypatch):
    for name in ("onnxruntime_gpu", "onnxruntime_directml"):
        (folder := tmp_path / f"{name}-1.30.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.30\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "onnxruntime-directml 1.30 are both installed" in providers.onnxruntime_clash.__wrapped__()
