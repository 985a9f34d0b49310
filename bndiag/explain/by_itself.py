"""What other inputs show of an ONNX file that has no other side to run: that it does not take them, or mixes them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bndiag.cases.batches import Batch, batches, start_model
from bndiag.cases.variations import Variation, Variations
from bndiag.errors import BndiagError, CannotRun, Unsupported
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model, batch_norms
from bndiag.graph.steps import Step
from bndiag.job import Inputs
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array, is_float
from bndiag.options.settings import Settings
from bndiag.records import Case
from bndiag.rules.evidence import Difference, Measurements
from bndiag.runtimes.grafted import run_steps
from bndiag.runtimes.program import Runner

_SAMPLES = 2
_MEANS = ("ReduceMean", "ReduceSum")


def with_other_inputs(model: Model, inputs: Inputs, settings: Settings, measured: Measurements) -> Measurements:
    if not (settings.vary and model.framework == "onnx" and measured.run.input_source in ("given", "random")):
        return measured
    if any(skipped.kind == "deployed" for skipped in measured.skipped):
        return measured
    has_open_axes = any(None in (spec.shape or ()) for spec in model.inputs)
    if not (has_open_axes or any(node.op_type in _MEANS for node in model.source.proto.graph.node)):
        return measured
    with suppress(BndiagError):  # Its samples need not run apart.
        started = start_model(model, inputs, replace(settings, batch_size=_SAMPLES))[0]
        found = _OtherInputs(model, started.runner, next(batches(started)), measured.run.tolerance)
        differences = [*found.refused(), *found.mixed()]
        started.runner.rest()
        return replace(measured, run=replace(measured.run, cases=tuple(found.cases)), beyond=differences)
    return measured


class _OtherInputs:
    def __init__(self, model: Model, runner: Runner, given: Batch, tolerance: float) -> None:
        self._model, self._runner, self._given, self._tolerance = model, runner, given, tolerance
        self._variations, self.cases = Variations(given.program, model.inputs, as_loud=True), list[Case]()

    def refused(self) -> Iterator[Difference]:
        """The original may refuse some sizes too, so it counts only if the file takes no other at all."""
        for is_batch, tried in ((True, self._variations.rebatched()), (False, self._variations.resized())):
            if refusal := self._first_refusal(tried):
                variation, problem = refusal
                self.cases.append(Case(label=variation.label, relative_error=np.inf, differs=True))
                step = self._failing_step(variation)
                what = "batch size" if is_batch else "length or size"
                how = (
                    f"the file declares its {what} open, and runs at no other that was tried, such as {variation.label}"
                )
                parts = (step.name,) if step else ()
                yield Difference("frozen-value", "size", f"{how} ({problem})", side="reference", parts=parts)

    def _first_refusal(self, tried: Iterable[Variation]) -> tuple[Variation, str] | None:
        refusals = []
        for variation in tried:
            try:
                self._runner.outputs_for(variation.by_name(self._given.program))
            except CannotRun as error:
                refusals.append((variation, str(error)))
            else:
                self.cases.append(Case(label=variation.label))
                return None
        return refusals[0] if refusals else None

    def _failing_step(self, variation: Variation) -> Step | None:
        program = self._runner.bind(variation.by_name(self._given.program))
        values = dict(program.inputs)
        for step in program.steps:
            try:
                values = run_steps(program, [step], values)
            except Unsupported:
                return step
        return None

    def mixed(self) -> Iterator[Difference]:
        """A batch norm that is one node says its mode itself. Other operators may mean to mix rows, as over time."""
        program = self._given.program
        means = [step for step in program.steps if step.op in _MEANS and self._is_over_the_samples(step)]
        if not means or any(layer.mode != "inference" for layer in batch_norms(self._model.layers)):
            return
        first = next(iter(self._variations.rebatched()[::-1]), None) if program.batch_size == 1 else None
        arrays = first.arrays if first else [to_array(x) for x in program.inputs.values()]
        count = len(arrays[0])
        others = [
            np.concatenate([x[:1], 1 - 2 * x[1:]]) if is_float(x) and x.shape[:1] == (count,) else x for x in arrays
        ]
        with suppress(CannotRun):
            before, after = (self._runner.outputs_for(Variation(given).by_name(program)) for given in (arrays, others))
            if count > 1 and (change := _change_of_the_first(before, after, count)) > self._tolerance:
                how = f"it averages over the batch, so a sample's result changes by {change:.1e} with its neighbours"
                yield Difference("batch-statistics", "neighbours", how, side="reference", parts=(means[0].name,))

    def _is_over_the_samples(self, step: Step) -> bool:
        program = self._given.program
        x, node = {**program.inputs, **self._given.actual}.get(step.inputs[0]), program.node(step)
        if step.given or node is None or x is None or x.ndim < 2 or len(x) != program.batch_size:
            return False
        named = node.operand(1)
        is_stored = isinstance(named, str) and program.is_constant(named)
        axes = to_array(program.constant(str(named))) if is_stored else node.attributes.get("axes", ())
        return 0 in np.ravel(axes) % x.ndim


def _change_of_the_first(before: Mapping[str, Array], after: Mapping[str, Array], count: int) -> float:
    rows = (
        label
        for label, y in before.items()
        if is_float(y) and y.shape[:1] == (count,) and y.shape == after[label].shape
    )
    return max((distance(after[label][0], before[label][0]) for label in rows), default=0.0)
