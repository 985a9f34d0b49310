"""What the terminal says, and what it leaves out."""

import pytest
import torch

from tests.graphs import Graph, chain, make_constant
from tests.nets import small_net


def test_a_healthy_model_gets_a_few_lines_and_all_gives_the_rest(cli, tmp_path):
    path = chain().save(tmp_path)
    for arguments in (("scan", path), ("compare", path, "--ref", path)):
        result = cli(*arguments)
        assert len(result.out.splitlines()) <= 14
        assert "drift means the relative L2 error" in result.words
        assert [word for word in ("share", "own error", "own difference", "mpmath") if word in result.words] == []
    assert all(word in cli("scan", path, "--all").words for word in ("share of drift:", "own error:", "mpmath"))


def test_only_the_layer_at_fault_is_listed(cli, tmp_path):
    lines = cli("scan", make_constant(chain(), 1).save(tmp_path), "--device", "cpu").out.splitlines()
    assert [line.split()[0] for line in lines if line.startswith("bn")] == ["bn1"]


def test_the_verdict_gives_its_reason(cli, tmp_path):
    graph = Graph()
    graph.norm("x", variance={0: -1e-7}, scale={0: 1e-3})
    path = graph.save(tmp_path)
    warned = cli("gate", path, "--fail-on", "warning").words
    assert "FAILED on random inputs because of 1 warning (negative-variance); drift" in warned
    assert "within the tolerance" in warned
    assert (
        "FAILED on random inputs: drift" in cli("gate", path, "--tolerance", 0, "--ignore", "unexplained-drift").words
    )
    torch.save(small_net().state_dict(), tmp_path / "net.pt")
    assert "FAILED on random inputs: --strict, and skipped" in cli("gate", tmp_path / "net.pt", "--strict").words


def test_nan_is_not_called_a_drift(cli, tmp_path):
    graph = Graph()
    graph.norm("x", variance={0: -1})
    assert "(negative-variance); NaN or Inf in the outputs" in cli("gate", graph.save(tmp_path)).words


def test_a_pass_over_tolerance_says_why(cli, tmp_path):
    arguments = ("gate", make_constant(chain(), 1).save(tmp_path), "--device", "cpu", "--baseline", tmp_path / "b.json")
    cli(*arguments, "--update-baseline")
    assert "over the tolerance of 1e-04, but accepted by the baseline" in cli(*arguments).words


def test_layer_takes_any_step(cli, tmp_path):
    path = chain().save(tmp_path)
    steps = cli("scan", path, "--layer", "conv1", "--format", "json").model["step_path"]
    assert [step["name"] for step in steps[:2]] == ["conv1", "bn1"]
    assert "step conv1 " in cli("compare", path, "--ref", path, "--layer", "conv1").words
    cli("scan", path, "--layer", "conv").assert_refused("give more of the name")
    cli("scan", path, "--layer", "nothing").assert_refused("is named 'nothing'")


@pytest.mark.filterwarnings("ignore")
def test_the_module_path_that_torch_exports_is_shown(cli, tmp_path):
    stem = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    stem[1].running_var[0] = -1
    net, path = torch.nn.Sequential(), tmp_path / "net.onnx"
    net.add_module("stem", stem)
    torch.onnx.export(net.eval(), (torch.ones(1, 3, 6, 6),), path, optimize=False, verbose=False)
    model = cli("scan", path, "--layer", "stem.1", "--format", "json").model
    (layer,) = model["layers"]
    assert (layer["module_path"], layer["name"], len(layer["channels"])) == ("stem.1", layer["id"], 4)
    assert layer["id"].startswith("node_")
    assert [step["module_path"] for step in model["trace"]] == ["stem.0", "stem.1"]
    assert f"negative-variance at stem.1 ({layer['id']})" in cli("scan", path).words
