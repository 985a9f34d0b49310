"""ONNX models as programs. The exact run is always torch's; the actual run is an `Engine`'s."""

import math
from collections.abc import Collection, Mapping, Sequence

import onnx
import torch
from torch import Tensor

from bndiag.errors import CannotRun, Unsupported
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.graphs import inferred_shapes, is_op, reads
from bndiag.formats.onnx.norms import NORM_OPERATORS
from bndiag.formats.onnx.provenance import provenance
from bndiag.formats.onnx.random_nodes import RANDOM_OPERATORS
from bndiag.formats.onnx.rewriting import described
from bndiag.graph.model import Model
from bndiag.graph.nodes import Node
from bndiag.graph.steps import Provenance, Role, Site, Step
from bndiag.numerics.formats import Array
from bndiag.runtimes.devices import CPU, torch_dtype
from bndiag.runtimes.onnx.interpreter import CONVOLUTIONS, MATRIX_PRODUCTS, Constants, Interpreter
from bndiag.runtimes.onnx.operators import full_name
from bndiag.runtimes.onnxruntime.node import NodeRuntime
from bndiag.runtimes.program import Program, Runner, Target, Value, arrays_of
from bndiag.runtimes.runtime import runtime_for
from bndiag.support.memory import release_memory

_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast", "Dropout")
_ROLES: dict[str, Role] = {
    "BatchNormalization": "batch norm",
    "Sigmoid": "sigmoid",
    "Concat": "join",
    "Softmax": "softmax",
    **dict.fromkeys(CONVOLUTIONS, "convolution"),
    **dict.fromkeys(MATRIX_PRODUCTS, "matrix product"),
    **dict.fromkeys(_VIEWS, "view"),
    **dict.fromkeys(("Round", "Floor", "Ceil", "Sign"), "rounding"),
    **dict.fromkeys(("TopK", "ArgMax", "ArgMin", "NonMaxSuppression"), "ranking"),
}


def graph_steps(graph: onnx.GraphProto, input_names: Collection[str]) -> list[Step]:
    """The nodes that depend on the inputs. Those that depend on their shapes alone are `given`."""
    data, shaped, steps = set(input_names), set[str](), []
    for node in graph.node:
        inputs, outputs = tuple(reads(node)), tuple(filter(None, node.output))
        random = node.op_type.startswith("Random")
        if data.isdisjoint(inputs) and shaped.isdisjoint(inputs) and not random:
            continue
        given = is_op(node, "Shape", "Size") or data.isdisjoint(inputs) or random
        (shaped if given else data).update(outputs)
        op = full_name(node.op_type, node.domain)
        role = "norm" if node.op_type in NORM_OPERATORS else _ROLES.get(op, "other")
        steps.append(Step(node.name, node.op_type, inputs, outputs, role, given))
    return steps


def _site(step: Step) -> Site:
    x, scale, bias, *statistics = (*step.inputs, "", "", "")[:5]
    training = len(step.outputs) > 1
    return Site(step.name, (step.name,), x, step.outputs[0], (scale, bias, *(("", "") if training else statistics)))


