"""Files as users have them."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from bndiag import BndiagError
from bndiag.formats.dumps.dump import read_dump
from bndiag.formats.dumps.text_arrays import read_text_array
from tests.graphs import Graph, chain, images
from tests.nets import small_net
from tests.processes import COMMAND, ENVIRONMENT
from tests.reading import alarms, compared, scanned


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json", "model-00002-of-00002.safetensors"])
def test_sharded_safetensors(tmp_path, given):
    state, names = small_net().state_dict(), [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    places = {key: names[index % 2] for index, key in enumerate(state)}
    for name in names:
        save_file({key: each for key, each in state.items() if places[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    found = {layer.id: layer.min_variance for layer in scanned(tmp_path / given, static=True).layers}
    assert found == {key: state[f"{key}.running_var"].min().item() for key in ("1", "4")}
    (tmp_path / names[0]).unlink()
    with pytest.raises(BndiagError, match=r"00001-of-00002\.safetensors is missing"):
        scanned(tmp_path / names[1])


def test_cuda_tensors_are_read_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    torch.save(small_net().state_dict(), tmp_path / "NET.ONNX")  # and by their content
    assert b"cuda:3" in (tmp_path / "NET.ONNX").read_bytes()
    assert len(scanned(tmp_path / "NET.ONNX").layers) == 2


def test_a_closed_pipe_and_a_path_with_accents_change_no_verdict(tmp_path):
    path = chain().save(tmp_path / "mon modèle.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", COMMAND, "gate", path, "--static"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=ENVIRONMENT | {"GITHUB_ACTIONS": ""})
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    "content",
    [
        "Title\n\na;b\n0,5;-1\n;\n2;3e0\n",
        ",0,1\n0,0.5,-1.0\n1,2.0,3.0\n",
        "one\t0.5\t-1\ntwo\t2\t3\n",
        "0.5|-1|x\n2|3|y\n",
    ],
)
def test_text_as_spreadsheets_and_pandas_save_it(tmp_path, content):
    (tmp_path / "t.csv").write_text(content, "utf-16")
    assert read_text_array(tmp_path / "t.csv")[0].tolist() == [0.5, -1, 2, 3]


@pytest.mark.parametrize("cell", ["n/a", "#DIV/0!"])
def test_a_bad_cell_does_not_turn_its_row_into_a_header_or_a_comment(tmp_path, cell):
    (tmp_path / "t.csv").write_text(f"a,b,c\n{cell},1.5,2.5\n1.5,2.5,3.5\n")
    with pytest.raises(BndiagError, match=f"line 2: '{cell}'"):
        read_text_array(tmp_path / "t.csv")


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_images_with_their_stated_preprocessing(cli, tmp_path, kind):
    (tmp_path / "photos").mkdir()
    for name in ("a.Jpeg", "b"):
        Image.new("RGB", (9, 20), (255, 0, 51)).save(tmp_path / "photos" / name, kind)
    common = [chain(channels=3).save(tmp_path), "--input", tmp_path / "photos"]
    result = cli(
        "dump", *common, "-o", tmp_path / "d.npz", "--image", "order=bgr", "--image", "mean=0.2", "--image", "std=1,1,2"
    )
    assert "BGR, resized to 6x6, as (pixel / 255 - 0.2) / 1,1,2" in result.out
    expected = np.broadcast_to(np.reshape([0, -0.2, 0.4], (3, 1, 1)), (2, 3, 6, 6))
    np.testing.assert_allclose(np.load(tmp_path / "d.npz")["x"], expected, atol=0.01 if kind == "JPEG" else 1e-7)
    assert "0.485,0.456,0.406" in cli("scan", *common, "--image", "imagenet").words
    cli("scan", *common, "--image", "maen=1").assert_refused("did you mean mean?")
    (tmp_path / "photos" / "a.Jpeg").write_bytes((tmp_path / "photos" / "b").read_bytes()[:50])
    cli("scan", *common).assert_refused("damaged")


@pytest.mark.parametrize("wrapper", ["state_dict", "model", "model_state_dict", "ema"])
def test_each_wrapper_is_named(tmp_path, wrapper):
    torch.save({"epoch": 3, wrapper: small_net().state_dict()}, tmp_path / "run.pt")
    report = scanned(tmp_path / "run.pt", static=True)
    assert ({layer.id for layer in report.layers}, repr(wrapper) in report.run.assumptions[0]) == ({"1", "4"}, True)


@pytest.mark.parametrize(("head", "names"), [("model", {"1", "4"}), ("head", {"model.1", "model.4"})])
def test_lightnings_attribute_is_no_part_of_a_name_if_it_holds_the_whole_net(tmp_path, head, names):
    state = {f"{head if key[0] == '7' else 'model'}.{key}": each for key, each in small_net().state_dict().items()}
    content = {"state_dict": state | {"loss.weight": torch.ones(5)}, "pytorch-lightning_version": "2.6"}
    torch.save(content, tmp_path / "last.ckpt")
    layers = scanned(tmp_path / "last.ckpt", static=True).layers
    assert ({layer.name for layer in layers}, {layer.id for layer in layers}) == (names, {"model.1", "model.4"})


@pytest.mark.parametrize("size", ["batch", "?", "", "-1", "unk__7", None, -1, 0])
def test_an_open_dimension_in_any_spelling(tmp_path, size):
    model = chain(1).model()
    for axis in (0, 2, 3):
        dimension = model.graph.input[0].type.tensor_type.shape.dim[axis]
        dimension.Clear()
        if size is not None:
            setattr(dimension, "dim_param" if isinstance(size, str) else "dim_value", size)
    onnx.save(model, tmp_path / "m.onnx")
    for inputs, described in ((None, "x 1x4x224x224"), (images(3), "x 3x4x6x6")):
        report = scanned(tmp_path / "m.onnx", inputs)
        assert (report.run.backend, described in report.run.inputs) == ("onnxruntime", True)
        assert report.drift.relative_error < 1e-6


def test_integer_and_boolean_inputs(tmp_path):
    graph = Graph()
    rows = graph.add("Gather", images(3), graph.add_input("row", ["n"], np.int32))
    graph.add("Where", graph.add_input("mask", ["n", 4, 6, 6], bool), graph.norm("x"), rows)
    np.savez(tmp_path / "in.npz", mask=images(2, 1) > 0, x=images(2), row=[2, 0])
    for inputs in (None, tmp_path / "in.npz"):
        report = scanned(graph.save(tmp_path), inputs)
        assert (report.layers[0].share, alarms(report)) == (pytest.approx(1), [])


ARRAY_WRITERS = {
    "npy": lambda file, array: np.save(file, array),
    "npz": lambda file, array: np.savez(file, array),
    "onnx tensor": lambda file, array: file.write(onnx.numpy_helper.from_array(array).SerializeToString()),
    "text": lambda file, array: np.savetxt(file, array.reshape(-1, 6), header="BN output", comments=""),
}


@pytest.mark.parametrize("name", ["layer1.0", "A.DAT", "a.pb", "a.Txt", "a.pt", "a.onnx"])
@pytest.mark.parametrize("form", ARRAY_WRITERS)
def test_a_dump_is_told_by_its_content(tmp_path, form, name):
    graph, x = chain(1), images(1)
    with (tmp_path / name).open("wb") as file:
        ARRAY_WRITERS[form](file, graph.run(x)[0])
    report = compared(graph.save(tmp_path), x, ref=tmp_path / name)
    assert (report.status, report.drift.relative_error < 1e-6) == ("passed", True)


@pytest.mark.parametrize("form", ["npy", "onnx tensor", "text"])
def test_a_folder_of_files_without_extensions(tmp_path, form):
    for index in range(2):
        with (tmp_path / f"layer1.{index}").open("wb") as file:
            ARRAY_WRITERS[form](file, images(1, index))
    (found,) = read_dump(tmp_path).runs
    assert {key: each.ravel().tolist() for key, each in found.items()} == {
        f"layer1.{index}": images(1, index).ravel().tolist() for index in range(2)
    }


@pytest.mark.parametrize("name", ["ref.pb", "ref.BIN", "ref.npz"])
def test_a_reference_model_is_told_by_its_content(tmp_path, name):
    (tmp_path / name).write_bytes(chain(epsilon=0.1).model().SerializeToString())
    assert compared(chain().save(tmp_path), ref=tmp_path / name).findings[0].fitted_epsilon == pytest.approx(0.1)


@pytest.mark.parametrize("start", [b"\x08\x07\x12", b"\x80\x02", b"{", b"\x08\x04\x10\x01\x4a"])
def test_raw_floats_that_begin_like_another_format(tmp_path, start):
    content = start + images(1).tobytes()[len(start) :]
    (tmp_path / "x.bin").write_bytes(content)
    assert read_dump(tmp_path / "x.bin").runs[0]["x"].tobytes() == content


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_configuration_from_windows(cli, tmp_path, encoding):
    (tmp_path / "mes modèles").mkdir()
    chain().save(tmp_path / "mes modèles")
    (tmp_path / "bndiag.toml").write_text("static = true\r\nmodel = 'mes modèles\\model.onnx'\r\n", encoding)
    assert cli("gate", "--config", tmp_path / "bndiag.toml", "--format", "json").model["status"] == "passed"
