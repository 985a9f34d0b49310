import os
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from bndiag import BndiagError
from bndiag.formats import load_model
from bndiag.options.settings import Settings
from tests.graphs import PARAMETERS, Graph, chain, random_parameters
from tests.reading import alarms, layer, only, scanned, skipped_text

VALUES = np.array([0.5, 1.5, 2.5, 3.5], np.float32)


def layers_of(path):
    return load_model(path, Settings()).layers


@pytest.mark.parametrize("opset", [7, 8, 9, 13, 14, 15, 21, onnx.defs.onnx_opset_version()])
def test_every_opset_is_read_and_runs_in_onnxruntime(tmp_path, opset):
    graph, parameters = Graph(opset=opset), random_parameters()
    graph.norm(graph.conv("x"), epsilon=1e-3, **parameters)
    (found,) = layers_of(graph.save(tmp_path))
    for name in PARAMETERS:
        np.testing.assert_array_equal(getattr(found, name), parameters[name])
    assert (found.epsilon, found.mode) == (float(np.float32(1e-3)), "inference")
    report = scanned(graph.save(tmp_path))
    assert report.run.backend == "onnxruntime"
    assert report.drift.relative_error < 1e-6


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16])
def test_parameters_keep_their_dtype_and_the_graph_runs_in_it(tmp_path, dtype):
    graph = Graph(dtype=dtype)
    graph.norm(graph.conv("x"))
    assert layers_of(graph.save(tmp_path))[0].variance.dtype == dtype
    assert 0 < scanned(graph.save(tmp_path)).layers[0].local_error < ml_dtypes.finfo(dtype).eps


def sparse(values):
    return helper.make_sparse_tensor(numpy_helper.from_array(values), numpy_helper.from_array(np.arange(4)), [4])


