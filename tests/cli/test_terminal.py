"""What every command owes the terminal: help, completion, progress, whole names and a next step."""

import os
import shlex
import subprocess
import sys

import pytest

import bndiag
from bndiag.reports.terminal.console import shorten
from tests.graphs import Graph, chain, images, make_constant
from tests.processes import COMMAND, ENVIRONMENT, process


@pytest.mark.parametrize("command", ["", "scan", "compare", "gate", "fix", "probe", "dump", "explain"])
def test_help_has_examples(cli, command):
    assert f"bndiag {command}" in cli(*command.split(), "--help").out.partition("Example")[2]


def test_the_version(cli):
    assert cli("--version").out == f"bndiag {bndiag.__version__}\n"


@pytest.mark.parametrize(("typed", "offered"), [("co", "compare"), ("gate --pre", "--precision")])
def test_shell_completion(typed, offered):
    result = process(_BNDIAG_COMPLETE="complete_bash", COMP_WORDS=f"bndiag {typed}", COMP_CWORD=str(len(typed.split())))
    assert result.stdout.decode().split() == [offered]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_slow_work_shows_progress_on_a_terminals_stderr():
    """The work reports none of its own, and lasts until the test has seen some."""
    waiting = "import sys, bndiag; bndiag.scan = lambda *_, **__: sys.stdin.read() or bndiag.Report(command='scan')"
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", f"{waiting}\n{COMMAND}", "scan", "any.onnx"]
    environment = ENVIRONMENT | {"TERM": "xterm", "BNDIAG_NO_PROGRESS": ""}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as child:
        os.close(theirs)
        shown = b""
        while b"0:00:0" not in shown:
            shown += os.read(ours, 4096)
        output, _ = child.communicate(b"")
    os.close(ours)
    assert (b"scan" in shown, output, child.returncode) == (True, b"", 0)


def test_shortened_names_stay_apart():
    deep = "/blocks/blocks.11/attention/projection/layers/layers.0/norm/BatchNormalization"
    names = [f"/encoder{deep}", f"/decoder{deep}", "/head/a_long_name_for_the_last_layer/bn", "short"]
    assert shorten(names, 24) == ["/encoder..", "/decoder..", ".._for_the_last_layer/bn", "short"]


def wrong_epsilon(folder):
    port = chain()
    port.nodes[1].attribute.add(name="epsilon", f=0.1, type=1)
    return ["compare", port.save(folder / "a b.onnx"), "--ref", chain().save(folder / "ref.onnx")]


def large_variance(folder):
    graph = chain()
    graph.weights["conv1.weight"] *= 3000
    return ["gate", graph.calibrate(images(64)).save(folder), "--precision", "fp16"]


def negative_variance(folder):
    graph = Graph()
    graph.norm("x", variance={0: -1})
    return ["gate", graph.save(folder)]


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (wrong_epsilon, "fix"),
        (large_variance, "fix"),
        (lambda folder: ["scan", make_constant(chain(), 1).save(folder), "--device", "cpu"], "fix"),
        (lambda folder: [*large_variance(folder)[:2], "--static", "--precision", "fp16"], "fix"),
        (lambda folder: ["scan", make_constant(chain(), 1).save(folder), "--static"], "fix"),
        (negative_variance, "explain"),
        (lambda folder: ["gate", chain().save(folder), "--static", "--fail-on", "warning"], None),
        (lambda folder: ["gate", chain().save(folder), "--tolerance", "0"], "explain scan"),
    ],
)
def test_a_failure_ends_with_a_command_that_works(cli, tmp_path, monkeypatch, prepare, expected):
    monkeypatch.chdir(tmp_path)
    label, *words = shlex.split(cli(*prepare(tmp_path)).out.replace("\\\n", "").splitlines()[-1] or "none")
    assert (label == "next") == (expected is not None)
    if expected:
        following = cli(*words[1:])
        assert (words[0], words[1] in expected.split(), following.status) == ("bndiag", True, 0)
        assert words[1] != "fix" or "0 errors left" in following.out


def test_a_refusal_without_advice_of_its_own_points_to_the_help(cli, tmp_path):
    cli("scan", chain().save(tmp_path), "--shape", "1x2").assert_refused("does not fit", "keep the fixed sizes")


def test_the_next_command_repeats_what_the_gate_had_from_its_configuration(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    large_variance(tmp_path)
    (tmp_path / "bndiag.toml").write_text('model = "model.onnx"\nprecision = "fp16"\nshape = { x = [3, 4, 6, 6] }\n')
    ending = cli("gate", "--seed", "5").words.replace("\\ ", "").partition("next ")[2]
    assert ending == "bndiag fix model.onnx -o model.fixed.onnx --shape x=3x4x6x6 --seed 5 --precision fp16"
