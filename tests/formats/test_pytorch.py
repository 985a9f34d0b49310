import argparse
import collections
import importlib
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from bndiag import BndiagError
from bndiag.formats import load_model
from bndiag.options.settings import Settings
from tests.nets import BatchNormAct2d, FrozenBatchNorm2d, batch, randomized, small_net
from tests.reading import alarms, compared, scanned, skipped_text


class Options(dict):
    pass


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def exported(net, path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(net, (batch().to(net[0].weight),)), file)


WRITERS = {
    "state dict": lambda net, path: torch.save(net.state_dict(), path),
    "old format": lambda net, path: torch.save(net.state_dict(), path, _use_new_zipfile_serialization=False),
    "protocol 5": lambda net, path: torch.save(net.state_dict(), path, pickle_protocol=5),
    "data parallel": lambda net, path: torch.save(prefixed(net.state_dict(), "module._orig_mod."), path),
    "parameters": lambda net, path: torch.save(net.state_dict(keep_vars=True), path),
    "safetensors": lambda net, path: save_file(net.state_dict(), path),
    "module": lambda net, path: torch.save(net, path),
    "old module": lambda net, path: torch.save(net, path, _use_new_zipfile_serialization=False),
    "module in a checkpoint": lambda net, path: torch.save({"model": None, "ema": net}, path),
    "scripted": lambda net, path: torch.jit.script(net).save(path),
    "traced": lambda net, path: torch.jit.trace(net, batch().to(net[0].weight)).save(path),
    "exported": exported,
    "training checkpoint": lambda net, path: torch.save(
        {
            "optimizer": torch.optim.Adam(net.parameters()).state_dict(),
            "rng": torch.get_rng_state(),
            "best": np.float64(0.9),
            "history": collections.defaultdict(list, loss=[np.arange(3)]),
            "args": argparse.Namespace(folder=path.parent, dtype=torch.float16, sizes={1, 2}),
            "options": Options(a=1),
            "model_state_dict": net.state_dict(),
        },
        path,
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_stored_parameters(tmp_path, form, dtype):
    net = small_net().to(dtype)
    WRITERS[form](net, tmp_path / "file")
    layers = load_model(tmp_path / "file", Settings()).layers
    assert [layer.name for layer in layers] == ["1", "4"]
    for found, module in zip(layers, (net[1], net[4]), strict=True):
        assert f"torch.{found.variance.dtype.name}" == str(dtype)
        expected = (module.weight, module.bias, module.running_mean, module.running_var)
        assert [each.tolist() for each in found.stored.values()] == [each.tolist() for each in expected]
        assert found.epsilon_source == (
            "model" if "module" in form or form in ("scripted", "traced", "exported") else "assumed"
        )
        assert found.epsilon == 1e-5


def test_views_of_one_storage_are_read_at_their_offsets(tmp_path):
    table = torch.rand(3, 4)
    torch.save({"bn.running_mean": table[:, 1], "bn.running_var": table[1, 1:]}, tmp_path / "views.pt")
    (found,) = load_model(tmp_path / "views.pt", Settings()).layers
    assert (found.mean.tolist(), found.variance.tolist()) == (table[:, 1].tolist(), table[1, 1:].tolist())
    assert (found.scale.tolist(), found.bias.tolist()) == ([1] * 3, [0] * 3)


@pytest.mark.parametrize("pickled", [False, True])
def test_variants_are_found_and_lookalikes_are_not(tmp_path, pickled):
    net = randomized(
        nn.ModuleDict(
            {
                "one": nn.BatchNorm1d(2, eps=0.5),
                "three": nn.BatchNorm3d(3, affine=False),
                "sync": nn.SyncBatchNorm(4),
                "frozen": FrozenBatchNorm2d(5),
                "fused": BatchNormAct2d(6),
                "untracked": nn.BatchNorm2d(7, track_running_stats=False),
                "instance": nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
                "group": nn.GroupNorm(1, 9),
            }
        )
    )
    net["sync"].train(), net["frozen"].train()
    torch.save(net, tmp_path / "net.pt")
    layers = load_model(tmp_path / "net.pt" if pickled else net, Settings(assume_epsilon=0.25)).layers
    assert [(layer.name, layer.channel_count, layer.mode, layer.epsilon, layer.epsilon_source) for layer in layers] == [
        ("one", 2, "inference", 0.5, "model"),
        ("three", 3, "inference", 1e-5, "model"),
        ("sync", 4, "training", 1e-5, "model"),
        ("frozen", 5, "inference", 0.25, "option"),
        ("fused", 6, "inference", 1e-5, "model"),
        ("untracked", 7, "batch", 1e-5, "model"),
        ("group", 9, "batch", 1e-5, "model"),
    ]


def test_a_state_dict_is_recomputed_on_drawn_inputs_and_says_so(tmp_path):
    torch.save(small_net().state_dict(), tmp_path / "net.pth")
    report = scanned(tmp_path / "net.pth")
    assert (report.run.input_source, report.drift) == ("statistics", None)
    assert "epsilon 1e-05 is assumed" in report.run.assumptions[0]
    assert "--factory" in skipped_text(report)
    for layer in report.layers:
        assert (layer.input_source, layer.share, layer.accumulated_error) == ("statistics", None, None)
        assert 0 < layer.local_error < 1e-6


def test_the_entry_of_a_checkpoint_is_named_and_can_be_chosen(tmp_path):
    model, ema = small_net().state_dict(), small_net().state_dict()
    ema["1.running_var"][0] = 0
    torch.save({"ema": ema, "model": model}, tmp_path / "run.pt")
    report = scanned(tmp_path / "run.pt", static=True)
    assert "'model'" in report.run.assumptions[0]
    assert "ema" in skipped_text(report)
    assert sum(layer.dead_channels for layer in report.layers) == 0
    assert scanned(tmp_path / "run.pt", static=True, weights="ema").layers[0].dead_channels == 1
    with pytest.raises(BndiagError, match="'model', 'ema'"):
        scanned(tmp_path / "run.pt", weights="best")


@pytest.mark.parametrize("prefix", ["", "module.", "model._orig_mod."])
def test_a_factory_gives_a_state_dict_its_architecture(tmp_path, prefix):
    torch.save({"state_dict": prefixed(randomized(small_net(), 5).state_dict(), prefix)}, tmp_path / "net.pth")
    report = scanned(tmp_path / "net.pth", factory="tests.nets:small_net", shape=(1, 3, 8, 8))
    assert report.drift == scanned(randomized(small_net(), 5), shape=(1, 3, 8, 8)).drift


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        ("tests.nets", "module:function"),
        ("no_such_package:build", "No module named"),
        ("tests.nets:batch", "not a torch.nn.Module"),
        ("sample_models.densenet:build", "that the module needs"),
        ("torch.nn:Identity", "that the module lacks"),
    ],
)
def test_a_wrong_factory_is_refused(tmp_path, factory, words):
    torch.save(small_net().state_dict(), tmp_path / "net.pth")
    with pytest.raises(BndiagError, match=words):
        scanned(tmp_path / "net.pth", factory=factory)


