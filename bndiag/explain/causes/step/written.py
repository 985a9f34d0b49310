"""Finding a model's activation functions, as single steps or written out in several, by what they compute."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from bndiag.errors import Unsupported
from bndiag.exact.exact_run import exact_results
from bndiag.explain.causes.step.functions import GRID, Activation, recognise
from bndiag.graph.steps import Step
from bndiag.runtimes.program import Program, is_float

if TYPE_CHECKING:
    from bndiag.exact.replay import Replay

ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
_CURVES = (
    *("relu", "leakyrelu", "prelu", "prelukernel", "elu", "selu", "celu", "gelu", "silu", "swish", "mish", "softplus"),
    *("sigmoid", "tanh", "hardsigmoid", "hardswish", "hardtanh", "clip", "clamp", "clampmin", "clampmax"),
    *("max", "min", "maximum", "minimum", "erf", "erfc", "exp", "log", "log1p"),
)
_ELEMENTWISE = {*ARITHMETIC, *_CURVES, "neg", "pow", "reciprocal"}
_LONGEST = 12
"""GELU's tanh form takes nine steps."""


@dataclass(frozen=True)
class Written:
    """`steps` apply the `activation` to `source`."""

    source: str
    steps: tuple[Step, ...]
    activation: Activation

    @property
    def main_step(self) -> Step:
        return next((step for step in self.steps if step.plain_op in _CURVES), self.steps[-1])


def activations(replay: "Replay") -> dict[str, list[Written]]:
    """Returns the activations by their last step. A one-step activation is listed even within a longer one."""
    program = replay.as_stored.program
    if "activations" not in program.cache:
        found = program.cache["activations"] = dict[str, list[Written]]()
        inner: set[str] = set()
        for source in (*program.inputs, *replay.shapes):
            written = list(_starting_at(replay, program, source))
            longer = [chain for chain in written if len(chain.steps) > 1 and source not in inner][-1:]
            inner.update(step.outputs[0] for chain in longer for step in chain.steps[:-1])
            for activation in [*(chain for chain in written if len(chain.steps) == 1), *longer]:
                found.setdefault(activation.steps[-1].name, []).append(activation)
    return program.cache["activations"]


def inner_values(replay: "Replay") -> set[str]:
    """The values within the activations that are written out."""
    every = (activation for found in activations(replay).values() for activation in found)
    return {step.outputs[0] for activation in every for step in activation.steps[:-1]}


def _starting_at(replay: "Replay", program: Program, source: str) -> Iterator[Written]:
    like = replay.actual.get(source, program.inputs.get(source))
    if not is_float(like):
        return
    values = {source: torch.tensor(GRID, dtype=torch.float64, device=like.device)}
    pending = list(replay.readers.get(source, ()))
    while pending and len(values) <= _LONGEST:
        step = min(pending, key=lambda other: replay.order[other.name])
        pending = [other for other in pending if other is not step]
        if step.plain_op not in _ELEMENTWISE or step.name in replay.part_of:
            continue
        if not all(name in values or _is_number(replay, name) for name in step.inputs):
            continue
        try:
            result = exact_results(program, step, values)[step.outputs[0]].flatten()
        except Unsupported:
            continue
        if len(result) == len(GRID) and is_float(result):
            values[step.outputs[0]] = result
            pending += replay.readers.get(step.outputs[0], ())
            steps = replay.upstream(step.outputs[:1], [source])
            if _is_closed(replay, steps) and (activation := recognise(result)):
                yield Written(source, tuple(steps), activation)


def _is_number(replay: "Replay", name: str) -> bool:
    value = replay.program.constant(name) if replay.is_constant(name) else None
    return isinstance(value, torch.Tensor) and value.numel() == 1


def _is_closed(replay: "Replay", steps: Sequence[Step]) -> bool:
    """Whether nothing else uses what these steps compute on the way."""
    inner = [step.outputs[0] for step in steps[:-1]]
    kept_inside = all(reader in steps for name in inner for reader in replay.readers[name])
    return kept_inside and set(inner).isdisjoint(replay.program.outputs.values())


def by_result(replay: "Replay") -> dict[str, Written]:
    """The whole activations, by the value that each gives."""
    inner = inner_values(replay)
    longest = (max(found, key=lambda activation: len(activation.steps)) for found in activations(replay).values())
    return {value: activation for activation in longest if (value := activation.steps[-1].outputs[0]) not in inner}
