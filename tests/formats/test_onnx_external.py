"""Where an ONNX file may keep its data, and which functions it calls."""

import hashlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import external_data_helper, helper, numpy_helper

from bndiag import BndiagError
from bndiag.formats import load_model
from bndiag.formats.onnx.external_data import save
from bndiag.options.settings import Settings
from tests.graphs import PARAMETERS, Graph, chain, images, random_parameters, run_onnx
from tests.reading import compared, scanned

VALUES = np.float32([0.5, 1, 2, 4])
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]


def outside(folder, location, values=VALUES):
    tensor = numpy_helper.from_array(values, "held")
    (folder / location).write_bytes(tensor.raw_data)
    external_data_helper.set_external_data(tensor, location, 0, values.nbytes)
    tensor.ClearField("raw_data")
    return tensor


def sparse(values=None, indices=None):
    values = values or numpy_helper.from_array(VALUES, "held")
    return helper.make_sparse_tensor(values, indices or numpy_helper.from_array(np.arange(4)), [4])


def add_node(model, op="Constant", **options):
    model.graph.node.append(helper.make_node(op, [], ["unused"], **options))


def add_function(model, nodes=(), defaults=()):
    model.functions.append(helper.make_function("local", "Idle", [], [], nodes, OPSETS, attribute_protos=defaults))


HOLDERS = {
    "sparse values": lambda model, tensor: model.graph.sparse_initializer.append(sparse(tensor)),
    "sparse indices": lambda model, tensor: model.graph.sparse_initializer.append(sparse(indices=tensor)),
    "sparse constant": lambda model, tensor: add_node(model, sparse_value=sparse(tensor)),
    "list of tensors": lambda model, tensor: add_node(model, "Own", domain="local", tables=[tensor]),
    "function": lambda model, tensor: add_function(model, [helper.make_node("Constant", [], ["c"], value=tensor)]),
    "default": lambda model, tensor: add_function(model, defaults=[helper.make_attribute("table", tensor)]),
}


def holding(folder, holder, location):
    model = chain(1).model()
    model.opset_import.append(OPSETS[1])
    HOLDERS[holder](model, outside(folder, location, np.arange(4) if "indices" in holder else VALUES))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("holder", HOLDERS)
def test_no_tensor_has_its_data_outside_the_folder(tmp_path, holder):
    (tmp_path / "model").mkdir()
    with pytest.raises(BndiagError, match="outside the model's folder"):
        load_model(holding(tmp_path / "model", holder, "../other.bin"), Settings())


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_data_file_is_listed_and_goes_with_a_copy(tmp_path, holder):
    path = holding(tmp_path, holder, "held.bin")
    assert load_model(path, Settings()).source.data_files() == {tmp_path / "held.bin"}
    (tmp_path / "copy").mkdir()
    data, _ = save(onnx.load(path, load_external_data=False), tmp_path, tmp_path / "copy/model.onnx")
    assert data.read_bytes() == (tmp_path / "held.bin").read_bytes()


def cached(cache, shared):
    """As huggingface_hub lays it out. A `shared` file lies in the store that all repositories use."""
    repository = cache / "models--someone--net"
    (folder := repository / "snapshots/0a1b/onnx").mkdir(parents=True)
    (repository / "blobs").mkdir()
    chain(channels=16).save(folder, save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    for file in list(folder.iterdir()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        blob = file.rename(repository / "blobs" / digest)
        file.symlink_to(f"../../../blobs/{digest}")
        if file.name in shared:
            (cache / "blobs" / digest[:2]).mkdir(parents=True, exist_ok=True)
            blob.rename(cache / "blobs" / digest[:2] / digest)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return folder


@pytest.mark.parametrize("shared", [(), ("model.onnx_data",), ("model.onnx",), ("model.onnx", "model.onnx_data")])
def test_a_hugging_face_cache(tmp_path, shared):
    folder, x = cached(tmp_path, shared), images(shape=(16, 6, 6))
    report = scanned(tmp_path / "models--someone--net", x, backend="onnxruntime")
    assert (report.drift.relative_error < 1e-6, report.skipped) == (True, ())
    np.save(tmp_path / "y.npy", chain(channels=16).run(x)[0])
    assert compared(folder / "model.onnx", x, ref=tmp_path / "y.npy").status == "passed"


def test_a_link_in_a_cache_leads_to_its_blobs_only(tmp_path):
    data = cached(tmp_path, ()) / "model.onnx_data"
    data.resolve().rename(tmp_path / "token")
    data.unlink()
    data.symlink_to(tmp_path / "token")
    with pytest.raises(BndiagError, match="outside the model's folder"):
        load_model(data.with_name("model.onnx"), Settings())


def norm_function(overload, epsilon):
    node = helper.make_node("BatchNormalization", ["x", *PARAMETERS], ["y"])
    node.attribute.append(helper.make_attribute_ref("epsilon", onnx.AttributeProto.FLOAT))
    default = [helper.make_attribute("epsilon", epsilon)]
    return helper.make_function(
        "local", "Norm", node.input, ["y"], [node], OPSETS, attribute_protos=default, overload=overload
    )


def test_each_overload_of_a_function_has_its_own_defaults(tmp_path):
    graph, x, epsilons = Graph(), "x", {"a": 0.5, "b": 0.25}
    for overload in epsilons:
        x = graph.add("Norm", x, *random_parameters().values(), domain="local", overload=overload)
    model = graph.model()
    model.functions.extend(norm_function(*each) for each in epsilons.items())
    onnx.save(model, tmp_path / "model.onnx")
    found = load_model(tmp_path / "model.onnx", Settings())
    assert [layer.epsilon for layer in found.layers] == [0.5, 0.25]
    feeds = {"x": images()}
    np.testing.assert_array_equal(run_onnx(found.source.proto, feeds), run_onnx(model, feeds))


def test_a_call_in_a_branch_of_a_function_has_its_defaults(tmp_path):
    def branch(name):
        call = helper.make_node("Norm", ["x", *PARAMETERS], [name], domain="local")
        return helper.make_graph([call], name, [], [onnx.ValueInfoProto(name=name)])

    choice = helper.make_node("If", ["flag"], ["y"], then_branch=branch("one"), else_branch=branch("other"))
    graph = Graph()
    graph.add("Either", np.array(True), "x", *random_parameters().values(), domain="local")
    model = graph.model()
    either = helper.make_function("local", "Either", ["flag", "x", *PARAMETERS], ["y"], [choice], OPSETS)
    model.functions.extend([either, norm_function("", 0.5)])
    onnx.save(model, tmp_path / "model.onnx")
    assert [layer.epsilon for layer in load_model(tmp_path / "model.onnx", Settings()).layers] == [0.5, 0.5]


def test_an_ort_file_is_named_for_what_it_is(cli, tmp_path):
    options, path = onnxruntime.SessionOptions(), chain().save(tmp_path)
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    cli("scan", tmp_path / "model.ort").assert_refused("onnxruntime's own format")
    cli("compare", path, "--ref", tmp_path / "model.ort").assert_refused("onnxruntime's own format")
