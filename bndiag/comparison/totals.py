"""The drift against the other side, added up over the batches."""

import math
from collections import defaultdict

import numpy as np
from torch import Tensor

from bndiag.analysis.error_sums import peak, worst
from bndiag.comparison.anchors import Anchor
from bndiag.numerics.formats import Array
from bndiag.records import Drift, OutputDrift


class DriftTotals:
    """The drift of each output over all batches, for each run that is judged."""

    def __init__(self) -> None:
        self._squares: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(2))
        self._max_abs: dict[str, float] = {}
        self._activations: dict[str, str | None] = {}

    def add(self, label: str, run: str, anchor: Anchor, computed: Tensor) -> None:
        self._squares[label, run] += np.square([anchor.drift(computed) * anchor.size, anchor.size])
        error = (computed.double() - anchor.target).masked_fill(computed.isneginf() & anchor.target.isneginf(), 0)
        self._max_abs[label] = worst(peak(error), self._max_abs.get(label, 0))
        self._activations[label] = anchor.activation

    def drift(self, partial: bool) -> Drift:
        errors = {key: math.sqrt(error / size) for key, (error, size) in self._squares.items()}
        outputs = tuple(
            OutputDrift(
                name=label,
                relative_error=worst(errors[label, "traced"], errors.get((label, "deployed"), 0)),
                max_abs_error=max_abs_error,
                traced_error=errors[label, "traced"],
                deployed_error=errors.get((label, "deployed")),
                activation=self._activations[label],
            )
            for label, max_abs_error in self._max_abs.items()
        )
        return Drift(
            relative_error=worst(*(each.relative_error for each in outputs)),
            max_abs_error=worst(*self._max_abs.values()),
            explained=None,
            outputs=outputs,
            partial=partial,
        )
