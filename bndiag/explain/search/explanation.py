"""What the search finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from bndiag.exact.edits import AffineEdit, Edits, LayerEdit
from bndiag.explain.causes.correction import Correction, rewrites_of
from bndiag.explain.causes.variant import Variant
from bndiag.graph.nodes import Rewrite


@dataclass(frozen=True, eq=False)
class Guess:
    """A variant in some layers, with its number if it has one, and a `rival` number that fits as well."""

    variant: Variant
    layers: tuple[str, ...]
    value: float = 0.0
    rival: float | None = None

    def explanation(self, originals: Mapping[str, LayerEdit]) -> "Explanation":
        variant, edits = self.variant, guessed_edits([self], originals)
        edits = {layer: edit for layer, edit in edits.items() if variant.suits(originals[layer].norm)} or edits
        cause, how = variant.words(self.value, next(iter(edits.values())))
        return Explanation(variant.rule, cause, how, edits, self.value if variant.has_number else None, source=self)


@dataclass(frozen=True, eq=False)
class Explanation:
    """Edits, or corrections of one mistake, that account for a residual; and how to report them."""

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
    corrections: tuple[Correction, ...] = ()
    unseen: int = 0
    """So many of the corrections have no effect on these inputs."""
    suspects: tuple[str, ...] = ()
    """Where nothing accounts for it: all the parts in which the cause can lie."""
    is_departure: bool = False
    """Whether it is how these layers depart from their source."""

    @classmethod
    def of(cls, corrections: Sequence[Correction], leftover: float | None) -> "Explanation":
        first = corrections[0]
        return cls(first.rule, first.cause, first.theirs, {}, leftover=leftover, corrections=tuple(corrections))

    @property
    def reshapes(self) -> bool:
        return any(correction.reshapes for correction in self.corrections)

    @property
    def corrects(self) -> bool:
        return bool(self.edits or self.corrections)

    @property
    def parts(self) -> tuple[str, ...]:
        """Those changed or, for a finding that nothing corrects, its `place`."""
        corrected = dict.fromkeys(correction.part for correction in self.corrections)
        return (self.place,) if self.place else (*self.edits, *corrected)


def guessed_edits(guesses: Sequence[Guess], originals: Mapping[str, LayerEdit]) -> dict[str, LayerEdit]:
    return {layer: guess.variant.edit(originals[layer], guess.value) for guess in guesses for layer in guess.layers}


def all_edits(explanations: Sequence[Explanation]) -> dict[str, LayerEdit | AffineEdit]:
    return {part: edit for explanation in explanations for part, edit in explanation.edits.items()}


def all_corrections(explanations: Sequence[Explanation]) -> list[Correction]:
    return [correction for explanation in explanations for correction in explanation.corrections]


def all_rewrites(explanations: Sequence[Explanation]) -> list[Rewrite]:
    return rewrites_of(all_corrections(explanations))
