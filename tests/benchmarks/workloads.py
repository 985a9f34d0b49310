"""The models and inputs that the benchmarks run on. They are made once, and kept in a folder."""

import numpy as np
import onnx
import torch
from onnx import helper
from PIL import Image

from tests.graphs import Graph, run_onnx
from tests.published import ocr_model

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


def resnet50_export(folder):
    """As torch exports it by default, and its state dict."""
    path, weights = folder / "resnet50-default.onnx", folder / "resnet50.pth"
    if not weights.exists():
        import timm

        net = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
        torch.onnx.export(net, (torch.zeros(1, 3, 224, 224),), path, verbose=False)
        torch.save(net.state_dict(), weights)
    return path, weights


def resnet50_dump(folder):
    """An input and its output, from onnxruntime itself."""
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    np.savez(folder / "resnet50.npz", input=x, output=run_onnx(resnet50(folder)[0], {"x": x})[0])
    return folder / "resnet50.npz"


def resnet50_wrong_weight(folder):
    """One convolution has weights that were never loaded, which no known mistake explains."""
    if not (path := folder / "resnet50-weight.onnx").exists():
        model = onnx.load(resnet50(folder)[0])
        weight = next(weight for weight in model.graph.initializer if weight.name == "layer2.1.conv2.weight")
        values = onnx.numpy_helper.to_array(weight)
        weight.raw_data = np.random.default_rng(0).permutation(values.ravel()).tobytes()
        onnx.save(model, path)
    return path, resnet50_dump(folder)


def small_nodes(folder):
    """1,000 nodes with one wrong weight, and a dump of all the right tensors."""
    wrong, dump = folder / "small-nodes.onnx", folder / "small-nodes.npz"
    if not dump.exists():
        graph, x = Graph((2, 8, 8, 8)), "x"
        for index in range(250):
            y = graph.norm(graph.conv(x, 8, f"conv{index}"), f"bn{index}", 8, scale=np.full(8, 0.1, np.float32))
            x = graph.add("Add", x, graph.add("Tanh", y, name=f"tanh{index}"), name=f"add{index}")
        model, inputs = graph.model(), {"x": np.random.default_rng(0).standard_normal((2, 8, 8, 8), np.float32)}
        model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in model.graph.node[:-1])
        output, *inner = run_onnx(model, inputs)
        graph.weights["conv100.weight"] = graph.random.permutation(graph.weights["conv100.weight"].ravel()).reshape(
            8, 8, 3, 3
        )
        graph.save(wrong)
        np.savez(dump, **inputs, **{f"t{index}": array for index, array in enumerate(inner)}, output=output)
    return wrong, dump


def many_outputs(folder, count):
    """Two models that are the same but for the names of their outputs."""
    paths = [folder / f"outputs-{count}-{side}.onnx" for side in "ab"]
    for side, path in zip("ab", paths, strict=True):
        nodes = [helper.make_node("Mul", ["x", f"w{index}"], [f"{side}{index}"]) for index in range(count)]
        rows = np.random.default_rng(0).standard_normal((count, 16), np.float32)
        weights = [onnx.numpy_helper.from_array(row, f"w{index}") for index, row in enumerate(rows)]
        x, *outputs = (
            helper.make_tensor_value_info(name, 1, [2, 16]) for name in ("x", *(node.output[0] for node in nodes))
        )
        graph = helper.make_graph(nodes, "outputs", [x], outputs, weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return tuple(paths)


def with_wrong_epsilon(model, epsilon):
    node = [node for node in model.graph.node if node.op_type == "BatchNormalization"][FAULTY_LAYER]
    kept = [attribute for attribute in node.attribute if attribute.name != "epsilon"]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute("epsilon", epsilon)])
    return model


def photos(folder, count):
    path = folder / f"images-{count}.npy"
    if not path.exists():
        np.save(path, np.random.default_rng(0).standard_normal((count, 3, 224, 224), np.float32))
    return path


def deep_net(folder, depth, scale=0.002):
    """Residual blocks with small branches, whose tensors look alike: the worst case for matching."""
    clean, wrong = folder / f"deep-{depth}-{scale}.onnx", folder / f"deep-{depth}-{scale}-wrong.onnx"
    if not wrong.exists():
        graph, x = Graph((1, 32, 28, 28)), "x"
        for index in range(depth):
            y = graph.add("Relu", graph.conv(x, 32, f"conv{index}"), name=f"relu{index}")
            y = graph.norm(y, f"bn{index}", 32, scale=np.full(32, scale, np.float32), bias=np.zeros(32, np.float32))
            x = graph.add("Add", x, y, name=f"add{index}")
        graph.save(clean)
        onnx.save(with_wrong_epsilon(graph.model(), 0.1), wrong)
    return clean, wrong


def unet(folder):
    """Three levels of 16, 32 and 64 channels, each of two convolutions with their batch norms."""
    if not (path := folder / "unet.onnx").exists():
        graph = Graph((1, 3, "height", "width"))

        def block(x, before, channels):
            for inputs in (before, channels):
                weight = graph.random.normal(0, (4.5 * inputs) ** -0.5, (channels, inputs, 3, 3)).astype(np.float32)
                x = graph.add("Conv", x, weight, pads=[1] * 4)
                x = graph.add("Relu", graph.norm(x, f"bn{len(graph.nodes)}", channels))
            return x

        def level(x, before, channels):
            x = block(x, before, channels)
            if channels == 64:
                return x
            below = level(graph.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), channels, 2 * channels)
            weight = graph.random.normal(0, (2 * channels) ** -0.5, (2 * channels, channels, 2, 2)).astype(np.float32)
            joined = graph.add("Concat", x, graph.add("ConvTranspose", below, weight, strides=[2, 2]), axis=1)
            return block(joined, 2 * channels, channels)

        graph.add("Conv", level("x", 3, 16), np.full((1, 16, 1, 1), 0.1, np.float32))
        graph.save(path)
    return path


def activation_megabytes(folder, side):
    """Of the U-Net, as onnxruntime gives them."""
    model = onnx.load(unet(folder))
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in model.graph.node[:-1])
    small = sum(each.nbytes for each in run_onnx(model, {"x": np.zeros((1, 3, 16, 16), np.float32)}))
    return small * (side / 16) ** 2 / 2**20


def large_photo(folder):
    """The PP-OCR detector, and a photo of a phone's size."""
    Image.new("RGB", (4032, 3024), "white").save(folder / "photo.png")
    return ocr_model(folder, "det"), folder / "photo.png"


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
