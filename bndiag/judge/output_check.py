"""The outputs against the other side's, over all batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.measures.drift import LOGITS, activation_before, output_metrics
from bndiag.measures.error_sums import worst
from bndiag.measures.metric import LEAST_PROBABILITY, LOGIT_FLOOR, Metric, class_axis, in_float64
from bndiag.measures.output_sums import NO_OUTPUTS, OutputSums, with_outputs
from bndiag.measures.padding import Padding, padding_at
from bndiag.numerics.formats import FP16, Array, is_float
from bndiag.records import Drift
from bndiag.runtimes.program import Program, Value, as_array
from bndiag.sides.matching.sketches import Orientation, orient, orientations
from bndiag.support.wording import spell_shape


@dataclass(frozen=True)
class Judged:
    """A value of the model, and the other side's tensor that it must equal."""

    value: str
    key: str
    orientation: Orientation

    def value_in(self, program: Program, label: str) -> str:
        """A module's values are numbered as they are made, and on another batch it can make more."""
        return program.outputs.get(label, self.value)


class OutputCheck:
    """`judged` goes by output, and `unequal` says why one differs at any tolerance.

    `not_compared` gives the reason for each that could not be judged. A value that has `metrics` is judged by those.
    """

    def __init__(
        self,
        judged: Mapping[str, Judged],
        unequal: Mapping[str, str] = MappingProxyType({}),
        metrics: Mapping[str, Mapping[str, Metric]] | None = None,
    ) -> None:
        self.judged, self.not_compared, self._metrics = judged, dict[str, str](), metrics or {}
        self.sums = {label: OutputSums(label, mismatch=unequal.get(label)) for label in (*judged, *unequal)}
        self.assumptions: dict[str, None] = {}

    def add(
        self,
        batch: Batch,
        runs: Mapping[str, Mapping[str, Value]],
        arrays: Mapping[str, Array],
        lossy: Mapping[str, float],
    ) -> float:
        """`runs` are the model's, and `lossy` names the arrays from text. Returns this batch's drift; Inf for NaN."""
        producers, padding, drifts = batch.program.graph.producers, Padding.of(batch.program), [0.0]
        for label, judged in self.judged.items():
            value, sums = judged.value_in(batch.program, label), self.sums[label]
            computed = {name: array for name, run in runs.items() if (array := as_array(run.get(value))) is not None}
            if judged.key not in arrays or not computed:
                self.not_compared[label] = f"one side lacks it for sample {batch.first + 1}; dump every sample"
                continue
            if (metrics := self._metrics.get(judged.value)) is None:
                metrics, step = output_metrics(value, producers, batch.actual), activation_before(value, producers)
                sums.activation = step.role if step else None
            other = arrays[judged.key], judged.orientation, bool(lossy.get(judged.key))
            drifts += (
                self._add(sums, run, array, *other, dict(metrics), padding_at(value, padding))
                for run, array in computed.items()
            )
        return math.inf if math.isnan(drift := worst(*drifts)) else drift

    def _add(
        self,
        sums: OutputSums,
        run: str,
        computed: Array,
        expected: Array,
        how: Orientation,
        lossy: bool,
        metrics: dict[str, Metric],
        padding: Padding | None,
    ) -> float:
        if (expected.shape, how) != (computed.shape, "same"):
            if how not in orientations(expected, computed.shape):
                shapes = spell_shape(computed.shape), spell_shape(expected.shape)
                sums.mismatch = sums.mismatch or "its shape is {}, not {}".format(*shapes)
                return math.inf
            expected = orient(expected, computed.shape, how)
        own, other = in_float64(computed), in_float64(expected)
        if not is_float(computed):
            sums.add_integers(run, own - other, wrong := int(np.count_nonzero(computed != expected)))
            return wrong / max(computed.size, 1)
        if padding and padding.applies_to(own):
            own, other, self.assumptions[padding.note] = padding.dropped(own), padding.dropped(other), None
        elif padding and padding.is_unsure_of(own):
            note = f"the padding counts in {sums.name}, which has several axes of that length; pad to another length"
            self.assumptions[note] = None
        if sums.activation == "softmax" and not lossy and (axis := class_axis(other)) is not None:
            has_been_fp16 = any(tensor.half().double().equal(tensor) for tensor in (own, other))
            least = FP16.smallest_normal if has_been_fp16 else LEAST_PROBABILITY
            metrics[LOGITS] = Metric(LOGIT_FLOOR, class_axis=axis, least_probability=least)
        return sums.add(run, own, other, metrics)

    def expected(self, actual: Mapping[str, Value], arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """The other side's floats by the model's values, where they have their shapes."""
        found = {}
        for output in self.judged.values():
            own, array = as_array(actual.get(output.value)), arrays.get(output.key)
            if own is None or array is None or not is_float(own):
                continue
            if (array.shape, output.orientation) == (own.shape, "same"):
                found[output.value] = in_float64(array)
            elif output.orientation in orientations(array, own.shape):
                found[output.value] = in_float64(orient(array, own.shape, output.orientation))
        return found

    def drift(self, against: str, partial: bool) -> Drift | None:
        """None if nothing was compared. Outputs that are empty on both sides are the same, but show nothing."""
        shown = [sums for label, sums in self.sums.items() if sums.elements or sums.mismatch]
        if not shown:
            reason = "it is empty on these inputs; pass others with --input"
            self.not_compared = dict.fromkeys(self.sums, reason) | self.not_compared
            return None
        empty = [sums for label, sums in self.sums.items() if sums not in shown and label not in self.not_compared]
        outputs = tuple(sums.drift() for sums in self.sums.values() if sums in shown or sums in empty)
        return with_outputs(replace(NO_OUTPUTS, partial=partial, against=against), outputs)
