"""Keras models that are run as the other side, here on Keras's torch backend."""

import contextvars
import json
import subprocess
import zipfile

import numpy as np
import pytest
import torch

import bndiag
from bndiag import supervise
from bndiag.formats.originals import files
from tests.docs import ROOT
from tests.originals import (
    TwoWays,
    channel_first,
    classifier,
    filled,
    keras,
    layers,
    pixels,
    port,
    two_ways,
    with_custom_layer,
    with_weights_of,
)
from tests.reading import causes, compared, skipped_text

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
WRONG_EPSILON = [("epsilon-mismatch", "bn2", "epsilon")]


@pytest.fixture(scope="module")
def one_child():
    with supervise.shared_children():
        yield


@pytest.fixture
def saved(tmp_path, one_child):
    def save(model, name="model.keras"):
        model.save_weights(tmp_path / name) if name.endswith(".weights.h5") else model.save(tmp_path / name)
        return tmp_path / name

    return save


def unrun(path, **options):
    (report,) = bndiag.gate(port(), ref=path, device="cpu", **options).models
    assert report.status == "error"
    return report


def passes(report):
    return report.status == "passed" and report.coverage.compared == "outputs" and report.drift.relative_error < 1e-5


def exported(net, path, example, folded=False):
    axes = {"x": {0: "batch"}}
    torch.onnx.export(
        net, (example,), path, dynamo=False, do_constant_folding=folded, input_names=["x"], dynamic_axes=axes
    )
    return path


class ChannelLast(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.eval()

    def forward(self, x):
        return self.net(x.permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("import os; os.abort()", "crashed with signal"),
        ("import os; os.write(2, b'no such library'); os._exit(1)", "no such library"),
        ("import time; time.sleep(10**6)", "gave no answer in 2 s"),
    ],
)
def test_a_child_that_dies_or_hangs_gives_no_verdict(tmp_path, cli, monkeypatch, program, words):
    classifier().save(tmp_path / "model.keras")
    model = exported(port(), tmp_path / "port.onnx", channel_first(pixels()))
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    begin = supervise.Child.begin
    monkeypatch.setattr(supervise.Child, "begin", lambda child, *_: begin(child, exec, program))
    if "sleep" in program:
        monkeypatch.setattr(files, "ANSWER_SECONDS", 2)
    without_the_shared_child = contextvars.Context()
    result = without_the_shared_child.run(cli, "compare", model, "--ref", tmp_path / "model.keras")
    result.assert_refused("model.keras", words)
    assert all(each.poll() is not None for each in started)


@pytest.mark.parametrize("name", ["model.keras", pytest.param("model.h5", marks=pytest.mark.slow)])
@pytest.mark.parametrize("inputs", [None, pixels(), channel_first(pixels())], ids=["random", "last", "first"])
def test_a_channel_first_port_against_the_file(saved, name, inputs):
    path = saved(classifier(), name)
    report = compared(port(), inputs, ref=path, strict=True)
    assert passes(report)
    assert {"stem", "bn1", "shared", "shared#2", "bn2", "head"} <= {pair.other for pair in report.comparisons[0].pairs}
    assert "x3x10x12" in report.run.inputs
    assert causes(compared(port(1e-5), inputs, ref=path)) == WRONG_EPSILON


def test_the_files_name_does_not_matter(saved, tmp_path):
    assert passes(compared(port(), ref=saved(classifier(), "model.h5").rename(tmp_path / "best.keras")))


def test_a_folded_channel_last_export(saved, tmp_path):
    def folded(net):
        return exported(ChannelLast(net), tmp_path / "port.onnx", torch.tensor(pixels()), folded=True)

    path = saved(classifier())
    report = compared(folded(port()), ref=path, strict=True)
    assert (passes(report), {(layer.form, layer.epsilon) for layer in report.layers}) == (True, {("folded", 1e-3)})
    assert compared(folded(port(0.1)), ref=path).status == "failed"


def test_a_module_that_takes_channel_last_inputs(saved):
    assert passes(compared(ChannelLast(port()), ref=saved(classifier())))


def test_the_graph_decides_the_layout_where_the_shape_cannot(saved):
    path = saved(classifier(size=(3, 3)))
    assert passes(compared(port(), ref=path))
    assert passes(compared(ChannelLast(port()), ref=path))


def test_open_sizes_and_a_fixed_batch(saved):
    assert passes(compared(port(), ref=saved(classifier(size=(None, None))), shape=(2, 3, 7, 9)))
    assert passes(compared(port(), pixels(5), ref=saved(classifier(batch_size=2))))


