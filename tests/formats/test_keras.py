"""Files that Keras itself wrote, on its torch backend."""

import copy
import json
import os

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from bndiag import BndiagError
from bndiag.formats import find_models, load_model
from bndiag.formats.dumps.dump import read_dump
from bndiag.formats.originals.files import PACKAGES
from bndiag.graph.model import batch_norms
from bndiag.options.settings import Settings
from tests.reading import causes, compared, scanned

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
FILES = ["model.keras", "model.h5", "model.weights.h5"]


def filled(model):
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 1, each.shape) - 0.5 * (each.ndim > 1) for each in model.get_weights()])
    return model


def saved(model, path):
    model.save_weights(path) if path.name.endswith(".weights.h5") else model.save(path)
    return path


@pytest.mark.parametrize("name", FILES)
def test_nested_and_partial_layers_are_read(tmp_path, name):
    layers = keras.layers
    norms = [
        layers.BatchNormalization(name="first", epsilon=0.25),
        layers.BatchNormalization(name="no_scale", scale=False),
        layers.BatchNormalization(name="inner", scale=False, center=False, epsilon=0.5),
    ]
    inner = keras.Sequential([keras.Input((5,)), layers.LayerNormalization(), norms[2]])
    model = filled(keras.Sequential([keras.Input((3,)), norms[0], layers.Dense(5), norms[1], inner]))
    found = {norm.name: norm for norm in batch_norms(load_model(saved(model, tmp_path / name), Settings()).layers)}
    assert found.keys() == {norm.name for norm in norms}
    for norm in norms:
        layer = found[norm.name]
        vectors = [layer.scale] * norm.scale + [layer.bias] * norm.center + [layer.mean, layer.variance]
        np.testing.assert_array_equal(vectors, norm.get_weights())
        assert (layer.epsilon, layer.epsilon_source) == (
            (1e-5, "assumed") if "weights" in name else (norm.epsilon, "model")
        )
    assert all(layer.local_error < 1e-6 for layer in scanned(tmp_path / name).layers)


@pytest.fixture
def original_and_port():
    """A Keras model, and a PyTorch port that has kept its own default epsilon in the second layer."""
    layers = keras.layers
    x = images = keras.Input((6, 6, 3))
    for _ in range(2):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3)(x)))
    original = filled(keras.Model(images, layers.GlobalAveragePooling2D()(x)))
    port = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, 1e-3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    )  # fmt: skip
    tensors = [each for key, each in port.state_dict().items() if "num_batches" not in key]
    for tensor, array in zip(tensors, original.get_weights(), strict=True):
        tensor.copy_(torch.tensor(array.transpose(3, 2, 0, 1) if array.ndim == 4 else array))
    return original, port.eval()


@pytest.mark.parametrize("name", FILES)
def test_a_keras_file_as_the_reference_where_keras_is_missing(tmp_path, original_and_port, monkeypatch, name):
    monkeypatch.setitem(PACKAGES, "keras", "not_installed")
    original, port = original_and_port
    report = compared(port, ref=saved(original, tmp_path / name), shape=(1, 3, 6, 6), assume_epsilon=1e-3)
    assert causes(report) == [("epsilon-mismatch", "4", "epsilon")]
    assert (report.coverage.compared, report.drift) == ("weights", None)
    port[4].eps = 1e-3
    for name, change in (("weight", lambda weight: weight.mT.contiguous()), ("bias", torch.zeros_like)):
        wrong = copy.deepcopy(port)
        getattr(wrong[3], name).data = change(getattr(wrong[3], name).data)
        assert [
            finding[0] for finding in causes(compared(wrong, ref=report.comparisons[0].path, assume_epsilon=1e-3))
        ] == ["weight-mismatch"]


def assert_reads(path, norms, epsilons=True):
    found = load_model(path, Settings()).layers
    assert len(found) == len(norms)
    for norm in norms:
        (layer,) = (each for each in found if np.array_equal(each.mean, norm.moving_mean.numpy()))
        assert layer.name == norm.name
        np.testing.assert_array_equal(layer.variance, norm.moving_variance.numpy())
        np.testing.assert_array_equal(layer.scale, norm.gamma.numpy() if norm.scale else 1)
        np.testing.assert_array_equal(layer.bias, norm.beta.numpy() if norm.center else 0)
        assert (layer.epsilon == norm.epsilon) if epsilons else (layer.epsilon_source == "assumed")


class Block(keras.layers.Layer):
    """Its configuration does not tell of its norm."""

    def __init__(self, norm, **options):
        super().__init__(**options)
        self.inner = norm

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x)

    def get_config(self):
        return {"name": self.name}


class ListedBlock(Block):
    def get_config(self):
        return {"name": self.name, "norm": keras.saving.serialize_keras_object(self.inner)}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("block", [Block, ListedBlock])
@pytest.mark.parametrize(
    "options",
    [
        {"name": "plain", "scale": False},
        {"name": "bn_2", "scale": False, "center": False},
        {"name": "plain", "renorm": True},
        {"name": "plain", "renorm": True, "scale": False},
    ],
)
def test_a_norm_in_a_custom_block(tmp_path, name, block, options):
    norm = keras.layers.BatchNormalization(epsilon=0.25, **options)
    model = filled(keras.Sequential([keras.Input((3,)), block(norm)]))
    assert_reads(saved(model, tmp_path / name), [norm], block is ListedBlock and "weights" not in name)


@pytest.mark.parametrize("name", FILES)
def test_a_layer_norm_in_a_custom_block_is_no_batch_norm(tmp_path, name):
    model = filled(keras.Sequential([keras.Input((3,)), Block(keras.layers.LayerNormalization())]))
    assert batch_norms(load_model(saved(model, tmp_path / name), Settings()).layers) == []


