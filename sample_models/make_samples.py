"""Makes the sample models: `make samples`.

The net is trained for a moment on generated stripes, whose angle is the class, so that its
weights and statistics are those of a working model.
"""

import copy
import math
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from sample_models.densenet import build

FOLDER = Path(__file__).parent
FAULTY_UNIT, CONSTANT_CHANNEL = "block1.unit2", 3
GROWN_UNIT, GROWN_FILTERS = "block1.unit1", 4
WRONG_EPSILON_LAYER = "block2.unit3.norm2"


def stripes(count: int) -> tuple[Tensor, Tensor]:
    """Noisy, tinted 16x16 stripes at one of ten angles, and which."""
    labels = torch.randint(10, (count,))
    angles = (labels * math.pi / 10).reshape(-1, 1, 1, 1)
    position = torch.arange(16.0) * angles.cos() + torch.arange(16.0)[:, None] * angles.sin()
    waves = (position + 2 * math.pi * torch.rand(count, 1, 1, 1)).sin()
    return waves * (0.5 + torch.rand(count, 3, 1, 1)) + 0.5 * torch.randn(count, 3, 16, 16), labels


def trained(epsilon: float = 1e-5) -> nn.Module:
    torch.manual_seed(0)
    net = build(epsilon)
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(150):
        images, labels = stripes(32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net.eval()


@torch.no_grad()
def with_constant_channel(healthy: nn.Module) -> nn.Module:
    """One filter has decayed to zero and left its bias, so the next batch norm sees a constant."""
    net = copy.deepcopy(healthy)
    state = net.get_submodule(FAULTY_UNIT).state_dict()
    state["conv1.weight"][CONSTANT_CHANNEL] = 0
    state["conv1.bias"][CONSTANT_CHANNEL] = state["norm2.running_mean"][CONSTANT_CHANNEL] = 240.7
    state["norm2.running_var"][CONSTANT_CHANNEL] = 1.2e-37
    state["norm2.bias"][CONSTANT_CHANNEL] = 0.3
    return net


def with_large_variances(path: Path) -> onnx.ModelProto:
    """A few filters have grown 2000 times, and their statistics with them, which leaves the function as it is."""
    model = onnx.load(path)
    factors = {"conv1.weight": 2000, "conv1.bias": 2000, "norm2.running_mean": 2000, "norm2.running_var": 2000**2}
    for tensor in model.graph.initializer:
        if factor := factors.get(tensor.name.removeprefix(f"{GROWN_UNIT}.")):
            values = onnx.numpy_helper.to_array(tensor).copy()
            values[:GROWN_FILTERS] *= factor
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model


def export(net: nn.Module, path: Path) -> None:
    """With the batch norms kept, and each node named after its module."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net,
            (torch.zeros(1, 3, 16, 16),),
            path,
            dynamo=False,
            do_constant_folding=False,
            opset_version=17,
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
        )
    model = onnx.load(path)
    for node in model.graph.node:
        weights = [name for name in node.input if name.endswith(".weight")]
        node.name = weights[0].removesuffix(".weight") if weights else node.name[1:].replace("/", ".").lower()
    onnx.save(model, path)


def main() -> None:
    healthy = trained()
    export(healthy, FOLDER / "healthy.onnx")
    export(with_constant_channel(healthy), FOLDER / "constant_channel.onnx")
    onnx.save(with_large_variances(FOLDER / "healthy.onnx"), FOLDER / "large_variance.onnx")
    torch.save(healthy.state_dict(), FOLDER / "healthy.pth")
    np.save(FOLDER / "inputs.npy", stripes(16)[0].numpy())

    # run_in_tensorflow.py loads these weights into Keras, whose default epsilon is 1e-3.
    original = trained(epsilon=1e-3)
    (FOLDER.parent / "build").mkdir(exist_ok=True)
    np.savez(FOLDER.parent / "build" / "keras_weights.npz", **original.state_dict())
    layer = original.get_submodule(WRONG_EPSILON_LAYER)
    assert isinstance(layer, nn.BatchNorm2d)
    layer.eps = 1e-5
    (FOLDER / "keras_port").mkdir(exist_ok=True)
    export(original, FOLDER / "keras_port" / "port.onnx")


if __name__ == "__main__":
    main()
