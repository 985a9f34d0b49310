"""Very large files, the limits, and running out of memory or being interrupted."""

import subprocess
import sys
import zipfile

import h5py
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import bndiag.cases.starting
import bndiag.formats.dumps.writing
from tests.graphs import Graph, chain
from tests.processes import COMMAND, ENVIRONMENT
from tests.reading import scanned, skipped_text


def with_external_table(folder, rows, location="table.bin"):
    """Adds an embedding table of zeros, in a sparse file."""
    graph = Graph()
    row = graph.add("Gather", "table", graph.add_input("row", [1], np.int64))
    graph.add("Add", graph.norm("x"), graph.add("Cast", row, to=1))
    model = graph.model()
    table = model.graph.initializer.add(name="table", dims=[rows, 6], data_type=onnx.TensorProto.INT64, data_location=1)
    table.external_data.add(key="location", value=location)
    onnx.save(model, folder / "model.onnx")
    with (folder / "table.bin").open("wb") as file:
        file.truncate(min(rows * 48, 2**32))
    return folder / "model.onnx"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a sparse file")
def test_a_model_of_over_2_gb(tmp_path):
    report = scanned(with_external_table(tmp_path, 45_000_000))
    assert (tmp_path / "table.bin").stat().st_size > 2**31
    assert (report.run.backend, skipped_text(report)) == ("onnxruntime", "")
    assert report.layers[0].share == pytest.approx(1)


@pytest.mark.parametrize("location", ["../table.bin", "/table.bin"])
def test_external_data_outside_the_folder_is_refused(cli, tmp_path, location):
    cli("scan", with_external_table(tmp_path, 2, location)).assert_refused("outside the model's folder")


def huge_npz(folder):
    with zipfile.ZipFile(folder / "x.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    return ["--input", folder / "x.npz"]


def huge_hdf5(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", (10**6, 10**6), np.float32, chunks=(10, 10))
    return ["--input", folder / "x.h5"]


def huge_constant(folder):
    graph = Graph()
    graph.add("Add", graph.norm("x"), graph.add("ReduceSum", graph.add("ConstantOfShape", [10**6, 10**6])))
    return graph.save(folder) and []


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
        (huge_hdf5, "over the limit"),
        (huge_constant, "over the limit"),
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

    monkeypatch.setattr(bndiag.cases.starting, "open_runner", exhausted)
    output = ["-o", tmp_path / "d.npz"] * (command == "dump")
    cli(command, chain().save(tmp_path), *output).assert_refused("--batch-size")


@pytest.mark.parametrize("output", ["d.npz", "raw"])
def test_ctrl_c_leaves_no_partial_file(cli, tmp_path, monkeypatch, output):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    path = chain().save(tmp_path)
    monkeypatch.setattr(bndiag.formats.dumps.writing, "_header", interrupt)
    assert (cli("dump", path, "-o", tmp_path / output).status, list(tmp_path.iterdir())) == (130, [path])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_of_too_many_pixels_is_refused_from_its_header(cli, tmp_path):
    Image.new("1", (10_000, 10_000)).save(tmp_path / "big.png")
    cli("scan", chain(channels=3).save(tmp_path), "--input", tmp_path / "big.png").assert_refused("over the limit")
