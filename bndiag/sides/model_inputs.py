"""Giving a reference model the very inputs that the model got."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from bndiag.cases.batches import Batch
from bndiag.cases.feed import InputArrays
from bndiag.errors import BndiagError
from bndiag.formats.pytorch.signature import VARIADIC, forward_signature
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import InputSpec, Model
from bndiag.runtimes.program import Program, cast_floats
from bndiag.support.wording import some


@dataclass(frozen=True)
class Binding:
    """The `reference` as it takes these `inputs`. Those that are `unnamed` go into its *args or **kwargs."""

    reference: Model
    inputs: object
    unnamed: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()

    def check_read(self, program: Program) -> None:
        """A `forward` can swallow a keyword that it does not know. `program` is the reference's."""
        read = {name for step in program.steps for name in step.inputs}
        for value, name in program.input_names.items():
            if name in self.unnamed and value not in read:
                raise _not_taken(self.reference, [name])


def bind_inputs(batch: Batch, reference: Model, imposed: Mapping[str, str]) -> Binding:
    """By the user's choice, by name, and else by position. Raises `BndiagError` if one side would lack an input."""
    call, is_module = batch.program.call, reference.inputs and reference.inputs[0].guessed
    if is_module and call and not call.is_flat:
        if not call.fits(reference):
            raise BndiagError(f"{reference.path} does not take the model's arguments; wrap it in a module that does")
        floats = getattr(torch, reference.stored_format.dtype)
        return Binding(reference, call.map(lambda tensor: cast_floats(tensor, floats)))
    known = {spec.name for spec in (*reference.inputs, *reference.optional_inputs)}
    renamed = {own: theirs for theirs, own in imposed.items() if theirs in known}
    arrays = {renamed.get(name, name): to_array(x) for name, x in batch.program.named_inputs.items()}
    specs = reference.inputs_for(arrays, by_position=True)
    free = [spec.name for spec in specs if spec.name not in arrays]
    others = [name for name in arrays if name not in known]
    if lacking := free[len(others) :] or sorted(known.intersection(batch.unused) - {spec.name for spec in specs}):
        raise BndiagError(
            f"{reference.path} takes {some(lacking)}, which the model does not get; give both sides the same inputs"
        )
    unnamed, parameters = others[len(free) :], forward_signature(reference.source).parameters if is_module else {}
    if unnamed and not any(each.kind in VARIADIC for each in parameters.values()):
        raise _not_taken(reference, unnamed)
    pairs = dict(zip(others, free, strict=False))
    notes = []
    if is_module:
        specs += tuple(InputSpec(name, reference.stored_format.dtype, None, guessed=True) for name in unnamed)
        reference = replace(reference, inputs=specs, optional_inputs=())
        arrays = {pairs.get(name, name): array for name, array in arrays.items()}
        if pairs and len(known) > 1:
            listed = some(f"{theirs}={own}" for own, theirs in pairs.items())
            notes.append(f"the inputs of {reference.path} are paired by order ({listed}); change that with --map")
    else:  # Its declared shapes can tell the others apart.
        arrays = {f"input {others.index(key)}" if key in others else key: array for key, array in arrays.items()}
    return Binding(reference, InputArrays("the model's inputs", [arrays]), tuple(unnamed), tuple(notes))


def _not_taken(reference: Model, names: list[str]) -> BndiagError:
    takes = some(
        dict.fromkeys(spec.name for spec in (*reference.inputs, *reference.optional_inputs) if spec.name not in names)
    )
    return BndiagError(
        f"the model gets {some(names)}, which {reference.path} does not take (it takes {takes}); "
        "give both sides the same inputs, or pair them with --map"
    )