class SideEffect:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("how", ["open", "mkdir", "exec", "popen"])
def test_a_pickle_with_a_side_effect_does_not_have_it(tmp_path, how, zipped):
    mark = str(tmp_path / "mark")
    effect = {
        "open": SideEffect(open, mark, "w"),
        "mkdir": SideEffect(os.mkdir, mark),
        "exec": SideEffect(exec, f"open({mark!r}, 'w')"),
        "popen": SideEffect(subprocess.Popen, ["touch", mark]),
    }[how]
    content = {"model": small_net().state_dict(), "extra": effect}
    torch.save(content, tmp_path / "net.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(BndiagError, match="would run code"):
        scanned(tmp_path / "net.pt")
    assert not (tmp_path / "mark").exists()


def test_a_pickled_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "loud_net.py").write_text("import torch\nclass Net(torch.nn.BatchNorm2d): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save(randomized(importlib.import_module("loud_net").Net(3, eps=0.125)), tmp_path / "net.pt")
    monkeypatch.delitem(sys.modules, "loud_net")
    (tmp_path / "loud_net.py").write_text("raise SystemExit('imported')")
    report = scanned(tmp_path / "net.pt")
    assert report.layers[0].epsilon == 0.125
    assert "--trust" in skipped_text(report)


@pytest.mark.parametrize(("plain", "averaged"), [("model.", "ema_model."), ("", "ema."), ("model.", "ema.module.")])
def test_of_a_net_and_its_averaged_copy_the_net_is_used_unless_the_other_is_chosen(tmp_path, plain, averaged):
    net, copy = small_net().state_dict(), small_net().state_dict()
    net["1.running_var"][0] = torch.nan
    torch.save({"state_dict": prefixed(copy, averaged) | prefixed(net, plain)}, path := tmp_path / "last.ckpt")
    options = {"factory": "tests.nets:small_net", "shape": (1, 3, 8, 8)}
    report = scanned(path, **options)
    assert (alarms(report), averaged in skipped_text(report)) == ([("non-finite-statistics", "1")], True)
    for chosen in (scanned(path, weights=averaged[:-1], **options), scanned(path, weights=averaged[:-1], static=True)):
        assert (alarms(chosen), len(chosen.layers), skipped_text(chosen).count("--weights")) == ([], 2, 0)


def test_an_averaged_model_with_a_factory(tmp_path):
    torch.save(torch.optim.swa_utils.AveragedModel(small_net()).state_dict(), tmp_path / "swa.pt")
    assert scanned(tmp_path / "swa.pt", factory="tests.nets:small_net", shape=(1, 3, 8, 8)).drift.relative_error < 1e-6


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.5, "failed")])
def test_a_reference_with_an_averaged_copy_and_a_weighted_loss(tmp_path, factor, status):
    state = small_net().state_dict()
    state["3.weight"] *= factor
    content = prefixed(state, "ema.") | prefixed(state, "model.") | {"criterion.weight": torch.rand(7)}
    torch.save({"state_dict": content}, tmp_path / "ref.ckpt")
    report = compared(small_net(), ref=tmp_path / "ref.ckpt", static=True)
    assert (report.status, any("averaged copy" in note for note in report.run.assumptions)) == (status, True)
