"""The outputs against the other side's, over all batches."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bndiag.analysis.drift import activation_before, joined_parts
from bndiag.comparison.matching.sketches import Orientation, orient, orientations
from bndiag.comparison.outputs.distance import OutputSums
from bndiag.numerics.formats import Array
from bndiag.records import Drift, OutputDrift
from bndiag.runtimes.arrays import as_array
from bndiag.runtimes.program import Program, Value
from bndiag.support.wording import spell_shape


@dataclass(frozen=True)
class Judged:
    """A value of the model, and the other side's tensor that it must equal."""

    value: str
    key: str
    orientation: Orientation


class OutputCheck:
    """`judged` goes by output. `not_compared` gives the reason for each that could not be judged."""

    def __init__(
        self, program: Program, actual: Mapping[str, Value], judged: Mapping[str, Judged], unequal: Mapping[str, str]
    ) -> None:
        producers = program.graph.producers
        self.judged, self.not_compared = judged, dict[str, str]()
        self.sums = {label: OutputSums(label, mismatch=unequal.get(label)) for label in (*judged, *unequal)}
        for label, each in judged.items():
            step = activation_before(each.value, producers) if each.value in producers else None
            self.sums[label].activation = step.role if step else None
            self.sums[label].parts = joined_parts(each.value, producers, actual)

    def add(
        self,
        runs: Mapping[str, Mapping[str, Value]],
        arrays: Mapping[str, Array],
        lossy: Mapping[str, float],
        first: int,
    ) -> None:
        """`runs` are the model's, `lossy` names the arrays from text, and `first` counts the samples before."""
        for label, each in self.judged.items():
            computed = {
                name: array for name, run in runs.items() if (array := as_array(run.get(each.value))) is not None
            }
            if each.key not in arrays or not computed:
                self.not_compared[label] = f"one side lacks it for sample {first + 1}; dump every sample"
                continue
            for run, array in computed.items():
                self._add(self.sums[label], run, array, arrays[each.key], each.orientation, bool(lossy.get(each.key)))

    @staticmethod
    def _add(sums: OutputSums, run: str, computed: Array, expected: Array, how: Orientation, lossy: bool) -> None:
        if expected.shape == computed.shape and how == "same":
            sums.add(run, computed, expected, lossy)
        elif how in orientations(expected, computed.shape):
            sums.add(run, computed, orient(expected, computed.shape, how), lossy)
        elif sums.mismatch is None:
            sums.mismatch = f"its shape is {spell_shape(computed.shape)}, not {spell_shape(expected.shape)}"

    def drift(self, against: str, partial: bool) -> Drift | None:
        """None if nothing was compared. Outputs that are empty on both sides are the same, but show nothing."""
        shown = [each for label, each in self.sums.items() if each.elements or each.mismatch]
        if not shown:
            reason = "it is empty on these inputs; pass others with --input"
            self.not_compared = dict.fromkeys(self.sums, reason) | self.not_compared
            return None
        empty = [each for label, each in self.sums.items() if each not in shown and label not in self.not_compared]
        outputs = tuple(each.drift() for each in self.sums.values() if each in shown or each in empty)
        nothing = Drift(relative_error=0, max_abs_error=0, explained=None, outputs=(), partial=partial, against=against)
        return with_outputs(nothing, outputs)


def with_outputs(drift: Drift, more: Iterable[OutputDrift]) -> Drift:
    outputs = (*drift.outputs, *more)
    return replace(
        drift,
        outputs=outputs,
        relative_error=float(np.max([each.relative_error for each in outputs])),
        max_abs_error=float(np.max([each.max_abs_error for each in outputs])),
    )
