"""Small Keras models with their PyTorch ports. `python -m tests.originals FOLDER` converts some with TensorFlow."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

os.environ.setdefault("KERAS_BACKEND", "torch")
keras = pytest.importorskip("keras")
layers = keras.layers

SIZE = (10, 12)


def filled(model):
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 1, each.shape) - 0.55 * (each.ndim > 1) for each in model.get_weights()])
    return model


def with_weights_of(model, net):
    """Both must hold their weights in the same order."""
    tensors = [each for key, each in net.state_dict().items() if "num_batches" not in key]
    for tensor, array in zip(tensors, model.get_weights(), strict=True):
        tensor.copy_(torch.tensor(array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T))
    return net.eval()


def pixels(samples=3, size=SIZE):
    return np.random.default_rng(1).standard_normal((samples, *size, 3)).astype("f")


def channel_first(array):
    return torch.tensor(array).movedim(-1, 1).contiguous()


def classifier(size=SIZE, batch_size=None, extra=(), kit=keras):
    """A nested backbone, one of whose convolutions is called twice, and a head. `kit` is Keras 3 or 2."""
    layers = kit.layers
    x = start = kit.Input((*size, 3))
    x = layers.ReLU()(layers.BatchNormalization(name="bn1")(layers.Conv2D(8, 3, name="stem")(x)))
    shared = layers.Conv2D(8, 1, name="shared")
    x = layers.BatchNormalization(name="bn2")(shared(layers.ReLU()(shared(x))))
    backbone = kit.Model(start, x, name="backbone")
    x = start = kit.Input((*size, 3), batch_size=batch_size, name="pixels")
    for layer in (*extra, backbone, layers.GlobalAveragePooling2D(), layers.Dropout(0.5), layers.Dense(9, name="head")):
        x = layer(x)
    return filled(kit.Model(start, x))


class Classifier(nn.Module):
    def __init__(self, second_epsilon=1e-3):
        super().__init__()
        self.stem, self.bn1, self.relu = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, 1e-3), nn.ReLU(inplace=True)
        self.shared, self.bn2, self.head = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, second_epsilon), nn.Linear(8, 9)

    def forward(self, x):
        x = self.relu(self.bn1(self.stem(x)))
        return self.head(self.bn2(self.shared(self.relu(self.shared(x)))).mean((2, 3)))


def port(second_epsilon=1e-3):
    return with_weights_of(classifier(), Classifier(second_epsilon))


def two_ways(as_dicts):
    """Two inputs of one shape, and two outputs of one shape. Neither pair is in alphabetical order."""
    inputs = {"left": keras.Input((6,), name="left"), "aside": keras.Input((6,), name="aside")}
    scores = layers.BatchNormalization(name="scores")(layers.Dense(9)(inputs["left"] - 2 * inputs["aside"]))
    outputs = {"scores": scores, "boxes": layers.Dense(9, name="boxes")(scores)}
    return filled(keras.Model(inputs, outputs) if as_dicts else keras.Model([*inputs.values()], [*outputs.values()]))


class TwoWays(nn.Module):
    def __init__(self, swapped=False):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(6, 9), nn.BatchNorm1d(9, 1e-3), nn.Linear(9, 9)
        self.swapped = swapped
        with_weights_of(two_ways(as_dicts=False), self)

    def forward(self, a, b):
        scores = self.norm(self.first(a - 2 * b))
        return (self.second(scores), scores) if self.swapped else (scores, self.second(scores))


class Doubled(layers.Layer):
    def call(self, x):
        return 2 * x


def with_custom_layer():
    return classifier(extra=[Doubled(), layers.Rescaling(0.5)])


def convert(folder):
    import tensorflow as tf
    import tf_keras

    def write_tflite(source, name, **settings):
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / source))
        for key, value in settings.items():
            setattr(converter, key, value)
        (folder / name).write_bytes(converter.convert())

    for name, model in {"saved": classifier(), "pairs": classifier(batch_size=2), "two": two_ways(True)}.items():
        model.export(folder / name, verbose=False)
        write_tflite(name, f"{name}.tflite")
    classifier().save(folder / "model.keras")
    smaller = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    classifier(extra=[layers.Rescaling(0.9), layers.Rescaling(1 / 0.9)]).export(folder / "scaled", verbose=False)
    write_tflite("scaled", "fp16.tflite", target_spec=tf.lite.TargetSpec(supported_types=[tf.float16]), **smaller)
    integers = {"inference_input_type": tf.int8, "inference_output_type": tf.int8}
    write_tflite("saved", "int8.tflite", representative_dataset=lambda: [[pixels()]], **integers, **smaller)
    (wrong := classifier()).get_layer("backbone").get_layer("bn2").epsilon = 0.1
    wrong.export(folder / "wrong", verbose=False)
    write_tflite("wrong", "wrong.tflite")
    recurrent = filled(tf_keras.Sequential([tf_keras.Input((5, 4), batch_size=1), tf_keras.layers.LSTM(6)]))
    recurrent.save(folder / "lstm")
    write_tflite("lstm", "lstm.tflite")
    old = classifier(kit=tf_keras)
    old.save(folder / "keras2_saved")
    start = tf_keras.Input((*SIZE, 3))
    tf_keras.Model(start, old(start * 2 / 2)).save(folder / "keras2.h5")


if __name__ == "__main__":
    convert(Path(sys.argv[1]))
