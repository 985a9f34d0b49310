"""Dumps as other runtimes write them, and their matching."""

import base64
import io
import json
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file

import bndiag
from bndiag import BndiagError
from bndiag.formats.dumps.dump import read_dump
from tests.graphs import chain, images
from tests.ports import DAMAGE, FORMULAS, damaged, export, other_side, random_net, sample_inputs
from tests.reading import alarms, causes, compared, skipped_text

NET, X = random_net(0), sample_inputs(0)
WRONG = {2: FORMULAS["epsilon"][0]}
FOUND = [("epsilon-mismatch", "/2/bn/BatchNormalization", "epsilon")]
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export(NET, tmp_path_factory.mktemp("model") / "model.onnx")


def in_folder(write):
    def save(path, arrays):
        path.mkdir()
        for name, array in arrays.items():
            write(path / name, array)

    return save


def as_text(number_format, separator, columns=8, header="", encoding="utf-8", end="\n", decimal="."):
    def write(path, array):
        values = [(number_format % each).replace(".", decimal) for each in array.ravel()]
        rows = [separator.join(values[at : at + columns]) for at in range(0, len(values), columns)]
        path.with_suffix(".csv").write_bytes((header + end.join(rows) + end * 2).encode(encoding))

    return in_folder(write)


def with_manifest(path, arrays):
    in_folder(lambda file, array: array.astype(np.float64).tofile(file))(path, arrays)
    entries = [{"name": k, "dtype": "float64", "shape": v.shape, "layout": "NHWC"} for k, v in arrays.items()]
    (path / "manifest.json").write_text(json.dumps({"tensors": entries}))


def as_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[f"group/{name}"] = array


def as_npz(change):
    def save(path, arrays):
        with path.open("wb") as file:
            np.savez_compressed(file, **change(arrays))

    return save


WRITERS = {
    "shuffled, with extras": as_npz(
        lambda a: {"note": np.array("x"), "labels": np.arange(2), **dict(sorted(a.items())[::-1])}
    ),
    "arr_0 keys": as_npz(lambda a: {f"arr_{n}": each for n, each in enumerate(a.values())}),
    "float64 with :0": as_npz(lambda a: {f"{name}:0": each.astype(">f8") for name, each in a.items()}),
    "safetensors": lambda path, arrays: save_file(arrays, path),
    "torch": lambda path, arrays: torch.save({name: torch.tensor(each) for name, each in arrays.items()}, path),
    "hdf5": as_hdf5,
    "npy folder": in_folder(np.save),
    "onnx test data": in_folder(
        lambda file, a: onnx.save_tensor(onnx.numpy_helper.from_array(a), file.with_suffix(".pb"))
    ),
    "raw float32": in_folder(lambda file, array: array.tofile(file.with_suffix(".bin"))),
    "raw float64": in_folder(lambda file, array: array.astype(np.float64).tofile(file.with_suffix(".raw"))),
    "manifest": with_manifest,
    "csv with six digits": as_text("%g", ","),
    "csv with five decimals": as_text("%.5f", " "),
    "csv from a spreadsheet": as_text("%.7e", ";", 5, "Layer output\r\na;b;c;d;e\r\n", "utf-8-sig", "\r\n", ","),
    "a number a line": as_text("%.6f", ",", 1, decimal=","),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_passes_when_right_and_names_the_fault_when_wrong(model, tmp_path, form):
    for name, formulas, expected in (("right", {}, []), ("wrong", WRONG, FOUND)):
        WRITERS[form](tmp_path / name, other_side(NET, X, formulas, "norms"))
        report = compared(model, actual=tmp_path / name)
        assert (causes(report), len(report.comparisons[0].pairs)) == (expected, 6)
        assert len(alarms(report)) == len(expected)


def test_raw_fp16_files(model, tmp_path):
    arrays = other_side(NET, X, WRONG, "norms")
    del arrays["input"]
    in_folder(lambda file, array: array.astype(np.float16).tofile(file.with_suffix(".bin")))(tmp_path / "dump", arrays)
    report = compared(model, X, actual=tmp_path / "dump", precision="fp16")
    assert (causes(report), "the raw files were read as float16" in report.run.assumptions) == (FOUND, True)


def test_a_single_sample_without_its_batch_axis(model):
    assert causes(compared(model, ref={key: each[0] for key, each in other_side(NET, X[:1], WRONG).items()})) == FOUND


@pytest.mark.parametrize("channels_last", [False, True])
def test_equal_shapes_and_relus_are_paired_rightly_despite_misleading_names(channels_last):
    arrays = other_side(NET, X, WRONG, channels_last=channels_last)
    truth = {
        f"t{3 * block + n + 1}": f"{block}.{name}" for block in range(5) for n, name in enumerate(("conv", "bn", "act"))
    }
    names = dict(zip(truth, np.roll(list(truth.values()), 4).tolist(), strict=True))
    (comparison,) = compared(NET, ref={names.get(key, key): each for key, each in arrays.items()}).comparisons
    assert {pair.other: pair.model for pair in comparison.pairs} == {names[k]: v for k, v in truth.items()} | {
        "result": "7"
    }
    assert sum(pair.transposed for pair in comparison.pairs) == 15 * channels_last


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, "-4.31602e+08"), (np.float64, "-6.27744e+66")])
def test_a_buffer_that_was_never_written(model, tmp_path, dtype, value):
    arrays = {key: each.astype(dtype) for key, each in other_side(NET, X, kept="norms").items()}
    arrays["t3"].view(np.uint8)[:] = 0xCD
    in_folder(lambda file, array: array.tofile(file.with_suffix(".bin")))(tmp_path / "dump", arrays)
    report = compared(model, X, actual=tmp_path / "dump")
    assert causes(report) == [("uninitialized-memory", "/2/bn/BatchNormalization", "0xCD")]
    assert value in report.findings[0].message


