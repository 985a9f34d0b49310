import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import bndiag.api
from tests.graphs import Graph, chain, make_constant
from tests.nets import small_net
from tests.processes import process

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_models"
DEMO = ["scan", "constant_channel.onnx", "--input", "inputs.npy", "--device", "cpu"]


@pytest.fixture(autouse=True)
def among_the_samples(monkeypatch):
    monkeypatch.chdir(SAMPLES)


def imported_by(*arguments):
    result = process(
        *arguments, before="import atexit, sys\natexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    )
    assert result.returncode == 0
    return set(result.stderr.decode().split())


@pytest.mark.parametrize("arguments", [["--help"], ["scan", "--help"], ["--version"]])
def test_help_imports_no_heavy_library(arguments):
    assert imported_by(*arguments) & {"numpy", "torch", "onnx", "onnxruntime", "mpmath"} == set()


@pytest.mark.parametrize("name", ["healthy.onnx", "healthy.pth"])
def test_a_static_scan_never_imports_torch(name):
    assert imported_by("scan", SAMPLES / name, "--static") & {"numpy", "torch", "onnxruntime"} == {"numpy"}


@pytest.mark.parametrize("columns", [80, 140])
def test_the_demo_opens_with_the_verdict_and_fits_the_screen(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    result = cli(*DEMO)
    lines = result.out.splitlines()
    assert (result.status, result.err) == (0, "")
    assert "constant_channel.onnx: 1 error in 45 BN layers;" in lines[0]
    assert "from its own float64 run, over the tolerance of 1e-04 drift means the relative L2 error" in result.words
    assert "cancellation at block1.unit2.norm2" in result.words
    assert (len(lines) <= 40, max(map(len, lines)) <= columns, "\x1b" in result.out) == (True, True, False)


def test_the_healthy_sample_is_quiet(cli):
    result = cli("scan", SAMPLES / "healthy.onnx", "--input", SAMPLES / "inputs.npy", "--format", "json")
    assert (len(result.model["layers"]), result.model["findings"]) == (45, [])


def test_all_lists_every_layer_and_layer_shows_one(cli):
    assert sum(".norm" in line for line in cli(*DEMO, "--all").out.splitlines() if "%" in line) == 45
    shown = cli(*DEMO, "--layer", "block1.unit2.norm2")
    assert all(word in shown.words for word in ("channels_last", "1.2e-37", "path to the output", "head.linear"))
    assert max(map(len, shown.out.splitlines())) <= 80
    cli(*DEMO, "--layer", "norm2").assert_refused("give more of the name")


def test_json_has_the_fixed_keys(cli, tmp_path):
    result = cli("scan", make_constant(chain(), 1).save(tmp_path), "--format", "json", "--report", tmp_path / "r.json")
    model = result.model
    assert (result.json["schema_version"], model["status"]) == (1, "reported")
    assert json.loads((tmp_path / "r.json").read_text()) == result.json
    assert model.keys() >= {"path", "run", "layers", "steps", "findings", "drift", "skipped"}
    assert model["run"].keys() >= {"backend", "device", "precision", "input_source", "versions", "mpmath_checked"}
    assert model["layers"][0].keys() >= {
        "id", "name", "channel_count", "min_variance", "epsilon", "epsilon_source", "subnormal_channels",
        "dead_channels", "local_error", "accumulated_error", "share",
    }  # fmt: skip
    assert model["findings"][0].keys() >= {
        "rule",
        "severity",
        "layer",
        "channels",
        "message",
        "remedy",
        "cause",
        "fitted_epsilon",
    }
    assert model["drift"].keys() >= {"relative_error", "max_abs_error", "explained", "outputs"}


def test_json_is_strict_and_null_where_nothing_was_measured(cli, tmp_path):
    graph = Graph()
    graph.norm("x", variance={0: np.nan})
    assert cli("scan", graph.save(tmp_path), "--format", "json").model["drift"]["relative_error"] == "nan"
    assert "error non-finite-statistics" in cli("scan", graph.save(tmp_path), "--layer", "bn").words
    model = cli("scan", graph.save(tmp_path), "--static", "--format", "json").model
    assert (model["drift"], model["run"]["backend"], model["layers"][0]["local_error"]) == (None, None, None)


def write_model(path, kind):
    if kind == "onnx":
        chain().save(path)
    elif kind == "safetensors":
        save_file(small_net().state_dict(), path)
    else:
        torch.save(small_net().state_dict(), path, _use_new_zipfile_serialization=kind == "zip")
    return path


@pytest.mark.parametrize("kind", ["onnx", "safetensors", "zip", "legacy"])
def test_a_truncated_file_gets_one_line(cli, tmp_path, kind):
    path = write_model(tmp_path / "model", kind)
    path.write_bytes(path.read_bytes()[:-300])
    cli("scan", path).assert_refused(str(path), "truncated")


@pytest.mark.parametrize(
    ("content", "word"),
    [(None, "no such file"), (b"", "empty"), (b"hello", "not an ONNX"), (b"\x08\x08", "no ONNX graph"),
     (b"version https://git-lfs.github.com/spec/v1\n", "LFS"), (b"\n<!DOCTYPE html>", "web page")],
)  # fmt: skip
def test_a_file_that_is_no_model_gets_one_line_and_still_json(cli, tmp_path, content, word):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    result = cli("scan", tmp_path / "m.onnx", "--format", "json")
    result.assert_refused(word)
    assert (result.model["status"], word in result.model["error"]) == ("error", True)


def test_missing_external_data_is_named(cli, tmp_path):
    path = chain().save(tmp_path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    (tmp_path / "weights.bin").unlink()
    cli("scan", path, "--static").assert_refused("weights.bin", "missing")


@pytest.mark.parametrize(
    "option",
    [["--device", "tpu"], ["--precision", "int8"], ["--shape", "big"], ["--tolerance", "-1"], ["--seed", "abc"]],
)
def test_a_bad_option_gets_one_line_and_still_json(cli, option):
    result = cli("scan", SAMPLES / "healthy.onnx", *option, "--format", "json")
    result.assert_refused(option[0][2:])
    assert result.model["status"] == "error"


def test_a_broken_file_in_a_folder_does_not_stop_the_rest(cli, tmp_path):
    (tmp_path / "a.onnx").touch()
    write_model(tmp_path / "b.pth", "zip")
    result = cli("scan", tmp_path, "--static", "--format", "json")
    result.assert_refused("a.onnx")
    assert [checked["status"] for checked in result.json["models"]] == ["error", "reported"]


def test_a_report_never_replaces_an_input(cli, tmp_path):
    path = write_model(tmp_path / "model.json", "zip")
    before = path.read_bytes()
    cli("scan", path, "--report", path).assert_refused("is an input")
    assert path.read_bytes() == before


def test_a_crash_exits_2(cli, monkeypatch):
    monkeypatch.setattr(bndiag.api, "run", lambda *_: 1 / 0)
    result = cli("scan", SAMPLES / "healthy.onnx", "--format", "json")
    assert (result.status, result.model["status"]) == (2, "error")
    assert "a bug in bndiag: ZeroDivisionError" in result.err


def test_a_hostile_name_stays_text(cli, tmp_path):
    graph = Graph()
    graph.norm("x", "[red]a[/]\x1b[2J\n:smile:", variance={0: -1})
    assert r"[red]a[/]\x1b[2J\n:smile:" in cli("scan", graph.save(tmp_path)).out


def test_no_color_and_a_terminal_that_is_not_utf8():
    coloured = process("scan", SAMPLES / "constant_channel.onnx", "--static", FORCE_COLOR="1", TERM="xterm").stdout
    assert b"33m" in coloured
    plain = process(*DEMO, FORCE_COLOR="1", TERM="xterm", NO_COLOR="1", PYTHONIOENCODING="ascii")
    assert (plain.returncode, b"31m" in plain.stdout, b"\\u" in plain.stdout) == (0, False, False)


def test_explain_lists_the_rules_and_corrects_a_slip(cli):
    assert "dead-channel" in cli("explain").out
    cli("explain", "cancelation").assert_refused("did you mean cancellation?")
