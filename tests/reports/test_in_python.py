"""A report as Python, a notebook and Netron show it."""

import html
import json
import shutil
import subprocess
import sys

import pytest

import bndiag
from bndiag.reports.html_report import to_html
from tests.docs import ROOT

PORT, DUMP = (ROOT / "sample_models/keras_port" / name for name in ("port.onnx", "tf_outputs.npz"))
READER = """
import * as fs from 'fs';
import * as base from './base.js';
import * as view from './view.js';
const context = (name) => ({ identifier: name, stream: new base.BinaryStream(fs.readFileSync(name)) });
const host = { require: (name) => import(`${name}.js`), request: async (name) => fs.readFileSync(name, 'utf-8'),
exception() {} }; host.asset = host.request; const model = await new view.ModelFactoryService(host).open({
...context(process.argv[2]), ...host }); const attachment = new view.Attachment(); const opened = await
attachment.open(context(process.argv[3])); const listed = (node) => [...attachment.metadata.node(node),
...attachment.metrics.node(node)].map((entry) => entry.name); console.log(JSON.stringify([opened,
Object.fromEntries(model.modules[0].nodes.map((node) => [node.name, listed(node)]))]));
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("reports") / "port.netron.json"
    return bndiag.compare(PORT, ref=DUMP, device="cpu", report=[path, path.with_name("port.html")]), path


def test_it_prints_as_the_terminal_shows_it(written, cli):
    shown = cli("compare", PORT, "--ref", DUMP, "--device", "cpu").words
    assert str(written[0]) == repr(written[0])
    assert " ".join(str(written[0]).split()).partition(": ")[2] in shown


def test_a_notebook_and_the_keyword_get_the_page(written):
    report, path = written
    assert path.with_name("port.html").read_text() == to_html(report)
    assert html.escape(to_html(report)) in report._repr_html_()


def test_the_keyword_replaces_no_other_file(tmp_path):
    (notes := tmp_path / "notes.md").write_text("mine")
    with pytest.raises(bndiag.BndiagError, match="already exists"):
        bndiag.scan(PORT, static=True, report=notes)
    assert notes.read_text() == "mine"


def test_the_attachment_has_the_finding_at_its_node(written):
    entries = json.loads(written[1].read_text())["metadata"]
    (node,) = (
        entry["target"] for entry in entries if (entry["kind"], entry["name"]) == ("node", "error epsilon-mismatch")
    )
    assert node == "block2.unit3.norm2"


@pytest.mark.download
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_netron_reads_the_attachment(written, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, "netron"], check=True
    )
    folder = tmp_path / "netron"
    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "reader.js").write_text(READER)
    with (folder / "view.js").open("a") as file:
        file.write("\nexport const Attachment = metadata.Attachment;")
    result = subprocess.run(["node", "reader.js", PORT, written[1]], cwd=folder, check=True, stdout=subprocess.PIPE)
    opened, nodes = json.loads(result.stdout)
    assert opened
    assert {"error epsilon-mismatch", "own error", "own difference from the reference"} <= set(
        nodes["block2.unit3.norm2"]
    )
