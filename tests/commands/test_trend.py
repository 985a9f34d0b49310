import csv
import io
import os
import weakref

import pytest
import torch

import bndiag
import bndiag.commands.trend
from tests.nets import small_net

STEPS = [5, 20, 100, 1000]


def training_run(folder, counter):
    """Channel 2 of layer 4 dies at the second checkpoint, and layer 1 overflows at the last."""
    for index, step in enumerate(STEPS):
        state = small_net().state_dict()
        state["4.running_var"][2] = 10.0 ** (-3 - 3 * index)
        state["1.running_mean"][0] = torch.inf if index == 3 else 0
        state["1.num_batches_tracked"].fill_(step * (counter == "num_batches_tracked"))
        content = {"global_step": step, "state_dict": state} if counter == "global_step" else state
        torch.save(content, folder / (f"r50_{step}.pt" if "name" in counter else f"{'dbca'[index]}.pt"))
    return folder


@pytest.mark.parametrize("counter", ["global_step", "num_batches_tracked", "the number in the file name"])
def test_checkpoints_are_ordered_and_the_first_faults_found(tmp_path, counter):
    trend = bndiag.scan(training_run(tmp_path, counter), trend=True).trend
    assert (trend.ordered_by, list(trend.steps)) == (counter, STEPS)
    overflowed, collapsed = trend.layers
    assert (overflowed.id, overflowed.first_non_finite, overflowed.first_collapse) == ("1", 3, None)
    assert (collapsed.first_collapse, collapsed.collapsed_channels, collapsed.dead_channels) == (1, (2,), (0, 1, 1, 1))
    assert collapsed.min_variance == pytest.approx([1e-3, 1e-6, 1e-9, 1e-12], rel=1e-6, abs=0)


def test_one_checkpoint_is_in_memory_at_a_time(tmp_path, monkeypatch):
    real, loaded = bndiag.commands.trend.load_model, weakref.WeakSet()

    def load(*arguments):
        assert not loaded
        loaded.add(model := real(*arguments))
        return model

    monkeypatch.setattr(bndiag.commands.trend, "load_model", load)
    assert len(bndiag.scan(training_run(tmp_path, "global_step"), trend=True).models) == 4


def test_the_table_json_and_csv(cli, tmp_path):
    folder = os.path.relpath(training_run(tmp_path, "global_step"))  # a long path would be wrapped
    assert "b.pt (step 20), in 4, channel 2" in cli("scan", "--trend", folder).words
    assert cli("scan", "--trend", folder, "--format", "json").json["trend"]["steps"] == STEPS
    rows = list(csv.DictReader(io.StringIO(cli("scan", "--trend", folder, "--format", "csv").out)))
    assert [(row["step"], row["layer"]) for row in rows if row["first_collapse"] == "1"] == [("20", "4")]


def test_a_broken_checkpoint_is_named_and_the_rest_are_shown(cli, tmp_path):
    (training_run(tmp_path, "global_step") / "e.pt").touch()
    result = cli("scan", "--trend", tmp_path)
    result.assert_refused("e.pt")
    assert result.out.startswith("4 checkpoints")
    cli("scan", "--trend", tmp_path / "a.pt").assert_refused("two or more")
