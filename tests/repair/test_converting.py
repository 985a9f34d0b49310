"""fix --convert, and nodes of an fp16 model back in float32."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.float16 import convert_float_to_float16

import bndiag
from bndiag.errors import BndiagError
from bndiag.formats import load_model
from bndiag.options.settings import Settings
from bndiag.repair.file_check import check_file
from bndiag.repair.request import Disproved, Proof
from tests.graphs import Graph, chain, images, run_onnx
from tests.normed import FORMS, Net, Written, exported, rows, unbiased
from tests.random_graphs import RandomGraph
from tests.reading import alarms, compared
from tests.repair.test_proof import typed

X = images(16)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def saved(graph, tmp_path):
    onnx.save(onnx.shape_inference.infer_shapes(graph.model()), path := tmp_path / "model.onnx")
    return path


def converted(path, inputs=X, **options):
    output = path.with_name("half.onnx")
    options = {"precision": "fp16", "convert": True, "device": "cpu", "force": True, **options}
    return output, bndiag.fix(path, output, inputs, **options).models[0]


def drift(path, original, dtype=np.float32):
    """onnx's own evaluator rounds each result to its type, which onnxruntime on a CPU does not."""
    x = images(8, seed=5)
    (found,), (expected,) = (
        ReferenceEvaluator(str(path)).run(None, {"x": x.astype(dtype)}),
        run_onnx(original, {"x": x}),
    )
    return np.linalg.norm(found.astype(float) - expected) / np.linalg.norm(expected)


def weight_types(path):
    return {weight.data_type for weight in onnx.load(path).graph.initializer if len(weight.dims) == 4}


def overflowing():
    graph = chain(1)
    large = graph.add("Mul", "head_out", np.float32(6e4), name="up")
    graph.conv(graph.add("Div", graph.add("Relu", large, name="between"), np.float32(6e4), name="down"), name="last")
    return graph


def cancelling():
    graph = chain(1)
    shifted = graph.add("Add", "head_out", np.float32(3000), name="up")
    graph.conv(graph.add("Sub", shifted, np.float32(3000), name="down"), name="last")
    return graph


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "stored"), [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)])
def test_a_sound_model_is_converted_whole(precision, stored, device, tmp_path):
    output, report = converted(path := saved(chain(), tmp_path), precision=precision, device=device)
    mixed = report.repair.mixed_precision
    assert (report.status, mixed.in_float, mixed.narrow_weights, weight_types(output)) == ("passed", (), 1, {stored})
    assert [node.op_type for node in onnx.load(output).graph.node].count("Cast") == 2
    assert (report.drift.against, report.run.precision) == (str(path), precision)
    if precision == "fp16":
        assert 1e-4 < drift(output, path) < 1e-2


def test_large_variances_are_rescaled_and_need_no_float32(tmp_path):
    graph = chain()
    graph.weights["conv1.weight"] *= 1000
    output, report = converted(path := saved(graph.calibrate(images(64)), tmp_path))
    assert ([change.kind for change in report.repair.changes], report.status) == (["rescaling"], "passed")
    assert drift(output, path) < 0.01 < 0.05 < report.repair.drift_before


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("build", "wide"), [(overflowing, {"up", "between", "down"}), (cancelling, {"up", "down"})])
def test_only_the_nodes_that_need_it_stay_in_float32(build, wide, device, tmp_path):
    output, report = converted(path := saved(build(), tmp_path), device=device)
    assert (set(report.repair.keep_in_fp32), report.status) == (wide, "passed")
    assert drift(output, path) < 0.01
    assert not report.repair.drift_before < 0.05


def test_an_epsilon_that_fp16_loses(tmp_path):
    graph = chain(1)
    small = graph.add("Mul", "head_out", np.float32(1e-5), name="down")
    squares = graph.add("ReduceMean", graph.add("Mul", small, small, name="square"), axes=[1], name="mean")
    root = graph.add("Sqrt", graph.add("Add", squares, np.float32(1e-14), name="epsilon"), name="root")
    graph.add("Div", small, root, name="normalise")
    output, report = converted(path := saved(graph, tmp_path))
    assert (report.status, weight_types(output)) == ("passed", {TensorProto.FLOAT16})
    assert drift(output, path) < 0.05


def test_shape_arithmetic_and_the_settings_of_a_resize_stay_as_they_are(tmp_path):
    graph = chain(1)
    size = graph.add("Mul", graph.add("Cast", graph.add("Shape", "head_out"), to=1), np.array([1, 1, 1.5, 1.5], "f"))
    resized = graph.add("Resize", "head_out", "", "", graph.add("Cast", size, to=7))
    graph.add("Resize", resized, "", np.array([1, 1, 2, 2], np.float32), mode="linear")
    output, report = converted(path := saved(graph, tmp_path))
    assert (report.status, report.repair.keep_in_fp32) == ("passed", ())
    assert drift(output, path) < 0.01


