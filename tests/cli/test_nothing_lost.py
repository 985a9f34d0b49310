"""No command replaces what it should keep, or leaves anything behind."""

import errno
import json
import os
import pkgutil
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bndiag
import bndiag.commands.fix
from bndiag.reports import FORMATS, is_report
from tests.graphs import chain, images, make_constant
from tests.processes import COMMAND

EXTENSIONS = (".json", ".xml", ".sarif", ".md", ".html", ".csv", ".txt", ".netron.json")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, links and modes")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    chain().save(Path("m.onnx"))


def contents():
    return {each: each.read_bytes() for each in Path().rglob("*") if each.is_file()}


def with_weights_in(name, path="e.onnx"):
    return chain().save(Path(path), save_as_external_data=True, location=name, size_threshold=0)


@pytest.mark.parametrize(
    ("weights", "command"),
    [
        ("weights.data", "dump e.onnx -o weights.data"),
        ("weights.json", "scan e.onnx --report weights.json"),
        ("weights.json", "scan . --report weights.json"),
        ("weights.json", "compare m.onnx --ref e.onnx --report weights.json"),
        ("weights.data", "fix m.onnx --ref e.onnx -o weights.data"),
    ],
)
def test_not_even_force_replaces_a_models_external_data(cli, weights, command):
    with_weights_in(weights)
    before = contents()
    cli(*command.split(), "--force").assert_refused(weights, "input")
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "dump m.onnx -o other.onnx",
        "dump m.onnx -o x.npz",
        "scan m.onnx --report notes.md",
        "gate m.onnx --report b.json",
    ],
)
def test_a_file_of_another_kind_is_replaced_only_with_force(cli, command):
    chain(1).save(Path("other.onnx"))
    np.savez("x.npz", x=images())
    Path("notes.md").write_text("# Notes\n")
    bndiag.gate("other.onnx", baseline="b.json", update_baseline=True, static=True)
    before, *_, target = contents(), *command.split()
    cli(*command.split()).assert_refused(target, "--force")
    assert contents() == before
    assert cli(*command.split(), "--force").status == 0
    assert Path(target).read_bytes() != before[Path(target)]
    assert cli(*command.split()).status == 0


@pytest.mark.parametrize("model", ["m.onnx", "faulty.onnx", "missing.onnx"])
@pytest.mark.parametrize("command", ["scan", "gate"])
def test_each_report_replaces_an_earlier_one(cli, command, model):
    make_constant(chain(), 1).save(Path("faulty.onnx"))
    Path("r.json").touch()
    cli(command, model, "--static", *(word for each in EXTENSIONS for word in ("--report", f"r{each}")))
    assert [is_report(Path(f"r{each}")) for each in EXTENSIONS] == [True] * len(FORMATS)
    assert cli("scan", ".", "--static", "--report", "r.json").status == 0


@pytest.mark.parametrize("configured", [False, True])
def test_a_report_is_not_the_baseline_that_is_about_to_be_written(cli, configured):
    Path("bndiag.toml").write_text('baseline = "b.json"' * configured)
    flags = () if configured else ("--baseline", "b.json")
    cli("gate", "m.onnx", *flags, "--update-baseline", "--report", "./b.json", "--force").assert_refused("b.json")
    assert not Path("b.json").exists()


@pytest.mark.parametrize("line", ["Release checklist: PASSED by the team", "name,backend,device,latency_ms", "{}"])
def test_a_file_that_only_resembles_a_report_is_kept(line):
    Path("notes.txt").write_text(line)
    assert not is_report(Path("notes.txt"))


def test_a_dump_does_not_replace_one_in_its_folder_of_inputs(cli):
    Path("samples").mkdir()
    assert cli("dump", "m.onnx", "-o", "samples/x.npz").status == 0
    cli("dump", "m.onnx", "--input", "samples", "-o", "samples/x.npz", "--force").assert_refused("input")


def test_an_update_keeps_what_another_gate_wrote_meanwhile():
    chain(1).save(Path("other.onnx"))
    options, started = {"baseline": "b.json", "update_baseline": True}, []

    def meanwhile(*_):
        if not started:
            started.append(bndiag.gate("other.onnx", static=True, **options))

    bndiag.gate("m.onnx", progress=meanwhile, **options)
    assert [checked["path"] for checked in json.loads(Path("b.json").read_text())["models"]] == ["m.onnx", "other.onnx"]


def test_many_updates_at_once_lose_nothing_and_leave_no_lock():
    paths = [chain(1).save(Path(f"m{number}.onnx")) for number in range(12)]
    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(lambda path: bndiag.gate(path, baseline="b.json", update_baseline=True, static=True), paths))
    assert len(json.loads(Path("b.json").read_text())["models"]) == len(paths)
    assert [file.name for file in Path().glob(".*")] == [".git"]


@posix_only
def test_an_update_keeps_the_link_and_the_mode(cli):
    Path("shared").mkdir()
    Path("b.json").symlink_to("shared/real.json")
    for model in ("m.onnx", chain(1).save(Path("other.onnx"))):
        assert cli("gate", model, "--static", "--baseline", "b.json", "--update-baseline").status == 0
        mode = stat.S_IMODE(Path("shared/real.json").stat().st_mode)
        Path("shared/real.json").chmod(0o640)
    assert (Path("b.json").is_symlink(), mode, len(json.loads(Path("b.json").read_text())["models"])) == (
        True,
        0o640,
        2,
    )


@posix_only
def test_a_link_to_a_pipe_is_not_replaced(cli):
    os.mkfifo("pipe")
    Path("r.json").symlink_to("pipe")
    cli("scan", "m.onnx", "--report", "r.json", "--force").assert_refused("ordinary file")


