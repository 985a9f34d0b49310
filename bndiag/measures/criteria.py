"""The limits that an output is held to besides the tolerance. docs/verdict.md derives them from published models.

The drift pools all samples and classes, and its size includes offsets on which no prediction depends. So a model can be
ruined within tolerance, and further measures are needed to show it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bndiag.cases.feed import Feed
from bndiag.cases.labels import Truth, read_truth
from bndiag.numerics.formats import FORMATS, FP32
from bndiag.options.settings import DEFAULT_TOLERANCES, INT8, Settings

_RUINED = 0.5
"""An error of half of what it is measured against is too much in any precision."""
_VARIATION_FACTOR, _LEAST_VARIATION = 4, 1e-2
_SLICE_FACTOR, _LEAST_SLICE = 3, 1e-3
"""Each limit is this multiple of the tolerance, and no less than the second number."""
_CLEAR_CHANGES, _ALL_CHANGES = 0.1, 1 / 3
"""The fractions of the clear predictions, and of all labels, that int8 may change."""
_PROBABILITY_SHIFT, _SHIFT_DEVIATION = 0.22, 0.1
"""The mean total variation that int8 may cause, and how much it scatters between predictions."""
_COARSE = 0.1
"""A tolerance from here on is meant for quantisation, whichever side is quantised."""
_ROUNDINGS = 4
"""onnxruntime's Sigmoid is accurate to this many roundoffs of 1, however small the probability."""
_FEW_CHANGES = 7


@dataclass(frozen=True)
class Criteria:
    """`slack` widens every limit where the user allows more drift than int8 gets. `files` names the samples.

    With `trusts_model`, the other side is the suspect.
    """

    precision: str
    tolerance: float
    slack: float = 1.0
    files: Sequence[str] = ()
    truth: Truth | None = None
    trusts_model: bool = False

    @classmethod
    def of(cls, precision: str, tolerance: float, settings: Settings, feed: Feed) -> "Criteria":
        widest = max(DEFAULT_TOLERANCES[precision], DEFAULT_TOLERANCES[INT8])
        slack = max(1.0, (settings.tolerance or 0) / widest)
        return cls(precision, tolerance, slack, feed.files, read_truth(settings, feed))

    @property
    def level(self) -> float:
        """A tighter tolerance than the default asks for less drift, and leaves the other limits as they are."""
        return max(self.tolerance, DEFAULT_TOLERANCES[self.precision])

    @property
    def is_coarse(self) -> bool:
        """Whether probabilities may be quantised, so that small ones say nothing."""
        return self.level >= _COARSE and self.precision != "bf16"

    @property
    def is_exact(self) -> bool:
        """Whether rounding is too fine to change any decision but a tie."""
        return self.level < DEFAULT_TOLERANCES["tf32"]

    @property
    def probability_errors(self) -> tuple[float, float]:
        """The absolute errors of a sound probability near 0, and near 1."""
        return _ROUNDINGS * FP32.unit_roundoff, max(
            _ROUNDINGS * FORMATS.get(self.precision, FP32).unit_roundoff,
            _ROUNDINGS * FP32.unit_roundoff,
            self.level / 10,
        )

    @property
    def variation_limit(self) -> float:
        return min(max(_VARIATION_FACTOR * self.level, _LEAST_VARIATION), _RUINED * self.slack)

    @property
    def slice_limit(self) -> float:
        return min(max(_SLICE_FACTOR * self.level, _LEAST_SLICE), _RUINED * self.slack)

    def shift_limit(self, predictions: int) -> float:
        return self.slack * _PROBABILITY_SHIFT + _SHIFT_DEVIATION / math.sqrt(predictions)

    def clear_changes_limit(self, changed: int, clear: int) -> float:
        """A count scatters by its square root, which is allowed for."""
        if self.is_exact:
            return 0.0
        share = min(self.level / DEFAULT_TOLERANCES[INT8], self.slack)
        return share * _CLEAR_CHANGES + math.sqrt(changed) / clear

    def changes_limit(self, changed: int, total: int) -> float:
        """A few changes may be chance, whatever share they are."""
        return self.slack * _ALL_CHANGES + (math.sqrt(changed) / total if changed <= _FEW_CHANGES else 0)
