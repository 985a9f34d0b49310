"""Another activation function, one too many or too few, and dropout that is still on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bndiag.explain.causes.correction import Correction, Place
from bndiag.explain.causes.step.functions import CLIP, CONFUSED, RELU, Activation, ActivationKind, usual_activations
from bndiag.explain.causes.step.written import Written, activations, inner_values
from bndiag.graph.nodes import SCALING, Chain, Rewrite

RULE = "activation-mismatch"
_SAME_NUMBER = 1e-3
"""A slope may have been written with few digits, or rounded to fp16."""
_LAST_STEPS = ("Sigmoid", "Tanh")
"""After an output, these functions belong to the rule for last steps."""
_RELU6 = Activation(CLIP, (0, 6))


def corrections(place: Place) -> Iterator[Correction]:
    for written in activations(place.replay).get(place.step.name, ()):
        own = written.activation
        for other in (activation for activation in usual_activations() if activation != own):
            yield _replaced(written, other.kind, other.numbers)
        if own.numbers:  # They are the start of a fit.
            yield _replaced(written, own.kind, own.numbers, must_fit=True)
        words = f"applies {own.name}", "applies no activation there", "remove it"
        extra = Correction(RULE, "extra", written.main_step.name, *words, _in_place_of(written, ()), common=True)
        yield replace(extra, may_be_mispaired=True, doubt=_doubt(own, None))
    if _drops_out(place):
        words = "applies dropout", "does not", "call model.eval(), and pass training=self.training to F.dropout"
        rewrite = Rewrite(place.step.name, source=place.variables[0])
        yield Correction(RULE, "dropout", place.part, *words, (rewrite,), common=True)


def unlike(own: Mapping[str, Written], theirs: Mapping[str, Activation]) -> Iterator[Correction]:
    """Yields a correction for each activation that differs from the other side's. Both are keyed by value."""
    for value in (name for name in own if name in theirs):
        activation, other = own[value].activation, theirs[value]
        if activation.kind is not other.kind or not np.allclose(activation.numbers, other.numbers, _SAME_NUMBER, 0):
            yield _replaced(own[value], other.kind, other.numbers)


def _in_place_of(written: Written, chain: Chain) -> tuple[Rewrite, ...]:
    """Each step but the last passes the source on, so the last finds it in whichever of them it reads."""
    carrying = {written.source, *(step.outputs[0] for step in written.steps)}
    return tuple(
        Rewrite(
            step.name,
            source=next(name for name in step.inputs if name in carrying),
            instead=chain if step is written.steps[-1] else (),
        )
        for step in written.steps
    )


def _replaced(written: Written, kind: ActivationKind, numbers: Sequence[float], must_fit: bool = False) -> Correction:
    own, other = written.activation, Activation(kind, tuple(numbers))
    confused = any(own.kind in group and kind in group for group in CONFUSED)
    return Correction(
        RULE,
        "slope" if kind is own.kind and kind is not CLIP else "function",
        written.main_step.name,
        f"applies {own.name}",
        f"applies {other.name}",
        f"use {other.code}",
        _in_place_of(written, other.chain),
        common=confused and (kind is not CLIP or other == _RELU6),
        numbers=other.numbers,
        with_numbers=partial(_replaced, written, kind),
        must_fit=must_fit,
        credible=other.credible,
        doubt=_doubt(own, other),
    )


def _doubt(own: Activation, other: Activation | None) -> str:
    """A clip with bounds of its own guards against outliers. Values within a wider one cannot show that it is gone."""
    is_a_guard = own.kind is CLIP and own.numbers not in CLIP.usual
    is_lifted = other is None or other.kind is RELU
    return "a clip that is wider than these values would look the same" if is_a_guard and is_lifted else ""


def _drops_out(place: Place) -> bool:
    """PyTorch's dropout is recorded as a product with a mask of zeros and one other number, over 1."""
    step = place.step
    if place.node.op == "Dropout":
        return bool(place.value(place.node.operand(2)))
    masks = [name for name in step.inputs if place.is_constant(name)] if step.plain_op == "mul" else []
    if len(masks) != 1 or len(place.variables) != 1:
        return False
    levels = place.value(masks[0]).unique().tolist()
    return len(levels) == 2 and levels[0] == 0 and levels[1] > 1


def missing(place: Place) -> Iterator[Correction]:
    """An activation may be missing before the step, or after it if its result is the one being compared."""
    replay, step = place.replay, place.step
    hidden, site_steps = inner_values(replay), {name for site in replay.sites.values() for name in site.steps[1:]}
    values = [name for name in place.variables if name in replay.computing and step.name not in site_steps]
    follows = [reader.name in activations(replay) for reader in replay.readers.get(step.outputs[0], ())]
    may_end = place.is_last and not (follows and all(follows))  # Otherwise the tensor is likely the next step's.
    for value in [*values, *(step.outputs[:1] if may_end else ())]:
        if replay.producers[value].op in ("FusedConv", "FusedGemm"):  # It has an activation of its own.
            continue
        if value not in hidden and step.outputs[0] not in hidden:
            is_output = value in replay.program.outputs.values()
            others = (usual for usual in usual_activations() if not (is_output and usual.name in _LAST_STEPS))
            yield from (inserted(place, value, activation.kind, activation.numbers) for activation in others)


def inserted(place: Place, value: str, kind: ActivationKind, numbers: Sequence[float]) -> Correction:
    replay, step, other = place.replay, place.step, Activation(kind, tuple(numbers))
    source, known = replay.producers[value], activations(replay)
    if source is step:
        rewrite = Rewrite(step.name, after=other.chain, stage=SCALING)
    else:
        rewrite = Rewrite(step.name, before={value: other.chain}, stage=SCALING)
    follows = source.role in ("batch norm", "convolution", "matrix product") or source.plain_op == "add"
    precedes = source is step or not (step.name in known or step.role == "batch norm")
    return Correction(
        RULE,
        "missing",
        replay.part(value),
        "has no activation after it",
        f"applies {other.name} there",
        f"add {other.code} after it",
        (rewrite,),
        aspect=step.name,
        common=kind is RELU and follows and precedes,
        groups=((value, other), *([(source.op, other)] if follows and precedes else [])),
        numbers=other.numbers,
        with_numbers=partial(inserted, place, value, kind),
        credible=other.credible,
        may_be_mispaired=True,
    )
