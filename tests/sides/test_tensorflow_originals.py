"""SavedModel, TFLite and Keras 2 files as the other side. These need the extras tensorflow and litert, and tf2onnx."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import bndiag
from bndiag import supervise
from bndiag.formats.originals import files
from tests.docs import ROOT
from tests.graphs import chain
from tests.originals import TwoWays, pixels, port
from tests.reading import causes, compared

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def in_tensorflow(*arguments):
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, env=environment, check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if missing := [each for each in ("tensorflow", "tf_keras", "ai_edge_litert", "tf2onnx") if not find_spec(each)]:
        pytest.skip(f"needs {', '.join(missing)}")
    folder = tmp_path_factory.mktemp("tensorflow")
    in_tensorflow("tests.originals", folder)
    in_tensorflow("tf2onnx.convert", "--saved-model", folder / "saved", "--output", folder / "model.onnx")
    with supervise.shared_children():
        yield folder


@pytest.mark.parametrize("name", ["saved", "saved/saved_model.pb", "pairs", "keras2_saved", "keras2.h5"])
def test_a_fault_is_named_from_the_inner_tensors(folder, name):
    trust = name != "keras2.h5"
    report = compared(port(), pixels(), ref=folder / name, trust=trust, strict=True)
    assert (report.status, report.coverage.compared) == ("passed", "outputs")
    assert len(report.comparisons[0].pairs) > 6
    assert causes(compared(port(1e-5), ref=folder / name, trust=trust)) == [("epsilon-mismatch", "bn2", "epsilon")]


@pytest.mark.parametrize("name", ["saved.tflite", "pairs.tflite"])
@pytest.mark.parametrize("side", ["ref", "actual"])
def test_a_tflite_file_on_either_side(folder, name, side):
    report = compared(port(), pixels(), **{side: folder / name})
    assert (report.status, len(report.comparisons[0].pairs) > 3) == ("passed", True)
    assert causes(compared(port(1e-5), pixels(), **{side: folder / name})) == [("epsilon-mismatch", "bn2", "epsilon")]


def test_tf2onnxs_default_export(folder, cli):
    for sides in (["--ref", folder / "model.keras"], ["--ref", folder / "saved", "--actual", folder / "saved.tflite"]):
        result = cli("compare", folder / "model.onnx", *sides, "--trust", "--strict", "--format", "json")
        assert (result.status, result.model["coverage"]["compared"]) == (0, "outputs")


@pytest.mark.parametrize("name", ["two", "two.tflite"])
def test_named_inputs_and_outputs(folder, name):
    assert compared(TwoWays(), ref=folder / name, trust=True, map={"left": "a"}).status == "passed"
    assert compared(TwoWays(), ref=folder / name, trust=True, map={"left": "b"}).status == "failed"


def test_quantisation_is_one_finding_and_a_large_fault_still_shows(folder):
    path = folder / "int8.tflite"
    (finding,) = (finding for finding in compared(port(), pixels(), ref=path).findings if finding.severity == "error")
    assert "is quantised" in finding.message
    assert compared(port(), pixels(), ref=path, tolerance=0.05).status == "passed"
    assert "bn2" in [layer for _, layer, _ in causes(compared(port(2.0), pixels(), ref=path, tolerance=0.05))]


def test_fp16_weights_are_no_fault(folder):
    report = compared(port(), pixels(), ref=folder / "fp16.tflite", tolerance=1e-2)
    assert (report.status, causes(report)) == ("passed", [])


@pytest.mark.parametrize("name", ["saved", "pairs.tflite"])
def test_dump(folder, tmp_path, cli, name):
    np.save(tmp_path / "x.npy", pixels())
    assert cli("dump", folder / name, "--trust", "--input", tmp_path / "x.npy", "-o", tmp_path / "ref.npz").status == 0
    assert causes(compared(port(1e-5), ref=tmp_path / "ref.npz")) == [("epsilon-mismatch", "bn2", "epsilon")]


def test_a_saved_model_needs_trust_and_is_never_written_over(folder, cli):
    cli("compare", folder / "model.onnx", "--ref", folder / "saved").assert_refused("pass --trust")
    cli("dump", folder / "saved", "--trust", "-o", folder / "saved/saved_model.pb").assert_refused("is an input")


@pytest.mark.parametrize("name", ["saved.tflite", "saved/saved_model.pb", "saved/variables/variables.index"])
def test_truncated_files_are_refused(folder, tmp_path, cli, name):
    shutil.copytree(folder / "saved", tmp_path / "saved")
    (tmp_path / name).write_bytes((folder / name).read_bytes()[:300])
    reference = tmp_path / name.partition("/")[0]
    cli("compare", folder / "model.onnx", "--ref", reference, "--trust").assert_refused("does not load it")


@pytest.mark.parametrize(("name", "extra"), [("model.tflite", "litert"), ("saved_model.pb", "tensorflow")])
def test_without_the_library_the_install_line_is_given(tmp_path, monkeypatch, name, extra):
    monkeypatch.setitem(files.PACKAGES, extra, "not_installed")
    (tmp_path / name).write_bytes(b"\x1c\0\0\0TFL3")
    with pytest.raises(bndiag.BndiagError, match=rf"pip install 'bndiag\[{extra}\]'"):
        compared(chain().save(tmp_path), ref=tmp_path / name)
    with pytest.raises(bndiag.BndiagError, match="compare it with another model"):
        bndiag.scan(tmp_path / name)


@pytest.mark.parametrize("name", ["saved.tflite", "pairs.tflite", "fp16.tflite", "int8.tflite", "saved"])
def test_a_converted_file_passes_against_its_keras_original(folder, name):
    assert compared(folder / name, pixels(), ref=folder / "model.keras", trust=True).status == "passed"


def test_a_converted_file_has_the_first_tensor_that_departs(folder):
    report = compared(folder / "wrong.tflite", ref=folder / "model.keras")
    finding = report.findings[0]
    assert (report.status, finding.cause, "the other side's bn2" in finding.message) == (
        "failed",
        "departure",
        True,
    )


def test_a_recurrent_layer_starts_anew_for_each_sample(folder):
    x = np.random.default_rng(0).standard_normal((6, 5, 4)).astype("f")
    assert compared(folder / "lstm.tflite", x, ref=folder / "lstm", trust=True).status == "passed"
