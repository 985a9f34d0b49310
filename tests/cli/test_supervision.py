"""A crash costs one model's verdict at most, and leaves nothing behind."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from onnx import TensorProto, helper

from tests.graphs import chain, make_constant
from tests.nets import small_net
from tests.processes import COMMAND, ENVIRONMENT, process

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

FACTORIES = """
import os, signal, sys, tempfile, time
from tests.nets import small_net

def dying(how):
    def hook(*_):
        tempfile.mkstemp()
        how()
    net = small_net()
    net.register_forward_hook(hook)
    return net

def crashing():
    return dying(lambda: os.kill(os.getpid(), signal.SIGSEGV))

def killed():
    return dying(lambda: os.kill(os.getpid(), signal.SIGKILL))

def waiting():
    return dying(lambda: print(os.getpid(), flush=True) or time.sleep(10**6))

def crashing_explainer():
    from bndiag.explain.rounding.layer_checks import LayerChecks
    LayerChecks.add_run = lambda *_: os.kill(os.getpid(), signal.SIGSEGV)
    return small_net()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (".git", "temporary"):
        Path(folder).mkdir()
    Path("factories.py").write_text(FACTORIES)
    torch.save(small_net().state_dict(), "net.pt")
    yield
    assert list(Path("temporary").iterdir()) == []


def supervised(*arguments):
    return process(*arguments, TMPDIR=str(Path("temporary").resolve()), BNDIAG_NO_PROGRESS="1")


@pytest.mark.parametrize("jobs", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_the_other_models_keep_their_verdicts_and_the_report_is_written(jobs):
    chain().save(Path("a.onnx"))
    make_constant(chain(), 1).save(Path("b.onnx"))
    entry = '{ path = "net.pt", factory = "factories:crashing", shape = "1x3x8x8" }'
    Path("bndiag.toml").write_text(f'models = ["a.onnx", {entry}, "b.onnx"]')
    ended = supervised("gate", "--report", "report.json", "--jobs", jobs)
    statuses = [model["status"] for model in json.loads(Path("report.json").read_text())["models"]]
    assert (ended.returncode, statuses) == (2, ["passed", "error", "failed"])
    (line,) = ended.stderr.decode().splitlines()
    assert "net.pt: torch crashed with signal 11" in line


@pytest.mark.parametrize("command", ["fix -o copy.pt", "dump -o dump.npz"])
def test_a_kill_for_memory_is_one_line(command):
    before = sorted(Path().iterdir())
    ended = supervised(*command.split(), "net.pt", "--factory", "factories:killed", "--shape", "1x3x8x8")
    (line,) = ended.stderr.decode().splitlines()
    assert (ended.returncode, "torch was killed, most likely for lack of memory" in line) == (2, True)
    assert [path for path in sorted(Path().iterdir()) if path.name != "__pycache__"] == before


def test_a_crash_while_explaining_keeps_the_verdict():
    ended = supervised("gate", "net.pt", "--factory", "factories:crashing_explainer", "--format", "json")
    (model,) = json.loads(ended.stdout)["models"]
    assert (ended.returncode, model["status"], model["drift"]["relative_error"] < 1e-5) == (0, "passed", True)
    assert any("crashed with signal 11" in skipped["reason"] for skipped in model["skipped"])


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_the_child_ends_with_its_parent(how):
    command = [sys.executable, "-P", "-c", COMMAND, "scan", "net.pt", "--factory", "factories:waiting"]
    environment = ENVIRONMENT | {"TMPDIR": str(Path("temporary").resolve()), "BNDIAG_NO_PROGRESS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as parent:
        child = psutil.Process(int(parent.stderr.readline()))
        getattr(parent, how)()
        assert (child.pid != parent.pid, parent.stderr.read()) == (True, b"")  # The pipe closes when both have ended.


def test_an_endless_loop_is_stopped(cli, monkeypatch):
    def value(name, kind, shape=None):
        return helper.make_tensor_value_info(name, kind, shape)

    body = helper.make_graph(
        [helper.make_node("Identity", ["going"], ["goes_on"]), helper.make_node("Neg", ["old"], ["new"])],
        "body",
        [value("turn", TensorProto.INT64, []), value("going", TensorProto.BOOL, []), value("old", TensorProto.FLOAT)],
        [value("goes_on", TensorProto.BOOL, []), value("new", TensorProto.FLOAT)],
    )
    graph = chain()
    graph.add("Loop", np.int64(2**62), np.bool_(True), "head_out", body=body)
    monkeypatch.setenv("BNDIAG_LOOP_SECONDS", "0.2")
    cli("gate", graph.save(Path("endless.onnx"))).assert_refused("onnxruntime did not get to the end of a Loop")
    monkeypatch.setenv("BNDIAG_LOOP_SECONDS", "long")
    cli("gate", "endless.onnx").assert_refused("set it to a number")


def test_it_needs_no_temporary_folder():
    ended = process("gate", chain().save(Path("a.onnx")), before="import tempfile; tempfile.tempdir = 'missing'")
    assert ended.returncode == 0
