"""One small net with its batch norms kept, folded or written out, and its weights as a checkpoint."""

import numpy as np
import onnx
from safetensors.numpy import save_file

from tests.graphs import Graph, images

X = images(8, shape=(3, 6, 6))
KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
STEPS = {
    "stem": ("Conv", (8, 3, 3, 3), {"pads": [1] * 4}),
    "depthwise": ("Conv", (8, 1, 3, 3), {"pads": [1] * 4, "group": 8}),
    "alone": (None, (8,), {}),
    "up": ("ConvTranspose", (8, 6, 2, 2), {"group": 2}),
    "dense": ("Gemm", (10, 12 * 49), {"transB": 1}),
    "last": ("MatMul", (10, 12), {}),
}
"""Each has a batch norm after it, named "<step>_bn". "alone" is only that, and channel-last."""
CHANNELS = {"stem": 8, "depthwise": 8, "alone": 8, "up": 12, "dense": 10, "last": 12}
LAYERS = [f"{each}_bn" for each in STEPS]


def right_fold(p, own_bias):
    gain = p["scale"] / np.sqrt(p["variance"] + p["epsilon"])
    return gain, (own_bias - p["mean"]) * gain + p["bias"]


def write_out(graph, x, name, p, form):
    def add(op, *inputs):
        return graph.add(op, *inputs, name=f"{name}/{op}{len(graph.nodes)}")

    scale, bias, mean, variance = (graph.constant(p[key], f"{name}.{key}") for key in KEYS)
    guarded = add("Add", np.float32(p["epsilon"]), variance)
    if form == "divide":
        return add("Add", add("Mul", add("Div", add("Sub", x, mean), add("Sqrt", guarded)), scale), bias)
    if form == "scale first":
        return add("Add", bias, add("Div", add("Mul", scale, add("Add", x, add("Neg", mean))), add("Sqrt", guarded)))
    if form == "power":
        return add(
            "Add", add("Mul", add("Sub", x, mean), add("Mul", add("Pow", guarded, np.float32(-0.5)), scale)), bias
        )
    gain = add("Mul", scale, add("Reciprocal", add("Sqrt", guarded)))
    if form == "shift":
        return add("Add", add("Mul", x, gain), add("Sub", bias, add("Mul", mean, gain)))
    return add("Add", add("Sub", add("Mul", gain, x), add("Mul", gain, mean)), bias)


FORMS = ("divide", "scale first", "power", "shift", "three steps")


