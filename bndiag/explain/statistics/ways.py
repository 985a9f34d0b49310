"""The ways in which a batch norm can get its statistics, and the outputs that each way gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.exact.edits import LayerEdit
from bndiag.explain.rounding.moments import moments_of
from bndiag.explain.statistics.layer_by_layer import run_layer_by_layer
from bndiag.explain.statistics.samples import Samples
from bndiag.graph.model import Layer
from bndiag.measures.criteria import Criteria
from bndiag.measures.drift import WHOLE, Term
from bndiag.measures.output_sums import OutputSums, Rows, drift_of
from bndiag.measures.predictions import are_probabilities, scores_axis
from bndiag.records import OtherStatistics, StatisticsSource
from bndiag.rules.evidence import Moments
from bndiag.rules.misfit import rescaling_factors
from bndiag.runtimes.program import Value

Way = Mapping[str, LayerEdit]
_FEWEST_VALUES = 2
"""One value has no variance, so a layer that sees no more keeps the fresh statistics."""


@dataclass(frozen=True, eq=False)
class Seen(LayerEdit):
    """The layer normalises by the statistics of the batch that it gets, or with `by_sample` by each sample's own."""

    by_sample: bool = False

    def apply(self, x: Tensor) -> Tensor:
        data = self.norm.channels(x, len(self.parameters.scale))
        groups = data.unflatten(0, (len(x) if self.by_sample and len(data) % len(x) == 0 else 1, -1))
        if groups[0].numel() < _FEWEST_VALUES * data.shape[1]:
            return super().apply(x)
        scale, bias, _, _ = (vector[:, None] for vector in self.vectors(x))
        centred = groups - groups.mean((1, 3), keepdim=True)
        variance = centred.square().mean((1, 3), keepdim=True)
        return torch.addcmul(bias, centred, scale / (variance + self.parameters.epsilon).sqrt()).reshape(x.shape)


def fresh(samples: Samples, layers: Mapping[str, Layer]) -> tuple[Way, dict[str, Moments]]:
    """The statistics over all these samples, each with the earlier layers' in place; and the moments behind them."""
    edits, seen = dict[str, LayerEdit](), dict[str, Moments]()

    def estimate(name: str, inputs: Iterator[Tensor] | None) -> LayerEdit:
        layer = layers[name]
        moments = [moments_of(x, layer) for x in inputs or () if x.numel()]
        if not moments or (total := sum(moments[1:], moments[0])).count < _FEWEST_VALUES:
            return LayerEdit.of(layer)
        seen[name] = total
        variance = total.variance / rescaling_factors(layer, total)
        edits[name] = LayerEdit(replace(layer.computed, mean=total.mean, variance=variance), norm=layer.norm)
        return edits[name]

    run_layer_by_layer(samples.batches(), layers, {}, (), estimate, is_whole=True)
    return edits, seen


def seen_in(way: Way, by_sample: bool) -> Way:
    return {name: Seen(edit.parameters, norm=edit.norm, by_sample=by_sample) for name, edit in way.items()}


class Contrast:
    """Adds up how the outputs of one way differ from those of another, the `source`."""

    def __init__(self, source: StatisticsSource, criteria: Criteria) -> None:
        self._source, self._criteria, self._outputs = source, criteria, dict[str, OutputSums]()
        self._confidences: tuple[list[Tensor], list[Tensor]] = [], []

    def add(self, batch: Batch, terms: Sequence[Term], own: Mapping[str, Value], other: Mapping[str, Value]) -> None:
        for term in (term for term in terms if term.kind == WHOLE):
            sums = self._outputs.setdefault(term.output, OutputSums(term.output, self._criteria, term.activation))
            rows, sides = Rows.of(batch, term.padding), (own[term.value], other[term.value])
            if sides[0].shape != sides[1].shape:
                sums.mismatch = "its shape differs"
                continue
            sums.add("traced", *sides, {WHOLE: term.metric}, rows)
            scores = [rows.real(side)[0].double() for side in sides]
            if (axis := scores_axis(term.output, scores[1], term.activation)) is not None:
                for found, x in zip(self._confidences, scores, strict=True):
                    found.append((x if are_probabilities(x, axis) else x.softmax(axis)).amax(axis).flatten())

    def record(self) -> OtherStatistics:
        drift = drift_of(self._outputs.values(), self._criteria)
        own, other = (torch.cat(found).mean().item() if found else None for found in self._confidences)
        return OtherStatistics(
            source=self._source,
            relative_error=drift.relative_error,
            predictions=next((output.predictions for output in drift.outputs if output.predictions), None),
            score=drift.score,
            confidence=other,
            confidence_before=own,
        )
