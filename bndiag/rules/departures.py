"""The findings for layers that differ from their source. Several rules share them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bndiag.graph.model import Layer
from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch
from bndiag.support.wording import count, some

_GAIN = "gain = scale / sqrt(variance + epsilon)"
_A_HABIT = 3
"""From so many layers on, one known fault is one finding."""


def grouped(layers: Sequence[Layer]) -> list[list[Layer]]:
    """The layers that depart from their source, with those together that do so in one known way."""
    groups: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        if found := layer.departure:
            epsilons = (f"{layer.epsilon:.1e}", found.wanted.epsilon) if found.cause == "epsilon" else ()
            groups[(found.how, epsilons) if found.is_named else layer].append(layer)
    return [
        part for group in groups.values() for part in ([group] if len(group) >= _A_HABIT else [[one] for one in group])
    ]


def check(rule: str, evidence: Evidence) -> Iterator[Finding]:
    """Against --source. The tensors of a reference have a say too, so a comparison reports its own."""
    if not (source := evidence.measured.origin.source):
        return
    for layers in grouped(evidence.layers):
        if (found := layers[0].departure) and found.rule == rule:
            yield Finding(
                rule=rule,
                severity="error",
                layer=layers[0].id if len(layers) == 1 else None,
                channels=found.channels if len(layers) == 1 else (),
                message=_message(layers, source),
                remedy=_remedy(layers[0]),
                cause=found.cause,
                fitted_epsilon=found.wanted.epsilon if found.cause == "epsilon" else None,
                steps=tuple(layer.id for layer in layers),
            )


def report(difference: Difference, evidence: Evidence) -> Finding:
    layers = [layer for layer in evidence.layers if layer.id in difference.parts]
    message = _message(layers, evidence.measured.origin.source or "the reference")
    return mismatch(difference, evidence, message, _remedy(layers[0]), fitted_epsilon=difference.value)


def folded_epsilon(layer: Layer) -> str:
    """For example "epsilon 1e-05" or "an epsilon between 0 and 4e-05"."""
    if layer.fold is None or layer.has_epsilon:
        return f"epsilon {layer.epsilon:.4g}"
    return "an epsilon between {:.2g} and {:.2g}".format(*layer.fold.epsilon_range)


def subject(layers: Sequence[Layer]) -> str:
    """For example "bn2, as folded into conv2,"."""
    first = layers[0]
    if len(layers) > 1:
        return f"each of {count(len(layers), 'layer')} ({some((layer.name for layer in layers), 2)})"
    return f"{first.name}, as folded into {first.fold.steps[0]}," if first.fold else "this layer"


def _message(layers: Sequence[Layer], source: str) -> str:
    first, found = layers[0], layers[0].departure
    assert found is not None
    if found.cause == "epsilon":
        return f"{subject(layers)} uses {folded_epsilon(first)}, but {source} has {found.wanted.epsilon:.4g}"
    if found.is_named:
        return f"{subject(layers)} differs from {source}: {'the fold' if first.fold else 'it'} {found.how}"
    channels = f", in {len(found.channels)} of {first.channel_count} channels" if found.channels else ""
    return f"{subject(layers)} differs from {source}{channels}: it {found.how}"


def _remedy(layer: Layer) -> str:
    found = layer.departure
    assert found is not None
    by_fix = "; or let bndiag fix fold it again" if layer.site and layer.fold and found.is_certain else ""
    if found.cause == "epsilon":
        return f"set epsilon to {found.wanted.epsilon:.4g} and export again{by_fix}"
    if found.rule == "parameter-mismatch":
        return f"check that this checkpoint is the one that was exported, and how its weights were loaded{by_fix}"
    return f"fold as weight * gain and (conv_bias - mean) * gain + bias, where {_GAIN}{by_fix}"
