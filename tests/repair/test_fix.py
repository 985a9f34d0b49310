"""Repairs, judged by onnxruntime and torch themselves."""

import argparse
import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from safetensors.torch import load_file, save_file

import bndiag
import bndiag.repair.repairs.rescaling
from tests.docs import ROOT
from tests.graphs import Graph, chain, images, make_constant, run_onnx
from tests.nets import batch, small_net
from tests.ports import DAMAGE, FORMULAS, damaged, export, other_side, random_net, sample_inputs
from tests.reading import alarms, scanned

X = images(4)


def fixed(path, inputs=None, **options):
    output = path.with_name(f"fixed-{path.name}")
    (report,) = bndiag.fix(path, output, inputs, **{"device": "cpu", **options}).models
    return report, output


def output_of(model, x=X):
    return run_onnx(model, {"x": x})[0]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def halved(path, **options):
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    return convert_float_to_float16(model, keep_io_types=True, **options)


def overflowing(factor=3e3, **options):
    graph = chain(**options)
    for key, power in (("conv1.weight", 1), ("conv1.bias", 1), ("bn1.mean", 1), ("bn1.variance", 2)):
        graph.weights[key][1:3] *= factor**power
    return graph


@pytest.mark.parametrize("epsilon", [1e-5, 1e-3])
def test_rescaling_keeps_every_bit_in_fp32_and_mends_fp16(tmp_path, epsilon):
    path = overflowing(epsilon=epsilon).save(tmp_path)
    report, output = fixed(path, X, precision="fp16")
    assert (report.status, [(change.layer, change.channels) for change in report.repair.changes]) == (
        "passed",
        [("bn1", (1, 2))],
    )
    np.testing.assert_array_equal(output_of(output), output_of(path))
    assert (
        error(output_of(halved(output)), output_of(path)) < 5e-3 < 0.1 < error(output_of(halved(path)), output_of(path))
    )
    assert report.repair.drift_after < 5e-3 < 0.1 < report.repair.drift_before
    assert fixed(overflowing().save(tmp_path / "other.onnx"))[0].repair.changes == ()


def test_what_cannot_be_rescaled_is_listed_for_the_converter(tmp_path, cli):
    graph = overflowing()
    graph.weights["bn1.scale"][1] = 1e-4
    graph.nodes[4].name = ""
    path = graph.save(tmp_path)
    result = cli("fix", path, "-o", tmp_path / "out.onnx", "--precision", "fp16")
    assert (result.status, "error precision-overflow" in result.words) == (1, True)
    assert "node_block_list=['bn1_out']" in result.out
    converted = halved(tmp_path / "out.onnx", node_block_list=["bn1_out"])
    assert [weight.data_type for weight in converted.graph.initializer if weight.name == "bn1.variance"] == [
        onnx.TensorProto.FLOAT
    ]
    assert error(output_of(converted), output_of(path)) < 5e-3


def test_a_layer_in_training_mode_is_not_rescaled(tmp_path):
    graph = Graph()
    graph.norm("x", variance={0: 1e6}, training_mode=1, outputs=["y", "a", "b"])
    report, _ = fixed(graph.save(tmp_path), precision="fp16")
    assert (report.repair.changes, "training mode" in report.skipped[-1].reason) == ((), True)


def test_a_shared_initializer_is_copied_before_it_is_changed(tmp_path):
    graph = Graph()
    y = graph.norm(graph.add("Mul", "x", np.float32(1e3)), "large", variance={0: 1e6})
    graph.norm(y, "other", scale="large.scale")
    _, output = fixed(graph.save(tmp_path), precision="fp16")
    np.testing.assert_array_equal(output_of(output), graph.run(X)[0])


@pytest.mark.parametrize("shared", [False, True])
def test_cancellation_is_mended_in_the_bias_or_by_a_sub(tmp_path, shared):
    graph = make_constant(chain(), 1)
    if shared:  # a second reader of the convolution's output
        graph.add("Add", "head_out", graph.add("Mul", "conv1_out", np.float32(1e-3)))
    report, output = fixed(graph.save(tmp_path), X)
    assert ("Sub" if shared else "bias of conv1") in report.repair.changes[0].description
    assert report.repair.drift_after < report.repair.drift_before / 100
    assert (
        error(output_of(output), without_cancellation(graph))
        < 1e-6
        < 1e-4
        < error(graph.run(X)[0], without_cancellation(graph))
    )


def without_cancellation(graph):
    """The same function without the large mean, which onnxruntime then computes well."""
    model = graph.model()
    next(weight for weight in model.graph.initializer if weight.name == "bn1.scale").CopyFrom(
        onnx.numpy_helper.from_array(graph.weights["bn1.scale"] * np.float32([1, 0, 1, 1]), "bn1.scale")
    )
    return output_of(model)