def test_the_best_so_many_nodes(tmp_path):
    _, report = converted(saved(chain(), tmp_path), keep_float=4)
    assert len(report.repair.keep_in_fp32) == 4
    assert report.repair.drift_after < report.repair.drift_before


def test_without_inputs_no_sample_is_unseen(tmp_path):
    _, report = converted(saved(cancelling(), tmp_path), None)
    assert (report.status, report.repair.mixed_precision.unseen_drift) == ("passed", None)
    assert "on other samples" in report.repair.not_proved[-1]


@pytest.mark.parametrize("keep_io_types", [False, True])
@pytest.mark.parametrize("options", [{}, {"keep_float": 2}])
def test_an_fp16_model_gets_nodes_back_from_its_original(keep_io_types, options, tmp_path):
    original, path = saved(cancelling(), tmp_path), tmp_path / "given.onnx"
    onnx.save(convert_float_to_float16(onnx.load(original), keep_io_types=keep_io_types), path)
    assert compared(path, X, ref=original).status == "failed"
    output, report = converted(path, ref=original, precision=None, convert=False, **options)
    assert (set(report.repair.keep_in_fp32), report.status) == ({"up", "down"}, "passed")
    for ends in ("input", "output"):
        assert [[each.type for each in getattr(onnx.load(one).graph, ends)] for one in (path, output)].count(
            [each.type for each in getattr(onnx.load(path).graph, ends)]
        ) == 2
    assert drift(output, original, np.float32 if keep_io_types else np.float16) < 0.01


def test_a_model_with_other_weights_is_not_replaced_by_its_reference(tmp_path):
    other = chain()
    for name in ("conv1.weight", "conv2.weight"):
        other.weights[name] *= 2
    onnx.save(convert_float_to_float16(onnx.load(saved(other, tmp_path))), path := tmp_path / "given.onnx")
    with pytest.raises(BndiagError, match="float32 original"):
        converted(path, ref=saved(chain(), tmp_path), precision=None, convert=False, keep_float=1)


def test_after_a_recalibration_the_proof_is_against_the_repaired_model(tmp_path):
    graph = chain()
    graph.weights["bn1.variance"][0] = -1
    _, report = converted(saved(graph, tmp_path), recalibrate=True)
    assert (report.status, report.drift.against) == ("passed", "the repaired float32 model")


@pytest.mark.parametrize("order", [(1, 0, 2), (1, 2, 0)])
def test_a_product_after_the_batch_axis_has_moved_does_not_crash_onnxruntime(tmp_path, order):
    graph = Graph((4, 4, 4))
    graph.add("MatMul", graph.add("Transpose", "x", perm=order), np.eye(4, dtype=np.float32) / 3)
    x = images(4, shape=(4, 4))
    output, report = converted(saved(graph, tmp_path), x)
    assert report.repair.mixed_precision.narrow_multiply_adds == 1
    assert run_onnx(output, {"x": x})[0] == pytest.approx(x.transpose(order) / 3, rel=1e-2)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_the_rounding_of_recurrent_weights_raises_no_alarm(tmp_path, op, gates):
    graph = Graph((5, 3, 4))
    weights = (graph.random.normal(0, 0.4, (1, 8 * gates, size)).astype(np.float32) for size in (4, 8))
    graph.add(op, "x", *weights, hidden_size=8, outputs=["states", "last"])
    graph.add("Add", "states", "last")
    assert alarms(converted(saved(graph, tmp_path), images(5, shape=(3, 4)))[1]) == []


@pytest.mark.parametrize("form", ["RMSNorm", "GroupNorm", "LayerNorm"])
def test_the_rounding_of_a_norms_scale_raises_no_alarm(tmp_path, form):
    path = exported(Net(FORMS[form][1]()), tmp_path, 23, dynamo=True)
    assert alarms(converted(path, rows())[1]) == []


@pytest.mark.parametrize("size", [1, 1000])
def test_a_norm_written_with_var_is_still_one_in_the_copy(tmp_path, size):
    options = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},), "verbose": False}
    torch.onnx.export(Net(Written(unbiased)), (torch.tensor(rows()),), path := tmp_path / "model.onnx", **options)
    report = converted(path, rows(size=size))[1]
    assert (len(report.layers_without_statistics), alarms(report)) == (1, [])


def test_group_normalization_gets_a_scale_for_each_channel_in_bf16(tmp_path):
    graph = Graph(opset=18)
    graph.conv(
        graph.add("GroupNormalization", graph.conv("x"), np.float32([1.2, 0.7]), np.float32([0.1, -3]), num_groups=2)
    )
    output, _ = converted(path := typed(graph, tmp_path / "model.onnx"), precision="bf16")
    onnx.checker.check_model(output, full_check=True)
    assert drift(output, path) < 2e-2


