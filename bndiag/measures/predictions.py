"""Counting the predictions that differ. Near ties flip in sound models too, so clear predictions are counted apart."""

import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from bndiag.measures.criteria import Criteria
from bndiag.measures.metric import LEAST_PROBABILITY, class_axis
from bndiag.numerics.formats import Array
from bndiag.records import Measure, PredictionKind, Predictions

_SUM_SLACK = 1e-2
"""How far from 1 probabilities may sum. bf16 keeps little more than two digits."""
_NOT_SCORES = re.compile("embed|feat|hidden|pool|box|coord", re.IGNORECASE)
_SCORES = re.compile("logit", re.IGNORECASE)
_VOCABULARY, _WIDER_THAN_ANY_STATE = 256, 20_000
"""Scores at each position are those of tokens from the first size on, and whatever their name from the second."""
_CLEAR_LEAD, _USUAL_SPREAD = 1.0, 4.0
"""A prediction is clear if its logit leads by the first number.

Logits that spread beyond the second are scaled down.
"""
_FEWEST_LOST = 8
"""A class is lost if the reference clearly gives it in so many samples, and the model in none of them."""


def scores_axis(name: str, expected: Tensor, activation: str | None) -> int | None:
    """The axis of the classes, if this output is class scores: probabilities, a matrix, or named as logits."""
    if expected.ndim < 2 or not expected.numel():
        return None
    if axis := class_axis(expected, _SUM_SLACK):
        return axis
    axis = 1 if expected.ndim != 3 else 2
    if expected.shape[axis] < 2 or _NOT_SCORES.search(name) or activation == "sigmoid":
        return None
    is_scores = expected.ndim == 2 or activation or _SCORES.search(name)
    return axis if is_scores or (expected.ndim == 3 and expected.shape[2] >= _WIDER_THAN_ANY_STATE) else None


def are_probabilities(expected: Tensor, axis: int) -> bool:
    return class_axis(expected, _SUM_SLACK) == axis


def kind_of_scores(expected: Tensor, axis: int) -> PredictionKind:
    return "tokens" if expected.ndim == 3 == axis + 1 and expected.shape[2] >= _VOCABULARY else "classes"


class Tally:
    """The predictions of one run of one output."""

    def __init__(self, kind: PredictionKind) -> None:
        self.kind, self.total, self.changed, self.clear, self.clear_changed = kind, 0, 0, 0, 0
        self.overlapping = 0
        """Changed detections that overlap one of the other side's."""
        self._shift = 0.0
        self._given, self._lost = Counter[int](), Counter[int]()

    def add(self, changed: Tensor, clear: Tensor) -> None:
        self.total, self.changed = self.total + changed.numel(), self.changed + int(changed.sum())
        self.clear, self.clear_changed = (
            self.clear + int(clear.sum()),
            self.clear_changed + int((changed & clear).sum()),
        )

    def add_scores(self, actual: Tensor, expected: Tensor, axis: int, owners: Array, is_probability: bool) -> None:
        """`owners` has the sample of each index along the first axis."""
        actual, expected = actual.movedim(axis, -1), expected.movedim(axis, -1)
        logits = expected.clamp(min=LEAST_PROBABILITY).log() if is_probability else expected
        if not is_probability:
            temperature = (logits.nan_to_num(0, 0, 0).std(-1).median() / _USUAL_SPREAD).clamp(min=1)
            logits, own_shares = logits / temperature, (actual / temperature).softmax(-1)
        shifts = actual - expected if is_probability else own_shares - logits.softmax(-1)
        self._shift += float(shifts.abs().nansum()) / 2
        best, own, theirs = logits.topk(2).values, actual.argmax(-1), expected.argmax(-1)
        clear = best[..., 0] - best[..., 1] >= _CLEAR_LEAD
        self.add((own != theirs) | (actual.isnan() | expected.isnan()).any(-1), clear)
        classes = expected.shape[-1]
        first = torch.as_tensor(owners, device=own.device).reshape(-1, *[1] * (own.ndim - 1)) * classes
        given = (first + theirs)[clear].unique()
        self._given.update((given % classes).tolist())
        self._lost.update((given[~torch.isin(given, first + own)] % classes).tolist())

    def record(self) -> Predictions:
        return Predictions(
            kind=self.kind,
            total=self.total,
            changed=self.changed,
            clear=self.clear,
            clear_changed=self.clear_changed,
            same_up_to_nms=self.kind == "detections" and 0 < self.changed == self.overlapping,
        )

    def measures(self, criteria: Criteria) -> Iterator[Measure]:
        if self.clear:
            limit = criteria.clear_changes_limit(self.clear_changed, self.clear)
            message = f"{self.clear_changed:,} of the {self.clear:,} clear ones did"
            yield Measure(name="clear-predictions", value=self.clear_changed / self.clear, limit=limit, message=message)
        if self.total and self.kind in ("labels", "detections"):
            limit, message = criteria.changes_limit(self.changed, self.total), "ties cannot account for so many"
            yield Measure(name="predictions", value=self.changed / self.total, limit=limit, message=message)
        elif self.total:
            shift, limit = self._shift / self.total, criteria.shift_limit(self.total)
            message = f"{shift:.0%} of the probability went to other {self.kind}"
            yield Measure(name="total-variation", value=shift, limit=limit, message=message)
        if lost := [label for label, times in self._lost.most_common() if times == self._given[label]]:
            times = self._lost[lost[0]]
            message = f"class {lost[0]} is given in none of the {times:,} samples that clearly have it"
            limit = float(_FEWEST_LOST - 1 if criteria.slack == 1 else times)
            yield Measure(name="lost-class", value=times, limit=limit, message=message)
