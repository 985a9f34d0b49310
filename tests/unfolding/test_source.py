"""A folded model with the weights that it was exported from."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import bndiag
from tests.folds import KEYS, LAYERS, Net, X, halved, right_fold
from tests.nets import FrozenBatchNorm2d, batch, randomized, small_net
from tests.reading import alarms, causes, findings, layer, only, scanned, skipped_text


@pytest.fixture
def net():
    return Net()


def epsilons(report):
    return {layer.id: layer.epsilon for layer in report.layers}


def gated(model, inputs=None, **options):
    return bndiag.gate(model, inputs, device="cpu", **options).models[0]


@pytest.mark.parametrize("source", ["checkpoint", "channel-last", "other names", "onnx", "written out"])
def test_every_kind_of_step_is_paired_by_value(net, source, tmp_path):
    names = dict(zip(LAYERS, LAYERS, strict=True))
    if source == "other names":
        modules = sorted({key.partition(".")[0] for key in net.tensors()})
        names = {each: f"m{place}" for place, each in enumerate(modules[::-1])}
        path = net.checkpoint(
            tmp_path, {f"{names[k.split('.')[0]]}.{k.split('.')[1]}": v for k, v in net.tensors().items()}
        )
    elif source in ("onnx", "written out"):
        path = (net.kept() if source == "onnx" else net.written_out("shift")).save(tmp_path / "source.onnx")
    else:
        path = net.checkpoint(tmp_path, net.tensors(channel_last=source == "channel-last"))
    report = gated(net.folded().save(tmp_path), X, source=path, strict=True, fail_on="warning")
    assert (report.status, epsilons(report)) == ("passed", {names[each]: pytest.approx(1e-3) for each in LAYERS})
    assert {layer.epsilon_source for layer in report.layers} == {"fitted"}
    assert layer(report, names["alone_bn"]).folded_into == ("alone/mul", "alone/add")
    assert all(0 < layer.local_error < 1e-6 and layer.share is not None for layer in report.layers)


@pytest.mark.parametrize("epsilon", [1e-5, 2e-5, 3.7e-4, 0.1])
def test_the_odd_epsilon_is_named_with_no_epsilon_in_the_source(net, epsilon, tmp_path):
    report = scanned(net.folded(up={"epsilon": epsilon}).save(tmp_path), source=net.checkpoint(tmp_path), static=True)
    assert layer(report, "up_bn").epsilon == pytest.approx(epsilon, rel=0.02)
    assert alarms(report) == [("epsilon-mismatch", "up_bn")]


def test_an_epsilon_other_than_the_sources_fails_the_gate(net, tmp_path):
    path = net.folded(stem={"epsilon": 1e-5}).save(tmp_path)
    for options in ({"source": net.original(tmp_path)}, {"source": net.checkpoint(tmp_path), "assume_epsilon": 1e-3}):
        report = gated(path, static=True, **options)
        assert (report.status, causes(report)) == ("failed", [("epsilon-mismatch", "stem_bn", "epsilon")])
        assert "stem_bn, as folded into stem, uses epsilon 1e-05" in report.findings[0].message


def test_the_rules_on_statistics_run_on_the_folded_layers(net, tmp_path):
    net.filters["stem"][2], net.biases["stem"][2] = 0, 5
    net.norms["stem"]["mean"][2], net.norms["stem"]["variance"][2] = 5, 1e-41
    net.norms["up"]["variance"][0] = 1e6
    path, source = net.folded().save(tmp_path), net.checkpoint(tmp_path)
    report = scanned(path, X, source=source, precision="fp16")
    assert (only(report, "subnormal-variance").layer, only(report, "subnormal-variance").channels) == ("stem_bn", (2,))
    assert alarms(report) == []  # the fold has taken out the mean, and holds no variance to overflow
    assert findings(scanned(path, X * 255, source=source), "stale-statistics")[0].layer == "stem_bn"


def test_a_mean_that_still_cancels_is_found(net, tmp_path):
    net.norms["alone"]["mean"][1], net.norms["alone"]["variance"][1] = 40, 0
    report = scanned(net.folded().save(tmp_path), source=net.checkpoint(tmp_path), static=True)
    assert (alarms(report), only(report, "cancellation").channels) == ([("cancellation", "alone_bn")], (1,))


def test_another_models_weights_are_refused(net, cli, tmp_path):
    path = net.folded().save(tmp_path)
    cli("gate", path, "--source", Net(1).checkpoint(tmp_path)).assert_refused("is not the source of")
    statistics = {key: each for key, each in Net(1).tensors().items() if "_bn" in key}
    cli("gate", path, "--source", net.checkpoint(tmp_path, net.tensors() | statistics)).assert_refused(
        "is not the source"
    )
    cli("scan", path, "--source", path).assert_refused("holds no batch norm")
    cli("scan", net.checkpoint(tmp_path), "--source", path).assert_refused("is for an ONNX file")
    cli("scan", path, "--source", tmp_path / "missing.pth").assert_refused("missing.pth")


@pytest.mark.parametrize("name", ["stem", "alone", "last"])
@pytest.mark.parametrize("keys", [*KEYS.values(), "all four", "filters"])
def test_a_source_that_differs_in_one_layer_names_it(net, name, keys, tmp_path):
    other, changed = Net(1).tensors(), KEYS.values() if keys == "all four" else [keys]
    changed = [f"{name}.weight"] if keys == "filters" else [f"{name}_bn.{each}" for each in changed]
    source = net.checkpoint(tmp_path, net.tensors() | {key: other[key] for key in changed if key in other})
    report = gated(net.folded().save(tmp_path), source=source, static=True)
    expected = [("parameter-mismatch", f"{name}_bn", "filters" if keys == "filters" else "values")]
    assert causes(report) == ([] if changed == ["alone.weight"] else expected)


def test_one_channel_that_differs_is_named(net, tmp_path):
    path = net.folded().save(tmp_path)
    net.norms["dense"]["variance"][7] *= 1.001
    finding = only(scanned(path, source=net.checkpoint(tmp_path), static=True), "parameter-mismatch")
    assert (finding.layer, finding.channels) == ("dense_bn", (7,))


@pytest.mark.parametrize("source", ["checkpoint", "original"])
@pytest.mark.parametrize("name", ["depthwise", "alone", "last"])
def test_a_layer_that_the_model_has_lost_fails_the_gate(net, name, source, tmp_path):
    path = net.folded(**{name: lambda p, own: (np.ones_like(own), own)}).save(tmp_path)
    report = gated(path, source=getattr(net, source)(tmp_path), static=True)
    assert (report.status, [finding[1] for finding in causes(report)]) == ("failed", [f"{name}_bn"])


def test_a_head_that_was_not_exported_is_no_fault(net, tmp_path):
    head = {f"aux_{key}": each for key, each in Net(1).tensors().items() if key.startswith("stem")}
    report = gated(net.folded().save(tmp_path), source=net.checkpoint(tmp_path, net.tensors() | head), static=True)
    assert (report.status, len(report.layers), "aux_stem_bn" in skipped_text(report)) == ("passed", 6, True)


def test_the_copy_that_was_exported_is_told_from_its_average(net, tmp_path):
    random = np.random.default_rng(0)
    average = {f"ema.{key}": np.float32(v * random.normal(1, 1e-3, v.shape)) for key, v in net.tensors().items()}
    report = gated(net.folded().save(tmp_path), source=net.checkpoint(tmp_path, net.tensors() | average), strict=True)
    assert (report.status, sorted(epsilons(report))) == ("passed", sorted(LAYERS))


@pytest.mark.parametrize("seed", range(4))
def test_an_epsilon_that_fp16_hides_is_null(seed, cli, tmp_path):
    net = Net(seed, epsilon=1e-5)
    net.filters["stem"][2] *= 1e-3
    net.norms["stem"]["variance"][2] *= 1e-6
    result = cli(
        "gate",
        halved(net.folded(), tmp_path / "half.onnx"),
        "--source",
        net.original(tmp_path),
        "--static",
        "--format",
        "json",
    )
    found = {layer["id"]: (layer["epsilon"], layer["epsilon_source"]) for layer in result.model["layers"]}
    assert result.status == 0
    assert found == dict.fromkeys(LAYERS, (None, "unknown")) | {"stem_bn": (pytest.approx(1e-5, rel=0.02), "fitted")}


@pytest.mark.parametrize("planted", [0, 1e-6, 1e-5, 3e-5, 1e-4])
def test_large_variances_give_no_guess(planted, tmp_path):
    """float32 keeps a bit or two of these epsilons."""
    net = randomized(nn.Sequential(*(each for _ in range(4) for each in (nn.Conv2d(96, 96, 1), nn.BatchNorm2d(96)))))
    net[3].running_var.mul_(150)
    net[3].eps = planted
    torch.save(net.state_dict(), tmp_path / "net.pth")
    torch.onnx.export(net, (batch(1, (96, 2, 2)),), tmp_path / "net.onnx", dynamo=False)
    found = layer(scanned(tmp_path / "net.onnx", source=tmp_path / "net.pth", static=True), "3").epsilon
    assert found == 1e-5 if planted == 1e-5 else found in (None, pytest.approx(planted, rel=0.05))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, FrozenBatchNorm2d])
def test_torchs_default_exports(norm, dynamo, tmp_path):
    net = small_net(norm)
    torch.save({"epoch": 3, "state_dict": net.state_dict()}, tmp_path / "net.pth")
    torch.onnx.export(net, (batch(),), tmp_path / "net.onnx", dynamo=dynamo)
    report = gated(tmp_path / "net.onnx", source=tmp_path / "net.pth", strict=True)
    assert (report.status, epsilons(report)) == (
        "passed",
        dict.fromkeys("14", 1e-5 if norm is nn.BatchNorm2d else 1e-3),
    )


def test_untrained_layers_and_one_that_is_called_twice(tmp_path):
    twice = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.ReLU(), twice, twice).eval()
    randomized(twice)
    torch.onnx.export(net, (batch(),), tmp_path / "net.onnx", dynamo=False)
    report = scanned(tmp_path / "net.onnx", source=net, static=True)
    assert (sorted(epsilons(report)), alarms(report)) == (["1", "4.1", "4.1#2"], [("untrained-statistics", "1")])


def test_a_graph_that_onnxruntime_has_optimised(net, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    source = net.original(tmp_path)
    net.norms["stem"]["epsilon"] = 1e-5
    onnxruntime.InferenceSession(net.kept().save(tmp_path), options, ["CPUExecutionProvider"])
    report = gated(tmp_path / "fused.onnx", X, source=source)
    assert (len(report.layers), causes(report)) == (6, [("epsilon-mismatch", "stem_bn", "epsilon")])


def test_a_static_scan_with_a_source_needs_no_torch(net, tmp_path):
    code = (
        "import sys, bndiag; bndiag.scan(sys.argv[1], source=sys.argv[2], static=True); print('torch' in sys.modules)"
    )
    arguments = [sys.executable, "-c", code, net.folded().save(tmp_path), net.checkpoint(tmp_path)]
    assert subprocess.run(arguments, capture_output=True, text=True, check=True).stdout == "False\n"


def test_every_format_shows_a_null_epsilon(cli, tmp_path):
    net = Net(epsilon=1e-5)
    arguments = halved(net.folded(), tmp_path / "half.onnx"), "--source", net.checkpoint(tmp_path), "--layer", "up_bn"
    reports = [
        each
        for suffix in ("html", "xml", "sarif", "md", "csv", "txt")
        for each in ("--report", tmp_path / f"r.{suffix}")
    ]
    result = cli("scan", *arguments, *reports)
    assert (result.status, "folded into up," in result.words, "epsilon unknown" in result.words) == (0, True, True)
    cli("scan", *arguments, "--report", arguments[2]).assert_refused()


@pytest.mark.parametrize("form", ["folded", "kept"])
def test_two_layers_that_have_changed_places(net, form, tmp_path):
    source = net.original(tmp_path)
    net.norms["stem"], net.norms["depthwise"] = net.norms["depthwise"], net.norms["stem"]
    report = gated(getattr(net, form)().save(tmp_path), source=source, static=True)
    assert [finding[::2] for finding in causes(report)] == [("parameter-mismatch", "misplaced")] * 2


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", [(1, 0, 0, 0), ...])
def test_weights_that_are_not_finite_fail(net, value, where, tmp_path):
    graph = net.folded()
    graph.weights["stem.weight"][where] = value
    report = gated(graph.save(tmp_path), source=net.checkpoint(tmp_path), static=True)
    assert causes(report) == [("parameter-mismatch", "stem_bn", "filters")]


@pytest.mark.parametrize("fault", [Net(1).norms["stem"], lambda p, own: (np.ones_like(own), own)])
def test_an_unused_head_hides_no_fault(net, fault, tmp_path):
    head = {f"aux_{key}": each for key, each in Net(2).tensors().items() if key.startswith("stem")}
    report = gated(
        net.folded(stem=fault).save(tmp_path), source=net.checkpoint(tmp_path, net.tensors() | head), static=True
    )
    assert (report.status, len(causes(report))) == ("failed", 1)


def test_other_changes_to_the_weights_do_not_go_unsaid(net, cli, tmp_path):
    graph, source = net.folded(), net.checkpoint(tmp_path)
    graph.weights["dense.weight"] = np.ascontiguousarray(graph.weights["dense.weight"][:, ::-1])
    assert causes(gated(graph.save(tmp_path), source=source, static=True)) == [
        ("parameter-mismatch", "dense_bn", "filters")
    ]
    graph = net.kept()
    graph.weights["up.weight"] = graph.weights["up.weight"] * 2
    assert "1 step (up)" in skipped_text(gated(graph.save(tmp_path), source=source, static=True))
    statistics = net.checkpoint(tmp_path, {key: each for key, each in net.tensors().items() if "_bn" in key})
    cli("gate", net.folded().save(tmp_path), "--source", statistics).assert_refused("holds no filters")


def test_a_baseline_with_a_reference_serves_a_run_without(net, tmp_path):
    path, baseline = net.folded().save(tmp_path), tmp_path / "baseline.json"
    assert gated(path, X, ref=net.original(tmp_path), baseline=baseline, update_baseline=True).status == "passed"
    assert gated(path, X, baseline=baseline).status == "passed"


@pytest.mark.parametrize("extra", ["layer scale", "factor", "spectral norm", "second norm"])
def test_what_else_is_folded_in_is_no_fault(net, extra, tmp_path):
    second = Net(1).norms["stem"]
    gain, shift = {"layer scale": (second["scale"], 0), "second norm": right_fold(second, 0)}.get(extra, (0.1, 0))

    def fold(p, own):
        filters, bias = right_fold(p, own)
        return filters * gain, bias if extra == "spectral norm" else bias * gain + shift

    more = {"layer scale": {"gamma": gain}, "second norm": {f"more.{key}": second[role] for role, key in KEYS.items()}}
    source = net.checkpoint(tmp_path, net.tensors() | more.get(extra, {}))
    report = gated(net.folded(stem=fold).save(tmp_path), X, source=source)
    assert (alarms(report), layer(report, "stem_bn").epsilon) == ([], 1e-3)
    assert ("in stem" in skipped_text(report)) == (extra != "layer scale")


def test_fix_leaves_other_values_alone_without_a_reference(net, tmp_path):
    path = net.folded(stem={"variance": Net(1).norms["stem"]["variance"]}).save(tmp_path)
    report = bndiag.fix(path, tmp_path / "fixed.onnx", source=net.original(tmp_path), device="cpu").models[0]
    assert (report.status, report.repair.changes, "--ref" in skipped_text(report)) == ("failed", (), True)


def test_a_layer_that_is_folded_and_also_kept(net, tmp_path):
    graph, folded = net.kept(), net.folded()
    graph.weights |= {key: folded.weights[key] for key in ("stem.weight", "stem.bias")}
    report = gated(graph.save(tmp_path), source=net.checkpoint(tmp_path), static=True)
    assert causes(report) == [("parameter-mismatch", "stem_bn", "twice")]


def test_a_single_channel_with_a_bias(tmp_path):
    net = randomized(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 1), nn.BatchNorm2d(1)))
    torch.save(net.state_dict(), tmp_path / "net.pth")
    torch.onnx.export(net, (batch(),), tmp_path / "net.onnx", dynamo=False)
    report = gated(tmp_path / "net.onnx", source=tmp_path / "net.pth", strict=True)
    assert (report.status, len(report.layers)) == ("passed", 2)


@pytest.mark.parametrize("opset", [13, 21])
def test_quantised_filters_are_read(net, opset, tmp_path):
    graph = net.folded(stem={"epsilon": 0.1})
    graph.opset, weight = opset, graph.weights["stem.weight"]
    step = np.abs(weight).max() / np.float32(127)
    graph.add("DequantizeLinear", np.round(weight / step).astype(np.int8), step, outputs=["stem.weight"])
    del graph.weights["stem.weight"]
    path = graph.save(tmp_path, "last_bias_out")
    assert alarms(scanned(path, static=True)) == [("no-batch-norm", None)]
    assert [finding[:2] for finding in causes(gated(path, source=net.original(tmp_path), static=True))] == [
        ("epsilon-mismatch", "stem_bn")
    ]


def test_many_layers_whose_filters_are_single_weights(tmp_path):
    """As in MobileOne. Their direction tells nothing."""
    blocks = ((nn.Conv2d(3, 3, 1, groups=3), nn.BatchNorm2d(3), nn.Tanh()) for _ in range(20))
    net = randomized(nn.Sequential(*(each for block in blocks for each in block)))
    torch.onnx.export(net, (batch(),), tmp_path / "net.onnx", dynamo=False)
    report = gated(tmp_path / "net.onnx", source=net, static=True, strict=True)
    assert report.status == "passed"
    assert all(layer.folded_into == (f"/{int(layer.id) - 1}/Conv",) for layer in report.layers)


def with_instance_norm():
    tracking = nn.InstanceNorm2d(6, affine=True, track_running_stats=True)
    first = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    return randomized(nn.Sequential(*first, nn.Conv2d(8, 6, 3), tracking, nn.ReLU(), nn.Conv2d(6, 4, 1)))


@pytest.mark.parametrize("options", [{"dynamo": False}, {}, {"dynamic_shapes": ({0: "n"},)}], ids=str)
def test_an_instance_norm_with_running_statistics_is_applied_exactly_once(tmp_path, options):
    net, x, source = with_instance_norm(), batch(), tmp_path / "net.pth"
    torch.save(net.state_dict(), source)

    def exported(name):
        torch.onnx.export(net, (x,), tmp_path / name, verbose=False, **options)
        return tmp_path / name

    sound = exported("sound.onnx")
    assert alarms(gated(sound, x, source=source)) == []
    for keywords in ({"ref": source}, {"source": source}):
        (report,) = bndiag.fix(sound, tmp_path / "copy.onnx", x, device="cpu", dry_run=True, **keywords).models
        assert report.repair.changes == ()
    norm = net[4]
    net[3] = nn.utils.fuse_conv_bn_eval(net[3], norm)
    assert [cause for *_, cause in causes(gated(exported("twice.onnx"), x, source=source))] == ["twice"]
