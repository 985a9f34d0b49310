"""A reference that holds the model's own graph and weights, and so need not run."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from bndiag.cases.batches import Batch
from bndiag.errors import CannotRun
from bndiag.explain.explainer import kinds_of_parts
from bndiag.explain.outcome import Outcome
from bndiag.formats.dumps.dump import Dump
from bndiag.graph.model import Model
from bndiag.records import Pair
from bndiag.runtimes.arrays import arrays_of
from bndiag.runtimes.program import Program, is_float
from bndiag.sides.side import Reference, Tensors


class IdenticalReference(Reference):
    """Only for a model that runs as a reference would. Its outputs are the model's as deployed."""

    has_inner_tensors = False
    _program: Program

    def __init__(self, reference: Model) -> None:
        super().__init__(Dump(reference.path, [{}]))
        self.model, self._floats = reference, set[str]()

    def tensors(self, batch: Batch) -> Tensors:
        self._program, runs = batch.program, [batch.actual]
        self._floats = {name for name, each in batch.actual.items() if is_float(each)}
        with suppress(CannotRun):  # the comparison says so for the model
            runs.append(batch.program.deployed(list(batch.program.outputs.values())))
        return Tensors({}, arrays_of(batch.program.outputs, runs), False, list(batch.program.outputs))

    def completed(self, outcome: Outcome) -> Outcome:
        program = self._program
        layers = {step: site.layer for site in program.sites for step in site.steps}
        steps = {key: program.graph.producers[value].name for key, value in program.tensor_names(self._floats).items()}
        pairs = [
            Pair(other=key, model=layers.get(step, step), matched_by="name", residual=0.0)
            for key, step in steps.items()
        ]
        pairs += [each for each in outcome.comparison.pairs if each.other not in steps]
        totals = Counter(kinds_of_parts(program, program.steps).values())
        coverage = {kind: (total, total) for kind, total in sorted(totals.items())}
        return replace(
            outcome,
            comparison=replace(outcome.comparison, pairs=tuple(pairs), coverage=coverage),
            exact_drift=0.0,
            residuals={each.model: 0.0 for each in pairs},
            assumptions=[*outcome.assumptions, "the reference has the same graph and weights, so it was not run again"],
        )
