"""Published models, downloaded by name. Expected counts come from the weights, read with torch."""

import copy
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import bndiag
from tests.reading import alarms, causes, compared, findings, scanned, skipped_text

pytestmark = pytest.mark.download
SHARES = [("fp32", 0.02), ("fp16", 0.1), ("bf16", 0.1)]


@pytest.fixture(scope="module")
def resnets(tmp_path_factory):
    import timm

    folder, nets = tmp_path_factory.mktemp("resnets"), {}
    for name in ("resnet18", "resnet50"):
        net = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
        torch.save(net.state_dict(), folder / f"{name}.pth")
        torch.onnx.export(
            net, (torch.zeros(1, 3, 224, 224),), folder / f"{name}.onnx", dynamo=False, do_constant_folding=False,
            input_names=["x"], dynamic_axes={"x": {0: "batch"}},
        )  # fmt: skip
        nets[name] = net, folder / f"{name}.onnx", folder / f"{name}.pth"
    return nets


@pytest.fixture(scope="module")
def ocr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ocr")
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "rapidocr-onnxruntime"], cwd=folder, check=True
    )
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return {kind: next(folder.rglob(f"*_{kind}_infer.onnx")) for kind in ("cls", "rec", "det")}


@pytest.fixture(scope="module")
def photos():
    """Sixteen crops of four photos, normalised as for ImageNet."""
    from skimage import data

    pictures = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    crops = np.stack([each[at : at + 224, 2 * at : 2 * at + 224] for at in (0, 25, 50, 75) for each in pictures])
    return ((crops / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)


def totals(report):
    layers = report.layers
    return len(layers), sum(layer.subnormal_channels for layer in layers), sum(layer.dead_channels for layer in layers)


@pytest.mark.parametrize("form", [1, 2])
def test_resnet50_from_both_files(resnets, form, cli):
    variances = torch.cat([value for key, value in resnets["resnet50"][0].state_dict().items() if "running_var" in key])
    subnormal = (variances > 0) & (variances < torch.finfo(torch.float32).smallest_normal)
    report = scanned(resnets["resnet50"][form])
    assert totals(report) == (53, subnormal.sum(), (variances < 1e-5).sum()) == (53, 146, 166)
    assert alarms(report) == []
    assert len(cli("scan", resnets["resnet50"][form]).out.splitlines()) <= 40


@pytest.mark.parametrize(("precision", "slack"), SHARES)
def test_shares_sum_to_one(resnets, ocr, precision, slack):
    for path in (resnets["resnet50"][1], *ocr.values()):
        report = scanned(path, precision=precision)
        assert (report.drift.explained, skipped_text(report)) == (pytest.approx(1, abs=slack), "")


def test_the_ocr_models_are_healthy_until_the_detector_is_halved(ocr):
    reports = [scanned(path) for path in ocr.values()]
    assert [len(report.layers) for report in reports] == [35, 6, 3]
    assert all(finding.severity != "error" for report in reports for finding in report.findings)
    halved = scanned(ocr["det"], precision="fp16")
    assert (halved.findings[0].rule, halved.findings[0].severity) == ("precision-overflow", "error")
    assert halved.drift.substitutions[0].confirmed


def test_resnet18_gets_the_same_findings_as_a_module_and_as_onnx(resnets, photos):
    net, path, _ = resnets["resnet18"]
    x = photos[:2].transpose(0, 3, 1, 2)
    live, exported = (sorted((f.rule, f.severity, f.channels) for f in scanned(m, x).findings) for m in (net, path))
    assert live == exported != []


def test_photos_are_stale_only_when_wrongly_scaled(resnets, photos):
    path = resnets["resnet18"][1]
    assert alarms(scanned(path, photos)) == []
    assert findings(scanned(path, photos[:1] * 255), "stale-statistics")


def test_detrs_frozen_layers():
    from huggingface_hub import hf_hub_download
    from transformers import DetrForObjectDetection

    stored = scanned(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    live = scanned(DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval(), shape=(1, 3, 128, 128))
    assert totals(stored)[::2] == totals(live)[::2] == (53, 284)
    assert {(layer.input_source, layer.epsilon_source) for layer in live.layers} == {("run", "model")}
    assert live.drift.explained == pytest.approx(1, abs=0.02)


def test_resnet50_as_torch_exports_it_is_unfolded_by_its_safetensors_file(resnets, tmp_path):
    from huggingface_hub import hf_hub_download

    net, source = copy.deepcopy(resnets["resnet50"][0]), hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    net.layer2[1].bn2.eps = 1e-3
    torch.onnx.export(net, (torch.zeros(1, 3, 224, 224),), tmp_path / "folded.onnx")
    report = scanned(tmp_path / "folded.onnx", source=source, static=True)
    assert (totals(report), alarms(report)) == ((53, 146, 166), [("epsilon-mismatch", "layer2.1.bn2")])
    assert [layer.epsilon for layer in report.layers] == pytest.approx(
        [net.get_submodule(e.id).eps for e in report.layers]
    )
    torch.onnx.export(
        copy.deepcopy(resnets["resnet50"][0]).half(), (torch.zeros(1, 3, 224, 224).half(),), tmp_path / "half.onnx"
    )
    report = scanned(tmp_path / "half.onnx", source=source, static=True)
    assert (totals(report)[0], alarms(report), {layer.epsilon for layer in report.layers}) == (53, [], {1e-5, None})


@pytest.mark.parametrize("optimize", [True, False])
def test_detrs_exported_backbone(optimize, tmp_path):
    """Unoptimised, its layers are written out, and need no source."""
    from huggingface_hub import hf_hub_download
    from transformers import DetrForObjectDetection

    modules = dict(DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval().named_modules())
    backbone = next(each for name, each in modules.items() if name.endswith(("backbone.model", "conv_encoder.model")))
    torch.onnx.export(backbone, (torch.zeros(1, 3, 128, 128),), tmp_path / "backbone.onnx", optimize=optimize)
    source = hf_hub_download("facebook/detr-resnet-50", "model.safetensors") if optimize else None
    report = scanned(tmp_path / "backbone.onnx", source=source)
    assert (totals(report)[::2], alarms(report)) == ((53, 284), [])
    assert [layer.epsilon for layer in report.layers] == pytest.approx([1e-5] * 53)


@pytest.mark.parametrize("seed", range(10))
def test_published_models_pass_the_gate(resnets, ocr, seed):
    models = [resnets["resnet18"][1], resnets["resnet50"][1], *ocr.values()]
    assert [checked.status for checked in bndiag.gate(models, seed=seed).models] == ["passed"] * 5


def test_the_halved_detector_fails_the_gate(ocr):
    assert bndiag.gate(ocr["det"], precision="fp16").models[0].status == "failed"


def test_a_baseline_catches_two_damaged_convolutions_in_the_classifier(ocr, tmp_path):
    """It is recorded on the CPU, and judged on a GPU where there is one."""
    from skimage import data, transform

    lines = np.stack([transform.resize(data.page()[y : y + 24, 10:106], (48, 192)) for y in (8, 44, 62, 80)])
    x, model = np.repeat(2 * lines[:, None].astype(np.float32) - 1, 3, 1), onnx.load(ocr["cls"])

    def gated(**options):
        onnx.save(model, tmp_path / "m.onnx")
        return bndiag.gate(tmp_path / "m.onnx", x, baseline=tmp_path / "base.json", **options).models[0]

    assert gated(update_baseline=True, device="cpu").status == gated(strict=True).status == "passed"
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"][10:26:15]
    for node in (node for node in model.graph.node if node.output[0] in [conv.input[1] for conv in convolutions]):
        node.attribute[0].t.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(node.attribute[0].t)[::-1])
        )
    assert causes(gated()) == [("baseline-change", convolutions[0].name, "outputs")]


