"""The manual's commands and snippets run, and its generated pages are current."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

from bndiag.cases.images import Preprocessing
from bndiag.graph.model import InputSpec
from bndiag.judge.decision import policy_from
from bndiag.options.configuration import find_configuration, settings_from
from docs.generate import PAGES
from tests.docs import ROOT, blocks, python_snippets

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_COMMANDS = [
    pytest.param(each, marks=[pytest.mark.slow] * (each.name in ("tensorflow-port.md", "int8.md", "fp16.md")))
    for each in MANUAL
    if blocks(each, "console")
]


def without_figures(text):
    """Rounding differs between machines, and with it the digits and the sparklines."""
    return " ".join(re.sub(r"\d\.\de[-+]\d+|\d{4,}|[▁-█]+", "#", text).split())


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda each: each.name)
def test_each_command_prints_what_the_page_shows(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_models", tmp_path / "sample_models")
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the pages show a CPU's figures
    if page.name == "ci.md":
        (tmp_path / "bndiag.toml").write_text(blocks(page, "toml")[0])
    for session in re.split(r"(?m)^\$ ", "".join(blocks(page, "console")))[1:]:
        command, _, shown = session.partition("\n")
        program, *arguments = shlex.split(command)
        if program == "python":
            subprocess.run([sys.executable, *arguments], check=True)
            continue
        if program == "cd":
            monkeypatch.chdir(*arguments)
            continue
        result = cli(*arguments)
        assert (program, result.status) == ("bndiag", "FAILED" in shown), result.err
        for part in shown.split("..."):
            assert without_figures(part) in without_figures(result.out)


def test_the_readmes_quick_start_runs(cli, monkeypatch):
    """Its first line installs the package, which test_packaging.py covers."""
    _, change_folder, *commands = map(shlex.split, blocks(ROOT / "README.md", "sh")[0].splitlines())
    monkeypatch.chdir(ROOT / change_folder[1])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    scanned, compared = (cli(*command[1:]) for command in commands)
    assert (scanned.status, "cancellation at block1.unit2.norm2" in scanned.words) == (0, True)
    assert (compared.status, "epsilon-mismatch at block2.unit3.norm2" in compared.words) == (1, True)


def test_the_python_page_runs():
    names = {}
    for snippet in python_snippets("python.md"):
        exec(snippet, names)
    names["test_the_model_survives_fp16"]()
    assert names["worst"].name == "1"


def test_the_example_configuration_is_valid(tmp_path):
    (tmp_path / "pyproject.toml").write_text(blocks(ROOT / "docs/gate.md", "toml")[0])
    configuration = find_configuration(tmp_path / "pyproject.toml")
    assert [policy_from(configuration.merged(own), {}).fail_on for _, own in configuration.models] == ["warning"] * 2


def test_the_keys_with_forms_of_their_own_are_valid(tmp_path):
    (tmp_path / "bndiag.toml").write_text(blocks(ROOT / "docs/gate.md", "toml")[1])
    configuration = find_configuration(tmp_path / "bndiag.toml")
    assert settings_from({}, configuration.defaults).shapes == {"": [(1, 3, 224, 224), (2, 3, 320, 320)]}
    image = settings_from({}, configuration.defaults).image
    assert Preprocessing.of(image, InputSpec("x", "float32", None)).mean == (0.485, 0.456, 0.406)


@pytest.mark.parametrize("name", PAGES)
def test_generated_pages_are_current(name):
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == PAGES[name](), "run `make docs`"


@pytest.mark.parametrize("page", MANUAL, ids=lambda each: each.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))
    for target, anchor in links:
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text("utf-8", "ignore"))
        assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]
