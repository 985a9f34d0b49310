"""The outputs against the other side's, over all batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.formats.pytorch.module import to_tensor
from bndiag.judge.ties import Decision
from bndiag.measures.criteria import Criteria
from bndiag.measures.detections import find_detections
from bndiag.measures.drift import LOGITS, activation_before, output_metrics
from bndiag.measures.error_sums import worst
from bndiag.measures.metric import LEAST_PROBABILITY, LOGIT_FLOOR, Metric, class_axis, in_float64
from bndiag.measures.output_sums import OutputSums, Rows, drift_of
from bndiag.measures.padding import paddings
from bndiag.numerics.formats import FP16, Array, is_float, nan_as_inf
from bndiag.options.settings import DEFAULT_TOLERANCES
from bndiag.records import Drift
from bndiag.runtimes.program import Program, Value, arrays_of, as_array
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

    def laid_out(self, array: Array, shape: tuple[int, ...]) -> Array:
        """The other side's array in this shape, if it can have it."""
        return orient(array, shape, self.orientation) if self.orientation in orientations(array, shape) else array


class OutputCheck:
    """`judged` goes by output, and `unequal` says why one differs at any tolerance.

    `not_compared` gives the reason for each that could not be judged. A value that has `metrics` is judged by those.
    Without `criteria`, the drift alone is measured.
    """

    def __init__(
        self,
        judged: Mapping[str, Judged],
        criteria: Criteria | None = None,
        unequal: Mapping[str, str] = MappingProxyType({}),
        metrics: Mapping[str, Mapping[str, Metric]] | None = None,
    ) -> None:
        self.judged, self.not_compared, self._metrics = judged, dict[str, str](), metrics or {}
        self.sums = {label: OutputSums(label, criteria, mismatch=unequal.get(label)) for label in (*judged, *unequal)}
        self.assumptions: dict[str, None] = {}
        self.criteria, self._level = criteria, criteria.level if criteria else DEFAULT_TOLERANCES["fp32"]

    @property
    def is_exact(self) -> bool:
        """Whether the precision is so wide that no rounding changes a prediction."""
        return self.criteria is None or self.criteria.is_exact

    def add(
        self,
        batch: Batch,
        runs: Mapping[str, Mapping[str, Value]],
        arrays: Mapping[str, Array],
        lossy: Mapping[str, float],
    ) -> float:
        """`runs` are the model's, and `lossy` names the arrays from text. Returns this batch's drift; Inf for NaN."""
        values = {label: judged.value_in(batch.program, label) for label, judged in self.judged.items()}
        given = {label: arrays[judged.key] for label, judged in self.judged.items() if judged.key in arrays}
        computed = {run: arrays_of(values, [results]) for run, results in runs.items()}
        for label in (
            label for label in values if label not in given or not any(label in own for own in computed.values())
        ):
            self.not_compared[label] = f"one side lacks it for sample {batch.first + 1}; dump every sample"
        drifts = [0.0]
        for run, own in computed.items():
            own = {label: array for label, array in own.items() if label in given}
            theirs = {label: self.judged[label].laid_out(given[label], array.shape) for label, array in own.items()}
            changes = self._match_detections(run, batch.program, values, own, theirs)
            drifts += changes.values()
            for label, array in own.items():
                rows = Rows() if label in changes else Rows.of(batch, paddings(batch.program).get(values[label]))
                is_lossy = bool(lossy.get(self.judged[label].key))
                drifts.append(self._add(label, run, batch, (array, theirs[label]), rows, is_lossy))
        return nan_as_inf(worst(*drifts))

    def _match_detections(
        self, run: str, program: Program, values: Mapping[str, str], own: dict[str, Array], theirs: dict[str, Array]
    ) -> dict[str, float]:
        """Leaves the matched rows in `own` and `theirs`.

        Returns, for each of their outputs, the fraction that changed.
        """
        found: dict[str, float] = {}
        for detections in list(find_detections(program, values, own)):
            if matching := detections.match(own, theirs, self._level):
                own |= matching.own
                theirs |= matching.theirs
                self.sums[detections.boxes].add_detections(run, matching.changed, matching.clear, matching.overlapping)
                found |= dict.fromkeys(detections.labels, matching.changed.sum() / max(len(matching.changed), 1))
        return found

    def _add(
        self, label: str, run: str, batch: Batch, arrays: tuple[Array, Array], rows: Rows, is_lossy: bool
    ) -> float:
        sums, judged, (computed, expected) = self.sums[label], self.judged[label], arrays
        if expected.shape != computed.shape:
            shapes = spell_shape(computed.shape), spell_shape(expected.shape)
            sums.mismatch = sums.mismatch or "its shape is {}, not {}".format(*shapes)
            return math.inf
        value, producers = judged.value_in(batch.program, label), batch.program.graph.producers
        if not is_float(computed):
            clear = None if np.array_equal(computed, expected) else self._clear_labels(batch, value, computed.shape)
            return sums.add_labels(run, to_tensor(computed.astype(np.int64)), in_float64(expected), clear, rows)
        if (metrics := self._metrics.get(judged.value)) is None:
            metrics = output_metrics(value, producers, batch.actual)
        step, own, other = activation_before(value, producers), in_float64(computed), in_float64(expected)
        sums.activation = step.role if step else None
        if rows.padding:
            self.assumptions[rows.padding.note] = None
        has_logits = sums.activation == "softmax" and not is_lossy and judged.value not in self._metrics
        if has_logits and (axis := class_axis(rows.without_padding(other))) is not None:
            has_been_fp16 = any(tensor.half().double().equal(tensor) for tensor in (own, other))
            least = FP16.smallest_normal if has_been_fp16 else LEAST_PROBABILITY
            metrics = {**metrics, LOGITS: Metric(LOGIT_FLOOR, class_axis=axis, least_probability=least)}
        return sums.add(run, own, other, metrics, rows)

    def _clear_labels(self, batch: Batch, value: str, shape: tuple[int, ...]) -> Tensor | None:
        if value not in batch.program.graph.computing:
            return None
        decision = Decision.behind(batch.program, value, batch.actual)
        clear = decision.clear(batch.actual, decision.noise(batch.actual, self._level))
        return clear if clear is not None and clear.shape == shape else None

    def expected(self, actual: Mapping[str, Value], arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """The other side's floats by the model's values, where they have their shapes."""
        found: dict[str, Tensor] = {}
        for output in self.judged.values():
            own, array = as_array(actual.get(output.value)), arrays.get(output.key)
            if own is not None and array is not None and is_float(own):
                array = output.laid_out(array, own.shape)
                found |= {output.value: in_float64(array)} if array.shape == own.shape else {}
        return found

    def drift(self, against: str) -> Drift | None:
        """None if nothing was compared. An output that is empty on every input shows nothing, so it is not."""
        shown = [sums for sums in self.sums.values() if sums.elements or sums.mismatch]
        reason = "it is empty on these inputs; pass others with --input, or leave it out with --outputs"
        self.not_compared = {sums.name: reason for sums in self.sums.values() if sums not in shown} | self.not_compared
        return replace(drift_of(shown, self.criteria), against=against) if shown else None