SOURCES = {
    "constant": (lambda g: g.add("Constant", value=numpy_helper.from_array(VALUES)), VALUES),
    "constant floats": (lambda g: g.add("Constant", value_floats=VALUES.tolist()), VALUES),
    "sparse constant": (lambda g: g.add("Constant", sparse_value=sparse(VALUES)), VALUES),
    "identities": (lambda g: g.add("Identity", g.add("Identity", VALUES)), VALUES),
    "cast that rounds": (
        lambda g: g.add("Cast", g.add("Cast", VALUES + np.float32(1e-4), to=TensorProto.FLOAT16), to=TensorProto.FLOAT),
        VALUES,
    ),
    "constant of shape": (
        lambda g: g.add("ConstantOfShape", [4], value=numpy_helper.from_array(VALUES[:1])),
        [0.5] * 4,
    ),
    "arithmetic": (lambda g: g.add("Reshape", g.add("Mul", VALUES[None], np.float32(2)), [4]), 2 * VALUES),
    "expanded to the input's shape": (
        lambda g: g.add("Expand", g.add("CastLike", np.float64(2), "x"), g.add("Shape", "x", start=1, end=2)),
        [2] * 4,
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_parameters_are_followed_to_their_source(tmp_path, source):
    graph, (make, expected) = Graph(), SOURCES[source]
    graph.norm("x", variance=make(graph))
    (found,) = layers_of(graph.save(tmp_path))
    np.testing.assert_array_equal(found.variance, expected)
    assert found.variance.dtype == np.float32
    if source != "sparse constant":
        assert scanned(graph.save(tmp_path)).drift.relative_error < 1e-6


def test_external_data_is_read_and_run_from_another_folder(tmp_path):
    graph = chain(channels=8)
    path = graph.save(tmp_path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    np.testing.assert_array_equal(layers_of(path)[1].mean, graph.weights["bn1.mean"])
    report = scanned(path)
    assert report.run.backend == "onnxruntime"
    assert report.drift.relative_error < 2e-6


def test_layers_in_branches_use_outer_weights(tmp_path):
    graph, branches = Graph(), {}
    for name in ("then_branch", "else_branch"):
        inner = Graph()
        inner.inputs = []
        inner.norm("x", name, variance=graph.constant(VALUES, "shared"))
        branches[name] = inner.graph()
    graph.add("If", graph.add("Greater", graph.add("ReduceMax", "x", keepdims=0), np.float32(0)), **branches)
    report = scanned(graph.save(tmp_path))
    assert {layer.id: (layer.min_variance, layer.input_source) for layer in report.layers} == dict.fromkeys(
        branches, (0.5, "statistics")
    )
    assert 0 < report.drift.relative_error < 1e-6
    assert "drawn" in skipped_text(report)


def test_each_call_of_a_local_function_has_its_own_epsilon(tmp_path):
    node = helper.make_node("BatchNormalization", ["x", *PARAMETERS], ["y"], "inner")
    node.attribute.append(helper.make_attribute_ref("epsilon", onnx.AttributeProto.FLOAT))
    function = helper.make_function(
        "local", "Norm", node.input, ["y"], [node], [helper.make_opsetid("", 17)],
        attribute_protos=[helper.make_attribute("epsilon", 0.25)],
    )  # fmt: skip
    graph, parameters = Graph(), random_parameters().values()
    graph.add("Norm", graph.add("Norm", "x", *parameters, domain="local", epsilon=0.5), *parameters, domain="local")
    model = graph.model()
    model.functions.append(function)
    onnx.save(model, tmp_path / "model.onnx")
    assert [each.epsilon for each in layers_of(tmp_path / "model.onnx")] == [0.5, 0.25]
    assert {layer.input_source for layer in scanned(tmp_path / "model.onnx").layers} == {"run"}


def test_statistics_computed_in_the_graph(tmp_path):
    graph = Graph()
    centred = graph.add("Sub", "x", graph.add("ReduceMean", "x", axes=[0, 2, 3]))
    mean = graph.add("ReduceMean", "x", axes=[0, 2, 3], keepdims=0)
    variance = graph.add("ReduceMean", graph.add("Mul", centred, centred), axes=[0, 2, 3], keepdims=0)
    graph.norm("x", mean=mean, variance=variance)
    report = scanned(graph.save(tmp_path))
    assert report.layers == ()
    assert (layer(report, "bn").mode, layer(report, "bn").min_variance) == ("batch", None)
    assert 0 < layer(report, "bn").local_error < 1e-6
    assert alarms(report) == [("batch-statistics", "bn")]


def test_statistics_that_are_inputs_are_not_random_array(tmp_path):
    graph = Graph()
    graph.norm("x", variance=graph.add_input("v", [4]))
    with pytest.raises(BndiagError, match="nothing to check"):
        scanned(graph.save(tmp_path))
    graph.norm("bn_out", "whole")
    report = scanned(graph.save(tmp_path))
    assert (report.drift, alarms(report)) == (None, [])
    assert "variance" in skipped_text(report)


@pytest.mark.parametrize(
    ("opset", "options", "training"),
    [
        (9, {"outputs": ["y", "a", "b", "c", "d"]}, True),
        (9, {"outputs": ["y", "", "", "", ""]}, False),
        (15, {"outputs": ["y", "a", "b"], "training_mode": 1}, True),
        (15, {"outputs": ["y", "", ""], "training_mode": 1}, True),
    ],
)
def test_mode_and_the_empty_outputs_that_crash_onnxruntime(tmp_path, opset, options, training):
    graph = Graph(opset=opset)
    graph.norm(graph.conv("x"), **options)
    report = scanned(graph.save(tmp_path))
    assert report.layers[0].mode == ("training" if training else "inference")
    assert report.layers[0].local_error < 1e-6
    assert report.drift.relative_error < 1e-6


def test_a_parameter_for_each_position(tmp_path):
    graph = Graph(("n", 2, 3), opset=7)
    graph.norm("x", spatial=0, **{key: value.reshape(2, 3) for key, value in random_parameters(6).items()})
    (found,) = scanned(graph.save(tmp_path)).layers
    assert found.channel_count == 6
    assert found.local_error < 1e-6


def test_unnamed_duplicate_and_unordered_nodes(tmp_path):
    graph = chain()
    norms = [node for node in graph.nodes if node.op_type == "BatchNormalization"]
    norms[0].name, norms[1].name, norms[2].name = "", "same", "same"
    graph.nodes.reverse()
    path = graph.save(tmp_path, "head_out")
    assert [(each.id, each.name) for each in layers_of(path)] == [("bn0_out",) * 2, ("same",) * 2, ("same#2", "same")]
    assert scanned(path).drift.relative_error < 2e-6


@pytest.mark.parametrize(
    ("producer", "name", "message", "remedy"),
    [
        ("pytorch", "onnx::Conv_7", "they were folded", "pass the checkpoint that"),
        ("pytorch", "conv", "no sign that one was folded", "none needed"),
        ("tf2onnx", "model/batch_normalization/FusedBatchNormV3", "they were folded", "pass the Keras file"),
        ("tf2onnx", "conv", "if the model had any", "if it had any, pass the Keras file"),
        ("", "conv", "if the model had any", "if it had any, pass the checkpoint or Keras file"),
    ],
)
def test_advice_on_missing_batch_norms_fits_the_exporter(tmp_path, producer, name, message, remedy):
    graph = Graph()
    graph.conv("x", name=name)
    path = graph.save(tmp_path)
    model = onnx.load(path)
    model.producer_name = producer
    onnx.save(model, path)
    finding = only(scanned(path, static=True), "no-batch-norm")
    assert (message in finding.message, remedy in finding.remedy) == (True, True)
    assert ("--source" in finding.remedy) == ("pass" in remedy)


def test_large_weights_stay_on_disk_and_are_read_as_protobuf_reads_them(tmp_path):
    graph = chain(2, channels=16)
    graph.save(tmp_path / "blob")
    (tmp_path / "snapshot").mkdir()
    (path := tmp_path / "snapshot/model.onnx").symlink_to(tmp_path / "blob")
    model = load_model(path, Settings())
    assert model.source.proto.ByteSize() < path.stat().st_size / 10
    assert {name: each.tolist() for name, each in model.weights()} == {k: v.tolist() for k, v in graph.weights.items()}
    for precision, limit in (("fp32", 1e-6), ("fp16", 1e-2)):
        assert 0 < scanned(path, precision=precision).drift.relative_error < limit


def test_a_link_does_not_lead_external_data_out_of_the_folder(cli, tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = chain().save(folder, save_as_external_data=True, location="weights.bin", size_threshold=0)
    (folder / "weights.bin").rename(tmp_path / "secret")
    (folder / "weights.bin").symlink_to(tmp_path / "secret")
    cli("scan", path).assert_refused("outside the model's folder")


@pytest.mark.parametrize("transposed", [0, 1])
def test_filters_are_sized_slab_by_slab(tmp_path, monkeypatch, transposed):
    monkeypatch.setattr("bndiag.formats.onnx.constants._SLAB_ELEMENTS", 200)
    graph, weight = Graph((1, 40)), np.random.default_rng(0).standard_normal((40, 40), np.float32)
    graph.norm(graph.add("Gemm", "x", weight, transB=transposed), channels=40)
    (layer,) = load_model(graph.save(tmp_path), Settings()).layers
    assert layer.producer.peaks.tolist() == np.abs(weight).max(transposed).tolist()


@pytest.mark.parametrize("also_an_input", [False, True])
def test_a_large_initializer_that_nothing_uses(tmp_path, also_an_input):
    graph = chain()
    graph.constant(np.ones(5000, np.float32), "unused")
    if also_an_input:
        graph.add_input("unused", [5000])
    assert scanned(graph.save(tmp_path), backend="onnxruntime").drift.relative_error < 1e-6


def test_a_model_and_its_data_linked_from_a_cache(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    chain().save(tmp_path / "blobs", save_as_external_data=True, location="weights.bin", size_threshold=0)
    for number, name in enumerate(("model.onnx", "weights.bin")):
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{number}"))
    assert scanned(tmp_path / "snapshot/model.onnx", backend="onnxruntime").drift.relative_error < 1e-6


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8(tmp_path):
    path = chain(1, channels=16).save(tmp_path / os.fsdecode(b"mod\xe8le.onnx"))
    assert scanned(path).run.backend == "onnxruntime"