def test_inputs_that_do_not_fit_are_refused(saved):
    with pytest.raises(bndiag.BndiagError, match=r"takes pixels .x10x12x3, and the model gets x 3x3x8x8"):
        compared(port(), channel_first(pixels(size=(8, 8))), ref=saved(classifier()))
    with pytest.raises(bndiag.BndiagError, match="takes left"):
        compared(port(), ref=saved(two_ways(as_dicts=False)))


def test_a_live_model_is_run_and_left_alone():
    model = classifier()
    before, call = model.get_weights(), keras.Operation.__call__
    assert passes(compared(port(), ref=model))
    assert causes(compared(port(1e-5), pixels(), ref=model)) == WRONG_EPSILON
    assert all(map(np.array_equal, before, model.get_weights()))
    assert keras.Operation.__call__ is call


def test_a_live_subclass_and_a_sequential():
    class Wrapper(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = classifier()

        def call(self, x):
            return self.inner(x)

    for model in (Wrapper(), keras.Sequential([keras.Input((10, 12, 3)), classifier()])):
        assert causes(compared(port(1e-5), channel_first(pixels()), ref=model)) == WRONG_EPSILON


def test_token_inputs_are_made_up_as_integers(saved):
    model = filled(keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(7, 7), layers.Dense(3)]))
    net = with_weights_of(model, torch.nn.Sequential(torch.nn.Embedding(7, 7), torch.nn.Linear(7, 3)))
    net[0].weight.data = net[0].weight.data.T.contiguous()
    assert passes(compared(net, ref=saved(model)))


def test_inputs_are_never_rounded_to_fit(saved):
    start = keras.Input((10, 12, 3), dtype="uint8")
    path = saved(keras.Model(start, classifier()(keras.ops.cast(start, "float32"))))
    with pytest.raises(bndiag.BndiagError, match="as uint8"):
        compared(port(), ref=path)
    assert passes(compared(port(), np.round(50 * np.abs(pixels())), ref=path))


def test_as_the_suspect_alone_or_beside_a_reference(saved):
    path = saved(classifier())
    assert passes(compared(port(), actual=path))
    assert causes(compared(port(1e-5), pixels(), actual=path)) == WRONG_EPSILON
    wrong = classifier()
    wrong.get_layer("backbone").get_layer("bn2").epsilon = 0.1
    report = compared(port(), ref=path, actual=saved(wrong, "wrong.keras"))
    assert (causes(report), report.drift.against) == (WRONG_EPSILON, str(path))
    dump = {"input": pixels(), "output": port()(channel_first(pixels())).detach()}
    assert passes(compared(port(), ref=path, actual=dump))


def test_several_inputs_and_outputs_go_by_their_order(saved):
    path = saved(two_ways(as_dicts=False))
    assert passes(compared(TwoWays(), ref=path))
    assert causes(compared(TwoWays(swapped=True), ref=path)) == [("output-mismatch", None, "order")]


@pytest.mark.slow
def test_dicts_have_no_order(saved):
    path = saved(two_ways(as_dicts=True))
    report = compared(TwoWays(), ref=path)
    assert report.status == "failed"
    assert any("paired by order (aside=a, left=b)" in note for note in report.run.assumptions)
    for swapped in (False, True):
        assert passes(compared(TwoWays(swapped), ref=path, map={"left": "a"}))
    with pytest.raises(bndiag.BndiagError, match="no tensor 'lefty'"):
        compared(TwoWays(), ref=path, map={"lefty": "a"})


def test_fix_takes_the_file(saved, tmp_path):
    model = exported(port(1e-5), tmp_path / "port.onnx", channel_first(pixels()))
    (report,) = bndiag.fix(model, tmp_path / "fixed.onnx", ref=saved(classifier()), device="cpu").models
    assert report.repair.drift_before > 1e-4 > 1e-6 > report.repair.drift_after


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_runs_only_with_trust(saved, tmp_path, name):
    mark = tmp_path / "ran"
    touch = eval(f"lambda x: (open({str(mark)!r}, 'w').close(), x)[1]")
    path = saved(classifier(extra=[layers.Lambda(touch, output_shape=(10, 12, 3))]), name)
    mark.unlink(missing_ok=True)
    report = unrun(path)
    assert (report.coverage.compared, mark.exists()) == ("weights", False)
    assert "a Lambda layer, which can run code; pass --trust" in skipped_text(report)
    with pytest.raises(bndiag.BndiagError, match="pass --trust"):
        compared(port(), actual=path)
    assert passes(compared(port(), ref=path, trust=True))
    assert mark.exists()


