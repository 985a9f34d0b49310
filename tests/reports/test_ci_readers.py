"""What GitLab, GitHub and pre-commit make of the formats and of the manual's examples."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from tests.docs import ROOT, blocks
from tests.graphs import Graph, chain, make_constant


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for folder in (".git", "models", "tools"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path)
    make_constant(make_constant(chain(), 1), 2).save(Path("models/m.onnx"))


def case_names(text):
    return [(each.get("classname"), each.get("name")) for each in ElementTree.fromstring(text).iter("testcase")]


def test_each_junit_case_has_a_name_of_its_own(cli):
    entries = ('precision = "fp32"', 'precision = "fp16"', "seed = 1", 'backend = "torch"')
    Path("bndiag.toml").write_text("".join(f'[[models]]\npath = "models/m.onnx"\n{each}\n' for each in entries))
    names = case_names(cli("gate", "--format", "junit").out)
    assert (len(set(names)), len({suite for suite, _ in names})) == (len(names), len(entries))
    assert sum("fp16" in suite for suite, name in names if name == "verdict") == 1


def test_separate_runs_in_two_precisions_have_other_names(cli):
    runs = (
        cli("gate", "models/m.onnx", "--static", "--precision", each, "--format", "junit") for each in ("fp32", "fp16")
    )
    assert [case_names(run.out)[0][0] for run in runs] == ["models/m.onnx", "models/m.onnx (fp16)"]


@pytest.mark.parametrize("absolute", [False, True])
def test_sarif_is_as_github_reads_it(cli, monkeypatch, absolute):
    path = Path("models/m.onnx").resolve() if absolute else "../models/m.onnx"
    monkeypatch.chdir("tools")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    result = cli("gate", path, "--ignore", "cancellation:bn1", "--format", "sarif")
    sarif = json.loads(result.out)
    (run,) = sarif["runs"]
    assert (sarif["$schema"].endswith("sarif-2.1.0.json"), set(re.findall(r'"uri": "(.*)"', result.out))) == (
        True,
        {"models/m.onnx"},
    )
    assert [result["level"] for result in run["results"] if result["suppressions"]] == ["note"]
    assert len({result["partialFingerprints"]["primaryLocationLineHash"] for result in run["results"]}) == len(
        run["results"]
    )
    assert set(re.findall("file=(.*?),", result.err)) == {"models/m.onnx"}


@pytest.mark.parametrize(("number", "schema"), [(0, "github-workflows"), (1, "gitlab-ci")])
def test_the_manuals_pipelines_fit_their_schemas(number, schema):
    pytest.importorskip("check_jsonschema")
    Path("ci.yml").write_text(text := blocks(ROOT / "docs/ci.md", "yaml")[number])
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}", "ci.yml"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
    assert ("upload-sarif" in text) == (".sarif" in text)


@pytest.mark.parametrize("page", [".pre-commit-hooks.yaml", "docs/ci.md"])
def test_the_hook_passes_models_without_batch_norms_and_fails_a_broken_one(cli, page):
    plain, broken = Graph(), Graph()
    plain.conv("x")
    broken.norm("x", variance={0: -1})
    torch.save(torch.nn.Linear(2, 2).state_dict(), "plain.pth")
    (entry,) = re.findall("entry: bndiag (.*)", (ROOT / page).read_text(encoding="utf-8"))
    result = cli(*shlex.split(entry), plain.save(Path("plain.onnx")), "plain.pth")
    assert (result.status, "statistics checked" in result.words) == (0, False)
    assert cli(*shlex.split(entry), "plain.onnx", broken.save(Path("broken.onnx"))).status == 1