@pytest.mark.parametrize("name", FILES)
def test_renorm_has_three_more_variables(tmp_path, name):
    choices = [(True, True), (False, True), (False, False)]
    norms = [keras.layers.BatchNormalization(renorm=True, scale=scale, center=center) for scale, center in choices]
    model = filled(keras.Sequential([keras.Input((3,)), *norms]))
    assert_reads(saved(model, tmp_path / name), norms, "weights" not in name)


@pytest.mark.parametrize("name", FILES[:2])
@pytest.mark.parametrize("functional", [False, True])
def test_layers_of_one_name_keep_their_own_epsilon(tmp_path, name, functional):
    def wrapped(norm):
        x = keras.Input((3,))
        return keras.Model(x, norm(x)) if functional else keras.Sequential([x, norm])

    norms = [keras.layers.BatchNormalization(name="bn", epsilon=each) for each in (0.5, 0.25, 0.125)]
    model = filled(keras.Sequential([keras.Input((3,)), wrapped(norms[0]), norms[1], wrapped(norms[2])]))
    assert_reads(path := saved(model, tmp_path / name), norms)
    assert [layer.epsilon for layer in load_model(path, Settings()).layers] == [0.5, 0.25, 0.125]


@pytest.mark.parametrize("name", FILES[:2])
def test_a_hidden_norm_does_not_borrow_a_namesakes_epsilon(tmp_path, name):
    hidden, listed = (keras.layers.BatchNormalization(name="bn", epsilon=each) for each in (0.5, 0.25))
    model = filled(keras.Sequential([keras.Input((3,)), Block(hidden), listed]))
    layers = load_model(saved(model, tmp_path / name), Settings()).layers
    assert [(layer.epsilon, layer.epsilon_source) for layer in layers] == [(0.25, "model"), (1e-5, "assumed")]


@pytest.mark.parametrize("name", FILES[:2])
def test_other_norms_have_their_stored_parameters(tmp_path, name):
    rms, shifted = keras.layers.RMSNormalization(), keras.layers.LayerNormalization(scale=False)
    model = filled(keras.Sequential([keras.Input((3,)), rms, shifted]))
    first, second = load_model(saved(model, tmp_path / name), Settings()).layers
    np.testing.assert_array_equal([first.scale, second.bias], [rms.scale.numpy(), shifted.beta.numpy()])


def test_the_names_that_keras_2_wrote(tmp_path):
    """A name may hold a slash, and a wrapper's weights bear the wrapper's name."""

    def norm(name, epsilon):
        return {"class_name": "BatchNormalization", "config": {"name": name, "epsilon": epsilon}}

    wrapper = {"class_name": "TimeDistributed", "config": {"name": "each", "layer": norm("inner", 0.25)}}
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"config": {"layers": [norm("conv1/bn", 0.5), wrapper]}})
        for group in ("conv1/bn", "each"):
            for key in ("gamma", "beta", "moving_mean", "moving_variance"):
                file[f"model_weights/{group}/{group}/{key}:0"] = np.ones(3, np.float32)
    layers = load_model(tmp_path / "old.h5", Settings()).layers
    assert [(layer.name, layer.epsilon) for layer in layers] == [("conv1/bn", 0.5), ("inner", 0.25)]


def two_norms():
    norms = [keras.layers.BatchNormalization(name=name, epsilon=0.25) for name in ("first", "second")]
    return filled(keras.Sequential([keras.Input((8,)), *norms]))


def sharded(model, folder):
    model.save_weights(folder / "net.weights.json", max_shard_size=100 / 2**30)  # three vectors in each
    return folder / "net.weights.json"


@pytest.mark.parametrize("given", ["", "net.weights.json", "net_00001.weights.h5"])
def test_sharded_weights(tmp_path, given):
    sharded(model := two_norms(), tmp_path)
    assert len(scanned(tmp_path / given).layers) == 2
    assert_reads(tmp_path / (given or "net.weights.json"), model.layers, epsilons=False)
    (tmp_path / "net_00002.weights.h5").unlink()
    with pytest.raises(BndiagError, match=r"net_00002\.weights\.h5 is missing"):
        load_model(tmp_path / (given or "net_00000.weights.h5"), Settings())


def test_numbered_checkpoints_are_no_shards(tmp_path):
    for epoch in (1, 2):
        two_norms().save_weights(tmp_path / f"net_0000{epoch}.weights.h5")
    assert len(find_models(tmp_path)) == 2


@pytest.mark.parametrize("given", ["", "net.keras", "net.keras/model.weights.h5"])
def test_an_unzipped_model(tmp_path, given):
    (model := two_norms()).save(tmp_path / "net", zipped=False)
    (tmp_path / "net").rename(tmp_path / "net.keras")
    assert_reads(tmp_path / (given or "net.keras"), model.layers)
    assert {layer.epsilon for layer in scanned(tmp_path / given).layers} == {0.25}


@pytest.mark.slow
def test_an_unzipped_model_and_shards_are_run(tmp_path, cli):
    model, x = two_norms(), np.random.default_rng(0).standard_normal((2, 8), np.float32)
    np.save(tmp_path / "x.npy", x)
    model.save(tmp_path / "net", zipped=False)
    (tmp_path / "net").rename(tmp_path / "net.keras")
    factory = ["--factory", "tests.formats.test_keras:two_norms"]
    for number, given in enumerate([[tmp_path / "net.keras"], [sharded(model, tmp_path), *factory]]):
        output = tmp_path / f"{number}.npz"
        result = cli("dump", *given, "--input", tmp_path / "x.npy", "-o", output)
        assert result.status == 0, result.err
        dump = read_dump(output)
        np.testing.assert_allclose(dump.runs[0][dump.outputs[0]], model.predict(x, verbose=0), rtol=1e-5)