def test_a_configuration_that_names_other_functions_is_not_loaded(saved, tmp_path):
    with zipfile.ZipFile(saved(classifier())) as source, zipfile.ZipFile(tmp_path / "odd.keras", "w") as target:
        config = json.loads(source.read("config.json"))
        function = {"module": "keras.utils", "class_name": "function", "config": "normalize"}
        config["config"]["layers"][-1]["config"]["activation"] = function
        target.writestr("config.json", json.dumps(config))
        target.writestr("model.weights.h5", source.read("model.weights.h5"))
    assert "normalize from keras.utils" in skipped_text(unrun(tmp_path / "odd.keras"))


def test_the_users_layers_are_imported_with_trust(saved, monkeypatch):
    monkeypatch.chdir(ROOT)
    path = saved(with_custom_layer())
    assert "Doubled from tests.originals" in skipped_text(unrun(path))
    assert passes(compared(port(), ref=path, trust=True))


@pytest.mark.parametrize("name", ["model.h5", "model.weights.h5"])
def test_a_factory_builds_what_the_file_cannot(saved, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    path = saved(with_custom_layer(), name)
    report = unrun(path, trust=True, assume_epsilon=1e-3)
    assert (report.coverage.compared, "--ref-factory" in skipped_text(report)) == ("weights", True)
    assert passes(compared(port(), ref=path, ref_factory="tests.originals:with_custom_layer"))
    with pytest.raises(bndiag.BndiagError, match="not a Keras model"):
        compared(port(), ref=path, ref_factory="tests.originals:port")


def test_without_keras_the_weights_are_compared(saved, tmp_path, cli, monkeypatch):
    monkeypatch.setitem(files.PACKAGES, "keras", "not_installed")
    path, line = saved(classifier()), "pip install 'bndiag[keras]'"
    report = compared(port(1e-5), ref=path)
    assert (causes(report), report.coverage.compared, line in skipped_text(report)) == (WRONG_EPSILON, "weights", True)
    folded = exported(port(), tmp_path / "port.onnx", channel_first(pixels()), folded=True)
    cli("compare", folded, "--ref", path).assert_refused(line)
    assert compared(folded, ref=path, static=True).status == "passed"
    cli("compare", folded, "--actual", path).assert_refused(line)
    cli("dump", path, "-o", tmp_path / "ref.npz").assert_refused(line)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_truncated_file_is_refused(saved, tmp_path, cli, name):
    path, model = saved(classifier(), name), exported(port(), tmp_path / "port.onnx", channel_first(pixels()))
    path.write_bytes(path.read_bytes()[:-2000])
    cli("compare", model, "--ref", path).assert_refused("truncated or damaged")
    cli("dump", path, "-o", tmp_path / "ref.npz").assert_refused("truncated or damaged")


def test_dump_holds_what_keras_computes(saved, tmp_path, cli):
    model = classifier(batch_size=2)
    path, ref = saved(model), tmp_path / "ref.npz"
    np.save(tmp_path / "x.npy", channel_first(pixels()))
    assert cli("dump", path, "-o", ref, "--input", tmp_path / "x.npy").status == 0
    np.testing.assert_allclose(np.load(ref)["head"], classifier().predict(pixels(), verbose=0), atol=1e-6)
    assert causes(compared(port(1e-5), ref=ref)) == WRONG_EPSILON
    assert cli("dump", path, "-o", ref, "--tensors", "batch-norms").status == 0
    assert list(np.load(ref)) == ["input", "stem", "bn1", "shared#2", "bn2", "head", "__bndiag__"]
    assert cli("dump", path, "-o", tmp_path / "raw", "--tensors", "outputs").status == 0
    assert passes(compared(port(), ref=tmp_path / "raw"))
    cli("dump", path, "-o", ref, "--precision", "fp16").assert_refused("as it is stored")
    cli("dump", path, "-o", path).assert_refused("is an input")


def test_it_is_the_model_against_any_other_side(saved):
    (wrong := classifier()).get_layer("backbone").get_layer("bn2").epsilon = 0.1
    assert compared(saved(classifier()), pixels(), ref=port()).status == "passed"
    for reference in (classifier(), port()):
        report = compared(saved(wrong), ref=reference)
        assert (report.status, causes(report)) == ("failed", [("unexplained-drift", "bn2", "departure")])
