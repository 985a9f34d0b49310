"""The models and inputs that the benchmarks run on. They are made once, and kept in a folder."""

import numpy as np
import onnx
import torch
from onnx import helper

from tests.graphs import Graph

FAULTY_LAYER = 25


def resnet50(folder):
    """timm's pretrained ResNet-50 with its batch norms kept, and a copy with one wrong epsilon."""
    clean, wrong = folder / "resnet50.onnx", folder / "resnet50-wrong.onnx"
    if not clean.exists():
        import timm

        net = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
        torch.onnx.export(
            net, (torch.zeros(1, 3, 224, 224),), clean, dynamo=False, do_constant_folding=False, input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
        )  # fmt: skip
    if not wrong.exists():
        onnx.save(with_wrong_epsilon(onnx.load(clean), 1e-3), wrong)
    return clean, wrong


def with_wrong_epsilon(model, epsilon):
    node = [each for each in model.graph.node if each.op_type == "BatchNormalization"][FAULTY_LAYER]
    kept = [each for each in node.attribute if each.name != "epsilon"]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute("epsilon", epsilon)])
    return model


def photos(folder, count):
    path = folder / f"images-{count}.npy"
    if not path.exists():
        np.save(path, np.random.default_rng(0).standard_normal((count, 3, 224, 224), np.float32))
    return path


def deep_net(folder, depth):
    """Residual blocks whose tensors all have one shape, which is the worst case for matching."""
    clean, wrong = folder / f"deep-{depth}.onnx", folder / f"deep-{depth}-wrong.onnx"
    if not wrong.exists():
        graph, x = Graph((1, 32, 28, 28)), "x"
        for index in range(depth):
            y = graph.add("Relu", graph.conv(x, 32, f"conv{index}"), name=f"relu{index}")
            y = graph.norm(y, f"bn{index}", 32, scale=np.full(32, 0.05, np.float32))
            x = graph.add("Add", x, y, name=f"add{index}")
        graph.save(clean)
        onnx.save(with_wrong_epsilon(graph.model(), 0.1), wrong)
    return clean, wrong


def two_gigabytes(folder):
    """Four matrix products of 540 MB, each before a batch norm. The weights are zeros, in a sparse file."""
    size, graph, x = 11_600, Graph((1, 11_600)), "x"
    for index in range(4):
        x = graph.norm(graph.add("Gemm", x, f"weight{index}", transB=1), f"bn{index}", size)
    model = graph.model()
    for index in range(4):
        tensor = model.graph.initializer.add(name=f"weight{index}", dims=[size, size], data_type=1, data_location=1)
        for key, value in (("location", "large.data"), ("offset", index * 4 * size**2), ("length", 4 * size**2)):
            tensor.external_data.add(key=key, value=str(value))
    onnx.save(model, folder / "large.onnx")
    with (folder / "large.data").open("wb") as file:
        file.truncate(16 * size**2)
    return folder / "large.onnx"
