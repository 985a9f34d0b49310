"""What the search finds: guesses about layers, and the explanations that are reported."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor

from bndiag.exact.edits import AffineEdit, Edits, LayerEdit
from bndiag.explain.causes.correction import Correction, rewrites_of
from bndiag.explain.causes.variant import Variant
from bndiag.graph.nodes import Rewrite
from bndiag.rules.evidence import Difference
from bndiag.runtimes.grafted import Graft
from bndiag.sides.side import Role
from bndiag.support.wording import some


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
        value = self.value if variant.has_number else None
        return Explanation(variant.rule, cause, how, edits, value, rival=self.rival, source=self)


@dataclass(frozen=True, eq=False)
class Explanation(Difference):
    """A difference while it is searched for, with the guess or the corrections that account for its residual.

    Its `parts`, `own`, `line` and `rewrites` follow from its edits and corrections, if it has any. `describe` sets its
    `side`.
    """

    edits: Edits = field(default_factory=dict)
    _: KW_ONLY
    side: Role = "reference"
    source: Guess | None = None
    corrections: tuple[Correction, ...] = ()
    place: str | None = None
    """This is the part to report where nothing corrects the difference."""
    offsets: Mapping[str, Tensor] = field(default_factory=dict)
    """Where no edit accounts for the residual, this holds the error itself, by value, so that its effect can be run."""

    def __post_init__(self) -> None:
        corrected = dict.fromkeys(correction.part for correction in self.corrections)
        vars(self).update(
            parts=(self.place,) if self.place else (*self.edits, *corrected) or self.parts,
            own=self.corrections[0].own if self.corrections else self.own,
            line=_lines(self.corrections) or self.line,
            rewrites=rewrites_of(self.corrections),
            doubt=next((correction.doubt for correction in self.corrections if correction.doubt), ""),
        )

    @classmethod
    def of(cls, corrections: Sequence[Correction], leftover: float | None) -> "Explanation":
        first = corrections[0]
        return cls(first.rule, first.cause, first.theirs, leftover=leftover, corrections=tuple(corrections))

    @property
    def reshapes(self) -> bool:
        return any(rewrite.reshapes for rewrite in self.rewrites)

    @property
    def corrects(self) -> bool:
        return bool(self.edits or self.corrections or self.grafts)


def _lines(corrections: Sequence[Correction]) -> str:
    """One mistake can need different numbers in different steps. Each line of code then names its steps."""
    parts: dict[str, dict[str, None]] = defaultdict(dict)
    for correction in corrections:
        parts[correction.line][correction.part] = None
    return "; ".join(f"in {some(places)}, {line}" if len(parts) > 1 else line for line, places in parts.items())


def guessed_edits(guesses: Sequence[Guess], originals: Mapping[str, LayerEdit]) -> dict[str, LayerEdit]:
    return {layer: guess.variant.edit(originals[layer], guess.value) for guess in guesses for layer in guess.layers}


def all_edits(explanations: Sequence[Explanation]) -> dict[str, LayerEdit | AffineEdit]:
    return {part: edit for explanation in explanations for part, edit in explanation.edits.items()}


def all_corrections(explanations: Sequence[Explanation]) -> list[Correction]:
    return [correction for explanation in explanations for correction in explanation.corrections]


def all_rewrites(explanations: Sequence[Explanation]) -> list[Rewrite]:
    return rewrites_of(all_corrections(explanations))


def all_grafts(explanations: Sequence[Explanation]) -> list[Graft]:
    return [graft for explanation in explanations for graft in explanation.grafts]