class OnnxRunner(Runner):
    def __init__(self, model: Model, target: Target) -> None:
        source: OnnxSource = model.source
        graph = source.proto.graph
        self.layers = model.layers
        self.outputs = {value.name: value.name for value in graph.output}
        self.steps = graph_steps(graph, [spec.name for spec in model.inputs])
        self.nodes = {node.name: node for node in graph.node}
        self.sites = [_site(step) for step in self.steps if step.role == "batch norm" and not step.given]
        order = {step.name: place for place, step in enumerate(self.steps) if not step.given}
        self.sites += [layer.site for layer in model.layers if layer.site and layer.site.steps[0] in order]
        self.sites.sort(key=lambda site: order[site.steps[0]])
        self.runtime = NodeRuntime(source, target.device if target.backend == "onnxruntime" else CPU)
        self.in_runtime: set[str] = set()
        self.interpreter = Interpreter(source, target.exact_device, torch.float64, exact=True, runtime=self.runtime)
        self.constants = Constants(self.interpreter)
        self._inputs: dict[str, Tensor] = {}
        self._results: dict[tuple[frozenset[str], bool], dict[str, Value]] = {}
        self._is_resting = False
        self.engine = runtime_for(target).engine(source, self.steps)
        self.target = self.engine.target

    @property
    def placement(self) -> Mapping[str, tuple[str, ...]]:
        return self.engine.placement

    def activation_bytes(self, batch: Mapping[str, Array]) -> int:
        source = self.interpreter.source
        shapes = inferred_shapes(source.proto.graph, source.opset, {name: array.shape for name, array in batch.items()})
        floats = (step for step in self.steps if step.op != "QuantizeLinear")
        known = (shapes.get(name, [None]) for step in floats for name in step.outputs)
        elements = (math.prod(size if isinstance(size, int) else 0 for size in shape) for shape in known)
        return torch_dtype(self.target.precision).itemsize * sum(elements)

    def rest(self) -> None:
        self._is_resting = True
        self.engine.rest()
        release_memory()

    def run(self, inputs: Mapping[str, Tensor], keep: Collection[str], optimize: bool) -> dict[str, Value]:
        """The latest batch's results are kept, since the scan after a comparison asks for them again."""
        if inputs.keys() != self._inputs.keys() or not all(torch.equal(inputs[k], self._inputs[k]) for k in inputs):
            self._is_resting = False
            self._inputs, self._results = {name: tensor.clone() for name, tensor in inputs.items()}, {}
        if (key := (frozenset(keep), optimize)) not in self._results:
            self._results[key] = self.engine.run(inputs, keep, {}, optimize)
            if self._is_resting:
                self.rest()
        return dict(self._results[key])

    def outputs_for(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        inputs, keep = self.bind(batch).inputs, list(self.outputs.values())
        found = self.engine.run(inputs, keep, {}, optimize=True) or self.engine.run(inputs, keep, {}, optimize=False)
        return arrays_of(self.outputs, [found])

    def bind(self, batch: Mapping[str, Array]) -> Program:
        try:
            return OnnxProgram(self, {name: self.interpreter.tensor(array) for name, array in batch.items()})
        except Unsupported as error:
            raise CannotRun(f"an input cannot be made: {error}") from error


class OnnxProgram(Program):
    has_optimizer = True

    def __init__(self, runner: OnnxRunner, inputs: Mapping[str, Tensor]) -> None:
        self._runner = runner
        self.steps, self.sites, self.layers, self.inputs = runner.steps, runner.sites, runner.layers, inputs
        self.outputs, self.in_runtime = runner.outputs, runner.in_runtime
        self.input_names = {name: name for name in inputs}
        self.draws_noise = any(step.op in RANDOM_OPERATORS for step in self.steps)

    def run(self, keep: Collection[str] | None = None, replace: Mapping[str, Tensor] | None = None) -> dict[str, Value]:
        if keep is None:
            keep = [name for step in self.steps for name in step.outputs]
            if not replace:
                return self._runner.run(self.inputs, keep, optimize=False)
        inner = dict(replace or {})
        inputs = {name: inner.pop(name, x) for name, x in self.inputs.items()}
        return self._runner.engine.run(inputs, keep, inner, optimize=False)

    def deployed(self, keep: Collection[str]) -> dict[str, Value]:
        """Asking for an inner tensor changes what is fused, so the outputs come from a run of their own."""
        outputs = self._runner.run(self.inputs, self.outputs.values(), optimize=True)
        if not outputs or self.outputs.keys() >= set(keep):
            return outputs
        return self._runner.run(self.inputs, keep, optimize=True) | outputs

    def optimized(self, keep: Collection[str], target: Target | None = None) -> dict[str, Value]:
        runner = self._runner
        engine = runtime_for(target).engine(runner.interpreter.source, ()) if target else runner.engine
        try:
            return engine.run(self.inputs, keep, {}, optimize=True)
        finally:
            engine.rest()

    def constant(self, name: str) -> Value:
        return self._runner.constants[name]

    def node(self, step: Step) -> Node | None:
        return described(self._runner.nodes[step.name], self._runner.interpreter.source.opset)

    def provenance(self, step: Step) -> Provenance:
        return provenance(self._runner.nodes[step.name], self._runner.interpreter.source.opset)

    def stored_as(self, constant: str) -> str | None:
        return self._runner.constants.stored_as(constant)

    def exact(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        runner, runs_before = self._runner, self._runner.runtime.runs
        results = runner.interpreter.node(runner.nodes[step.name], inputs)
        if runner.runtime.runs > runs_before:
            runner.in_runtime.add(step.name)
        return results
