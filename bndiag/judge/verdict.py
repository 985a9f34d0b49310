"""What a comparison has found of the outputs. It is complete before any cause is looked for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bndiag.cases.batches import Batch
from bndiag.cases.feed import Feed
from bndiag.cases.starting import Started
from bndiag.exact.rounding import Expectation, expectation
from bndiag.graph.model import Layer
from bndiag.numerics.formats import FORMATS, Array
from bndiag.options.settings import DEFAULT_TOLERANCES, INT8, RANDOM_INT8_TOLERANCE, Settings
from bndiag.records import Compared, Drift, Pair, Run, Skipped
from bndiag.rules.evidence import Difference
from bndiag.runtimes.program import Target
from bndiag.sides.side import Role

_TEXT_MARGIN = 8
"""The digits that an input has lost can grow this much on their way to the output."""


@dataclass(frozen=True)
class Verdict:
    """On the model against one side. `run` has the tolerance, and is None where only weights were `compared`.

    `mismatches` are the differences in what the outputs are, such as a last step or their order. `unequal` are those in
    a shape or in integers, which only count where nothing else is found. `layers` are as the run has shown them.
    """

    role: Role
    path: str
    run: Run | None = None
    layers: Sequence[Layer] = ()
    drift: Drift | None = None
    compared: Compared = "outputs"
    not_compared: Mapping[str, str] = field(default_factory=dict)
    pairs: tuple[Pair, ...] = ()
    mismatches: tuple[Difference, ...] = ()
    unequal: tuple[Difference, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    assumptions: tuple[str, ...] = ()


def tolerance_of(expected: Expectation, target: Target, settings: Settings) -> float:
    if target.narrowed_from:
        return settings.tolerance_for(target.narrowed_from)
    return expected.tolerance if settings.tolerance is None else settings.tolerance


def int8_tolerance(feed: Feed) -> float:
    return RANDOM_INT8_TOLERANCE if feed.source == "random" else DEFAULT_TOLERANCES[INT8]


def run_of(started: Started, first: Batch, settings: Settings) -> Run:
    """The precision and the tolerance, which the first batch settles, and the inputs."""
    target, feed = started.runner.target, started.feed
    expected = expectation(first.program, first.actual, FORMATS[target.precision], settings.outputs)
    if settings.precision == INT8:
        expected = Expectation(expected.precision, int8_tolerance(feed), is_quantized=True)
    return Run(
        exact_device=str(target.exact_device),
        precision=expected.name,
        tolerance=tolerance_of(expected, target, settings),
        input_source=feed.source,
        inputs=feed.description,
        samples=feed.samples,
        assumptions=(*feed.assumptions, *expected.assumptions),
    )


def allowing(run: Run, least: float, reason: str) -> Run:
    """With a default tolerance of at least `least`."""
    if (least := float(f"{least:.1g}")) <= run.tolerance:
        return run
    note = f"the tolerance is raised to {least:.0e}, to allow for {reason}"
    return replace(run, tolerance=least, assumptions=(*run.assumptions, note))


def storage_error(arrays: Iterable[tuple[Array, float, float]]) -> float:
    """What a dump's own digits allow. Each array comes with its error as text, and with its metric's floor.

    Text in any tensor counts, since the inputs may be text too.
    """
    errors = [0.0]
    for array, text_error, floor in arrays:
        errors.append(DEFAULT_TOLERANCES["fp32"] * (array.dtype != np.float64))
        if text_error and array.size:
            size = max(math.sqrt(np.square(np.nan_to_num(array, nan=0, posinf=0, neginf=0)).mean()), floor)
            errors.append(min(_TEXT_MARGIN * text_error / (size or 1), DEFAULT_TOLERANCES["tf32"]))
    return max(errors)
