"""Runtimes with planted faults, which change the graph and then run it on onnxruntime, unoptimised."""

from typing import ClassVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

import bndiag
from bndiag.options.runtimes import RUNTIMES
from tests.graphs import run_onnx


def use(monkeypatch, backend):
    """The options that run a model on it."""
    monkeypatch.setitem(RUNTIMES, "vendor", f"{__name__}:chosen")
    monkeypatch.setitem(globals(), "chosen", backend)
    monkeypatch.setattr(Sound, "optimized_runs", [])
    return {"backend": "vendor", "device": "cpu"}


def follow(model, node, *steps):
    """Puts the node's result through these (operator, attributes, constants)."""
    result, place = node.output[0], list(model.graph.node).index(node)
    node.output[0] = last = f"{result}:0"
    for number, (op, attributes, constants) in enumerate(steps, 1):
        names = [f"{result}:constant{number}"] * len(constants)
        model.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
        output = result if number == len(steps) else f"{result}:{number}"
        model.graph.node.insert(place + number, helper.make_node(op, [last, *names], [output], **attributes))
        last = output


def scale(model, node, factor):
    follow(model, node, ("Mul", {}, [np.array(factor, np.float32)]))


class Sound(bndiag.Backend):
    package = "onnx"
    optimized_runs: ClassVar = []

    def change(self, model, precision, optimize):
        pass

    def load(self, model, precision, optimize):
        if optimize:
            self.optimized_runs.append(len(model.graph.output))
        self.change(model, precision, optimize)
        return lambda inputs: run_onnx(model, inputs)


def fusing(*groups, factor=1.05):
    """Each group is some nodes' names. Unless a tensor between them is an output, the last one's result is off."""

    class Fusing(Sound):
        def change(self, model, precision, optimize):
            nodes, outputs = (
                {node.name: node for node in model.graph.node},
                {output.name for output in model.graph.output},
            )
            for *first, last in groups if optimize else ():
                if last in nodes and outputs.isdisjoint(nodes[each].output[0] for each in first):
                    scale(model, nodes[last], factor)

    return Fusing


class Narrowing(Sound):
    """It computes in bf16 unless it is told fp32."""

    def precision(self, asked):
        return "fp32" if asked == "fp32" else "bf16"

    def change(self, model, precision, optimize):
        casts = [("Cast", {"to": each}, []) for each in (onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT)]
        for node in list(model.graph.node) if precision == "bf16" else ():
            follow(model, node, *casts)


class WrongInRows(Sound):
    """Its batch norm is off by 1% on a matrix, which is how the channel-last layout reaches it."""

    def change(self, model, precision, optimize):
        if len(model.graph.input[0].type.tensor_type.shape.dim) == 2:
            scale(model, model.graph.node[0], 1.01)


class Failing(Sound):
    def load(self, model, precision, optimize):
        raise OSError("the driver is too old")