def test_two_dumps_are_each_explained_and_judged_against_each_other(model):
    reference, suspect = (
        other_side(NET, X, WRONG, "ends"),
        other_side(NET, X, WRONG | {4: FORMULAS["outside"][0]}, "norms"),
    )
    report = compared(model, ref=reference, actual=suspect)
    expected = np.linalg.norm(suspect["result"] - reference["result"]) / np.linalg.norm(reference["result"])
    assert report.drift.relative_error == pytest.approx(expected, rel=1e-4)
    assert [comparison.role for comparison in report.comparisons] == ["actual", "reference"]
    assert sorted(rule for rule, _, _ in causes(report)) == ["epsilon-formula", "epsilon-mismatch", "epsilon-mismatch"]


def test_polygraphys_files_with_several_iterations(model, tmp_path):
    def encode(array):
        np.save(content := io.BytesIO(), array)
        return {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}

    runs = [other_side(NET, X, {}, "ends", False), other_side(NET, sample_inputs(1), WRONG, "ends", False)]
    results = [{"outputs": {"y": {"values": encode(run["result"])}}} for run in runs]
    (tmp_path / "in.json").write_text(json.dumps([{"x": encode(run["input"])} for run in runs]))
    (tmp_path / "out.json").write_text(json.dumps({"lst": [["runner", results]], "polygraphy_class": "RunResults"}))
    report = compared(model, tmp_path / "in.json", ref=tmp_path / "out.json")
    assert (report.run.samples, causes(report)) == (4, FOUND)


def test_every_sample_counts_when_the_model_takes_fewer_at_a_time(tmp_path):
    graph, x = chain(shape=(2, 4, 6, 6)), images(5)
    y = np.concatenate([graph.run(x[[a, b]])[0] for a, b in ((0, 1), (2, 3), (4, 4))])[:5]
    assert compared(graph.save(tmp_path), ref={"x": x, "y": y}).status == "passed"
    y[4] += 0.01
    assert compared(graph.save(tmp_path), ref={"x": x, "y": y}).status == "failed"


