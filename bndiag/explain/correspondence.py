"""What a comparison has paired, so that further inputs can be compared without pairing or searching again."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from bndiag.cases.batches import Batch
from bndiag.errors import CannotRun
from bndiag.exact.edits import Edits
from bndiag.exact.replay import Replay
from bndiag.explain.search.amended import AmendedProgram
from bndiag.explain.search.anchors import AnchorResiduals
from bndiag.explain.search.noise import Noise, Precisions
from bndiag.explain.search.rematching import Dumped
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import Step, downstream
from bndiag.judge.last_steps import Ending
from bndiag.judge.output_check import Judged, OutputCheck
from bndiag.numerics.formats import FORMATS, FP32
from bndiag.options.settings import rounding_level
from bndiag.records import Drift
from bndiag.sides.matching.candidates import Match
from bndiag.sides.side import Side

_MARGIN = 4
"""A number that was fitted on one batch may leave this many times the limit on rounding in another."""


@dataclass(frozen=True, eq=False)
class Correspondence:
    """`judged` pairs the outputs, and `matches` the inner tensors. The other side may have rounded to `rounding`."""

    reference: Side
    judged: Mapping[str, Judged]
    unequal: Mapping[str, str]
    endings: Mapping[str, Ending]
    matches: Sequence[Match] = ()
    rounding: str | None = None
    precisions: Precisions = field(default_factory=Precisions)

    def drift(self, batch: Batch) -> Drift | None:
        """Measures the drift of the outputs on this batch. Raises `BndiagError` if the reference does not run on it."""
        program, reference, runs = batch.program, self.reference, {"traced": batch.actual}
        with suppress(CannotRun):
            runs["deployed"] = program.deployed([output.value for output in self.judged.values()])
        check, tensors = OutputCheck(self.judged, unequal=self.unequal), reference.tensors(batch)
        inner = {} if program.outputs.keys() >= self.judged.keys() else tensors.inner
        check.add(batch, runs, {**inner, **tensors.arrays}, reference.dump.text_errors)
        return check.drift(reference.dump.path)

    def is_ill_conditioned(self, batch: Batch, drift: Drift, level: float) -> bool:
        """Whether each output that drifts beyond the `level` is about as far from the reference's own exact run."""
        own = self.reference.tensors(batch).own_drifts
        allowed = {label: _MARGIN * own.get(output.key, 0.0) for label, output in self.judged.items()}
        return all(
            output.relative_error <= max(level, allowed.get(output.name, 0.0)) < math.inf for output in drift.outputs
        )

    def unsettled(
        self, batch: Batch, parts: Collection[str], edits: Edits, rewrites: Sequence[Rewrite]
    ) -> dict[str, float]:
        """Returns those of the `parts` that no later tensor shows to be right, each with the residual there.

        The steps between two paired tensors get the other side's values, so an error at their end is made in them.
        """
        program = AmendedProgram(batch.program, self.endings)
        replay = Replay(program, program.completed(batch.actual)).changed(rewrites, edits)
        dump, arrays = self.reference.dump, self.reference.tensors(batch).inner
        anchors = Dumped(arrays, dump.channels_last, dump.text_errors, ()).anchors(replay, self.matches)
        by_value = {anchor.value: anchor for anchor in anchors}
        residuals, noise = AnchorResiduals(replay, anchors, ()).own, Noise(replay, anchors, self.precisions, edits)
        narrow = FORMATS.get(self.rounding or "", FP32)

        def is_rounding(value: str) -> bool:
            residual = residuals[value]
            return residual <= rounding_level("fp32") or residual <= _MARGIN * noise.limit(by_value[value], narrow)

        def gives_numbers(step: Step) -> bool:
            return any(name in program.outputs.values() and name in replay.shapes for name in step.outputs)

        found = {}
        for step in replay.upstream(program.outputs.values()):
            if not step.given and (step.name in parts or replay.owner(step) in parts):
                reached = downstream(replay.steps, [step.name], by_value)
                ends = [name for later in reached for name in later.outputs if name in by_value]
                # Integers are no anchors. Where the step leads to nothing else, the outputs' drift is its proof.
                if not any(map(is_rounding, ends)) and (ends or any(map(gives_numbers, reached))):
                    part = step.name if step.name in parts else replay.owner(step)
                    found[part] = min((residuals[name] for name in ends), default=math.inf)
        return found
