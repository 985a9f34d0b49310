"""Models that must not pass, and healthy ones that must."""

import copy
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from onnxruntime.transformers.float16 import convert_float_to_float16

import bndiag
from bndiag import BndiagError
from tests.graphs import Graph, chain, images, make_constant, run_onnx
from tests.nets import Wrapped, batch, randomized, small_net
from tests.ports import export, other_side, random_net, sample_inputs
from tests.reading import alarms, causes, compared, findings, layer, scanned

X = images(3)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".git").mkdir()
    np.save("x.npy", X)


def classifier(*last, **options):
    graph = chain(**options)
    y = graph.add("MatMul", graph.add("Flatten", "head_out"), images(144, 1, (5,)) / 6, name="logits")
    for op in last:
        y = graph.add(op, y, name="last", **{"axis": 1} if op.startswith("Arg") else {})
    return graph


def as_reference(graph, form, *outputs):
    """A model, or a dump of the outputs alone or of every tensor, under names that say nothing."""
    if form == "model":
        return graph.save(Path("original.onnx"), *outputs)
    names = [
        *([node.output[0] for node in graph.nodes[:-1]] if form == "all" else ()),
        *(outputs or [graph.nodes[-1].output[0]]),
    ]
    return {"input": X} | {f"t{number}": each for number, each in enumerate(graph.run(X, *names))}


FORMS = ["model", "all", "outputs"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("ours", "theirs", "cause", "words"),
    [
        ([], ["Sigmoid"], "last-step-missing", "applies Sigmoid"),
        ([], ["Softmax"], "last-step-missing", "applies Softmax"),
        ([], ["ArgMax"], "last-step-missing", "applies ArgMax"),
        (["Softmax"], [], "last-step-added", "ends in Softmax"),
        (["Sigmoid"], ["Softmax"], "last-step-other", "ends in Sigmoid, and the reference's in Softmax"),
        (["ArgMin"], ["ArgMax"], "last-step-other", "ends in ArgMin"),
    ],
)
def test_another_last_step_is_one_error(tmp_path, form, ours, theirs, cause, words):
    report = compared(classifier(*ours).save(tmp_path), X, ref=as_reference(classifier(*theirs), form))
    assert (report.status, causes(report)) == ("failed", [("output-mismatch", "last" if ours else "logits", cause)])
    assert words in report.findings[0].message


@pytest.mark.parametrize("form", FORMS)
def test_a_second_fault_is_found_behind_a_missing_softmax(tmp_path, form):
    port = classifier()
    port.nodes[4].attribute.append(onnx.helper.make_attribute("epsilon", 1e-2))
    report = compared(port.save(tmp_path), X, ref=as_reference(classifier("Softmax"), form))
    assert [finding[:2] for finding in causes(report)] == [("output-mismatch", "logits"), ("epsilon-mismatch", "bn1")]


@pytest.mark.parametrize("form", ["model", "all"])
def test_a_last_step_that_has_no_name_fails_too(tmp_path, form):
    original = classifier()
    original.add("Mul", "logits_out", np.float32(1.5))
    for port in (classifier(), chain()):
        assert compared(port.save(tmp_path), X, ref=as_reference(original, form)).status == "failed"


@pytest.mark.parametrize("form", FORMS)
def test_another_shape_fails_and_the_verdict_gives_both(cli, form):
    original = classifier()
    original.add("Pad", "logits_out", [0, 0, 0, 2])
    if form != "model":
        np.savez("ref.npz", **as_reference(original, form))
    reference = as_reference(original, form) if form == "model" else "ref.npz"
    result = cli("compare", classifier().save(Path("m.onnx")), "--input", "x.npy", "--ref", reference)
    assert (result.status, "its shape is 3x5, not 3x7" in result.words) == (1, True)