def test_a_dump_without_the_output_says_what_was_judged(model):
    arrays = other_side(NET, X, kept="norms")
    dump = {key: arrays[key] for key in ("input", "t1", "t2")}
    (report,) = bndiag.gate(model, ref=dump, device="cpu").models
    assert (report.status, report.drift.partial) == ("error", True)
    assert compared(model, ref=dump, outputs=report.error.rpartition(" ")[2].split(",")).status == "passed"
    assert report.comparisons[0].coverage["batch norms"] == (2, 5)


@pytest.mark.slow
def test_map_sets_a_pair_or_leaves_a_tensor_out():
    arrays = other_side(NET, X, kept="norms")
    pairs = compared(NET, ref=arrays, map={"t1": "0.conv", "t2": ""}).comparisons[0].pairs
    assert (pairs[0].other, pairs[0].model, pairs[0].matched_by) == ("t1", "0.conv", "option")
    assert "t2" not in [pair.other for pair in pairs]
    for wrong, words in (
        ({"t9": "0.bn"}, "no tensor 't9'"),
        ({"t1": "z"}, "is named 'z'"),
        ({"t1": "7"}, "cannot be 7"),
    ):
        with pytest.raises(BndiagError, match=words):
            compared(NET, ref=arrays, map=wrong)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"input": X}, "only inputs. Supply the output"),
        ({"input": X, "other": np.ones((7, 3), "f")}, "no tensor matches"),
        ({"result": np.ones((2, 10), "f")}, "holds no input .* pass --input"),
    ],
)
def test_nothing_to_compare_is_refused(model, arrays, words):
    with pytest.raises(BndiagError, match=words):
        compared(model, ref=arrays)


@pytest.mark.parametrize("output", ["ref.npz", "raw"])
def test_dump_writes_what_onnxruntime_computes_and_compare_reads_it(cli, tmp_path, output):
    graph, path = chain(), tmp_path / output
    np.save(tmp_path / "x.npy", images())
    result = cli("dump", graph.save(tmp_path), "-o", path, "--input", tmp_path / "x.npy", "--device", "cpu")
    assert (result.status, "1 input and 10 activations" in result.out) == (0, True)
    saved = np.fromfile(path / "005_bn1.bin", "<f4") if output == "raw" else np.load(path)["bn1"].ravel()
    np.testing.assert_array_equal(saved, graph.run(images(), "bn1_out")[0].ravel())
    graph.weights["bn1.variance"] **= 0.5
    assert causes(compared(graph.save(tmp_path), ref=path)) == [("parameter-mismatch", "bn1", "std-as-variance")]


def test_dump_overwrites_neither_an_input_nor_a_folder(cli, tmp_path):
    path = chain().save(tmp_path)
    cli("dump", path, "-o", path).assert_refused("is an input")
    cli("dump", path, "-o", tmp_path, "--raw").assert_refused("already exists")


@pytest.mark.parametrize("name", ["dump-v1.npz", "dump-v1"])
def test_a_dump_of_format_1_still_opens_whole(name):
    report = compared(FIXTURES / "model.onnx", ref=FIXTURES / name)
    assert (report.status, len(report.comparisons[0].pairs), report.comparisons[0].unmatched) == ("passed", 4, ())


def test_a_dump_of_a_later_format_is_refused(model, tmp_path):
    np.savez(tmp_path / "new.npz", __bndiag__=np.array('{"version": 2}'), x=X)
    with pytest.raises(BndiagError, match="upgrade bndiag"):
        compared(model, ref=tmp_path / "new.npz")


