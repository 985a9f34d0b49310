import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.docs import ROOT
from tests.graphs import chain
from tests.processes import process

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("platform", "machine", "expected"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("darwin", "x86_64", "onnxruntime"),
    ],
)
def test_each_platform_gets_exactly_one_onnxruntime(platform, machine, expected):
    environment = {"sys_platform": platform, "platform_machine": machine}
    runtimes = [Requirement(each) for each in PROJECT["dependencies"] if each.startswith("onnxruntime")]
    assert [each.name for each in runtimes if each.marker.evaluate(environment)] == [expected]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_types_and_the_templates_and_nothing_else(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert names >= {"bndiag/py.typed", "bndiag_cli/py.typed", "bndiag/reports/templates/report.html"}
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"bndiag", "bndiag_cli"}


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_from_an_empty_environment_outside_the_checkout(wheel, tmp_path, source):
    """The git URL gives the last commit, not the working tree."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(program, *arguments):
        command = [tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin") / program, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    venv.create(tmp_path / "env", with_pip=True)
    try:
        run("pip", "install", "-q", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
        shutil.copy(ROOT / "sample_models/constant_channel.onnx", tmp_path)
        assert "cancellation at block1.unit2.norm2" in run(
            "bndiag", "scan", "constant_channel.onnx", "--report", "r.html"
        )
        assert "<svg" in (tmp_path / "r.html").read_text()
    finally:
        shutil.rmtree(tmp_path / "env")  # several GB


def test_both_onnxruntimes_in_one_environment_are_noticed(tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-9.dist-info").mkdir()
        (tmp_path / f"{name}-9.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 9\n")
    before = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    result = process("scan", chain().save(tmp_path), "--format", "text", before=before)
    assert b"are both installed" in result.stdout
    assert b"pip uninstall -y onnxruntime onnxruntime-gpu" in result.stdout
