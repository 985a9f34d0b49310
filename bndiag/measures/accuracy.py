"""Both sides' accuracy, or the user's own score, and the drop that the samples prove."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bndiag.cases.labels import Truth
from bndiag.errors import BndiagError, OptionError, summarize
from bndiag.formats.pytorch.module import users_code
from bndiag.formats.pytorch.weights import to_array
from bndiag.numerics.formats import Array, has_fractions
from bndiag.records import Score
from bndiag.support.wording import count, some, spell_shape

_RESAMPLES, _RESAMPLES_OF_A_METRIC = 2000, 200
"""The interval is a paired bootstrap's. The user's function may be slow, so it is called less often."""
_TAIL = 0.025
_UNSEEN = 3
"""What happens in none of n samples can still happen in 3 of n, at the same confidence."""


@dataclass(frozen=True)
class Answers:
    """One batch of an output on both sides, with a row for each sample. `classes` is how many they choose from."""

    own: Array
    theirs: Array
    classes: int | None = None

    @classmethod
    def of(cls, actual: Tensor, expected: Tensor, truth: Truth, axis: int | None, threshold: float) -> "Answers":
        """A metric gets the outputs.

        For the accuracy, scores along `axis`, or one against `threshold`, give a class.
        """
        if truth.metric or not expected.is_floating_point():
            return cls(to_array(actual), to_array(expected))
        if axis is not None:
            return cls(to_array(actual.argmax(axis)), to_array(expected.argmax(axis)), expected.shape[axis])
        return cls(to_array(actual > threshold), to_array(expected > threshold), 2)


def score(answers: Mapping[str, Sequence[Answers]], truth: Truth) -> tuple[str, Score] | None:
    """Also returns the output that is charged with a drop. Raises `BndiagError` if nothing can be scored."""
    if truth.metric:
        with nullcontext() if truth.asked else suppress(BndiagError):
            samples, measure = _by_metric(answers, truth)
            return next(iter(answers)), _with_interval(measure, samples, truth)
        return None
    for label, batches in answers.items():
        if (counts := _right_answers(batches, truth)) is not None:
            return label, _with_interval(_by_accuracy(counts), len(counts), truth)
    if not truth.asked:
        return None
    assert truth.labels is not None
    held = f"{count(truth.classes, 'folder')}" if truth.classes else spell_shape(truth.labels.shape)
    raise OptionError(
        "labels",
        f"--labels ({held}) are not the classes of any output ({some(answers)}); give each sample the index of its "
        "class, or score the outputs yourself with --metric",
    )


def _right_answers(batches: Sequence[Answers], truth: Truth) -> Array | None:
    """For each sample: the model's right answers, the other side's, and all. A negative label is left out."""
    assert truth.labels is not None
    labels, classes, found = truth.labels, batches[0].classes, []
    is_one_hot = labels.ndim == 2 and labels.shape[1] == classes and batches[0].own[0].size == 1
    labels = labels.argmax(1) if is_one_hot else labels
    if has_fractions(labels) or (classes and (labels.max() >= classes or truth.classes not in (None, classes))):
        return None
    for batch in batches:
        own, labels = labels[: len(batch.own)], labels[len(batch.own) :]
        if own.size != batch.own.size or not own.size:
            return None
        own, *sides = (array.reshape(len(own), -1) for array in (own, batch.own, batch.theirs))
        found.append(np.stack([*((side == own).sum(1) for side in sides), (own >= 0).sum(1)], axis=1))
    return None if len(labels) else np.concatenate(found)


def _by_accuracy(counts: Array) -> Callable[[Array], tuple[float, float]]:
    def measure(picks: Array) -> tuple[float, float]:
        own, theirs, total = np.bincount(picks, minlength=len(counts)) @ counts
        return own / max(total, 1), theirs / max(total, 1)

    return measure


def _by_metric(
    answers: Mapping[str, Sequence[Answers]], truth: Truth
) -> tuple[int, Callable[[Array], tuple[float, float]]]:
    """The function gets the one output or a dict of all, and the labels."""
    try:
        own = {label: np.concatenate([batch.own for batch in batches]) for label, batches in answers.items()}
        theirs = {label: np.concatenate([batch.theirs for batch in batches]) for label, batches in answers.items()}
    except ValueError:
        raise OptionError(
            "metric", "--metric needs outputs of one shape in every batch; pad the inputs to one size"
        ) from None
    lengths = {len(array) for array in (*own.values(), *([] if truth.labels is None else [truth.labels]))}
    if len(lengths) != 1:
        raise OptionError("metric", "--metric needs outputs with a row for each sample; choose such with --outputs")

    def call(outputs: Mapping[str, Array], picks: Array) -> float:
        assert truth.metric is not None
        picked = {label: array[picks] for label, array in outputs.items()}
        labels = None if truth.labels is None else truth.labels[picks]
        try:
            with users_code():
                return float(
                    truth.metric(*picked.values(), labels) if len(picked) == 1 else truth.metric(picked, labels)
                )
        except Exception as error:
            if len(np.unique(picks)) < len(picks):  # A resample may lack a class that the function needs.
                return math.nan
            raise OptionError("metric", f"--metric failed: {type(error).__name__}: {summarize(error)}") from error

    return lengths.pop(), lambda picks: (call(own, picks), call(theirs, picks))


def _with_interval(measure: Callable[[Array], tuple[float, float]], samples: int, truth: Truth) -> Score:
    own, theirs = measure(np.arange(samples))
    if not math.isfinite(theirs):
        raise OptionError("metric", f"--metric gives {theirs} for the reference; it must give a finite number")
    random, resamples = np.random.default_rng(0), _RESAMPLES_OF_A_METRIC if truth.metric else _RESAMPLES
    scores = np.array([measure(random.integers(samples, size=samples)) for _ in range(resamples)])
    drops = scores[:, 1] - scores[:, 0]
    drops = drops[np.isfinite(drops)]
    least, most = np.quantile(drops, [_TAIL, 1 - _TAIL]) if drops.size and math.isfinite(own) else (math.inf,) * 2
    most = max(most, theirs - own + _UNSEEN / samples * (abs(theirs) if truth.metric else 1))
    return Score(
        name=truth.name,
        model=float(own),
        reference=float(theirs),
        samples=samples,
        least_drop=float(least),
        most_drop=float(most),
        max_drop=truth.max_drop,
    )
