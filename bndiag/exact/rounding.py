"""What rounding to a narrow format does to a run: simulated, and as an allowance for mixed precision."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.exact.exact_run import Visitor, exact_run, operands
from bndiag.graph.steps import Step
from bndiag.measures.drift import batch_drift, judged_terms, wanted_outputs
from bndiag.numerics.formats import FP64, STORAGE_FORMATS, TF32, FloatFormat
from bndiag.options.settings import DEFAULT_TOLERANCES, INT8
from bndiag.runtimes.devices import round_to_tf32
from bndiag.runtimes.program import Program, Value, is_float

WEIGHTED_ROLES = ("convolution", "matrix product", "batch norm")
_NEARLY_ALL = 0.9
"""A model with this share of its weighted steps in a narrow format is simply a model of that format."""
_MARGIN = 3
"""Another sound implementation rounds other values, so its error is only of the same order as the simulated one."""


def rounded(value: Value, narrow: FloatFormat) -> Value:
    if not is_float(value):
        return value
    if narrow is TF32:
        return round_to_tf32(value.float()).double()
    result = value.to(getattr(torch, narrow.dtype)).double()
    return torch.where(result.isfinite(), result, value)  # overflow is no rounding


def jittered(value: Value, narrow: FloatFormat, random: torch.Generator) -> Value:
    """Adds a random error of up to half an ulp. Unlike rounding, this also moves values that the format holds."""
    if not is_float(value):
        return value
    power = torch.exp2(value.abs().clamp(min=narrow.smallest_normal).log2().floor())
    noise = (2 * torch.rand(value.shape, generator=random, dtype=torch.float64) - 1).to(value.device)
    return torch.where(value.isfinite() & (value != 0), value + noise * power * narrow.unit_roundoff, value)


def _format(value: Value) -> FloatFormat | None:
    return STORAGE_FORMATS.get(str(value.dtype).removeprefix("torch.")) if isinstance(value, Tensor) else None


def step_formats(program: Program, actual: Mapping[str, Value]) -> dict[str, FloatFormat]:
    """The format in which each step gave its float result."""
    computed = (step for step in program.steps if not step.given)
    return {
        step.name: found for step in computed for name in step.outputs[::-1] if (found := _format(actual.get(name)))
    }


def narrowest(*formats: FloatFormat) -> FloatFormat:
    return min(formats, key=lambda candidate: candidate.fraction_bits, default=FP64)


@dataclass(frozen=True)
class Expectation:
    """The narrowest format in a model's run or weights, and the drift to tolerate by default.

    Of a model of mixed precision, `formats` holds each step's own.
    """

    precision: FloatFormat
    tolerance: float
    formats: Mapping[str, FloatFormat] = field(default_factory=dict)
    is_quantized: bool = False

    @property
    def name(self) -> str:
        """The name of the run's precision, as reports show it."""
        return INT8 if self.is_quantized else self.precision.name

    @property
    def assumptions(self) -> tuple[str, ...]:
        note = f"part of the model is in {self.precision.name}; the default tolerance allows for the effect of that"
        return (note,) if self.formats else ()


@torch.no_grad()
def expectation(
    program: Program, actual: Mapping[str, Value], asked: FloatFormat, outputs: Sequence[str]
) -> Expectation:
    """A few narrow steps or weights are allowed what their rounding can do to the outputs, and no more."""
    formats = step_formats(program, actual)
    narrow = narrowest(asked, *formats.values())
    most = DEFAULT_TOLERANCES[narrow.name]
    if program.fake_quantized:
        return Expectation(narrow, max(most, DEFAULT_TOLERANCES[INT8]), is_quantized=True)
    if narrow is TF32 or (wide := _wider_part(program, formats, narrow)) is None:
        return Expectation(narrow, most)
    steps = [step for step in program.steps if not actual.keys().isdisjoint(step.outputs)]
    terms = judged_terms(program, wanted_outputs(program, outputs), actual.keys(), actual)
    keep, random, effects = [term.value for term in terms], torch.Generator().manual_seed(0), [0.0]
    with suppress(Unsupported):
        exact = exact_run(program, steps, actual, keep)
        for change in (rounded, partial(jittered, random=random)) if terms else ():
            visit = _narrowing(program, actual, formats, wide, asked, change)
            effects.append(batch_drift(terms, exact_run(program, steps, actual, keep, visit), exact))
    effect = max(filterfalse(math.isnan, effects))
    allowed = DEFAULT_TOLERANCES["tf32" if asked is TF32 else wide.name] + _MARGIN * effect
    return Expectation(narrow, min(float(f"{allowed:.1e}"), most), formats)


def _wider_part(program: Program, formats: Mapping[str, FloatFormat], narrow: FloatFormat) -> FloatFormat | None:
    """The wider format in which a good part of the model computes, if there is one."""
    weighted = [formats[step.name] for step in program.steps if step.role in WEIGHTED_ROLES and step.name in formats]
    every = weighted or list(formats.values())
    wider = Counter(own for own in every if own.fraction_bits > narrow.fraction_bits)
    return wider.most_common(1)[0][0] if wider.total() > (1 - _NEARLY_ALL) * len(every) else None


def _narrowing(
    program: Program,
    actual: Mapping[str, Value],
    formats: Mapping[str, FloatFormat],
    wide: FloatFormat,
    stored: FloatFormat,
    change: Callable[[Value, FloatFormat], Value],
) -> Visitor:
    """Applies `change` to the weights and the results that are narrower than the wide format."""

    def visit(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
        own = formats.get(step.name, wide)
        weights = narrowest(own, stored)
        if step.role in WEIGHTED_ROLES and weights.fraction_bits < wide.fraction_bits:
            named = zip(step.inputs, operands(program, step, values), strict=True)
            inputs = [operand if name in values else change(operand, weights) for name, operand in named]
            results.update(zip(step.outputs, program.exact(step, inputs), strict=False))
        only_moves = step.role == "view" and step.inputs[0] in actual and _format(actual[step.inputs[0]]) is own
        if own.fraction_bits < wide.fraction_bits and not only_moves:
            results.update({name: change(value, own) for name, value in results.items()})

    return visit
