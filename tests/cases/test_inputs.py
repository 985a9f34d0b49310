from dataclasses import replace

import numpy as np
import pytest
from torch import nn

from bndiag import BndiagError
from bndiag.cases.images import Preprocessing
from bndiag.graph.model import InputSpec
from tests.graphs import Graph, chain, images
from tests.nets import Wrapped, batch, randomized, small_net
from tests.reading import scanned, skipped_text

X = images(5)


def folder(path, files):
    path.mkdir()
    for name, array in files.items():
        np.savez(path / name, array) if name.endswith(".npz") else np.save(path / name, array)
    return path


def npz(path, **arrays):
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
    return path.with_suffix(".npz")


FORMS = {
    "npz by name": lambda path: npz(path, other=X + 1, x=X),
    "npz of a dump": lambda path: npz(path, conv=X + 1, note=np.array("text"), **{"input_1:0": X}),
    "float64": lambda path: npz(path, arr_0=X.astype(np.float64)),
    "channel-last": lambda path: npz(path, anything=X.transpose(0, 2, 3, 1)),
    "a file per sample": lambda path: folder(path, {f"s{n * 5}.npy": each for n, each in enumerate(X)}),
    "samples named like inputs": lambda path: folder(
        path, {f"{n}image.npy" if n else "0.npy": x for n, x in enumerate(X)}
    ),
    "an array per sample": lambda path: npz(path, **{f"arr_{n}": each for n, each in enumerate(X)}),
    "a file per batch": lambda path: folder(path, {"a.npz": X[:2], "b.npy": X[2:]}),
    "a dump as a folder": lambda path: folder(path, {"bn.npy": X + 1, "input.npy": X}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(tmp_path, form):
    path = chain().save(tmp_path)
    report = scanned(path, FORMS[form](tmp_path / "inputs"))
    expected = scanned(path, X).drift
    assert (report.run.samples, report.drift.relative_error, report.drift.shares) == (
        5,
        expected.relative_error,
        expected.shares,
    )
    assert any("transposed from channel-last" in note for note in report.run.assumptions) == (form == "channel-last")


def test_batches_add_up_to_the_whole_and_report_progress(tmp_path):
    path, calls = chain().save(tmp_path), []
    whole, split = scanned(path, X), scanned(path, X, batch_size=2, progress=lambda *call: calls.append(call))
    assert calls == [("samples", done, 5) for done in (0, 2, 4, 5)]
    assert split.drift.outputs[0].traced_error == pytest.approx(whole.drift.outputs[0].traced_error, rel=1e-5)
    for one, other in zip(whole.layers, split.layers, strict=True):
        assert (one.id, one.elements) == (other.id, other.elements)
        assert (one.share, one.local_error) == pytest.approx((other.share, other.local_error), rel=1e-4)


def test_a_fixed_batch_size_is_filled_by_repeating(tmp_path):
    run = scanned(chain(shape=(2, 4, 6, 6)).save(tmp_path), X).run
    assert (run.samples, run.elements) == (5, 3 * 6 * X[0].size)
    assert "repeated" in run.assumptions[0]


def test_samples_of_different_sizes(tmp_path):
    inputs = folder(tmp_path / "inputs", {"a.npy": X[0], "b.npy": X[1, :, :3], "c.npy": X[2]})
    assert scanned(chain(1, shape=("n", 4, "h", "w")).save(tmp_path), inputs).run.elements == 2.5 * X[0].size


@pytest.fixture
def masked(tmp_path):
    graph = Graph()
    picked = graph.add("Gather", graph.norm("x"), graph.add_input("picks", [2], np.int64), axis=1)
    graph.add("Where", graph.add_input("mask", ["n", 1, 6, 6], bool), picked, np.float32(0))
    return graph.save(tmp_path)


def test_several_inputs_by_name_by_shape_or_random_array(masked, tmp_path, cli):
    arrays = {"x": X, "picks": np.array([3, 0]), "mask": X[:, :1] > 0}
    expected = scanned(masked, arrays).drift
    assert scanned(masked, npz(tmp_path / "all", a=arrays["mask"], b=X, c=arrays["picks"])).drift == expected
    files = folder(tmp_path / "named", {f"{name}.npy": array for name, array in arrays.items()})
    assert scanned(masked, files).drift == expected
    options = [part for name in arrays for part in ("--input", f"{name}={files / name}.npy")]
    result = cli("scan", masked, *options, "--device", "cpu", "--format", "json")
    assert result.model["drift"]["relative_error"] == expected.relative_error
    assert "picks, mask, so random values were used" in scanned(masked, {"x": X}).run.assumptions[0]
    assert scanned(masked).drift.relative_error < 1e-6


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        (images(shape=(5, 6, 6)), {}, r"x \?x4x6x6; it holds array 2x5x6x6"),
        (X[:0], {}, "no array has the shape"),
        (X * np.nan, {}, "NaN"),
        ({"y": X}, {}, "no input 'y'"),
        (None, {"shape": (1, 4, 7, 7)}, "does not fit"),
        (None, {"shape": (10**9, 4, 6, 6)}, "over the limit"),
    ],
)
def test_wrong_inputs_are_refused(tmp_path, inputs, options, words):
    with pytest.raises(BndiagError, match=words):
        scanned(chain().save(tmp_path), inputs, **options)


