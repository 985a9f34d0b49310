"""A small net with batch norms, its folded form, and faults to plant in what onnxruntime's quantiser makes of it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType

from tests.graphs import Graph, images, run_onnx
from tests.quantizers import folded, quantized

SHAPE = (8, 8, 8)
X, UNSEEN, CALIBRATION = (images(count, seed, SHAPE) for seed, count in enumerate((16, 64, 64)))
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
"""Its kernels give the same on every CPU."""
KINDS = {
    "default": {},
    "per channel": {"per_channel": True, "reduce_range": True},
    "uint8": UNSIGNED,
    "symmetric": {"reduce_range": True, "extra_options": {"ActivationSymmetric": True}},
    "int16": {"activation_type": QuantType.QInt16, "weight_type": QuantType.QInt16},
    "pairs": {**UNSIGNED, "extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
    "operators": {**UNSIGNED, "quant_format": QuantFormat.QOperator},
    "operators per channel": {**UNSIGNED, "quant_format": QuantFormat.QOperator, "per_channel": True},
    "dynamic": {"x": None, "weight_type": QuantType.QUInt8},
}


def graph(opset=17, seed=0, last=None):
    net, x = Graph(("n", *SHAPE), opset=opset, seed=seed), "x"

    def unit(x, index):
        return net.norm(net.conv(x, 8, f"conv{index}"), f"bn{index}", 8)

    x = net.add("Relu", unit(x, 0), name="relu0")
    bounds = (np.float32(0), np.float32(1.5))
    y = net.add("Clip", unit(x, 1), *bounds, name="clip1") if opset > 10 else net.add("Relu", unit(x, 1), name="clip1")
    x = net.add("MaxPool", net.add("Add", x, y, name="add"), name="pool", kernel_shape=[2, 2], strides=[2, 2])
    x = net.add("Relu", unit(net.add("Relu", unit(x, 2), name="relu2"), 3), name="relu3")
    weight = net.constant(net.random.normal(0, 0.1, (10, 128)).astype(np.float32), "head.weight")
    bias = net.constant(net.random.normal(0, 0.1, 10).astype(np.float32), "head.bias")
    x = net.add("Gemm", net.add("Flatten", x, name="flatten"), weight, bias, name="head", transB=1)
    if last:
        net.add(last, x, name="last")
    return net.calibrate(CALIBRATION)


def with_huge_gain(net, index=2, channel=3):
    """A channel sees a tiny multiple of what it saw, and its batch norm makes up for that."""
    net.weights[f"conv{index}.weight"][channel] *= 1e-2
    net.weights[f"conv{index}.bias"][channel] *= 1e-2
    net.calibrate(CALIBRATION)
    net.weights[f"bn{index}.scale"][channel] *= 150
    net.weights[f"bn{index}.bias"][channel] *= 150
    net.weights[f"conv{index + 1}.weight"][:, channel] /= 150
    return net.calibrate(CALIBRATION)


def with_dead_input(net):
    """Channel 3 of conv2 reads only a channel that is always 0, so its variance is 0 and its gain 316."""
    net.weights["bn0.scale"][5], net.weights["bn0.bias"][5] = 0, -1
    net.weights["bn1.scale"][5], net.weights["bn1.bias"][5] = 0, -1
    weight = net.weights["conv2.weight"]
    weight[3], weight[3, 5], net.weights["conv2.bias"][3] = 0, 0.3, 0
    return net.calibrate(CALIBRATION)


@dataclass
class Files:
    kept: Path
    folded: Path

    @classmethod
    def of(cls, net, folder, name="net"):
        model = onnx.shape_inference.infer_shapes(net.model())
        onnx.save(model, kept := folder / f"{name}.kept.onnx")
        return cls(kept, folded(model, folder / f"{name}.onnx"))

    def quantized(self, kind="uint8", **options):
        return quantized(self.folded, **{"x": CALIBRATION, **KINDS[kind], **options})


def with_scale(path, tensor, factor):
    """The scale of an activation, as its quantiser and its dequantiser both read it."""
    model = onnx.load(path)
    (scale,) = (weight for weight in model.graph.initializer if weight.name == f"{tensor}_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(factor), scale.name))
    onnx.save(model, path)
    return path


def drift(path, reference, x=UNSEEN):
    """By onnxruntime alone, with its optimisations."""
    (found,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    (expected,) = run_onnx(reference, {"x": x})
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def quantized_sources(path):
    return {node.input[0] for node in onnx.load(path).graph.node if node.op_type == "DequantizeLinear"}
