"""A table's rows are its samples."""

import numpy as np
import pytest

from tests.graphs import Graph, images
from tests.reading import scanned


def model_of(shape, folder):
    graph = Graph(("n", *shape))
    graph.norm("x", channels=shape[0])
    return graph.save(folder)


@pytest.mark.parametrize("columns", [2, 5, 8])
@pytest.mark.parametrize("command", ["gate", "fix --recalibrate --dry-run", "dump -o d.npz"])
def test_another_width_is_refused(cli, tmp_path, monkeypatch, command, columns):
    monkeypatch.chdir(tmp_path)
    np.savetxt("rows.csv", images(48, shape=(columns,)), "%g", ",")
    cli(*command.split(), model_of((4,), tmp_path), "--input", "rows.csv").assert_refused(
        f"48 rows of {columns} columns"
    )


def test_rows_of_several_widths_are_refused(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("1.5,2,3,4,5\n1.5,2,3\n1.5,2,3,4\n")
    cli("gate", model_of((4,), tmp_path), "--input", tmp_path / "rows.csv").assert_refused("3 to 5 columns")


@pytest.mark.parametrize(("shape", "columns"), [((4,), 4), ((4,), 1), ((4,), 24), ((4, 6, 6), 144), ((4, 6, 6), 6)])
def test_a_row_may_hold_a_sample_or_its_last_axes(tmp_path, shape, columns):
    np.savetxt(tmp_path / "rows.csv", images(6, shape=shape).reshape(-1, columns), "%g", ",")
    assert scanned(model_of(shape, tmp_path), tmp_path / "rows.csv").run.samples == 6


def test_an_input_without_columns_does_not_excuse_another_width(cli, tmp_path):
    graph = Graph(("n", 4))
    graph.add_input("time", ("n",))
    graph.add("Mul", graph.norm("x"), graph.add("Unsqueeze", "time", np.int64([1])))
    np.savetxt(tmp_path / "rows.csv", images(48, shape=(5,)), "%g", ",")
    cli("scan", graph.save(tmp_path), "--input", tmp_path / "rows.csv").assert_refused("48 rows of 5 columns")