def test_a_new_fault_is_not_excused_by_another_in_the_original(tmp_path):
    """The checker refuses the original too, since GroupNormalization is deprecated in its opset."""
    graph = Graph(opset=18)
    graph.conv(graph.add("GroupNormalization", graph.conv("x"), np.float32([1, 2]), np.float32([0, 1]), num_groups=2))
    model = onnx.load(path := saved(graph, tmp_path))
    model.graph.node[-1].attribute.append(helper.make_attribute("no_such_attribute", 1))
    onnx.save(model, tmp_path / "copy.onnx")
    with pytest.raises(Disproved, match="no_such_attribute"):
        check_file(load_model(path, Settings()), Proof(), tmp_path / "copy.onnx", must_load=False)


def test_an_opset_that_the_converter_raises_wrongly_is_refused(tmp_path, monkeypatch):
    real = onnx.version_converter.convert_version

    def careless(model, opset):
        next(node for node in model.graph.node if node.op_type == "LeakyRelu").attribute[0].f = 0.15
        return real(model, opset)

    graph = chain(1)
    graph.add("LeakyRelu", "head_out", alpha=0.1)
    monkeypatch.setattr(
        onnx.version_converter, "convert_version", lambda model, opset: careless(copy.deepcopy(model), opset)
    )
    with pytest.raises(BndiagError, match="converter changes"):
        converted(saved(graph, tmp_path), precision="bf16")


def in_a_branch(model, first):
    """Its nodes from `first` on become the taken branch of an If, with their own weights. The other is a copy."""
    graph, outer = model.graph, list(model.graph.node)[:first]
    read_outside = {name for node in outer for name in node.input}
    own = [weight for weight in graph.initializer if weight.name not in read_outside]
    body = helper.make_graph(list(graph.node)[first:], "branch", [], graph.output, own)
    results = [copy.deepcopy(output) for output in graph.output]
    for result in results:
        result.name += "_of_if"
    outer += [
        helper.make_node("ReduceMax", ["x"], ["peak"], keepdims=0),
        helper.make_node("Greater", ["peak", "least"], ["taken"]),
        helper.make_node("If", ["taken"], [result.name for result in results], then_branch=body, else_branch=body),
    ]
    weights = [weight for weight in graph.initializer if weight.name in read_outside]
    weights.append(onnx.numpy_helper.from_array(np.float32(-9), "least"))
    whole = helper.make_graph(outer, "test", graph.input, results, weights)
    return helper.make_model(whole, opset_imports=model.opset_import, ir_version=10)


@pytest.mark.parametrize(("precision", "element"), [("fp16", TensorProto.FLOAT16), ("bf16", TensorProto.BFLOAT16)])
def test_the_branch_that_the_samples_take_is_converted(tmp_path, precision, element):
    onnx.save(in_a_branch(onnx.shape_inference.infer_shapes(overflowing().model()), 0), path := tmp_path / "model.onnx")
    output, report = converted(path, precision=precision)
    onnx.checker.check_model(output, full_check=True)
    assert (report.status, element in weight_types(output)) == ("passed", True)
    assert report.repair.mixed_precision.narrow_weights == pytest.approx(0.5, abs=0.02)
    assert 1e-5 < drift(output, path) < (5e-3 if precision == "fp16" else 3e-2)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 3)) for seed in range(40)])
def test_any_graph_with_an_if_is_converted(tmp_path, seed):
    graph = RandomGraph(seed)
    graph.outputs = [next(node for node in graph.nodes if node.output[0] == name) for name in graph.outputs[-1:]]
    graph.outputs = [output.input[0] if output.op_type == "ArgMax" else output.output[0] for output in graph.outputs]
    last = next(at for at, each in enumerate(graph.nodes) if each.output[0] == graph.outputs[0])
    onnx.save(in_a_branch(graph.model(), graph.random.integers(last + 1)), path := tmp_path / "model.onnx")
    output, report = converted(path, graph.floats(8, 3, 8, 8), precision=["fp16", "bf16"][seed % 2])
    onnx.checker.check_model(output, full_check=True)
    assert report.coverage.different == ()


def test_without_real_inputs_nothing_is_proved_of_the_range(tmp_path):
    _, report = converted(path := saved(chain(), tmp_path), None)
    assert any("fp16's range" in claim for claim in report.repair.not_proved)
    assert not converted(path)[1].repair.not_proved


def test_a_model_of_raw_pixels_asks_for_them(tmp_path):
    graph, pixels = chain(1), np.random.default_rng(0).uniform(0, 255, X.shape).astype(np.float32)
    graph.weights["conv0.weight"] *= 600
    path = saved(graph.calibrate(pixels), tmp_path)
    with pytest.raises(BndiagError, match=r"N\(0,1\) is not its input.*--input"):
        converted(path, None)
    for inputs, keywords in ((pixels, {}), (None, {"ref": {"x": pixels, "output": graph.run(pixels)[0]}})):
        (found,) = ReferenceEvaluator(str(converted(path, inputs, **keywords)[0])).run(None, {"x": pixels})
        np.testing.assert_allclose(found, graph.run(pixels)[0], atol=0.02)
