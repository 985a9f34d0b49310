"""The outputs against the other side's, over all batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from bndiag.measures.drift import activation_before, joined_parts
from bndiag.measures.metric import LEAST_PROBABILITY, LOGIT_FLOOR, PROBABILITY_FLOOR, Metric, class_axis, in_float64
from bndiag.measures.output_sums import NO_OUTPUTS, WHOLE, OutputSums, with_outputs
from bndiag.measures.padding import Padding, padding_at
from bndiag.numerics.formats import FP16, Array, is_float
from bndiag.records import Drift
from bndiag.runtimes.arrays import as_array
from bndiag.runtimes.program import Program, Value
from bndiag.sides.matching.sketches import Orientation, orient, orientations
from bndiag.support.wording import spell_shape


@dataclass(frozen=True)
class Judged:
    """A value of the model, and the other side's tensor that it must equal."""

    value: str
    key: str
    orientation: Orientation


class OutputCheck:
    """`judged` goes by output. `not_compared` gives the reason for each that could not be judged.

    A value that has `metrics` is judged by those alone.
    """

    def __init__(
        self,
        program: Program,
        actual: Mapping[str, Value],
        judged: Mapping[str, Judged],
        unequal: Mapping[str, str],
        metrics: Mapping[str, Mapping[str, Metric]] | None = None,
    ) -> None:
        producers = program.graph.producers
        self.judged, self.not_compared = judged, dict[str, str]()
        self.sums = {label: OutputSums(label, mismatch=unequal.get(label)) for label in (*judged, *unequal)}
        self.assumptions: dict[str, None] = {}
        self._metrics: dict[str, dict[str, Metric]] = {}
        for label, each in judged.items():
            if metrics and each.value in metrics:
                self._metrics[label] = dict(metrics[each.value])
                continue
            step = activation_before(each.value, producers)
            self.sums[label].activation = step.role if step else None
            parts = enumerate(joined_parts(each.value, producers, actual))
            self._metrics[label] = {f"part {number}": metric for number, metric in parts}
            self._metrics[label][WHOLE] = Metric(PROBABILITY_FLOOR if step else 0)

    def add(
        self,
        runs: Mapping[str, Mapping[str, Value]],
        arrays: Mapping[str, Array],
        lossy: Mapping[str, float],
        first: int,
        padding: Padding | None = None,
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
                other = arrays[each.key], each.orientation, bool(lossy.get(each.key))
                self._add(self.sums[label], run, array, *other, padding_at(each.value, padding))

    def _add(
        self,
        sums: OutputSums,
        run: str,
        computed: Array,
        expected: Array,
        how: Orientation,
        lossy: bool,
        padding: Padding | None,
    ) -> None:
        if (expected.shape, how) != (computed.shape, "same"):
            if how not in orientations(expected, computed.shape):
                shapes = spell_shape(computed.shape), spell_shape(expected.shape)
                sums.mismatch = sums.mismatch or "its shape is {}, not {}".format(*shapes)
                return
            expected = orient(expected, computed.shape, how)
        own, other, metrics = in_float64(computed), in_float64(expected), dict(self._metrics[sums.name])
        if not is_float(computed):
            sums.add_integers(run, own - other, int(np.count_nonzero(computed != expected)))
            return
        if padding and padding.applies_to(own):
            own, other, self.assumptions[padding.note] = padding.dropped(own), padding.dropped(other), None
        elif padding and padding.is_unsure_of(own):
            note = f"the padding counts in {sums.name}, which has several axes of that length; pad to another length"
            self.assumptions[note] = None
        if sums.activation == "softmax" and not lossy and (axis := class_axis(other)) is not None:
            has_been_fp16 = any(each.half().double().equal(each) for each in (own, other))
            least = FP16.smallest_normal if has_been_fp16 else LEAST_PROBABILITY
            metrics["logits"] = Metric(LOGIT_FLOOR, class_axis=axis, least_probability=least)
        sums.add(run, own, other, metrics)

    def expected(self, actual: Mapping[str, Value], arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """The other side's floats by the model's values, where they have their shapes."""
        found = {}
        for each in self.judged.values():
            own, array = as_array(actual.get(each.value)), arrays.get(each.key)
            if own is None or array is None or not is_float(own):
                continue
            if (array.shape, each.orientation) == (own.shape, "same"):
                found[each.value] = in_float64(array)
            elif each.orientation in orientations(array, own.shape):
                found[each.value] = in_float64(orient(array, own.shape, each.orientation))
        return found

    def drift(self, against: str, partial: bool) -> Drift | None:
        """None if nothing was compared. Outputs that are empty on both sides are the same, but show nothing."""
        shown = [each for label, each in self.sums.items() if each.elements or each.mismatch]
        if not shown:
            reason = "it is empty on these inputs; pass others with --input"
            self.not_compared = dict.fromkeys(self.sums, reason) | self.not_compared
            return None
        empty = [each for label, each in self.sums.items() if each not in shown and label not in self.not_compared]
        outputs = tuple(each.drift() for each in self.sums.values() if each in shown or each in empty)
        return with_outputs(replace(NO_OUTPUTS, partial=partial, against=against), outputs)