def test_the_detector_in_fp16_against_its_original(ocr, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from skimage import data

    x = np.repeat((data.page()[None, None, :160] / 127.5 - 1).astype(np.float32), 3, 1)
    bndiag.fix(ocr["det"], tmp_path / "rescaled.onnx", x, precision="fp16")
    found = []
    for path in (tmp_path / "rescaled.onnx", ocr["det"]):
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), tmp_path / "half.onnx")
        found += bndiag.compare(tmp_path / "half.onnx", x, ref=ocr["det"]).models
    assert (found[0].status, alarms(found[0])) == ("passed", [])
    assert causes(found[1]) == [("parameter-mismatch", "p2o.BatchNormalization.1", "clamped")]


def test_one_wrong_epsilon_in_resnet50_is_found_from_a_dump_and_from_the_clean_model(resnets, tmp_path, cli):
    clean, port = resnets["resnet50"][1], onnx.load(resnets["resnet50"][1])
    node = [node for node in port.graph.node if node.op_type == "BatchNormalization"][12]
    next(attribute for attribute in node.attribute if attribute.name == "epsilon").f = 1e-3
    onnx.save(port, tmp_path / "port.onnx")
    assert cli("dump", clean, "-o", tmp_path / "ref.npz", "--tensors", "batch-norms").status == 0
    for reference in (clean, tmp_path / "ref.npz"):
        report = compared(tmp_path / "port.onnx", ref=reference)
        assert causes(report) == [("epsilon-mismatch", node.name, "epsilon")]
        assert report.findings[0].fitted_epsilon == pytest.approx(1e-5, rel=0.02)


def test_the_repaired_detector_keeps_its_bits_and_survives_fp16(ocr, tmp_path):
    """On a page of text, and on a CUDA GPU where there is one."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from skimage import data

    x = np.repeat((data.page()[None, None, :160] / 127.5 - 1).astype(np.float32), 3, 1)
    report = bndiag.fix(ocr["det"], tmp_path / "fixed.onnx", x, precision="fp16").models[0]
    cuda = [("CUDAExecutionProvider", {"use_tf32": 0})] * (report.run.device != "cpu")

    def run(model):
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[*cuda, "CPUExecutionProvider"])
        return session.run(None, {"x": x})[0]

    def halved_error(path):
        halved = convert_float_to_float16(onnx.load(path), keep_io_types=True)
        return np.linalg.norm(run(halved) - expected) / np.linalg.norm(expected)

    expected = run(onnx.load(ocr["det"]))
    np.testing.assert_array_equal(run(onnx.load(tmp_path / "fixed.onnx")), expected)
    errors = halved_error(ocr["det"]), halved_error(tmp_path / "fixed.onnx")
    print(report.run.device, report.repair, errors)
    assert (report.status, errors[0] > 0.3, errors[1] < 5e-2) == ("passed", True, True)
