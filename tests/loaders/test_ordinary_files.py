"""Files as users have them, and the limits."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import bndiag.analysis.measure
import bndiag.dumping
from bndiag import BndiagError
from bndiag.loaders.text_arrays import read_text_array
from tests.docs import ROOT
from tests.graphs import Graph, chain
from tests.nets import small_net
from tests.reading import scanned

COMMAND = "from bndiag_cli.main import main; main()"
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'cli'}"}


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json", "model-00002-of-00002.safetensors"])
def test_sharded_safetensors(tmp_path, given):
    state, names = small_net().state_dict(), [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    places = {key: names[index % 2] for index, key in enumerate(state)}
    for name in names:
        save_file({key: each for key, each in state.items() if places[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    found = {each.id: each.min_variance for each in scanned(tmp_path / given, static=True).layers}
    assert found == {key: state[f"{key}.running_var"].min().item() for key in ("1", "4")}
    (tmp_path / names[0]).unlink()
    with pytest.raises(BndiagError, match=r"00001-of-00002\.safetensors is missing"):
        scanned(tmp_path / names[1])


def test_cuda_tensors_are_read_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    torch.save(small_net().state_dict(), tmp_path / "NET.ONNX")  # and by their content
    assert b"cuda:3" in (tmp_path / "NET.ONNX").read_bytes()
    assert len(scanned(tmp_path / "NET.ONNX").layers) == 2


def with_external_table(folder, rows, location="table.bin"):
    """Adds an embedding table of zeros, in a sparse file."""
    graph = Graph()
    graph.add("Add", graph.norm("x"), graph.add("Gather", "table", graph.add_input("row", [1], np.int64)))
    model = graph.model()
    table = model.graph.initializer.add(name="table", dims=[rows, 6], data_type=1, data_location=1)
    table.external_data.add(key="location", value=location)
    onnx.save(model, folder / "model.onnx")
    with (folder / "table.bin").open("wb") as file:
        file.truncate(min(rows * 24, 2**32))
    return folder / "model.onnx"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a sparse file")
def test_a_model_of_over_2_gb(tmp_path):
    assert len(scanned(with_external_table(tmp_path, 100_000_000), static=True).layers) == 1


@pytest.mark.parametrize("location", ["../table.bin", "/table.bin"])
def test_external_data_outside_the_folder_is_refused(cli, tmp_path, location):
    cli("scan", with_external_table(tmp_path, 2, location)).assert_refused("outside the model's folder")


def huge_npz(folder):
    with zipfile.ZipFile(folder / "x.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    return ["--input", folder / "x.npz"]


def deeply_nested(folder):
    model = chain(1).model()
    inner = model.graph
    for _ in range(40):
        inner = inner.node.add(op_type="If").attribute.add(name="then_branch").g
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return []


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (huge_npz, "shorter than its header"),
        (lambda _: ["--shape", "9000000000x4x6x6"], "over the limit"),
        (lambda folder: with_external_table(folder, 10**12) and [], "over the limit"),
        (deeply_nested, "nests graphs"),
    ],
)
def test_what_is_past_a_limit_is_refused_under_a_memory_cap(tmp_path, prepare, words):
    path = chain(1).save(tmp_path)
    capped = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30)); {COMMAND}"
    arguments = ["scan", path, "--device", "cpu", *prepare(tmp_path)]
    result = subprocess.run([sys.executable, "-c", capped, *arguments], capture_output=True, text=True, env=ENVIRONMENT)
    assert (result.returncode, words in result.stderr, len(result.stderr.splitlines())) == (2, True, 1)


@pytest.mark.parametrize("command", ["scan", "dump"])
def test_out_of_gpu_memory_says_what_to_do(cli, tmp_path, monkeypatch, command):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(bndiag.analysis.measure, "open_runner", exhausted)
    output = ["-o", tmp_path / "d.npz"] * (command == "dump")
    cli(command, chain().save(tmp_path), *output).assert_refused("--batch-size")


@pytest.mark.parametrize("output", ["d.npz", "raw"])
def test_ctrl_c_leaves_no_partial_file(cli, tmp_path, monkeypatch, output):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    path = chain().save(tmp_path)
    monkeypatch.setattr(bndiag.dumping, "_header", interrupt)
    assert (cli("dump", path, "-o", tmp_path / output).status, list(tmp_path.iterdir())) == (130, [path])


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


def test_a_bad_cell_does_not_turn_its_row_into_a_header(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c\nn/a,1.5,2.5\n1.5,2.5,3.5\n")
    with pytest.raises(BndiagError, match="line 2: 'n/a'"):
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
