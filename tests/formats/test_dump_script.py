"""The file that `bndiag dump --script` gives, used as the manual says."""

import ast
import runpy
import sys

import numpy as np
import pytest
import torch

from tests.docs import python_snippets
from tests.originals import TwoWays, channel_first, classifier, keras, layers, pixels, port, two_ways
from tests.reading import causes, compared

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def script(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("dump", "--script", "-o", "bndiag_dump.py").status == 0
    yield tmp_path / "bndiag_dump.py"
    sys.modules.pop("bndiag_dump", None)


@pytest.fixture
def dump(script):
    return runpy.run_path(str(script))["dump"]


def test_it_needs_only_numpy_and_an_old_python(script, cli):
    tree = ast.parse(script.read_text(), feature_version=(3, 7))
    imported = {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {each.partition(".")[0] for each in imported} - sys.stdlib_module_names == {"numpy"}
    assert cli("dump", "--script").out == script.read_text()


def test_it_replaces_no_other_file(script, cli):
    script.write_text("mine")
    cli("dump", "--script", "-o", script).assert_refused("already exists")
    cli("dump", "model.onnx").assert_refused("-o ref.npz")


@pytest.mark.parametrize("framework", ["keras", "torch"])
def test_the_manuals_snippet_dumps_nested_and_shared_layers(script, framework):
    model, x = (classifier(), pixels()) if framework == "keras" else (port(), channel_first(pixels()))
    (snippet,) = python_snippets("originals.md")
    exec(snippet, {"model": model, "x": x})
    arrays = np.load("ref.npz")
    assert {"input", "stem", "bn1", "shared", "shared#2", "bn2"} <= set(arrays)
    assert arrays["bn1"].min() < 0  # although the next step works in place
    assert compared(port(), ref="ref.npz", strict=True).status == "passed"
    assert causes(compared(port(1e-5), ref="ref.npz")) == [("epsilon-mismatch", "bn2", "epsilon")]


def test_a_module_is_left_as_it_was(dump):
    net = port().train()
    dump(net, channel_first(pixels()).numpy(), "ref.npz")
    assert all(module.training and not module._forward_hooks for module in net.modules())
    assert compared(net.eval(), ref="ref.npz").status == "passed"
    dump(torch.jit.script(net), channel_first(pixels()), "ref.npz")
    assert list(np.load("ref.npz")) == ["input", "output", "__bndiag__"]


@pytest.mark.slow
def test_several_inputs_and_outputs(dump):
    left, aside = np.random.default_rng(0).standard_normal((2, 4, 6)).astype("f")
    dump(two_ways(as_dicts=True), {"left": left, "aside": aside}, "dicts.npz")
    dump(two_ways(as_dicts=False), [left, aside], "lists.npz")
    dump(TwoWays(), {"a": left, "b": aside}, "torch.npz")
    for name, if_swapped in {"dicts.npz": "passed", "lists.npz": "failed", "torch.npz": "failed"}.items():
        assert compared(TwoWays(), ref=name).status == "passed"
        assert compared(TwoWays(swapped=True), ref=name).status == if_swapped


def test_a_recurrent_layer_is_one_tensor(dump):
    recurrent = layers.Bidirectional(layers.LSTM(4), name="file")
    dump(keras.Sequential([keras.Input((7, 3)), recurrent, layers.Dense(2, name="input")]), pixels()[:, 0, :7], "r.npz")
    assert list(np.load("r.npz")) == ["input", "file", "input#2", "__bndiag__"]
