"""What the weights of folded layers have shown, as explanations that a re-run can confirm."""

from collections.abc import Iterator, Sequence

from bndiag.comparison.causes.layer.epsilon import EPSILON
from bndiag.comparison.matching.anchors import Anchor
from bndiag.comparison.search.edits import LayerEdit
from bndiag.comparison.search.explanation import Explanation, Guess, all_edits
from bndiag.comparison.search.replay import Replay
from bndiag.comparison.search.residuals import Residuals
from bndiag.graph.model import Layer
from bndiag.rules.departures import grouped

_MOST_LEFT = {True: 1.5, False: 0.5}
"""Of the difference, by whether the departure is named. One that is may only seem useless beside another fault."""
_MOST_TRIED = 8
"""Each costs a run."""


def explanations_of(layers: Sequence[Layer], named: bool) -> Iterator[Explanation]:
    """Those of the departures that are `named`, or of the others. Some cannot be corrected, and have no edit."""
    for group in grouped(layers):
        found = group[0].departure
        if found is None or found.is_named != named:
            continue
        editable = [each for each in group if (each.site or not each.fold) and found.cause != "filters"]
        if editable and found.cause == "epsilon":
            guess = Guess(EPSILON, tuple(each.id for each in editable), float(f"{found.wanted.epsilon:.6g}"))
            yield guess.explanation({each.id: LayerEdit.of(each) for each in editable})
        elif editable:
            edits = {each.id: LayerEdit(each.departure.wanted, norm=each.norm) for each in editable if each.departure}
            channels = found.channels if len(editable) == 1 else ()
            yield Explanation(found.rule, found.cause, found.how, edits, channels=channels, is_departure=True)
        value = found.wanted.epsilon if found.cause == "epsilon" else None
        for each in (each for each in group if each not in editable):
            yield Explanation(
                found.rule, found.cause, found.how, {}, value, found.channels, place=each.id, is_departure=True
            )


def confirmed(replay: Replay, anchors: Sequence[Anchor], known: Sequence[Explanation]) -> list[Explanation]:
    """The further ones that the tensors bear out. The other side may share a departure, or make up for it."""
    layers = [each for each in replay.program.layers if each.departure and each.id not in all_edits(known)]
    if not (layers and anchors):
        return []
    residuals, found = Residuals(replay, anchors, []), list[Explanation]()

    def helps(chosen: Sequence[Explanation], named: bool) -> bool:
        before, after = (residuals.changed_by(chosen, [*known, *found, *more]) for more in ((), chosen))
        return sum(after.values()) < _MOST_LEFT[named] * sum(before.values())

    for named in (True, False):
        if doubtful := [each for each in explanations_of(layers, named) if each.edits]:
            singly = (each for each in doubtful[:_MOST_TRIED] if len(doubtful) > 1 and helps([each], named))
            found += doubtful if helps(doubtful, named) else list(singly)
    return found