def signalled(number, at, *arguments):
    """The command, in a process that gets the signal at the first audit event for which `at` holds."""
    hook = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
sent = []
def hook(event, args):
    if not sent and ({at}):
        sent.append(event)
        os.kill(os.getpid(), {int(number)})
sys.addaudithook(hook)
"""
    Path("temporary").mkdir()
    environment = os.environ | {"TMPDIR": str(Path("temporary").resolve())}
    return subprocess.run([sys.executable, "-c", hook + COMMAND, *arguments], capture_output=True, env=environment)


@posix_only
@pytest.mark.parametrize(
    ("at", "command"),
    [
        ("event == 'open' and 'bndiag-' in str(args[0]) and 'r' in str(args[1])", "fix faulty.onnx -o copy.onnx"),
        ("event == 'open' and '002_' in str(args[0])", "dump m.onnx -o raw"),
    ],
)
def test_sigterm_leaves_nothing_behind(at, command):
    make_constant(chain(), 1).save(Path("faulty.onnx"))
    before = contents()
    ended = signalled(signal.SIGTERM, at, *command.split())
    assert (ended.returncode, ended.stderr) == (128 + signal.SIGTERM, b"")
    assert (contents(), list(Path().glob(".*.tmp")), list(Path("temporary").glob("bndiag*"))) == (before, [], [])


@posix_only
@pytest.mark.parametrize("module", ["typer", "bndiag.records", "onnx"])
def test_ctrl_c_during_start_up_prints_no_traceback(module):
    ended = signalled(signal.SIGINT, f"event == 'import' and args[0] == '{module}'", "scan", "m.onnx", "--static")
    assert (ended.returncode, ended.stderr.strip()) == (130, b"")


@posix_only
@pytest.mark.parametrize(
    ("command", "status"),
    [("dump m.onnx -o d.npz", 0), ("dump --script", 0), ("explain", 0), ("--help", 0), ("scan missing.onnx", 2)],
)
def test_a_closed_pipe_changes_no_status(command, status):
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run([sys.executable, "-c", COMMAND, *command.split()], stdout=writing, stderr=writing)
    os.close(writing)
    assert ended.returncode == status


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_standard_output_on_a_full_disk_is_no_bug():
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run([sys.executable, "-c", COMMAND, "explain"], stdout=full, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr.count(b"\n"), b"no room on the disk" in ended.stderr) == (2, 1, True)


def test_a_full_temporary_folder_is_no_bug(cli, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    make_constant(chain(), 1).save(Path("faulty.onnx"))
    monkeypatch.setattr(Path, "write_bytes", full)
    cli("fix", "faulty.onnx", "-o", "copy.onnx").assert_refused("no room on the disk", "TMPDIR")


@pytest.mark.parametrize(
    "line",
    [
        "tolerance = -1",
        'device = "tpu"',
        'fail-on = "note"',
        'shape = "big"',
        'outputs = ["nowhere"]',
        'precision = "int8"',
        'ignore = [{ rule = "nothing", reason = "none" }]',
        'ignore = ["cancellation"]',
        'provider = "qnn"',
        'shape = { nothing = "1x4x6x6" }',
        'labels = "classes.npy"',
    ],
)
def test_a_bad_configured_value_names_the_file(cli, line):
    Path("bndiag.toml").write_text(line)
    result = cli("gate", "m.onnx")
    result.assert_refused("bndiag.toml", line.partition(" ")[0])
    assert not result.err.startswith("bndiag: --")


def test_a_bad_flag_is_not_blamed_on_the_file(cli):
    Path("bndiag.toml").write_text("tolerance = 1")
    result = cli("gate", "m.onnx", "--tolerance", "-1")
    assert (result.status, "bndiag.toml" in result.err) == (2, False)


def test_a_dump_replaces_only_one_of_the_same_model(cli):
    assert [cli("dump", "m.onnx", "-o", "golden.npz").status for _ in range(2)] == [0, 0]
    golden = Path("golden.npz").read_bytes()
    for path in ("other.onnx", "m.onnx"):
        chain(seed=1).save(Path(path))
        cli("dump", path, "-o", "golden.npz").assert_refused("golden.npz", "--force")
    assert Path("golden.npz").read_bytes() == golden
    assert cli("dump", "other.onnx", "-o", "golden.npz", "--force").status == 0


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("moment", ["_copy", "copyfileobj"])
def test_a_file_that_appears_during_a_fix_is_kept(monkeypatch, moment, external):
    """It may be the copy of another run with the same OUT."""
    owner = bndiag.commands.fix if moment == "_copy" else shutil
    real = getattr(owner, moment)
    monkeypatch.setattr(owner, moment, lambda *args: (real(*args), Path("out.onnx").write_text("theirs"))[0])
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0} if external else {}
    make_constant(chain(channels=16), 1).save(Path("faulty.onnx"), **options)
    before = contents()
    with pytest.raises(bndiag.BndiagError, match="already exists"):
        bndiag.fix("faulty.onnx", "out.onnx", device="cpu")
    assert contents() == before | {Path("out.onnx"): b"theirs"}


@pytest.mark.parametrize(
    ("command", "work"),
    [("scan m.onnx --report notes.md", "bndiag.scan"), ("dump m.onnx -o notes.md", "bndiag.commands.dump.record")],
)
def test_a_file_that_appears_in_the_place_of_a_report_or_a_dump_is_kept(cli, monkeypatch, command, work):
    real = pkgutil.resolve_name(work)
    monkeypatch.setattr(
        work, lambda *args, **keywords: (Path("notes.md").write_text("mine"), real(*args, **keywords))[1]
    )
    cli(*command.split()).assert_refused("notes.md", "--force")
    assert Path("notes.md").read_text() == "mine"
