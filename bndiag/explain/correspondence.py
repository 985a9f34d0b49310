"""What a comparison has paired, so that further inputs can be compared without pairing or searching again."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from bndiag.cases.batches import Batch
from bndiag.errors import CannotRun
from bndiag.exact.edits import Edits
from bndiag.exact.replay import Replay
from bndiag.explain.search.amended import AmendedProgram
from bndiag.explain.search.noise import Noise
from bndiag.explain.search.pairing_again import Dumped
from bndiag.explain.search.residuals import Residuals
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import downstream
from bndiag.judge.last_steps import Ending
from bndiag.judge.output_check import Judged, OutputCheck
from bndiag.measures.padding import Padding
from bndiag.numerics.formats import FORMATS, FP32
from bndiag.options.settings import rounding_level
from bndiag.records import Drift
from bndiag.sides.matching.candidates import Match

if TYPE_CHECKING:
    from bndiag.sides.side import Reference

_MARGIN = 4
"""A number that was fitted on one batch may leave this many times the limit on rounding in another."""


@dataclass(frozen=True, eq=False)
class Correspondence:
    """`judged` pairs the outputs, and `matches` the inner tensors. The other side may have rounded to `rounding`."""

    reference: "Reference"
    judged: Mapping[str, Judged]
    unequal: Mapping[str, str]
    endings: Mapping[str, Ending]
    matches: Sequence[Match] = ()
    rounding: str | None = None

    def drift(self, batch: Batch) -> Drift | None:
        """Of the outputs on this batch. Raises `BndiagError` if the reference does not run on it."""
        program, reference, runs = batch.program, self.reference, {"traced": batch.actual}
        with suppress(CannotRun):
            runs["deployed"] = program.deployed([each.value for each in self.judged.values()])
        # A module's values are numbered as they are made, and at another size it can make more.
        judged = {
            label: replace(each, value=program.outputs.get(label, each.value)) for label, each in self.judged.items()
        }
        check = OutputCheck(program, batch.actual, judged, self.unequal)
        has_outputs_alone = all(label in program.outputs for label in judged)
        arrays = reference.outputs(batch) if has_outputs_alone else reference.tensors(batch).for_the_verdict
        check.add(runs, arrays, reference.dump.text_errors, batch.first, Padding.of(program))
        return check.drift(reference.dump.path, partial=False)

    def unsettled(
        self, batch: Batch, parts: Collection[str], edits: Edits, rewrites: Sequence[Rewrite]
    ) -> dict[str, float]:
        """Those of these layers and steps that no tensor after them shows to be right, each with the error there.

        The steps between two paired tensors get the other side's values, so an error at their end is made in them.
        """
        program = AmendedProgram(batch.program, self.endings)
        replay = Replay(program, program.completed(batch.actual)).changed(rewrites, edits)
        dump, arrays = self.reference.dump, self.reference.tensors(batch).arrays
        anchors = Dumped(arrays, dump.channels_last, dump.text_errors, ()).anchors(replay, self.matches)
        by_value = {anchor.value: anchor for anchor in anchors}
        residuals, noise = (
            Residuals(replay, anchors, ()).own,
            Noise(replay, anchors, self.reference.precisions(), edits),
        )
        narrow = FORMATS.get(self.rounding or "", FP32)

        def is_rounding(value: str) -> bool:
            residual = residuals[value]
            return residual <= rounding_level("fp32") or residual <= _MARGIN * noise.limit(by_value[value], narrow)

        found = {}
        for step in replay.upstream(program.outputs.values()):
            if not step.given and (step.name in parts or replay.owner(step) in parts):
                reached = downstream(replay.steps, [step.name], by_value)
                ends = [name for later in reached for name in later.outputs if name in by_value]
                if not any(map(is_rounding, ends)):
                    part = step.name if step.name in parts else replay.owner(step)
                    found[part] = min((residuals[name] for name in ends), default=math.inf)
        return found
