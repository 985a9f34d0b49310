"""Small seeded ONNX models, built in code."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

PARAMETERS = ("scale", "bias", "mean", "variance")


def random_parameters(channels=4, seed=0, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {
        "scale": random.uniform(0.7, 1.3, channels).astype(dtype),
        "bias": random.normal(0, 0.3, channels).astype(dtype),
        "mean": random.normal(0, 0.3, channels).astype(dtype),
        "variance": random.uniform(0.5, 1.5, channels).astype(dtype),
    }


class Graph:
    """Each method adds a node and returns the name of its output, which is `<node name>_out`."""

    def __init__(self, shape=("n", 4, 6, 6), opset=17, dtype=np.float32, seed=0):
        self.opset, self.dtype, self.random = opset, dtype, np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs = [], {}, []
        self.add_input("x", shape, dtype)

    def add_input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value, name=None):
        name = name or f"c{len(self.weights)}"
        self.weights[name] = np.asarray(value)
        return name

    def add(self, op, *inputs, name=None, outputs=None, **attributes):
        name = name or f"{op.lower()}{len(self.nodes)}"
        inputs = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.nodes.append(helper.make_node(op, inputs, outputs or [f"{name}_out"], name, **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, channels=4, name=None, size=3):
        name = name or f"conv{len(self.nodes)}"
        weight = self.random.normal(0, (channels * size * size) ** -0.5, (channels, channels, size, size))
        weight = self.constant(weight.astype(self.dtype), f"{name}.weight")
        bias = self.constant(self.random.normal(0, 0.1, channels).astype(self.dtype), f"{name}.bias")
        return self.add("Conv", x, weight, bias, name=name, pads=[size // 2] * 4)

    def norm(self, x, name="bn", channels=4, **changes):
        """A parameter's name replaces it: with an array, a value's name, or {channel: value}."""
        parameters = random_parameters(channels, int(self.random.integers(2**31)), self.dtype)
        inputs = []
        for key in PARAMETERS:
            change = changes.pop(key, {})
            if isinstance(change, dict):
                parameters[key][list(change)] = list(change.values())
                change = parameters[key]
            inputs.append(change if isinstance(change, str) else self.constant(change, f"{name}.{key}"))
        return self.add("BatchNormalization", x, *inputs, name=name, **changes)

    def graph(self, *outputs):
        outputs = outputs or [self.nodes[-1].output[0]]
        weights = [numpy_helper.from_array(value, name) for name, value in self.weights.items()]
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, "test", self.inputs, declared, weights)

    def model(self, *outputs):
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(each, 1) for each in domains)]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10)

    def save(self, path, *outputs, **options):
        path = path / "model.onnx" if path.is_dir() else path
        onnx.save(self.model(*outputs), path, **options)
        return path

    def run(self, x, *outputs):
        """By onnxruntime itself, on the CPU and unoptimised."""
        return run_onnx(self.model(*outputs), {"x": x})

    def calibrate(self, x):
        """Give each batch norm the statistics that it sees on `x`, as training would."""
        for node in self.nodes:
            if node.op_type == "BatchNormalization":
                seen = x if node.input[0] == "x" else self.run(x, node.input[0])[0]
                axes = (0, *range(2, seen.ndim))
                self.weights[node.input[3]], self.weights[node.input[4]] = seen.mean(axes), seen.var(axes)
        return self


def run_onnx(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"]).run(None, feeds)


def images(count=2, seed=0, shape=(4, 6, 6)):
    return np.random.default_rng(seed).standard_normal((count, *shape)).astype(np.float32)


def chain(depth=3, seed=0, channels=4, shape=None, residual=False, **options):
    """conv0, bn0, relu0, conv1, ... and a last convolution, with calibrated statistics."""
    graph, x = Graph(shape or ("n", channels, 6, 6), seed=seed), "x"
    for index in range(depth):
        y = graph.norm(graph.conv(x, channels, f"conv{index}"), f"bn{index}", channels, **options)
        y = graph.add("Relu", y, name=f"relu{index}")
        x = graph.add("Add", x, y, name=f"add{index}") if residual else y
    graph.conv(x, channels, "head")
    count = 2 if shape and shape[0] == 2 else 64
    return graph.calibrate(images(count, seed + 1000, (channels, 6, 6)))


def with_epsilon(graph, epsilon):
    """In every batch norm, with the statistics as they are."""
    for node in (node for node in graph.nodes if node.op_type == "BatchNormalization"):
        node.attribute.append(helper.make_attribute("epsilon", epsilon))
    return graph


def make_constant(graph, index, channel=1, value=300.7):
    """Layer `index` of a chain gets a constant, non-zero channel with variance 1.2e-37."""
    graph.weights[f"conv{index}.weight"][channel] = 0
    graph.weights[f"conv{index}.bias"][channel] = graph.weights[f"bn{index}.mean"][channel] = value
    graph.weights[f"bn{index}.variance"][channel] = 1.2e-37
    graph.weights[f"bn{index}.scale"][channel], graph.weights[f"bn{index}.bias"][channel] = 1.1, 0.3
    return graph
