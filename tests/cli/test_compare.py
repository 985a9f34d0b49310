import shutil

import pytest

from tests.docs import ROOT

PORT = ROOT / "sample_models" / "keras_port"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(PORT, tmp_path / "work")
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


def test_the_sample_port_is_explained_in_thirty_lines(cli, folder):
    result = cli("compare", "--ref", "tf_outputs.npz")
    lines = result.out.splitlines()
    assert (result.status, len(lines) <= 30, max(map(len, lines)) <= 80) == (1, True, True)
    assert lines[0].startswith("port.onnx: FAILED because of 1 error (epsilon-mismatch)")
    for words in ("only one in this folder", "46 of 46 tensors matched, 45 of them transposed", "behaves as 0.001"):
        assert words in result.words
    assert cli("compare", "--ref", "tf_outputs.npz", "--all").out.count("batch_normalization") == 45


def test_the_model_is_found_beside_the_reference_or_in_the_configuration(cli, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert "beside tf_outputs.npz" in cli("compare", "--ref", "work/tf_outputs.npz").words
    shutil.copy(ROOT / "sample_models" / "healthy.onnx", folder)
    cli("compare", "--ref", "work/tf_outputs.npz").assert_refused("healthy.onnx", "port.onnx")
    (folder.parent / "pyproject.toml").write_text('[tool.bndiag]\nmodel = "work/port.onnx"\n')
    result = cli("compare", "--ref", "work/tf_outputs.npz")
    assert (result.status, "the only one in pyproject.toml" in result.words) == (1, True)


def test_a_model_that_is_the_reference_is_no_candidate(cli, folder):
    shutil.copy("port.onnx", "original.onnx")
    result = cli("compare", "--ref", "original.onnx", "--format", "json")
    assert (result.status, result.model["path"], result.model["status"]) == (0, "port.onnx", "passed")


def test_what_cannot_be_compared_is_refused(cli, folder):
    cli("compare", "port.onnx").assert_refused("--ref")
    cli("compare", "port.onnx", "--ref", "missing.npz").assert_refused("no such file")
    cli("compare", ROOT / "sample_models" / "healthy.pth", "--ref", "tf_outputs.npz").assert_refused("--factory")
    (folder / "port.onnx").unlink()
    cli("compare", "--ref", "tf_outputs.npz").assert_refused("no model")