def test_subnormal_parameters_are_flushed(tmp_path):
    graph = chain()
    graph.weights["bn1.scale"][0] = graph.weights["bn1.bias"][0] = 1e-41
    report, output = fixed(graph.save(tmp_path))
    assert ([change.kind for change in report.repair.changes], report.findings) == (["flush"], ())
    np.testing.assert_array_equal(output_of(output), graph.run(X)[0])


@pytest.mark.parametrize(
    "fault", ["epsilon", "outside", "clamp", "scale ignored", "biased", "swapped", "sums", "std", "inverse std"]
)
def test_each_confirmed_cause_is_applied(tmp_path, fault):
    net, x = random_net(1), sample_inputs(1)
    change = (FORMULAS | DAMAGE)[fault][0]
    dump = other_side(net, x, {} if fault in DAMAGE else {2: change}, "norms")
    report, output = fixed(
        export(damaged(net, change, 2) if fault in DAMAGE else net, tmp_path / "port.onnx"), ref=dump
    )
    assert (report.status, error(output_of(output, x.numpy()), dump["result"]) < 2e-6) == ("passed", True)


def test_training_mode_is_turned_off_when_the_reference_has_it_off(tmp_path):
    graph = chain()
    dump = {"x": X, "y": graph.run(X)[0]}
    graph.nodes[4].attribute.append(onnx.helper.make_attribute("training_mode", 1))
    graph.nodes[4].output.extend(["a", "b"])
    _, output = fixed(graph.save(tmp_path), ref=dump)
    np.testing.assert_array_equal(output_of(output), dump["y"])


@pytest.mark.parametrize("batch_size", [None, 16])
def test_recalibration_mends_the_bad_layers_alone_and_is_never_implied(tmp_path, batch_size):
    graph, x = chain(5), images(64)
    graph.weights["conv1.weight"] *= 5
    graph.weights["bn2.variance"][3], graph.weights["bn2.mean"][0] = -1, np.nan
    graph.weights["bn4.mean"][:], graph.weights["bn4.variance"][:] = 0, 1
    path = graph.save(tmp_path)
    report, output = fixed(path, x, recalibrate=True, batch_size=batch_size)
    assert [(change.layer, len(change.channels)) for change in report.repair.changes] == [
        ("bn1", 4),
        ("bn2", 2),
        ("bn4", 4),
    ]
    assert alarms(scanned(output, x)) == []
    model = onnx.load(output)
    model.graph.output[0].name = "conv4_out"
    variance = next(
        onnx.numpy_helper.to_array(weight) for weight in model.graph.initializer if weight.name == "bn4.variance"
    )
    np.testing.assert_allclose(variance, output_of(model, x).var((0, 2, 3)), rtol=1e-3)
    assert fixed(output, x, recalibrate=True)[0].repair.changes == ()
    report, _ = fixed(path, x, force=True)
    assert (report.status, report.repair.changes) == ("failed", ())


def test_all_else_in_an_onnx_file_is_kept_and_a_second_fix_changes_nothing(tmp_path):
    model = make_constant(overflowing(channels=16), 0).model()
    model.doc_string, model.graph.node[2].name = "about", ""
    model.metadata_props.add(key="author", value="é")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=256)
    _, output = fixed(tmp_path / "m.onnx", precision="fp16")
    before, after = onnx.load(tmp_path / "m.onnx"), onnx.load(output)
    assert (tmp_path / "fixed-m.onnx.data").stat().st_size > 20 * output.stat().st_size / 4
    changed = [
        a.name
        for a, b in zip(before.graph.initializer, after.graph.initializer, strict=True)
        if a.raw_data != b.raw_data
    ]
    assert changed == ["conv0.bias", "bn0.mean", "bn1.scale", "bn1.variance"]
    del before.graph.initializer[:], after.graph.initializer[:]
    assert before == after
    report, again = fixed(output, precision="fp16")
    assert (report.repair.changes, onnx.load(again)) == ((), onnx.load(output))


@torch.no_grad()
def overflowing_net():
    net = small_net()
    for tensor, power in ((net[3].weight, 1), (net[3].bias, 1), (net[4].running_mean, 1), (net[4].running_var, 2)):
        tensor[2] *= 1e3**power
    return net


EXTRAS = {"epoch": 7, "args": argparse.Namespace(rate=0.1)}
CHECKPOINTS = {
    "wrapped": (lambda net, path: torch.save({**EXTRAS, "model": net.state_dict()}, path), lambda c: c.pop("model")),
    "old format": (
        lambda net, path: torch.save({**EXTRAS, "model": net.state_dict()}, path, _use_new_zipfile_serialization=False),
        lambda content: content.pop("model"),
    ),
    "module": (lambda net, path: torch.save({**EXTRAS, "ema": net}, path), lambda c: c.pop("ema").state_dict()),
    "safetensors": (lambda net, path: save_file(net.state_dict(), path, {"note": "kept"}), None),
}


