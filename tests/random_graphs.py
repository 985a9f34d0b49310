"""Random ONNX graphs, random faults in them, and other ways to write the same function."""

import copy

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from tests.graphs import Graph, run_onnx

ACTIVATIONS = {
    "Relu": {},
    "LeakyRelu": {"alpha": 0.1},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Elu": {"alpha": 1.0},
    "Tanh": {},
    "Sigmoid": {},
    "HardSwish": {},
}
CHOICES = {
    "mode": ["nearest", "linear", "constant", "reflect", "edge", "avg", "max"],
    "coordinate_transformation_mode": ["half_pixel", "asymmetric", "align_corners", "output_half_pixel"],
    "nearest_mode": ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
    "activation": ["Relu", "Tanh", "Sigmoid"],
}


class RandomGraph(Graph):
    """A few blocks and a head. `outputs` names its outputs, and `x` is an input for it."""

    def __init__(self, seed):
        super().__init__(("n", 3, 8, 8), opset=19, seed=seed)
        self.x = self.floats(self.pick([1, 2, 3]), 3, 8, 8)
        values = [self.block_conv("x")]
        values.append(self.block_norm(values[-1]))
        blocks = [getattr(self, name) for name in dir(self) if name.startswith("block_")]
        for _ in range(self.random.integers(1, 7)):
            block = self.pick([*blocks, self.block_conv, self.block_norm, self.block_norm, self.block_activation])
            values.append(block(values[-1]))
            alike = [each for each in values[:-1] if self.shape_of(each) == self.shape_of(values[-1])]
            if alike and self.random.random() < 0.25:
                op = self.pick(["Add", "Sub", "Concat"])
                values.append(self.add(op, values[-1], self.pick(alike), **{"axis": 1} if op == "Concat" else {}))
        self.outputs = [self.head(values[-1])]
        if self.random.random() < 0.25:
            self.outputs.append(self.head(self.block_conv(self.pick(values))))
        self.calibrate(self.floats(16, 3, 8, 8))

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def floats(self, *shape, scale=1.0):
        return (scale * self.random.standard_normal(shape)).astype(np.float32)

    def shape_of(self, value):
        return self.run(self.x, value)[0].shape

    def filters(self, x, size):
        channels = self.shape_of(x)[1]
        return self.floats(self.pick([3, 4, 6]), channels, size, size, scale=(channels * size * size) ** -0.5)

    def block_conv(self, x):
        size = self.pick([1, 3])
        weight, stride = self.filters(x, size), self.pick([1, 1, 2]) if self.shape_of(x)[2] > 4 else 1
        weight *= np.logspace(-1, 0.2, len(weight), dtype=np.float32)[:, None, None, None]
        return self.add(
            "Conv", x, weight, self.floats(len(weight), scale=0.1), pads=[size // 2] * 4, strides=[stride] * 2
        )

    def block_norm(self, x):
        return self.norm(x, f"bn{len(self.nodes)}", self.shape_of(x)[1], epsilon=self.pick([1e-5, 1e-3]))

    def block_activation(self, x):
        op = self.pick(list(ACTIVATIONS))
        return self.add(op, x, **ACTIVATIONS[op])

    def block_clip(self, x):
        return self.add("Clip", x, np.float32(-0.5), np.float32(1.5))

    def block_pool(self, x):
        options = self.pick([("MaxPool", {}), ("AveragePool", {"count_include_pad": self.pick([0, 1])})])
        return self.add(options[0], x, kernel_shape=[3, 3], pads=[1] * 4, **options[1])

    def block_resize(self, x):
        channels, side = self.shape_of(x)[1], self.pick([5, 7, 14, 19])
        sizes = self.add("Concat", self.add("Shape", x, end=1), np.array([channels, side, side]), axis=0)
        options = {key: self.pick(CHOICES[key][:3]) for key in ("coordinate_transformation_mode", "nearest_mode")}
        return self.add("Resize", x, "", "", sizes, mode=self.pick(["nearest", "linear"]), **options)

    def block_pad(self, x):
        return self.add("Pad", x, np.array([0, 0, 0, 0, 0, 0, 1, 1]), mode=self.pick(["constant", "reflect"]))

    def block_affine(self, x):
        channels = self.shape_of(x)[1]
        return self.add(
            "Add", self.add("Mul", x, 1 + self.floats(channels, 1, 1, scale=0.2)), self.floats(channels, 1, 1)
        )

    def block_transpose(self, x):
        return self.add("Transpose", x, perm=[0, 1, 3, 2])

    def block_cast(self, x):
        return self.add("Cast", self.add("Cast", x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)

    def block_fused(self, x):
        return self.add("FusedConv", x, self.filters(x, 3), pads=[1] * 4, activation="Tanh", domain="com.microsoft")

    def block_regions(self, x):
        samples = self.add("Shape", x, end=1)
        indices = self.add("Range", np.array(0), self.add("Squeeze", samples), np.array(1))
        boxes = self.add(
            "Expand", np.float32([[0.3, 0.6, 3.2, 3.4]]), self.add("Concat", samples, np.array([4]), axis=0)
        )
        return self.add("RoiAlign", x, boxes, indices, output_height=5, output_width=5, sampling_ratio=2, mode="avg")

    def head(self, x):
        if self.random.random() < 0.6:
            x = self.add("Flatten", self.add("GlobalAveragePool", x) if self.random.random() < 0.5 else x, axis=1)
            size = self.shape_of(x)[1]
            x = self.add("Gemm", x, self.floats(5, size, scale=2 * size**-0.5), self.floats(5), transB=1, alpha=1.0)
        return self.last_step(x, ["", "", "", "Softmax", "Sigmoid", "LogSoftmax", "ArgMax"])

    def last_step(self, x, ops):
        op = self.pick(ops)
        options = {"axis": 1} if "max" in op.lower() else {"axes": [1]} if op == "ArgMin" else {}
        return self.add(op, x, **options) if op else x

    def model(self, *outputs):
        """Its outputs are typed, as the checker demands."""
        model = super().model(*(outputs or self.outputs))
        if not outputs:
            for value, array in zip(model.graph.output, run_onnx(model, {"x": self.x}), strict=True):
                element = helper.np_dtype_to_tensor_dtype(array.dtype)
                value.CopyFrom(helper.make_tensor_value_info(value.name, element, [None] * array.ndim))
        return model

    def deployed(self):
        """The outputs, by onnxruntime with its defaults."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(self.model().SerializeToString(), options, ["CPUExecutionProvider"])
        return session.run(None, {"x": self.x})

    @property
    def has_cast(self):
        return any(node.op_type == "Cast" for node in self.nodes)

    def redirect(self, old, new, skip=None):
        for node in (node for node in self.nodes if node is not skip):
            node.input[:] = [new if given == old else given for given in node.input]
        self.outputs = [new if output == old else output for output in self.outputs]

    def insert_after(self, node, op, *inputs, **options):
        name = self.add(op, node.output[0], *inputs, name=f"extra{len(self.nodes)}", **options)
        added = self.nodes.pop()
        self.nodes.insert(next(at for at, each in enumerate(self.nodes) if each is node) + 1, added)
        self.redirect(node.output[0], name, skip=added)


def change_weight(graph):
    name = graph.pick([key for key, each in graph.weights.items() if each.dtype == np.float32])
    old, size = graph.weights[name], np.float32(10 ** graph.random.uniform(-3.5, 0))
    single = (np.arange(old.size) == graph.random.integers(old.size)).reshape(old.shape)
    options = [
        old * (1 + size),
        old + size * single,
        old * (1 + size * graph.floats(*old.shape)),
        np.flip(old),
        0 * old,
    ]
    graph.weights[name] = np.array(graph.pick(options), np.float32)


def change_attribute(graph):
    attribute = graph.pick(
        [attribute for node in graph.nodes for attribute in node.attribute if node.op_type != "Cast"]
    )
    if attribute.type == attribute.FLOAT:
        attribute.f *= graph.pick([0.01, 0.5, 1.05, 100])
    elif attribute.type == attribute.INT:
        attribute.i += graph.pick([-1, 1])
    elif attribute.type == attribute.STRING:
        attribute.s = graph.pick(CHOICES[attribute.name]).encode()
    elif attribute.name == "pads":
        attribute.ints[:] = [attribute.ints[0] - 1] * 2 + [attribute.ints[0] + graph.pick([0, 1])] * 2
    else:
        attribute.ints[:] = graph.pick([graph.random.permutation(attribute.ints), np.add(attribute.ints, 1)])


def change_layer(graph):
    node = graph.pick([node for node in graph.nodes if node.op_type == "BatchNormalization"])
    kind = graph.pick(["epsilon", "swap", "std", "scale"])
    if kind == "epsilon":
        node.attribute[0].f = graph.pick([0.0, 1e-4, 1e-2])
    elif kind == "swap":
        node.input[1], node.input[2] = node.input[2], node.input[1]
    else:
        name = node.input[4 if kind == "std" else 1]
        graph.weights[name] = np.sqrt(graph.weights[name]) if kind == "std" else np.ones_like(graph.weights[name])


def change_operator(graph):
    swaps = {
        "Add": "Sub",
        "Sub": "Add",
        "Mul": "Div",
        "ArgMax": "ArgMin",
        "Softmax": "LogSoftmax",
        "LogSoftmax": "Softmax",
    }
    node = graph.pick([node for node in graph.nodes if node.op_type in (*swaps, *ACTIVATIONS)])
    if node.op_type in ACTIVATIONS:
        del node.attribute[:]
    node.op_type = swaps.get(node.op_type) or graph.pick(list(ACTIVATIONS))


def remove_node(graph):
    node = graph.pick(graph.nodes[1:])
    graph.nodes = [step for step in graph.nodes if step is not node]
    graph.redirect(node.output[0], node.input[0])


def add_node(graph):
    graph.insert_after(graph.pick(graph.nodes), *graph.pick([("Relu",), ("Neg",), ("Mul", np.float32(1.003))]))


def change_last_step(graph):
    old, kind = graph.outputs[0], graph.pick(["add", "add", "slice", "flatten", "remove"])
    if kind == "remove":
        new = next(node for node in graph.nodes if node.output[0] == old).input[0]
    elif kind == "slice":
        new = graph.add("Slice", old, np.array([0]), np.array([2]), np.array([1]))
    elif kind == "flatten":
        new = graph.add("Reshape", old, np.array([-1, 1]))
    else:
        new = graph.last_step(old, ["Sigmoid", "Softmax", "ArgMax", "Tanh", "Abs"])
    graph.outputs[0] = new


def change_outputs(graph):
    graph.outputs = graph.pick([graph.outputs[::-1], graph.outputs[:1], [*graph.outputs, graph.nodes[0].output[0]]])


FAULTS = [
    *[change_weight, change_attribute, change_layer] * 2,
    *[change_operator, remove_node, add_node, change_last_step, change_outputs],
]


def with_faults(graph, count, faults=FAULTS):
    """A copy that onnxruntime still runs, and the names of what was done to it."""
    done = []
    while len(done) < count:
        trial, fault = copy.deepcopy(graph), graph.pick(faults)
        graph.random.random()
        try:
            fault(trial)
            trial.deployed()
        except Exception:  # there was no such node, or the graph is no longer valid
            continue
        graph = trial
        done.append(fault.__name__)
    return graph, done


def rewritten(graph, path):
    """Saves the same function: with other names and numbers, or as onnxruntime's optimiser leaves it."""
    graph, kind = copy.deepcopy(graph), graph.pick(["same", "optimised", "renamed", "identities", "rescaled"])
    if kind == "identities":
        for node in list(graph.nodes)[::2]:
            graph.insert_after(node, "Identity")
    if kind == "rescaled":
        for node in (node for node in graph.nodes if node.op_type == "BatchNormalization"):
            epsilon = np.float32(node.attribute[0].f)
            graph.weights[node.input[4]] = 16 * (graph.weights[node.input[4]] + epsilon) - epsilon
            graph.weights[node.input[1]] = 4 * graph.weights[node.input[1]]
    if kind == "renamed":
        for number, node in enumerate(graph.nodes):
            old, node.name, node.output[0] = node.output[0], f"n{number}", f"v{number}"
            graph.redirect(old, node.output[0])
    onnx.save(graph.model(), path)
    if kind == "optimised":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.log_severity_level, options.optimized_model_filepath = 4, str(path)
        onnxruntime.InferenceSession(graph.model().SerializeToString(), options, ["CPUExecutionProvider"])
    return path, kind