@pytest.mark.parametrize("fill", [np.nan, 0.0, None])
def test_a_last_tensor_that_is_all_wrong_does_not_drop_out(model, fill):
    arrays = other_side(NET, X, kept="norms")
    del arrays["result"]
    arrays["t5"] = np.full_like(arrays["t5"], fill) if fill is not None else arrays["t5"][::-1, ::-1].copy()
    assert [finding[0] for finding in causes(compared(model, actual=arrays))] == ["unexplained-drift"]


@pytest.mark.slow
def test_outputs_that_changed_places_fail(tmp_path):
    graph = chain()
    path, (a, b) = graph.save(tmp_path, "bn2_out", "head_out"), graph.run(images(), "bn2_out", "head_out")
    assert compared(path, ref={"x": images(), "bn2_out": b, "head_out": a}).status == "failed"


def test_an_input_whose_shape_hides_its_layout(tmp_path):
    graph, x = chain(channels=6), images(shape=(6, 6, 6))
    arrays = {"input": x.transpose(0, 2, 3, 1), "y": graph.run(x)[0].transpose(0, 2, 3, 1)}
    assert compared(graph.save(tmp_path), ref=arrays).status == "passed"


def test_four_decimals_raise_the_default_tolerance(model, tmp_path):
    as_text("%.4f", ",")(tmp_path / "dump", other_side(NET, X, kept="norms"))
    report = compared(model, actual=tmp_path / "dump")
    assert (report.status, alarms(report), "raised" in " ".join(report.run.assumptions)) == ("passed", [], True)


@pytest.mark.parametrize("ends", [(False, True), (True, True), (False, False)])
def test_two_decimals_show_a_missing_last_step_and_invent_none(tmp_path, ends):
    torch.manual_seed(0)
    layers = torch.nn.Linear(12, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3), torch.nn.LogSoftmax(1)
    port, original = (torch.nn.Sequential(*layers[: 3 + has_last]) for has_last in ends)
    x = torch.randn(2, 12)
    arrays = {f"{place}": original[: place + 1](x).detach().numpy() for place in range(len(original))}
    as_text("%.2f", ",", 100)(tmp_path / "dump", arrays)
    report = compared(port, x, ref=tmp_path / "dump")
    expected = ("passed", []) if ends[0] == ends[1] else ("failed", ["last-step-missing"])
    assert (report.status, [cause for _, _, cause in causes(report)]) == expected


def test_a_dump_of_other_inputs_is_refused(model):
    with pytest.raises(BndiagError, match="different inputs"):
        compared(model, ref=other_side(NET, X), actual=other_side(NET, sample_inputs(1)))


@pytest.mark.parametrize("samples", [1, 2, 3])
@torch.no_grad()
@pytest.mark.slow
def test_a_few_output_numbers_confirm_no_invented_cause(samples):
    net = random_net(0)
    net[7] = torch.nn.Linear(net[7].in_features, 1)
    arrays = other_side(net, sample_inputs(0, samples), kept="ends")
    net[7].bias += 0.01
    assert [place for _, place, _ in causes(compared(net, ref=arrays))] == ["7"]


@pytest.mark.parametrize("fault", ["epsilon", "scale ignored", "batch"])
def test_a_shortlist_finds_the_same_pairs_and_cause(tmp_path, monkeypatch, fault):
    net = random_net(3, depth=12)
    path, dump = export(net, tmp_path / "deep.onnx"), other_side(net, X, {4: FORMULAS[fault][0]})
    whole = compared(path, ref=dump)
    monkeypatch.setattr("bndiag.sides.matching.candidates.SHORTLIST", 3)
    short = compared(path, ref=dump)
    assert causes(short) == [(FORMULAS[fault][1], "/4/bn/BatchNormalization", FORMULAS[fault][2])]
    assert short.comparisons == whole.comparisons