@pytest.mark.parametrize("form", CHECKPOINTS)
@torch.no_grad()
def test_a_checkpoint_is_rescaled_and_keeps_its_other_keys(tmp_path, form):
    (save, take), net = CHECKPOINTS[form], overflowing_net()
    save(net, tmp_path / "net.pt")
    report, output = fixed(tmp_path / "net.pt", precision="fp16")
    assert (report.status, "inference only" in report.skipped[-1].reason) == ("passed", True)
    assert output.stat().st_size == (tmp_path / "net.pt").stat().st_size
    content, repaired = torch.load(output, weights_only=False) if take else load_file(output), small_net()
    repaired.load_state_dict(take(content) if take else content)
    assert not take or content == EXTRAS
    assert not zipfile.is_zipfile(output) or zipfile.ZipFile(output).testzip() is None
    assert torch.equal(repaired(batch()), net(batch()))
    assert error(repaired.half()(batch().half()).float(), net(batch())) < 5e-3


@torch.no_grad()
def test_epsilon_goes_into_a_pickled_module_and_else_into_a_line_of_source(tmp_path):
    original = small_net()
    original[4].eps = 1e-3
    dump = {"input": batch(), "output": original(batch())}
    torch.save(small_net(), tmp_path / "module.pt")
    report, output = fixed(tmp_path / "module.pt", ref=dump, trust=True)
    assert (report.status, [each.eps for each in torch.load(output, weights_only=False)[1::3][:2]]) == (
        "passed",
        [1e-5, 1e-3],
    )
    torch.save(small_net().state_dict(), tmp_path / "state.pt")
    report, _ = fixed(tmp_path / "state.pt", ref=dump, factory="tests.nets:small_net")
    model = small_net()
    exec(*report.repair.source_changes, {"model": model})
    assert (report.status, torch.equal(model(batch()), dump["output"])) == ("failed", True)


@torch.no_grad()
def test_cancellation_in_a_checkpoint_needs_the_architecture(tmp_path):
    net = small_net()
    net[3].weight[1], net[3].bias[1], net[4].running_mean[1], net[4].running_var[1] = 0, 900.7, 900.7, 0
    torch.save(net.state_dict(), tmp_path / "net.pt")
    assert "--factory" in fixed(tmp_path / "net.pt")[0].skipped[-1].reason
    _, output = fixed(tmp_path / "net.pt", batch_file(tmp_path), factory="tests.nets:small_net", force=True)
    repaired = small_net()
    repaired.load_state_dict(torch.load(output))
    assert error(repaired(batch()), net.double()(batch().double())) < 1e-6


def batch_file(folder):
    np.save(folder / "x.npy", batch())
    return folder / "x.npy"


def test_nothing_is_lost(cli, tmp_path):
    path, output = overflowing().save(tmp_path), tmp_path / "out.onnx"
    assert (cli("fix", path, "-o", output, "--precision", "fp16", "--dry-run").status, output.exists()) == (0, False)
    cli("fix", path, "-o", path, "--force").assert_refused("is an input")
    cli("fix", path, "-o", output, "--recalibrate").assert_refused("--input")
    output.write_text("mine")
    cli("fix", path, "-o", output).assert_refused("--force")
    assert output.read_text() == "mine"
    assert cli("fix", path, "-o", output, "--force").status == 0
    assert output.read_bytes() == path.read_bytes()


def test_a_repair_that_changes_the_function_is_not_written(cli, tmp_path, monkeypatch):
    real = bndiag.repair.repairs.rescaling._divided
    monkeypatch.setattr(bndiag.repair.repairs.rescaling, "_divided", lambda *args: real(*args) * 1.001)
    path = overflowing().save(tmp_path)
    cli("fix", path, "-o", tmp_path / "out.onnx", "--precision", "fp16").assert_refused("verification")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a hidden draft can be left behind")
def test_a_fix_that_is_killed_while_writing_leaves_no_file(tmp_path):
    (tmp_path / "work").mkdir()
    path = chain().save(tmp_path / "work")
    code = (
        "import os, shutil, sys, bndiag\n"
        "def half(source, target): target.write(source.read(100)); target.flush(); os.kill(os.getpid(), 9)\n"
        "shutil.copyfileobj = half\n"
        "bndiag.fix(sys.argv[1], sys.argv[1] + '.out')"
    )
    result = subprocess.run([sys.executable, "-c", code, path], cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert (result.returncode, list(path.parent.iterdir())) == (-signal.SIGKILL, [path])


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    report, _ = fixed(overflowing().save(tmp_path), X, precision="fp16", device="cuda")
    assert (report.run.backend, report.run.device, report.status) == ("onnxruntime", "cuda:0", "passed")
    assert report.repair.drift_after < 5e-3 < 0.1 < report.repair.drift_before
    graph = chain()
    graph.weights["conv1.weight"] *= 5
    assert alarms(fixed(graph.save(tmp_path / "stale.onnx"), images(64), recalibrate=True, device="cuda")[0]) == []