def test_a_single_wrong_label_fails(tmp_path):
    graph = chain()
    graph.add("ArgMax", "head_out", axis=1)
    (labels,) = graph.run(X)
    assert compared(graph.save(tmp_path), ref={"x": X, "output": labels}).status == "passed"
    labels[0, 0, 0, 0] ^= 1
    report = compared(graph.save(tmp_path), ref={"x": X, "output": labels})
    assert (causes(report), "1 of its 108 values" in report.findings[0].message) == (
        [("output-mismatch", None, "labels")],
        True,
    )


def test_the_order_and_the_number_of_outputs_count_unless_they_are_chosen(tmp_path):
    reference = chain().save(Path("original.onnx"), "relu1_out", "head_out")
    for outputs, cause in (
        (["head_out", "relu1_out"], "order"),
        (["head_out"], "count"),
        (["relu1_out", "head_out", "bn0_out"], "count"),
    ):
        port = chain().save(tmp_path, *outputs)
        assert causes(compared(port, X, ref=reference)) == [("output-mismatch", None, cause)]
        assert compared(port, X, ref=reference, outputs="head_out").status == "passed"


def test_an_output_that_the_dump_lacks_is_not_a_pass(cli):
    graph = classifier()
    path = graph.save(Path("m.onnx"), "logits_out", "relu1_out")
    np.savez("ref.npz", x=X, logits_out=graph.run(X)[0])
    cli("compare", path, "--ref", "ref.npz").assert_refused("relu1_out could not be compared", "--outputs")
    result = cli("gate", path, "--ref", "ref.npz", "--format", "json")
    coverage = result.model["coverage"]
    assert (result.status, coverage["same"], list(coverage["not_compared"])) == (2, ["logits_out"], ["relu1_out"])
    assert cli("gate", path, "--ref", "ref.npz", "--outputs", "logits_out").status == 0


def test_a_dump_that_stops_early_says_how_far_it_was_compared(cli):
    np.savez("ref.npz", x=X, first=chain().run(X, "bn0_out")[0], second=chain().run(X, "bn1_out")[0])
    arguments = ("compare", chain().save(Path("m.onnx")), "--ref", "ref.npz")
    cli(*arguments).assert_refused("stops before it", "--outputs bn1")
    assert cli(*arguments, "--outputs", "bn1").status == 0


def test_extras_in_a_dump_are_no_outputs(tmp_path):
    graph = classifier()
    (logits,) = graph.run(X)
    dump = {
        "x": X,
        "scores": logits,
        "labels": logits.argmax(1),
        "loss": np.float32([0.3, 0.1, 0.2]),
        "mean": np.ones(4),
    }
    assert compared(graph.save(tmp_path), ref=dump).status == "passed"


def test_a_mask_in_the_output_hides_no_error(tmp_path):
    def masked(graph):
        graph.add("Add", "logits_out", np.float32([0, 0, 0, -1e9, -1e9]))
        return graph

    port = masked(classifier(epsilon=1e-2)).save(tmp_path)
    assert compared(port, X, ref=as_reference(masked(classifier()), "outputs")).status == "failed"


def test_the_verdict_stands_when_the_search_for_causes_breaks(tmp_path, monkeypatch):
    monkeypatch.delenv("BNDIAG_DEBUG", raising=False)
    monkeypatch.setattr("bndiag.sides.matching.matcher.Matcher.match", lambda _: 1 / 0)
    for epsilon, status in ((1e-5, "passed"), (1e-2, "failed")):
        report = compared(classifier(epsilon=epsilon).save(tmp_path), X, ref=as_reference(classifier(), "all"))
        assert (report.status, [skip.kind for skip in report.skipped]) == (status, ["explanation"])


def test_a_module_that_cannot_be_followed_is_still_compared_by_its_outputs():
    def through_numpy(factor):
        return Wrapped(lambda net, x: net.head(torch.from_numpy(factor * net.bn(net.conv(x)).numpy())))

    assert [compared(through_numpy(each), batch(), ref=through_numpy(1)).status for each in (1, 1.01)] == [
        "passed",
        "failed",
    ]
    assert bndiag.gate(through_numpy(1), batch()).models[0].status == "error"


