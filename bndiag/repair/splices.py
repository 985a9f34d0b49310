"""A graft as ONNX nodes, in the types and layouts of the model that gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.errors import Unsupported
from bndiag.formats.onnx import pieces, rewriting
from bndiag.formats.onnx.building import Builder
from bndiag.formats.onnx.file import OnnxSource
from bndiag.formats.onnx.pieces import Splice
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model
from bndiag.graph.nodes import Operand
from bndiag.numerics.formats import is_float
from bndiag.runtimes.grafted import THE_OUTPUTS, Counterpart, Graft


def splices(
    grafts: Sequence[Graft], donor: Model | None, model: Model, batch: Batch, earlier: Mapping[Graft, Splice]
) -> dict[Graft, Splice]:
    """Without a `donor` to copy them from, the steps are written anew. Raises `Unsupported`."""
    values, found = {**batch.program.inputs, **batch.actual}, dict[Graft, Splice]()
    for graft in grafts:
        if not all(isinstance(values.get(name), Tensor) for name in (graft.value, *(name for name, _ in graft.starts))):
            raise Unsupported("the type of a tensor around the steps is not known")
        made = {**earlier, **found}
        inputs = tuple(
            next((made[splice] for splice in made if splice.gives(start)), start.value) for start in graft.starts
        )
        readers = None if graft.readers is None else graft.readers - {THE_OUTPUTS}
        piece = _Piece(graft, donor, model.source.opset, values).proto
        found[graft] = Splice(piece, inputs, graft.value, readers, graft.is_read_by(THE_OUTPUTS), graft.reshapes)
    return found


def _dtype(tensor: Tensor) -> np.dtype[Any]:
    return to_array(tensor.flatten()[:1]).dtype


class _Piece:
    """Its inputs and its output are as the model has them."""

    def __init__(self, graft: Graft, donor: Model | None, opset: int, values: Mapping[str, Tensor]) -> None:
        self._graft, self._opset, self._floats = graft, opset, donor.stored_format.dtype if donor else None
        self._own = _dtype(values[graft.value])
        inputs = {f"input {place}": _dtype(values[start.value]) for place, start in enumerate(graft.starts)}
        graph = helper.make_graph(
            [], "piece", [pieces.declared(name, (dtype, None)) for name, dtype in inputs.items()], []
        )
        self.proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        self._builder = builder = Builder(OnnxSource(self.proto, Path(), opset))
        starts = {
            start: self._as_theirs(*own, start) for own, (_, start) in zip(inputs.items(), graft.starts, strict=True)
        }
        if graft.steps:
            result = self._copied(donor, starts) if donor else self._written(starts)
        else:
            result = self._step(
                "Identity", next(x for start, (x, _) in starts.items() if start.name == graft.result.name)
            )
        result = self._as_own(result)
        builder.graph.output.append(pieces.declared(result, (self._own, None)))
        builder.with_nodes(builder.take_pending())

    def _their_type(self, own: np.dtype[Any], counterpart: Counterpart) -> np.dtype[Any]:
        if counterpart.dtype:
            return np.dtype(str(counterpart.dtype).removeprefix("torch."))
        return np.dtype(self._floats) if self._floats and is_float(np.empty(0, own)) else own

    def _step(self, op: str, *inputs: str, **options: Any) -> str:
        return self._builder.add(op, inputs, self._builder.value(op.lower()), **options)

    def _reshaped(self, value: str, shape: Sequence[int]) -> str:
        """The first axis stays open."""
        sizes = np.array([-1, *shape[1:]] if shape else [], np.int64)
        return self._step("Reshape", value, self._builder.constant("shape", sizes))

    def _as_theirs(self, value: str, own: np.dtype[Any], start: Counterpart) -> tuple[str, np.dtype[Any]]:
        value = value if start.own_shape is None else self._reshaped(value, start.permuted_shape)
        value = value if start.order_back is None else self._step("Transpose", value, perm=start.order_back)
        theirs = self._their_type(own, start)
        return value if theirs == own else self._step("Cast", value, to=helper.np_dtype_to_tensor_dtype(theirs)), theirs

    def _as_own(self, value: str) -> str:
        result = self._graft.result
        value = value if result.order is None else self._step("Transpose", value, perm=result.order)
        value = value if result.own_shape is None else self._reshaped(value, result.own_shape)
        is_other = self._their_type(self._own, result) != self._own
        return self._step("Cast", value, to=helper.np_dtype_to_tensor_dtype(self._own)) if is_other else value

    def _copied(self, donor: Model, starts: Mapping[Counterpart, tuple[str, np.dtype[Any]]]) -> str:
        result = self._graft.result
        inputs = {start.name: (dtype, [None] * len(start.shape)) for start, (_, dtype) in starts.items()}
        outputs = {result.name: (self._their_type(self._own, result), [None] * len(result.shape))}
        piece = pieces.cut_out(donor.source, inputs, outputs)
        if not rewriting.used_values(piece.graph).isdisjoint({spec.name for spec in donor.inputs} - inputs.keys()):
            raise Unsupported("the reference's steps read an input that the model does not have")
        return pieces.put_in(
            self._builder, pieces.in_opset(piece, self._opset), [name for name, _ in starts.values()], "steps"
        )

    def _written(self, starts: Mapping[Counterpart, tuple[str, np.dtype[Any]]]) -> str:
        names, program = {start.name: name for start, (name, _) in starts.items()}, self._graft.donor

        def stored(operand: Operand) -> Operand:
            if isinstance(operand, str) and operand not in names:
                if not program.is_constant(operand):
                    raise Unsupported("a step of the reference has a second result")
                operand = to_array(program.constant(operand))
            return operand.astype(self._own) if isinstance(operand, np.ndarray) and is_float(operand) else operand

        for step in self._graft.steps:
            if not (chain := program.chain(step)):
                raise Unsupported(f"bndiag cannot write {step.op} in ONNX")
            chain = tuple(replace(node, operands=tuple(map(stored, node.operands)), floats=self._own) for node in chain)
            result = self._builder.value(step.name)
            rewriting.add_chain(self._builder, chain, names.get(step.inputs[0], ""), result, step.name, names)
            names[step.outputs[0]] = result
        return names[self._graft.result.name]