def test_files_with_an_unknown_extension_are_read_or_named(model, tmp_path):
    arrays = other_side(NET, X, WRONG, "norms")
    np.save(tmp_path / "input.npy", arrays["input"])
    arrays["t1"].tofile(tmp_path / "t1.bin")
    np.savetxt(tmp_path / "t3.out", arrays["t3"].ravel())
    arrays["t4"].tofile(tmp_path / "t4.out")
    (tmp_path / "README.md").write_text("Steps 1, 2 and 3")
    report = compared(model, ref=tmp_path)
    assert (causes(report), "1 file of" in skipped_text(report), "(t4.out)" in skipped_text(report)) == (
        FOUND,
        True,
        True,
    )


@pytest.mark.parametrize("form", ["raw float32", "a number a line"])
def test_a_dump_whose_output_is_cut_short_does_not_pass_on_the_rest(model, tmp_path, form):
    arrays = other_side(NET, X, WRONG, "norms")
    WRITERS[form](tmp_path / "dump", {"t1": arrays["t1"], "result": arrays["result"].ravel()[:13]})
    with pytest.raises(BndiagError, match=r"result holds 13 values.*truncated"):
        compared(model, X, ref=tmp_path / "dump")
    with pytest.raises(BndiagError, match="stops before it"):
        compared(model, X, ref=tmp_path / "dump", map={"result": ""})


def test_an_archive_and_a_backup_beside_a_dump_are_no_part_of_it(model, tmp_path):
    in_folder(np.save)(folder := tmp_path / "dump", other_side(NET, X, {}, "norms"))
    stale = other_side(NET, X, WRONG, "norms")
    as_npz(dict)(folder / "yesterday.zip", stale)
    with (folder / "t3.npy.bak").open("wb") as file:
        np.save(file, stale["t3"])
    (folder / "download.part").write_bytes(b"PK\x03\x04")
    report = compared(model, ref=folder)
    assert (report.status, skipped_text(report)) == ("passed", "")


def test_raw_bytes_that_look_like_text_are_read_as_the_manifest_says(tmp_path):
    (tmp_path / "x.bin").write_bytes(b"12 34 56 78")
    (tmp_path / "manifest.json").write_text(json.dumps({"tensors": [{"name": "x", "dtype": "uint8", "shape": [11]}]}))
    assert read_dump(tmp_path).runs[0]["x"].tobytes() == b"12 34 56 78"


def test_large_faults_among_many_tensors_of_one_shape(tmp_path, monkeypatch):
    net = random_net(1, depth=14)
    port = export(damaged(damaged(net, DAMAGE["sums"][0], 1, 3, 5), DAMAGE["swapped"][0], 9), tmp_path / "port.onnx")
    dump = other_side(net, X, kept="relus")
    whole = compared(port, ref=dump)
    monkeypatch.setattr("bndiag.sides.matching.candidates.SHORTLIST", 1)
    assert ("parameter-mismatch", "/9/bn/BatchNormalization", "swapped") in causes(whole)
    assert causes(compared(port, ref=dump)) == causes(whole)


@pytest.mark.parametrize(("other", "cause"), [("nearest", "resize"), ("bicubic", "resize"), ("noise", "other-input")])
def test_an_input_through_another_filter(tmp_path, other, cause):
    blocks = torch.randn(2, 4, 9, 9, generator=torch.Generator().manual_seed(0)).repeat_interleave(11, 2)
    picture, graph = blocks.repeat_interleave(11, 3), chain(shape=("n", 4, "height", "width"))
    given = torch.nn.functional.interpolate(picture, 48, mode="bilinear", antialias=True).numpy()
    theirs = given + 0.1 * images(2, shape=(4, 48, 48))
    if other != "noise":
        theirs = torch.nn.functional.interpolate(picture, 48, mode=other.replace("nearest", "nearest-exact")).numpy()
    finding = compared(graph.save(tmp_path), given, ref={"x": theirs, "output": graph.run(theirs)[0]}).findings[0]
    assert (finding.rule, finding.cause, "--input" in finding.remedy) == ("input-mismatch", cause, False)