OPAQUE = {
    "GridSample": lambda g, x: g.add("GridSample", x, images(3, 3, (6, 6, 2)) / 2, domain="com.microsoft"),
    "MaxRoiPool": lambda g, x: g.add(
        "MaxRoiPool", x, np.float32([[each, 0, 1, 5, 5] for each in range(3)]), pooled_shape=[6, 6]
    ),
}


def around(op, **options):
    """conv0, bn0, the operator, conv1, bn1."""
    graph = Graph((3, 4, 6, 6), opset=19)
    y = OPAQUE[op](graph, graph.norm(graph.conv("x", name="conv0"), "bn0", **options.get("bn0", {})))
    graph.norm(graph.conv(y, name="conv1"), "bn1", **options.get("bn1", {}))
    return graph


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("op", OPAQUE)
def test_a_fault_is_named_on_either_side_of_an_operator_without_an_exact_form(tmp_path, op, form, device):
    reference = as_reference(around(op), form)
    assert alarms(compared(around(op).save(tmp_path), X, ref=reference, device=device)) == []
    for name in ("bn0", "bn1"):
        report = compared(around(op, **{name: {"epsilon": 1e-2}}).save(tmp_path), X, ref=reference, device=device)
        assert causes(report) == [("epsilon-mismatch", name, "epsilon")]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("index", [0, 1])
def test_blame_passes_through_such_an_operator(tmp_path, index, backend):
    report = scanned(make_constant(around("GridSample"), index).save(tmp_path), X, backend=backend)
    assert (report.drift.partial, report.drift.explained) == (False, pytest.approx(1, abs=0.02))
    assert (layer(report, f"bn{index}").share > 0.9, report.drift.substitutions[0].confirmed) == (True, True)


