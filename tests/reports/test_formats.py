"""Every format renders one shared report, whose layer has a hostile name."""

import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import bndiag
from bndiag.reports import FORMATS
from bndiag.reports.github import annotations
from tests.docs import ROOT
from tests.graphs import Graph, chain

jsonschema = pytest.importorskip("jsonschema")
NAME = "=1+1 |<b>[a](http://x)*y*\x1b[2J\n::error::é"
SHOWN = NAME.replace("\x1b", r"\x1b").replace("\n", r"\n")
SCHEMA = json.loads((ROOT / "docs/report.schema.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("models"), Graph()
    graph.norm("x", NAME, variance={0: -1, 1: 1}, mean={1: 1e3}, scale={1: 1})
    graph.save(folder / "a b.onnx")
    (folder / "empty.onnx").touch()
    chain().save(folder / "good.onnx")
    return folder


@pytest.fixture(scope="module")
def report(folder):
    return bndiag.gate(folder, ignore=["cancellation"])


def test_json_follows_the_published_schema(report, folder):
    good = folder / "good.onnx"
    for each in (
        report,
        bndiag.scan(good, layer="bn1"),
        bndiag.scan(good, static=True),
        bndiag.compare(good, ref=good),
    ):
        jsonschema.validate(json.loads(bndiag.to_json(each)), SCHEMA)
    wrong = json.loads(bndiag.to_json(report))
    wrong["models"][0]["layers"][0]["share"] = "much"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong, SCHEMA)


def test_junit(report):
    root = ElementTree.fromstring(FORMATS["junit"](report))
    outcomes = [[(case.get("name"), case[0].tag) for case in suite] for suite in root]
    assert outcomes == [
        [
            ("verdict", "failure"),
            (f"negative-variance at {SHOWN}", "failure"),
            (f"cancellation at {SHOWN}", "skipped"),
            ("shares", "skipped"),
        ],
        [("verdict", "error")],
        [("verdict", "system-out")],
    ]
    assert [root.get(each) for each in ("tests", "failures", "errors", "skipped")] == ["6", "2", "1", "2"]


def test_sarif(report):
    content = json.loads(FORMATS["sarif"](report))
    (run,) = content["runs"]
    error, ignored = run["results"][:2]
    assert (content["version"], run["invocations"][0]["executionSuccessful"]) == ("2.1.0", False)
    assert (error["ruleId"], error["level"], error["suppressions"]) == ("negative-variance", "error", [])
    assert ignored["suppressions"] == [{"kind": "external", "justification": "by --ignore"}]
    assert error["locations"][0]["physicalLocation"]["artifactLocation"]["uri"].endswith("/a%20b.onnx")
    assert {each["id"] for each in run["tool"]["driver"]["rules"]} == {result["ruleId"] for result in run["results"]}


def test_markdown(report):
    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render(FORMATS['markdown'](report))}</p>")
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert [rows[1][:3], rows[2][0]] == [["error", "negative-variance", SHOWN], "ignored warning"]
    assert {each.tag for each in page.iter()} & {"a", "b", "em"} == set()


def test_csv(report):
    rows = list(csv.DictReader(io.StringIO(FORMATS["csv"](report))))
    assert [row["status"] for row in rows if row["record"] == "model"] == ["failed", "error", "passed"]
    assert (rows[1]["layer"], rows[1]["channels"], rows[2]["suppressed"]) == (f"'{SHOWN}", "0", "by --ignore")


def test_annotations(report):
    lines = annotations(report).splitlines()
    assert [re.match(r"::(\w+) file=[^:,]+,title=[^:,]+::", line)[1] for line in lines] == [
        "error",
        "error",
        "notice",
        "error",
    ]


def test_a_name_is_no_workflow_command(cli, tmp_path):
    graph = Graph()
    graph.norm("x", "::error::x ##[error]")
    assert not re.search(r"(?m)^\s*::|##\[", cli("scan", graph.save(tmp_path)).out)


def test_a_clean_run_writes_every_format_and_the_step_summary(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    (tmp_path / "summary").write_text("earlier\n")
    files = [tmp_path / f"r.{each}" for each in ("json", "xml", "sarif", "md", "csv", "txt")]
    result = cli("gate", folder / "good.onnx", *(part for file in files for part in ("--report", file)))
    assert (result.status, result.err) == (0, "")
    assert all("passed" in file.read_text().lower() for file in files)
    assert (tmp_path / "summary").read_text() == "earlier\n" + (tmp_path / "r.md").read_text()
    result = cli("gate", folder / "a b.onnx", "--format", "json")
    assert (result.model["status"], result.err.startswith("::error file=")) == ("failed", True)
