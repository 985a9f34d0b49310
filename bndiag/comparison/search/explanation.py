"""What the search finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from bndiag.comparison.causes.variant import Variant
from bndiag.comparison.search.edits import AffineEdit, Edits, LayerEdit


@dataclass(frozen=True, eq=False)
class Guess:
    """A variant in some layers, with its number if it has one, and a `rival` number that fits as well."""

    variant: Variant
    layers: tuple[str, ...]
    value: float = 0.0
    rival: float | None = None

    def explanation(self, originals: Mapping[str, LayerEdit]) -> "Explanation":
        variant, edits = self.variant, guessed_edits([self], originals)
        cause, how = variant.words(self.value, edits[self.layers[0]])
        return Explanation(variant.rule, cause, how, edits, self.value if variant.has_number else None, source=self)


@dataclass(frozen=True, eq=False)
class Explanation:
    """Edits that account for a residual, and how to report them."""

    rule: str
    cause: str
    how: str
    edits: Edits
    value: float | None = None
    channels: tuple[int, ...] = ()
    source: Guess | None = None
    residual: float | None = None
    leftover: float | None = None
    place: str | None = None
    offsets: Mapping[str, Tensor] = field(default_factory=dict)
    """Where no edit accounts for it: the residual itself, by value, so that its effect can be measured."""

    @property
    def parts(self) -> tuple[str, ...]:
        """Those edited or, for a finding that no edit corrects, its `place`."""
        return (self.place,) if self.place else tuple(self.edits)


def guessed_edits(guesses: Sequence[Guess], originals: Mapping[str, LayerEdit]) -> dict[str, LayerEdit]:
    return {layer: each.variant.edit(originals[layer], each.value) for each in guesses for layer in each.layers}


def all_edits(explanations: Sequence[Explanation]) -> dict[str, LayerEdit | AffineEdit]:
    return {part: edit for each in explanations for part, edit in each.edits.items()}