class Net:
    """`norms` has the statistics that the layers see, as after training."""

    def __init__(self, seed=0, epsilon=1e-3):
        random = np.random.default_rng(seed)
        self.filters, self.biases, self.norms = {}, {}, {}
        for name, (op, shape, _) in STEPS.items():
            size = CHANNELS[name]
            if op:
                self.filters[name] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
            self.biases[name] = np.float32(random.normal(0, 0.3, size) * (op in ("Conv", "Gemm", "ConvTranspose")))
            scale = random.uniform(0.5, 1.5, size) * np.where(np.arange(size) % 4 == 3, -1, 1)
            vectors = {
                "scale": scale,
                "bias": random.normal(0, 0.3, size),
                "mean": np.zeros(size),
                "variance": np.ones(size),
            }
            self.norms[name] = {key: np.float32(each) for key, each in vectors.items()} | {"epsilon": epsilon}
        x = images(64, seed + 1000, (3, 6, 6))
        for name in STEPS:
            graph = self.kept()
            (seen,) = graph.run(x, next(node.input[0] for node in graph.nodes if node.name == f"{name}_bn"))
            axes = (0, *range(2, seen.ndim))
            self.norms[name] |= {"mean": seen.mean(axes), "variance": seen.var(axes)}

    def _graph(self, block):
        graph, x = Graph(("n", 3, 6, 6)), "x"
        for name in STEPS:
            x = graph.add("Flatten", x, name="flatten") if name == "dense" else x
            x = block(graph, x, name)
            x = x if name == "last" else graph.add("Relu", x, name=f"{name}_relu")
        return graph

    def _product(self, graph, x, name, weight=None, bias=None):
        op, _, attributes = STEPS[name]
        if op is None:
            return x
        weight = graph.constant(np.float32(self.filters[name] if weight is None else weight), f"{name}.weight")
        bias = np.float32(self.biases[name] if bias is None else bias)
        if op != "MatMul":
            return graph.add(op, x, weight, graph.constant(bias, f"{name}.bias"), name=name, **attributes)
        y = graph.add(op, x, weight, name=name)
        return graph.add("Add", y, bias, name=f"{name}_bias") if bias.any() else y

    def kept(self, **options):
        def block(graph, x, name):
            y = self._product(graph, x, name)
            return graph.norm(y, f"{name}_bn", CHANNELS[name], **self.norms[name], **options)

        return self._graph(block)

    def written_out(self, form, **changes):
        """`changes` has other parameters for some steps' layers."""

        def block(graph, x, name):
            y, p = self._product(graph, x, name), self.norms[name] | changes.get(name, {})
            if name == "alone":
                y = write_out(graph, graph.add("Transpose", y, perm=[0, 2, 3, 1]), "alone_bn", p, form)
                return graph.add("Transpose", y, perm=[0, 3, 1, 2])
            shape = (1, -1, *[1] * (len(STEPS[name][1]) - 2))
            return write_out(graph, y, f"{name}_bn", p | {key: p[key].reshape(shape) for key in KEYS}, form)

        return self._graph(block)

    def folded(self, **faults):
        """For some steps, `faults` has other parameters, or a function in place of `right_fold`."""

        def block(graph, x, name):
            fault = faults.get(name, {})
            fold, p = (fault, self.norms[name]) if callable(fault) else (right_fold, self.norms[name] | fault)
            gain, bias = map(np.float32, fold(p, self.biases[name]))
            if name == "alone":
                y = graph.add("Mul", graph.add("Transpose", x, perm=[0, 2, 3, 1]), gain, name="alone/mul")
                return graph.add("Transpose", graph.add("Add", y, bias, name="alone/add"), perm=[0, 3, 1, 2])
            weight = self.filters[name]
            if name == "up":
                factors = np.repeat(gain.reshape(2, 6), 4, axis=0)[..., None, None]
            else:
                factors = gain if name == "last" else gain.reshape(-1, *[1] * (weight.ndim - 1))
            return self._product(graph, x, name, weight * factors, bias)

        return self._graph(block)

    def tensors(self, channel_last=False):
        """As PyTorch's state dict has them; or with the filters as Keras and Flax store them."""
        found = {f"{name}_bn.{key}": p[role] for name, p in self.norms.items() for role, key in KEYS.items()}
        for name, weight in self.filters.items():
            weight = weight.T if name == "last" else weight
            if channel_last:
                weight = np.moveaxis(weight, (0, 1), (-2, -1) if name == "depthwise" else (-1, -2))
            found[f"{name}.weight"] = np.ascontiguousarray(weight)
            found |= {f"{name}.bias": self.biases[name]} if self.biases[name].any() else {}
        return found

    def checkpoint(self, folder, tensors=None):
        save_file(tensors or self.tensors(), folder / "weights.safetensors")
        return folder / "weights.safetensors"

    def original(self, folder):
        return self.kept().save(folder / "original.onnx")

    def dump(self, **options):
        """Of the tensors before and after each batch norm."""
        graph = self.kept(**options)
        norms = [node for node in graph.nodes if node.op_type == "BatchNormalization"]
        names = list(dict.fromkeys(name for norm in norms for name in (norm.input[0], norm.output[0])))
        keys = [f"t{place}" for place in range(len(names) - 1)]
        return {"input": X, **dict(zip([*keys, "output"], graph.run(X, *names), strict=True))}


def halved(graph, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = graph.model()
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(model.graph.output[0].name, 1, None))
    onnx.save(convert_float_to_float16(model, keep_io_types=True), path)
    return path
