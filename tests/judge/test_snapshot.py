"""A baseline as a snapshot of what a model computes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto

import bndiag
from bndiag.judge.snapshot import Fingerprint
from tests.docs import ROOT
from tests.graphs import Graph, chain, images, make_constant
from tests.nets import batch, small_net
from tests.reading import causes


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".git").mkdir()
    np.save("x.npy", images(4))


def gated(graph, inputs=None, **options):
    return bndiag.gate(graph.save(Path("m.onnx")), inputs, baseline="base.json", **{"device": "cpu", **options}).models[
        0
    ]


def damaged(name="conv1.weight", size=0.01, **options):
    graph = chain(**options)
    graph.weights[name].flat[1] += size
    return graph


@pytest.mark.parametrize("inputs", [None, "x.npy", images(4)], ids=["random", "file", "array"])
@pytest.mark.parametrize(("name", "first"), [("conv1.weight", "conv1"), ("bn2.bias", "bn2"), ("head.bias", "head")])
def test_one_changed_number_fails_and_its_layer_is_named(inputs, name, first):
    gated(chain(), inputs, update_baseline=True)
    assert gated(chain(), inputs, strict=True).status == "passed"
    report = gated(damaged(name), inputs)
    assert causes(report) == [("baseline-change", first, "outputs")]
    if inputs is not None:
        (before,), (now,) = chain().run(images(4)), damaged(name).run(images(4))
        assert report.coverage.baseline_drift == pytest.approx(
            np.linalg.norm(now - before) / np.linalg.norm(before), rel=0.3
        )
    assert gated(damaged(name, 1e-6), inputs).status == "passed"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("Relu", {}), ("Abs", {})),
        (("ArgMax", {"axis": 1}), ("ArgMin", {"axis": 1})),
        (("Relu", {}), ("Flatten", {})),
        (("Relu", {}), ("Softmax", {})),
    ],
)
def test_another_last_step_fails(before, after):
    graphs = chain(), chain()
    for graph, (op, options) in zip(graphs, (before, after), strict=True):
        graph.add(op, "head_out", name="last", **options)
    assert gated(graphs[0], update_baseline=True).status == "passed"
    assert causes(gated(graphs[1])) == [("baseline-change", None, "outputs")]


def test_a_new_cast_does_not_pass_by_raising_the_tolerance():
    gated(chain(), update_baseline=True)
    graph = chain()
    graph.add("Cast", "head_out", to=TensorProto.FLOAT16)
    assert causes(gated(graph)) == [("baseline-change", None, "precision")]


def test_a_changed_epsilon_is_one_finding():
    gated(chain(1), update_baseline=True)
    assert causes(gated(chain(1, epsilon=1e-2))) == [("baseline-change", "bn0", "epsilon")]


def test_the_recorded_inputs_are_used_whatever_this_run_has():
    gated(chain(), "x.npy", update_baseline=True)
    np.save("other.npy", images(3, seed=7))
    for inputs in ("other.npy", None):
        assert [gated(each, inputs).status for each in (chain(), damaged())] == ["passed", "failed"]
    np.save("x.npy", images(4, seed=8))
    report = gated(damaged(), "x.npy")
    assert (report.status, "--update-baseline" in report.error) == ("error", True)


def test_it_holds_in_another_folder_precision_and_batch_size(monkeypatch):
    gated(chain(), "x.npy", update_baseline=True)
    shutil.copytree(Path.cwd(), moved := Path.cwd() / "clone", ignore=shutil.ignore_patterns("clone"))
    Path("x.npy").unlink()
    monkeypatch.chdir(moved)
    for options in ({"precision": "fp16"}, {"batch_size": 1}, {"backend": "torch"}):
        assert [gated(each, **options).status for each in (chain(), damaged(size=2))] == ["passed", "failed"]


def test_a_repair_that_keeps_the_function_passes():
    graph = make_constant(chain(), 1)
    gated(graph, update_baseline=True)
    bndiag.fix("m.onnx", "fixed.onnx")
    Path("fixed.onnx").replace("m.onnx")
    assert bndiag.gate("m.onnx", baseline="base.json").models[0].status == "passed"


def test_a_diff_shows_a_line_for_each_tensor_that_moved():
    gated(chain(), update_baseline=True)
    before = Path("base.json").read_text().splitlines()
    gated(damaged("bn2.bias"), update_baseline=True)
    changed = [
        new.split('"')[1]
        for old, new in zip(before, Path("base.json").read_text().splitlines(), strict=True)
        if old != new
    ]
    assert (set(changed), sum(map(len, before)) < 4000) == ({"head_out", "bn2", "head"}, True)


@torch.no_grad()
def test_a_live_module():
    net = small_net()
    bndiag.gate(net, batch(), baseline="base.json", update_baseline=True)
    net[3].weight[0] *= 1.1
    assert causes(bndiag.gate(net, batch(), baseline="base.json").models[0]) == [("baseline-change", "3", "outputs")]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_still_opens_and_an_update_adds_the_snapshot(cli, version):
    shutil.copy(ROOT / "tests/fixtures/model.onnx", "model.onnx")
    shutil.copy(ROOT / f"tests/fixtures/baseline-v{version}.json", "base.json")
    arguments = ("gate", "model.onnx", "--baseline", "base.json", "--strict")
    result = cli(*arguments)
    assert (result.status, "--update-baseline adds it" in result.words) == (0, version == 1)
    assert cli(*arguments, "--update-baseline").status == 0
    expected = json.loads((ROOT / "tests/fixtures/baseline-v3.json").read_text())
    assert json.loads(Path("base.json").read_text()) == expected


def test_a_damaged_snapshot_is_refused(cli):
    gated(chain(), update_baseline=True)
    Path("base.json").write_text(Path("base.json").read_text().replace("| 0 |", "| 0 | nan"))
    cli("gate", "m.onnx", "--baseline", "base.json").assert_refused("damaged")


@pytest.mark.parametrize("seed", range(5))
def test_a_fingerprint_sees_a_change_in_any_one_element_at_its_size(seed):
    random = np.random.default_rng(seed)
    before = random.standard_normal(100_000)
    now = before + (np.arange(before.size) == random.integers(before.size))
    assert Fingerprint.of(before, 8).movement(Fingerprint.of(now, 8)) == pytest.approx(
        1 / np.linalg.norm(before), rel=1e-2
    )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_a_snapshot_from_a_cpu_holds_on_a_gpu(precision):
    gated(chain(), "x.npy", update_baseline=True)
    reports = [gated(each, "x.npy", device="cuda", precision=precision) for each in (chain(), damaged(size=2))]
    assert [(report.run.device, report.status) for report in reports] == [("cuda:0", "passed"), ("cuda:0", "failed")]
    assert reports[0].coverage.baseline_drift < 1e-6


def thresholded(limit):
    graph = chain()
    graph.add("Greater", "head_out", np.float32(limit))
    return graph


def with_anchors(value):
    graph = chain()
    graph.add("Identity", np.full(3, value, "f"), name="anchors")
    return graph


def test_masks_constants_and_the_order_of_the_outputs_are_part_of_it():
    gated(thresholded(0.5), "x.npy", update_baseline=True)
    assert [gated(thresholded(each), "x.npy").status for each in (0.5, 0.6)] == ["passed", "failed"]
    Path("base.json").unlink()

    def status(value, *outputs, **options):
        return (
            bndiag.gate(with_anchors(value).save(Path("m.onnx"), *outputs), baseline="base.json", **options)
            .models[0]
            .status
        )

    assert (
        status(1, "head_out", "anchors_out", update_baseline=True) == status(1, "head_out", "anchors_out") == "passed"
    )
    assert status(7, "head_out", "anchors_out") == status(1, "anchors_out", "head_out") == "failed"


def test_a_narrow_precision_does_not_loosen_it_and_a_narrow_recording_is_said():
    gated(chain(), precision="bf16", update_baseline=True)
    assert gated(damaged(), precision="bf16").status == "failed"
    gated(chain(), outputs="bn0", update_baseline=True)
    assert [skip.kind for skip in gated(damaged()).skipped] == ["baseline"]


def test_layers_that_are_only_renamed_pass():
    gated(chain(), update_baseline=True)
    graphs = chain(), damaged()
    for node in (node for graph in graphs for node in graph.nodes):
        node.name = f"new_{node.name}"
    assert [causes(gated(each)) for each in graphs] == [[], [("baseline-change", "new_conv1", "outputs")]]


def dense(weight):
    graph = Graph(("n", len(weight)))
    graph.add("MatMul", graph.add("Relu", "x"), weight.astype("f"), name="head")
    return graph


SAMPLES = -np.abs(np.random.default_rng(0).normal(size=(64, 8))).astype("f")
SAMPLES[:, :7] *= -1
SAMPLES[40:, 7] *= -1
WEIGHT = np.random.default_rng(1).normal(size=(8, 5))


def regated(before, after, **options):
    np.save("samples.npy", SAMPLES)
    options |= {"device": "cpu", "baseline": "base.json"}
    bndiag.gate(dense(before).save(Path("m.onnx")), "samples.npy", update_baseline=True, **options)
    assert bndiag.gate("m.onnx", "samples.npy", **options).models[0].status == "passed"
    return bndiag.gate(dense(after).save(Path("m.onnx")), "samples.npy", **options).models[0]


def test_a_change_in_the_later_samples_is_told_in_predictions_and_accuracy():
    retrained = WEIGHT * np.where(np.arange(8) == 7, -3, 1)[:, None]
    labels, now = ((SAMPLES.clip(min=0) @ weight).argmax(1) for weight in (WEIGHT, retrained))
    assert (labels == now)[:40].all()
    (message,) = (finding.message for finding in regated(WEIGHT, retrained, labels=labels).findings if finding.fails)
    assert f"{np.sum(labels != now)} of 64 predictions flipped" in message
    assert f"accuracy went from 100.0% to {np.mean(labels == now):.1%}" in message


@pytest.mark.parametrize("factor", [-1, 2])
def test_a_small_column_beside_a_large_one(factor):
    weight = WEIGHT[:, :2] * [1e6, 1e-2]
    (message,) = (finding.message for finding in regated(weight, weight * [1, factor]).findings if finding.fails)
    assert "small beside the others" in message