def test_an_npz_that_needs_pickle_is_refused(tmp_path):
    with pytest.raises(BndiagError, match="pickle"):
        scanned(chain().save(tmp_path), npz(tmp_path / "objects", x=np.array([{}])))


def test_made_up_inputs_are_seeded_and_their_guess_is_stated(tmp_path):
    path = chain(1, shape=(-1, 4, "?", None)).save(tmp_path)
    first = scanned(path)
    assert (first.run.input_source, "1x4x224x224" in first.run.inputs) == ("random", True)
    assert "guess" in first.run.assumptions[0]
    assert first == scanned(path) != replace(scanned(path, seed=1), run=first.run)
    assert scanned(path, shape=(3, 4, 5, 5)).run.assumptions == ()


def test_guesses_are_tried_until_the_module_runs():
    net = randomized(nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2 * 28 * 28, 3)))
    assert "1x1x28x28" in scanned(net).run.inputs


def test_a_model_that_runs_on_no_guess_is_still_recomputed():
    report = scanned(Wrapped(lambda net, x: net.bn(net.conv(x.reshape(1, 3, 7, 11)))))
    assert (report.drift, report.layers[0].input_source) == (None, "statistics")
    assert "--shape" in skipped_text(report)


def test_files_for_a_module_are_transposed_only_if_it_needs_that(tmp_path):
    np.save(tmp_path / "x.npy", batch().permute(0, 2, 3, 1))
    assert "transposed" in scanned(small_net(), tmp_path / "x.npy").run.assumptions[0]
    assert "transposed" in scanned(small_net(), np.load(tmp_path / "x.npy")).run.assumptions[0]
    channel_last = Wrapped(lambda net, x: net.bn(net.conv(x.permute(0, 3, 1, 2))))
    assert scanned(channel_last, tmp_path / "x.npy").run.assumptions == ()


def test_a_masks_minus_inf_does_not_excuse_a_nan_beside_it():
    x = batch()
    x[0, 0, 0, 0], x[0, 0, 0, 1] = -np.inf, np.nan
    with pytest.raises(BndiagError, match="hold NaN or Inf"):
        scanned(small_net(), x)


def test_a_file_of_no_samples_is_refused_for_a_module(tmp_path):
    np.save(tmp_path / "x.npy", batch().numpy()[:0])
    with pytest.raises(BndiagError, match="no array has the shape"):
        scanned(small_net(), tmp_path / "x.npy")


@pytest.mark.parametrize(("value", "mean"), [("", 0.485), (True, 0.485), (False, 0), ("false", 0)])
def test_the_imagenet_preset_can_be_turned_off(value, mean):
    assert Preprocessing.of({"imagenet": value}, InputSpec("x", "float32", (1, 3, 8, 8))).mean[0] == mean
