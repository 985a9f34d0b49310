"""Many models side by side, and signs of life in a log."""

import json
import os
import threading
import time
from pathlib import Path

import pytest

import bndiag
from bndiag.commands.many import for_each
from bndiag.job import Job
from bndiag.options.settings import Settings
from bndiag_cli import progress
from tests.docs import python_snippets
from tests.graphs import chain, make_constant
from tests.nets import small_net


@pytest.fixture(autouse=True)
def zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (".git", "models"):
        Path(folder).mkdir()
    chain().save(Path("models/a.onnx"))
    make_constant(chain(), 1).save(Path("models/b.onnx"))
    Path("models/c.onnx").write_text("damaged")


def test_jobs_give_the_same_report_and_baseline(cli):
    def run(name, *options):
        updated = cli(
            "gate", "models", "--static", "--baseline", name, "--update-baseline", "--format", "json", *options
        )
        return updated.status, updated.json, json.loads(Path(name).read_text())

    status, report, baseline = run("together.json", "--jobs", "2")
    assert (status, report, baseline) == run("in-turn.json")
    assert (status, len(baseline["models"])) == (2, 2)
    assert bndiag.scan("models", static=True, jobs=2) == bndiag.scan("models", static=True)
    cli("gate", "models", "--jobs", "0").assert_refused("--jobs")


def test_modules_that_cannot_be_sent_are_checked_here():
    nets = small_net(), small_net()
    nets[1].lock = threading.Lock()
    assert [checked.status for checked in bndiag.scan(nets, static=True, jobs=2).models] == ["reported"] * 2


def test_a_worker_that_dies_hides_no_other_model():
    def work(job):
        return os._exit(9) if job.model.name == "b" else os.getpid()

    first, lost, last = for_each([(work, Job(Path(name), settings=Settings(jobs=2))) for name in "abc"])
    assert (lost.path, lost.status, "crashed" in lost.error) == ("b", "error", True)
    assert {type(first), type(last)} == {int}
    assert os.getpid() not in (first, last)


@pytest.mark.slow
def test_the_manuals_dask_cluster_checks_the_zoo():
    pytest.importorskip("distributed")
    (snippet,), names = python_snippets("performance.md"), {}
    exec(snippet, names)
    expected = bndiag.gate("models").models
    assert [checked.status for checked in names["report"].models] == ["passed", "failed", "error"]
    assert [checked.findings for checked in names["report"].models] == [each.findings for each in expected]


def test_one_long_step_shows_life_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.delenv("BNDIAG_NO_PROGRESS")

    def wait_for(words):
        while words not in capsys.readouterr().err:
            time.sleep(0.01)

    with progress.progress_bars("compare") as update:
        wait_for("compare: working (")
        update("samples", 3, 8)
        wait_for("samples: 3 of 8 (")


def test_work_of_any_length_adds_no_line_when_progress_is_off(cli, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    cli("scan", "models/c.onnx").assert_refused("c.onnx")
