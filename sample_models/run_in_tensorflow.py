"""Makes keras_port/tf_outputs.npz. Needs TensorFlow, and the weights that make_samples.py leaves in build/."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

FOLDER = Path(__file__).parent
WEIGHTS = np.load(FOLDER.parent / "build" / "keras_weights.npz")


def loaded(layer: Any, x: Any, values: list[np.ndarray]) -> Any:
    y = layer(x)
    layer.set_weights(values)
    return y


def convolve(x: Any, path: str) -> Any:
    kernel = WEIGHTS[f"{path}.weight"].transpose(2, 3, 1, 0)
    return loaded(layers.Conv2D(kernel.shape[3], kernel.shape[0], padding="same"), x, [kernel, WEIGHTS[f"{path}.bias"]])


def normalize(x: Any, path: str) -> Any:
    values = [WEIGHTS[f"{path}.{name}"] for name in ("weight", "bias", "running_mean", "running_var")]
    return layers.ReLU()(loaded(layers.BatchNormalization(), x, values))


def build() -> Any:
    """The net of densenet.py."""
    images = keras.Input((16, 16, 3))
    x = convolve(images, "stem")
    for block in (1, 2, 3):
        for unit in (f"block{block}.unit{number}" for number in range(1, 8)):
            narrow = convolve(normalize(x, f"{unit}.norm1"), f"{unit}.conv1")
            x = layers.Concatenate()([x, convolve(normalize(narrow, f"{unit}.norm2"), f"{unit}.conv2")])
        if block < 3:
            x = layers.AveragePooling2D(2)(convolve(normalize(x, f"down{block}.norm"), f"down{block}.conv"))
    pooled = layers.GlobalAveragePooling2D()(normalize(x, "head.norm"))
    logits = loaded(layers.Dense(10), pooled, [WEIGHTS["head.linear.weight"].T, WEIGHTS["head.linear.bias"]])
    return keras.Model(images, logits)


def main() -> None:
    assert keras.backend.backend() == "tensorflow"
    model, x = build(), np.load(FOLDER / "inputs.npy")[:1].transpose(0, 2, 3, 1)
    kept = [each for each in model.layers if isinstance(each, layers.BatchNormalization | layers.Dense)]
    outputs = keras.Model(model.input, {each.name: each.output for each in kept})(x, training=False)
    np.savez(FOLDER / "keras_port" / "tf_outputs.npz", input=x, **{each.name: outputs[each.name] for each in kept})


if __name__ == "__main__":
    main()
