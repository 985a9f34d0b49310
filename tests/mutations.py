"""Changing, removing or inserting any one step of an ONNX graph. None of them knows bndiag's catalogue."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OTHER_OPERATORS = {
    "Add": ("Sub", "Mul", "Max"),
    "Sub": ("Add",),
    "Mul": ("Add", "Min"),
    "Div": ("Mul",),
    "Relu": ("Abs", "Softplus", "Softsign"),
    "Gelu": ("Relu", "Softplus"),
    "Sigmoid": ("Tanh", "Softsign"),
    "Tanh": ("Sin", "Erf"),
    "Erf": ("Tanh",),
    "HardSwish": ("Relu", "Softplus"),
    "Neg": ("Abs",),
    "Softmax": ("LogSoftmax", "Sigmoid"),
    "ReduceMean": ("ReduceMax", "ReduceSum"),
}
_INSERTED = ("Tanh", "Abs", "Neg", "Softsign", "Softmax", "Mul", "Add", "residual")


class Mutant:
    """Each mutation returns the names of the nodes at which it may be reported, or None if it does not apply."""

    def __init__(self, model, random):
        self.model, self.random = onnx.shape_inference.infer_shapes(model), random
        self.graph = graph = self.model.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output, *graph.input)}
        self.shapes = {
            name: tuple(size.dim_value for size in kind.shape.dim)
            for name, kind in types.items()
            if kind.elem_type == onnx.TensorProto.FLOAT and name not in self.stored
        }
        variables = {value.name for value in graph.input}
        for node in graph.node:
            variables.update(node.output if variables.intersection(node.input) else ())
        self.shapes = {name: shape for name, shape in self.shapes.items() if name in variables}

    def _pick(self, options):
        return options[self.random.integers(len(options))] if options else None

    def _readers(self, value):
        return [node for node in self.graph.node if value in node.input]

    def any_node(self):
        return self._pick([node for node in self.graph.node if node.output[0] in self.shapes])

    def _store(self, array):
        name = f"planted_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(array, np.float32), name))
        return name

    def remove(self, node):
        result = node.output[0]
        source = self._pick([name for name in node.input if self.shapes.get(name) == self.shapes[result]])
        if source is None or len(node.output) > 1 or not (readers := self._readers(result)):
            return None
        if result in {value.name for value in self.graph.output}:
            return None
        for reader in readers:
            reader.input[:] = [source if name == result else name for name in reader.input]
        before = {other.name for other in self.graph.node if set(other.output) & set(node.input)}
        self.graph.node.remove(node)
        return {*before, *(reader.name for reader in readers)}

    def insert(self, node):
        value, op, name = node.output[0], self._pick(_INSERTED), f"inserted_{self.random.integers(10**6)}"
        place, inputs = list(self.graph.node).index(node), [value]
        if op == "residual":
            earlier = [other.output[0] for other in self.graph.node[max(0, place - 30) : place]]
            op, inputs = "Add", [value, self._pick([x for x in earlier if self.shapes.get(x) == self.shapes[value]])]
        elif op in ("Mul", "Add"):
            inputs.append(self._store(0.6))
        if None in inputs or not (readers := self._readers(value)):
            return None
        readers = readers if self.random.random() < 0.7 else [self._pick(readers)]
        for reader in readers:
            reader.input[:] = [name if given == value else given for given in reader.input]
        self.graph.node.insert(place + 1, helper.make_node(op, inputs, [name], name))
        return {name, node.name, *(reader.name for reader in readers)}

    def change_operator(self, node):
        if (op := self._pick(_OTHER_OPERATORS.get(node.op_type, ()))) is None:
            return None
        node.op_type = op
        del node.attribute[: 0 if op.startswith(("Reduce", "LogSoftmax")) else None]
        return {node.name}

    def change_attribute(self, node):
        known = [
            attribute for attribute in node.attribute if attribute.name in ("epsilon", "axis", "pads", "alpha", "perm")
        ]
        if (attribute := self._pick(known)) is None:
            return None
        if attribute.name == "pads":
            half = len(attribute.ints) // 2
            attribute.ints[:] = [*(2 * pad for pad in attribute.ints[:half]), *[0] * half]
        elif attribute.name == "perm":
            attribute.ints[:] = self.random.permutation(attribute.ints).tolist()
        elif attribute.name == "axis":
            attribute.i -= 1
        else:
            attribute.f = 0.3
        return {node.name}

    def change_constant(self, node):
        floats = (at for at, name in enumerate(node.input) if name in self.stored and self.stored[name].data_type == 1)
        if (place := self._pick(list(floats))) is None:
            return None
        old = numpy_helper.to_array(self.stored[node.input[place]])
        noise = self.random.standard_normal(old.shape) * (old.std() or 0.3)
        node.input[place] = self._store(self._pick([1.4 * old, noise, old + 0.2 * noise]))
        return {node.name}


KINDS = ("remove", "insert", "change_operator", "change_attribute", "change_constant")


def mutated(model, seed, number, is_visible):
    """The model with so many mutations, each of which `is_visible` against the model before it; and what they are."""
    random, planted = np.random.default_rng(seed), []
    while len(planted) < number:
        kind = KINDS[random.integers(len(KINDS))]
        for _ in range(20):
            mutant = Mutant(model, random)
            op = (node := mutant.any_node()).op_type
            name = node.name
            places = getattr(mutant, kind)(node)
            is_apart = places and all(places.isdisjoint(others) for _, others in planted)  # One could undo another.
            if is_apart and is_visible(mutant.model, model):
                model = mutant.model
                planted.append((f"{kind} {op} {name}", places))
                break
    return model, planted
