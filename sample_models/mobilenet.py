"""Keras's MobileNetV2 as transfer learning uses it, and a PyTorch port with a switch for each usual mistake.

`python -m sample_models.mobilenet FOLDER` writes the files of both.
"""

import inspect
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

os.environ.setdefault("KERAS_BACKEND", "torch")
import keras

MISTAKES = ("scaling", "padding", "epsilon", "relu6", "softmax")
CLASSES = 10
CALIBRATION_SAMPLES = 8


class ConvBN(nn.Module):
    def __init__(
        self,
        mistakes: Collection[str],
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: bool = True,
    ) -> None:
        super().__init__()
        self.pads_as_tensorflow = stride == 2 and "padding" not in mistakes
        padding = 0 if self.pads_as_tensorflow else kernel // 2
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-5 if "epsilon" in mistakes else 1e-3)
        self.act: nn.Module = nn.Identity()
        if activation:
            self.act = nn.ReLU(inplace=True) if "relu6" in mistakes else nn.ReLU6(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.pads_as_tensorflow:
            x = F.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1))
        return self.act(self.bn(self.conv(x)))


class InvertedResidual(nn.Module):
    def __init__(self, mistakes: Collection[str], inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.expand = ConvBN(mistakes, inputs, hidden) if expansion > 1 else nn.Identity()
        self.depthwise = ConvBN(mistakes, hidden, hidden, 3, stride, groups=hidden)
        self.project = ConvBN(mistakes, hidden, outputs, activation=False)
        self.adds_input = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if self.adds_input else y


class MobileNetV2(nn.Module):
    """Takes channel-first pixels in 0..255, and gives probabilities."""

    # Expansion, channels, blocks, and the stride of the first block.
    STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))

    def __init__(self, mistakes: Collection[str] = (), alpha: float = 1.0, classes: int = 10) -> None:
        super().__init__()
        self.mistakes = tuple(mistakes)
        width = self.rounded(32 * alpha)
        self.stem = ConvBN(mistakes, 3, width, 3, stride=2)
        self.blocks = nn.Sequential()
        for expansion, channels, count, stride in self.STAGES:
            for index in range(count):
                outputs = self.rounded(int(channels * alpha))
                self.blocks.append(InvertedResidual(mistakes, width, outputs, 1 if index else stride, expansion))
                width = outputs
        features = self.rounded(1280 * max(alpha, 1.0))
        self.top = ConvBN(mistakes, width, features)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(features, classes)

    @staticmethod
    def rounded(channels: float) -> int:
        multiple = max(8, int(channels + 4) // 8 * 8)
        return multiple + 8 if multiple < 0.9 * channels else multiple

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x / 255 if "scaling" in self.mistakes else x / 127.5 - 1
        x = self.top(self.blocks(self.stem(x)))
        logits = self.classifier(torch.flatten(self.pool(x), 1))
        return logits if "softmax" in self.mistakes else torch.softmax(logits, dim=1)


def images(count: int, size: int = 224, seed: int = 0) -> np.ndarray:
    """Channel-last pixels in 0..255, with structure at several scales, as photographs have."""
    generator = torch.Generator().manual_seed(seed)
    coarse = [torch.randn(count, 3, cells, cells, generator=generator) for cells in (2, 7, 28, size)]
    summed = torch.stack([F.interpolate(noise, (size, size), mode="bilinear") for noise in coarse]).sum(0)
    return (127.5 + 40 * summed).clamp(0, 255).round().permute(0, 2, 3, 1).contiguous().numpy()


def original(alpha: float = 1.0, size: int = 224, seed: int = 0) -> keras.Model:
    """Rescaling, the backbone as one nested layer, and a softmax head."""
    keras.utils.set_random_seed(seed)
    backbone = keras.applications.MobileNetV2((size, size, 3), alpha=alpha, include_top=False, weights=None)
    pixels = keras.Input((size, size, 3), name="pixels")
    features = backbone(keras.layers.Rescaling(1 / 127.5, -1, name="rescaling")(pixels))
    pooled = keras.layers.GlobalAveragePooling2D(name="pool")(features)
    model = keras.Model(pixels, keras.layers.Dense(CLASSES, activation="softmax", name="head")(pooled))
    _calibrate(model, images(CALIBRATION_SAMPLES, size, seed + 1), np.random.default_rng(seed))
    return model


def _calibrate(model: keras.Model, pixels: np.ndarray, generator: np.random.Generator) -> None:
    """Give the batch norms varied scales and biases, and the statistics of `pixels`."""
    norms = _of_kind(model, keras.layers.BatchNormalization)
    usual_momentum = norms[0].momentum
    for norm in norms:
        channels = norm.gamma.shape[0]
        # Most values pass the ReLU6 unclipped. Otherwise an untrained net this deep amplifies rounding a thousandfold.
        scale = generator.uniform(0.5, 1.5, channels)
        has_activation = "project" not in norm.name
        bias = generator.uniform(1.0, 4.0, channels) if has_activation else generator.normal(0, 0.3, channels)
        norm.gamma.assign(scale.astype(np.float32))
        norm.beta.assign(bias.astype(np.float32))
        norm.momentum = 0.0
    with torch.no_grad():
        model(pixels, training=True)
    for norm in norms:
        norm.momentum = usual_momentum


def _leaves(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _leaves(layer)
        elif not isinstance(layer, keras.layers.InputLayer):
            yield layer


def _of_kind(model: keras.Model, kind: type | tuple[type, ...]) -> list[keras.Layer]:
    return [layer for layer in _leaves(model) if isinstance(layer, kind)]


def port(model: keras.Model, mistakes: Collection[str] = (), alpha: float = 1.0) -> MobileNetV2:
    """The PyTorch net with the weights of `model`, and those of `MISTAKES` that are named."""
    assert set(mistakes) <= set(MISTAKES)
    net = MobileNetV2(mistakes, alpha, CLASSES)
    units = [module for module in net.modules() if isinstance(module, ConvBN)]
    convolutions = _of_kind(model, (keras.layers.Conv2D, keras.layers.DepthwiseConv2D))
    norms = _of_kind(model, keras.layers.BatchNormalization)
    for unit, convolution, norm in zip(units, convolutions, norms, strict=True):
        axes = (2, 3, 0, 1) if isinstance(convolution, keras.layers.DepthwiseConv2D) else (3, 2, 0, 1)
        _copy([convolution.get_weights()[0].transpose(axes)], [unit.conv.weight])
        _copy(norm.get_weights(), [unit.bn.weight, unit.bn.bias, unit.bn.running_mean, unit.bn.running_var])
    kernel, bias = model.get_layer("head").get_weights()
    _copy([kernel.T, bias], [net.classifier.weight, net.classifier.bias])
    return net.eval()


def _copy(arrays: list[np.ndarray], tensors: list[Any]) -> None:
    with torch.no_grad():
        for array, tensor in zip(arrays, tensors, strict=True):
            tensor.copy_(torch.from_numpy(array))


def channel_first(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()


def export(net: nn.Module, pixels: np.ndarray, path: Path) -> None:
    """Write `net` as ONNX, with its batch norms kept."""
    torch.onnx.export(
        net,
        (channel_first(pixels),),
        path,
        dynamo=False,
        do_constant_folding=False,
        input_names=["pixels"],
        output_names=["scores"],
        dynamic_axes={"pixels": {0: "batch"}, "scores": {0: "batch"}},
    )


def net_source(alpha: float = 1.0) -> str:
    """The port as a file of the user's: `build` makes every mistake, and `build_right` none."""
    parts = [
        "from collections.abc import Collection",
        "import torch\nfrom torch import nn\nfrom torch.nn import functional as F\n",
        *(inspect.getsource(kind) for kind in (ConvBN, InvertedResidual, MobileNetV2)),
        f"def build():\n    return MobileNetV2({MISTAKES}, {alpha}, {CLASSES})\n",
        f"def build_right():\n    return MobileNetV2((), {alpha}, {CLASSES})\n",
    ]
    return "\n\n".join(parts)


def write(folder: Path, alpha: float = 1.0, size: int = 224) -> None:
    """Write model.keras and x.npy, and the port with every mistake: port.pt, net.py and port.onnx."""
    folder.mkdir(parents=True, exist_ok=True)
    model, pixels = original(alpha, size), images(2, size)
    model.save(folder / "model.keras")
    np.save(folder / "x.npy", pixels)
    net = port(model, MISTAKES, alpha)
    torch.save(net.state_dict(), folder / "port.pt")
    (folder / "net.py").write_text(net_source(alpha))
    export(net, pixels, folder / "port.onnx")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
