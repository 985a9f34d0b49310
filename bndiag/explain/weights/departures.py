"""What the weights of folded layers have shown, as explanations that a re-run can confirm."""

from collections.abc import Iterator, Sequence

from bndiag.exact.edits import LayerEdit
from bndiag.exact.replay import Replay
from bndiag.explain.causes.layer.epsilon import EPSILON
from bndiag.explain.search.anchors import Anchor, Residuals
from bndiag.explain.search.explanation import Explanation, Guess, all_edits
from bndiag.graph.model import Layer
from bndiag.rules.departures import grouped

_LEFT_BY_A_NAMED_ONE, _LEFT_BY_ANOTHER = 1.5, 0.5
"""The most of the difference. A known fault must only do no harm, since a larger one can hide its effect."""
_MOST_TRIED = 8
"""Each costs a run."""


def explanations_of(layers: Sequence[Layer], named: bool) -> Iterator[Explanation]:
    """Those of the departures that are `named`, or of the others. Some cannot be corrected, and have no edit."""
    for group in grouped(layers):
        found = group[0].departure
        if found is None or found.is_named != named:
            continue
        editable = [each for each in group if (each.site or not each.fold) and found.corrects]
        if editable and found.cause == "epsilon":
            guess = Guess(EPSILON, tuple(each.id for each in editable), float(f"{found.wanted.epsilon:.6g}"))
            yield guess.explanation({each.id: LayerEdit.of(each) for each in editable})
        elif editable:
            edits = {each.id: LayerEdit(each.departure.wanted, norm=each.norm) for each in editable if each.departure}
            channels = found.channels if len(editable) == 1 else ()
            yield Explanation(found.rule, found.cause, found.how, edits, channels=channels, is_departure=True)
        value = found.wanted.epsilon if found.cause == "epsilon" else None
        for layer in (each for each in group if each not in editable):
            yield Explanation(
                found.rule, found.cause, found.how, {}, value, found.channels, place=layer.id, is_departure=True
            )


def confirmed(
    replay: Replay, anchors: Sequence[Anchor], known: Sequence[Explanation], named: bool
) -> list[Explanation]:
    """The further ones that the tensors bear out. The other side may share a departure, or make up for it."""
    layers = [layer for layer in replay.program.layers if layer.id not in all_edits(known)]
    doubtful = [explanation for explanation in explanations_of(layers, named) if explanation.edits]
    if not (doubtful and anchors):
        return []
    residuals, most_left = Residuals(replay, anchors, []), _LEFT_BY_A_NAMED_ONE if named else _LEFT_BY_ANOTHER

    def helps(chosen: Sequence[Explanation]) -> bool:
        before, after = (residuals.changed_by(chosen, [*known, *more]) for more in ((), chosen))
        return sum(after.values()) < most_left * sum(before.values())

    return doubtful if helps(doubtful) else [each for each in doubtful[:_MOST_TRIED] if helps([each])]
