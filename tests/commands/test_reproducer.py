"""The files for a bug report."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.decoders import Decoder, exported, sentences
from tests.graphs import chain, images
from tests.porting_mistakes import change
from tests.reading import compared


def shown(folder):
    done = subprocess.run([sys.executable, "-I", folder / "show.py"], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout


@pytest.mark.parametrize("mistake", ["other scale", "no residual"])
def test_the_script_shows_the_difference_in_a_few_steps(mistake, tmp_path):
    port, folder = exported(Decoder(mistake), tmp_path / "port.onnx"), tmp_path / "bug"
    finding = compared(port, sentences(), ref=Decoder(), reproducer=folder).findings[0]
    (case,) = folder.iterdir()
    piece = onnx.load(case / "steps.onnx")
    onnx.checker.check_model(piece)
    assert (finding.reproducer, len(piece.graph.node) < 8) == (str(case), True)
    expected, actual = (np.load(case / name) for name in ("expected.npy", "actual.npy"))
    status, said = shown(case)
    assert (status, f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1e}" in said) == (1, True)
    assert "import bndiag" not in (case / "show.py").read_text()
    np.save(case / "expected.npy", actual)
    assert shown(case)[0] == 0


def test_from_a_dump_and_never_into_a_folder_that_holds_something(cli, tmp_path):
    port, x = chain(), images(2)
    change(port.nodes[1], epsilon=0.1)
    np.savez(dump := tmp_path / "dump.npz", x=x, first=chain().run(x, "relu0_out")[0], output=chain().run(x)[0])
    words = ("compare", port.save(tmp_path), "--ref", dump, "--reproducer")
    assert cli(*words, tmp_path / "bug").status == 1
    nodes = onnx.load(tmp_path / "bug" / "1-epsilon-mismatch" / "steps.onnx").graph.node
    assert [node.op_type for node in nodes] == ["Conv", "BatchNormalization", "Relu"]
    before = sorted(tmp_path.rglob("*"))
    for taken in (tmp_path / "bug", tmp_path, dump, tmp_path / "absent" / "bug"):
        assert cli(*words, taken).status == 2
    assert sorted(tmp_path.rglob("*")) == before


def test_nothing_is_written_for_a_sound_model(tmp_path):
    report = compared(exported(Decoder(), tmp_path / "a.onnx"), sentences(), ref=Decoder(), reproducer=tmp_path / "bug")
    assert (report.status, sorted(file.name for file in tmp_path.iterdir())) == ("passed", ["a.onnx"])