def with_a_cast(gain):
    graph = chain()
    y = graph.add("Cast", graph.add("Cast", "head_out", to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    graph.add("Mul", y, np.float32(gain))
    return graph


@pytest.mark.parametrize("side", ["ref", "actual"])
@pytest.mark.slow
def test_one_cast_is_allowed_its_rounding_and_no_more(tmp_path, side):
    dump = {side: {"x": X, "output": chain().run(X)[0]}}
    report = compared(with_a_cast(1).save(tmp_path), **dump)
    assert (report.status, alarms(report), 2**-12 < report.run.tolerance < 2**-10) == ("passed", [], True)
    report = compared(with_a_cast(1.003).save(tmp_path), **dump)
    assert (report.status, [finding for finding in report.findings if "--tolerance" in finding.remedy]) == (
        "failed",
        [],
    )


def test_weights_that_are_only_stored_in_fp16_do_not_raise_the_tolerance_to_fp16s(tmp_path):
    graph = chain()
    for name in [key for key in graph.weights if key.endswith("weight")]:
        graph.weights[f"{name}16"] = graph.weights.pop(name).astype(np.float16)
        graph.nodes.insert(0, onnx.helper.make_node("Cast", [f"{name}16"], [name], to=TensorProto.FLOAT))
    report = compared(graph.save(tmp_path), X, ref=as_reference(chain(), "model"))
    assert (report.status, alarms(report), report.run.tolerance < 5e-3) == ("passed", [], True)


def other_epsilon():
    net = small_net()
    net[4].eps = 1e-2
    return net


def test_the_models_factory_never_builds_the_reference(cli):
    torch.save(small_net().state_dict(), "port.pt")
    torch.jit.trace(small_net(), batch()).save("traced.pt")
    np.save("batch.npy", batch())
    port = ("compare", "port.pt", "--input", "batch.npy", "--factory", f"{__name__}:other_epsilon")
    assert "epsilon-mismatch at 4" in cli(*port, "--ref", "traced.pt", "--trust").words
    assert "epsilon-mismatch at 4" in cli(*port, "--ref", "port.pt", "--ref-factory", "tests.nets:small_net").words
    cli(*port, "--ref", "port.pt").assert_refused("read and not run")
    # An ONNX model has no use for a factory, so there the option still means the reference.
    export(small_net(), Path("m.onnx"))
    assert "epsilon-mismatch" in cli("compare", "m.onnx", *port[2:], "--ref", "port.pt").words


def test_matching_weights_are_not_called_matching_outputs(cli):
    torch.save(small_net().state_dict(), "original.pt")
    port = small_net()
    port[2] = torch.nn.Tanh()
    arguments = ("gate", export(port, Path("m.onnx")), "--ref", "original.pt", "--assume-epsilon", "1e-5")
    cli("compare", *arguments[1:]).assert_refused("--static")
    assert cli(*arguments).status == 2
    result = cli(*arguments, "--static")
    assert (result.status, "weights match; outputs not compared" in result.words, "drift from" in result.out) == (
        0,
        True,
        False,
    )
    assert cli("compare", *arguments[1:], "--static", "--strict").status == 0


@pytest.mark.parametrize("changed", [[3], [0, 3]])
@torch.no_grad()
def test_an_extra_layer_does_not_excuse_other_weights(cli, changed):
    original = small_net().append(randomized(torch.nn.BatchNorm1d(5)))
    for index in changed:
        original[index].weight.neg_()
    torch.save(original.state_dict(), "original.pt")
    result = cli("compare", export(small_net(), Path("m.onnx")), "--ref", "original.pt")
    assert (result.status, "leaves this batch norm out" in result.words, "3.weight" in result.words) == (1, True, True)


def test_a_reference_outranks_a_configured_static_and_compare_reads_the_configuration(cli):
    port = chain()
    port.nodes[4].attribute.append(onnx.helper.make_attribute("epsilon", 1e-2))
    path = port.save(Path("m.onnx"))
    np.savez("ref.npz", **as_reference(chain(), "outputs"))
    np.save("other.npy", images(seed=5))
    Path("bndiag.toml").write_text("static = true\ninput = 'other.npy'")
    assert "epsilon-mismatch" in cli("gate", path, "--ref", "ref.npz").words
    Path("bndiag.toml").write_text("static = true\ntolerance = 0.25\nmodels = [{path = 'm.onnx', ref = 'ref.npz'}]")
    assert [cli("gate", *flags).status for flags in ([], ["--static"])] == [1, 0]
    assert cli("compare", path, "--format", "json").model["run"]["tolerance"] == 0.25


def test_a_tolerance_of_zero_is_one(tmp_path):
    dump = as_reference(chain(), "outputs")
    dump["t0"] = np.nextafter(dump["t0"], 9)
    report = compared(chain().save(tmp_path), ref=dump, tolerance=0)
    assert (report.status, report.run.tolerance) == ("failed", 0)


def mixes_types(model):
    model.graph.node.append(onnx.helper.make_node("Add", ["head_out", "wide"], ["y"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1), "wide"))
    model.graph.output[0].name = "y"


def misdeclares_its_output(model):
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT64


def never_runs(model):
    model.graph.node.append(onnx.helper.make_node("MatMul", ["head_out", "conv0.bias"], ["y"]))
    model.graph.output[0].name = "y"


@pytest.mark.parametrize("flags", [[], ["--strict"], ["--precision", "fp16"]])
@pytest.mark.parametrize("damage", [mixes_types, misdeclares_its_output, never_runs])
def test_a_file_that_onnxruntime_refuses_is_not_checked(cli, damage, flags):
    damage(model := chain().model())
    onnx.save(model, "m.onnx")
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_onnx(model, {"x": X})
    cli("gate", "m.onnx", *flags).assert_refused("could not be compared")
    assert cli("scan", "m.onnx").status == 0
    assert damage is never_runs or cli("gate", "m.onnx", "--backend", "torch").status == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize(
    ("coordinates", "old", "new"),
    [("half_pixel", 28, 19), ("half_pixel", 14, 39), ("asymmetric", 7, 38), ("half_pixel_symmetric", 3, 11)],
)
def test_a_tie_in_nearest_resizing_is_settled_as_the_runtime_does(tmp_path, coordinates, old, new, rounding, device):
    graph = Graph((1, 4, old, old), opset=19)
    graph.add(
        "Resize",
        graph.norm("x"),
        "",
        "",
        [1, 4, new, new],
        coordinate_transformation_mode=coordinates,
        nearest_mode=rounding,
    )
    assert scanned(graph.save(tmp_path), device=device).drift.relative_error < 1e-6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_is_judged_as_its_converter_writes_it(tmp_path, device):
    graph = chain()
    mask = graph.add(
        "Mul", graph.add("Cast", graph.add("Less", "x", np.float32(-1)), to=TensorProto.FLOAT), np.float32(-1e9)
    )
    zero = graph.add("Mul", "relu0_out", np.float32(0))
    guarded = graph.add("Div", zero, graph.add("Add", zero, np.float32(1e-12)))
    y = graph.add(
        "Softmax", graph.add("Add", graph.add("Add", graph.add("Mul", "head_out", np.float32(0.1)), guarded), mask)
    )
    graph.add("Resize", y, "", np.float32([1, 1, 1.1667, 1.8334]))  # as fp16, these give 7 and 10, not 7 and 11
    graph.add("Mul", graph.nodes[-1].output[0], graph.add("ReduceMax", "head_out"))
    x = np.abs(X)
    x[:, :, :, 0] = -2
    (report,) = bndiag.gate(graph.save(tmp_path), x, precision="fp16", device=device).models
    assert (report.status, report.skipped) == ("passed", ())


@pytest.mark.parametrize("form", ["model", "dump", "weights rounded"])
def test_a_sound_conversion_to_fp16_gets_no_warning(tmp_path, form):
    net, x = random_net(0), sample_inputs(0)
    original = export(net, tmp_path / "original.onnx", fold=True)
    if form == "weights rounded":
        port = export(copy.deepcopy(net).half().float(), tmp_path / "port.onnx")
    else:
        onnx.save(convert_float_to_float16(onnx.load(original), keep_io_types=True), port := tmp_path / "port.onnx")
    report = compared(port, x.numpy(), ref=other_side(net, x) if form == "dump" else original, tolerance=5e-2)
    assert [finding for finding in alarms(report) if finding[0] != "rounding-noise" or form != "weights rounded"] == []
    assert [finding.cause for finding in findings(report, "rounding-noise")] == ["fp16"]


def test_only_one_tensor_is_the_first_to_depart_and_the_largest_effect_leads(tmp_path):
    port = chain(6)
    for index, size in enumerate([1e-3, 1e-3, 1e-3, 0.3, 1e-3]):
        port.weights[f"conv{index}.weight"][:, 0, 0, 0] += size
    names = [node.output[0] for node in port.nodes]
    report = compared(port.save(tmp_path), X, ref=dict(zip(names, chain(6).run(X, *names), strict=True)))
    assert causes(report) == [("unexplained-drift", "conv3", "unexplained")]
    assert [finding.layer for finding in report.findings if "first tensor" in finding.message] == ["conv0"]


def test_of_many_causes_the_one_that_matters_comes_first(tmp_path):
    net, x = random_net(2, depth=12), sample_inputs(2)
    port = copy.deepcopy(net)
    for index in range(11):
        port[index].bn.eps = 1e-2 if index == 10 else 2e-5 + index * 1e-5
    torch.save(net, "original.pt")
    for reference in ("original.pt", net):
        assert compared(port, x, ref=reference).findings[0].layer == "10.bn"


def test_a_difference_that_does_not_reach_the_outputs_is_no_error(tmp_path):
    def with_a_dead_branch(epsilon):
        graph = chain()
        graph.add("Add", "head_out", graph.add("Mul", graph.norm("conv0_out", "dead", epsilon=epsilon), np.float32(0)))
        return graph

    report = compared(with_a_dead_branch(1e-2).save(tmp_path), X, ref=as_reference(with_a_dead_branch(1e-5), "model"))
    assert (report.status, alarms(report)) == ("passed", [("epsilon-mismatch", "dead")])
    assert "does not reach the outputs" in report.findings[0].message


@pytest.mark.slow
def test_a_large_fault_in_a_bf16_dump_is_not_called_rounding(tmp_path):
    dump = as_reference(chain(), "all")
    dump = {
        key: each if key == "input" else torch.tensor(each[::-1].copy()).bfloat16().float().numpy()
        for key, each in dump.items()
    }
    report = compared(chain().save(tmp_path), ref=dump)
    (noise,) = findings(report, "rounding-noise")
    assert (report.status, "--tolerance" in noise.remedy) == ("failed", False)
    assert re.search(r"a relative error of about \d\.\de-03", noise.message)
    assert (
        findings(compared(chain().save(tmp_path), ref={key: dump[key] for key in ("input", "t9")}), "rounding-noise")
        == []
    )


def test_a_zero_epsilon_that_makes_nan_is_one_error(tmp_path):
    original, port = chain(), chain()
    for graph in (original, port):
        graph.weights["bn1.variance"][0] = graph.weights["bn1.scale"][0] = 0
    port.nodes[4].attribute.append(onnx.helper.make_attribute("epsilon", 0.0))
    assert causes(compared(port.save(tmp_path), X, ref=as_reference(original, "all"))) == [
        ("epsilon-mismatch", "bn1", "epsilon")
    ]


def test_a_reference_whose_own_runtime_errs_is_named(tmp_path):
    original = make_constant(chain(), 1)
    original.add("Add", "head_out", original.add("Mul", "conv1_out", np.float32(0)))  # so that it cannot be folded
    bndiag.fix(reference := original.save(Path("original.onnx")), "fixed.onnx", X, device="cpu")
    assert causes(compared("fixed.onnx", X, ref=reference)) == [("unexplained-drift", None, "reference-runtime")]


def test_empty_outputs_show_nothing(tmp_path):
    graph = chain()
    graph.add("Slice", "head_out", [0], [0], [1])
    with pytest.raises(BndiagError, match="empty on these inputs"):
        compared(graph.save(tmp_path), X, ref=as_reference(graph, "model"))


def test_dump_saves_labels_and_an_earlier_dump_without_them_still_compares(cli):
    cli("dump", classifier("ArgMax").save(Path("m.onnx")), "-o", "ref.npz", "--input", "x.npy")
    assert [
        cli("compare", classifier(op).save(Path("m.onnx")), "--ref", "ref.npz").status for op in ("ArgMin", "ArgMax")
    ] == [1, 0]
    arrays = {key: each for key, each in np.load("ref.npz").items() if key != "last_out"}
    np.savez("old.npz", **arrays | {"__bndiag__": '{"version": 1, "written_by": "bndiag 0.1.0", "precision": "fp32"}'})
    assert "PASSED; compared only as far as logits" in cli("compare", "m.onnx", "--ref", "old.npz").words


@pytest.mark.parametrize(
    "extra", [np.arange(3), np.float32([0.3, 0.1, 0.2]), np.ones((3, 5), int), np.float32([0.5] * 6)]
)
def test_what_a_dump_notes_after_its_layers_is_no_output(tmp_path, extra):
    assert (
        compared(classifier().save(tmp_path), ref=as_reference(classifier(), "all") | {"extra": extra}).status
        == "passed"
    )


def test_a_result_that_nothing_in_the_model_computes_is_no_pass(tmp_path):
    path, (own,), other = classifier().save(tmp_path), classifier().run(X), images(3, 9, (5,))
    layers = dict(zip(("norm0", "norm1"), chain().run(X, "bn0_out", "bn1_out"), strict=True))
    for dump in (
        {"expected": other, "own": own},
        {"logits_out": own, "boxes": other[:, :4]},
        {"a": other[:, :3], **layers},
    ):
        with pytest.raises(BndiagError, match="may be an output"):
            compared(path, ref={"x": X, **dump})
    assert compared(path, ref={"x": X, "expected": other, "own": own}, map={"expected": ""}).status == "passed"


def detector(classes):
    graph = chain()
    boxes = graph.add("Add", "head_out", np.float32(3e4))
    graph.add("Concat", boxes, graph.add("Sigmoid", graph.add("Gather", "head_out", classes, axis=1)), axis=1)
    return graph


@pytest.mark.parametrize("form", FORMS)
def test_large_boxes_do_not_hide_wrong_scores_in_the_same_output(tmp_path, form):
    reference = as_reference(detector([0, 1]), form)
    assert [compared(detector(each).save(tmp_path), X, ref=reference).status for each in ([0, 1], [1, 0])] == [
        "passed",
        "failed",
    ]


def test_a_sigmoid_of_very_low_logits_is_healthy(tmp_path):
    graph = classifier()
    graph.add("Sigmoid", graph.add("Add", "logits_out", np.float32(-15)))
    exact = 1 / (1 + np.exp(15 - classifier().run(X)[0].astype(float)))
    assert alarms(compared(graph.save(tmp_path), ref={"x": X, "output": exact.astype("f")})) == []


def test_a_reference_of_fixed_batch_whose_output_is_not_batch_first(tmp_path):
    graphs = chain(), chain()
    graphs[1].inputs[0].type.tensor_type.shape.dim[0].dim_value = 2
    for graph in graphs:
        graph.add("Transpose", "head_out", perm=[3, 0, 1, 2])
    assert compared(graphs[0].save(tmp_path), X, ref=as_reference(graphs[1], "model")).status == "passed"


def test_what_else_a_module_returns():
    def returning(function):
        return Wrapped(lambda net, x: function(net.head(net.bn(net.conv(x)))))

    reference = returning(lambda y: {"a": y, "b": y.relu(), "c": y.mean().item()})
    assert (
        compared(returning(lambda y: {"c": y.mean().item(), "b": y.relu(), "a": y}), batch(), ref=reference).status
        == "passed"
    )
    assert (
        compared(returning(lambda y: {"a": y, "b": y.relu(), "c": y.max().item()}), batch(), ref=reference).status
        == "failed"
    )


@pytest.mark.slow
def test_a_file_for_each_sample(tmp_path):
    (outputs,) = classifier().run(X)
    Path("dump").mkdir()
    for number in range(3):
        np.save(f"dump/input_{number}", X[[number]]), np.save(f"dump/output_{number}", outputs[[number]])
    assert compared(classifier().save(tmp_path), ref="dump").status == "passed"
    np.save("dump/output_2", outputs[[0]])
    assert compared(classifier().save(tmp_path), ref="dump").status == "failed"


@torch.no_grad()
def test_weights_on_one_side_only_or_in_each_others_place_do_not_match():
    original = small_net()
    original[4].running_mean.sub_(original[3].bias)
    original[3].bias = None
    torch.save(original.state_dict(), "original.pt")
    path = export(small_net(), Path("m.onnx"))
    assert causes(compared(path, ref="original.pt")) == [("weight-mismatch", None, "absent")]
    assert bndiag.fix(path, "fixed.onnx", ref="original.pt").models[0].repair.changes == ()
    net = random_net(0)
    first, second = next((a, b) for a in range(5) for b in range(a) if net[a].bn.weight.shape == net[b].bn.weight.shape)
    torch.save(net.state_dict(), "original.pt")
    net[first].bn, net[second].bn = net[second].bn, net[first].bn
    torch.save(net.state_dict(), "port.pt")
    assert compared("port.pt", ref="original.pt").status == "failed"
