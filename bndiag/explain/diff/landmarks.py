"""The steps with weights, by which two graphs can be paired even where their values have parted."""

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.explain.weights.directions import SAME_DIRECTION, SAME_NAME, SAME_SHAPE, Directions, aligned
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer
from bndiag.graph.steps import Step
from bndiag.runtimes.program import is_float

_WITH_WEIGHTS = re.compile(r"gather|embedding|lstm|gru|rnn.*")
_SAME_VECTOR = 0.02
"""Two norms have the same scale if they are this near, as they are even after rounding to bf16."""


@dataclass(frozen=True, eq=False)
class Weighted:
    """A step with a `weight`, or a norm `layer`. Its `steps` read `value`, and `end` is its result with any bias."""

    steps: tuple[Step, ...]
    value: str
    end: str
    kind: Hashable
    names: frozenset[str]
    weight: str = ""
    layer: Layer | None = None

    @property
    def readers(self) -> frozenset[str]:
        return frozenset(step.name for step in self.steps if self.value in step.inputs)


def float_constants(replay: Replay, step: Step) -> Iterator[tuple[str, Tensor]]:
    """Those of more than one number."""
    constants = ((name, replay.program.constant(name)) for name in step.inputs if replay.is_constant(name))
    return ((name, value) for name, value in constants if is_float(value) and value.numel() > 1)


def weighted_steps(replay: Replay) -> Iterator[Weighted]:
    program, norms = replay.program, {site.steps[0]: site for site in replay.sites.values() if not site.folded}
    for step in (step for step in replay.steps if not step.given):
        if (site := norms.get(step.name)) and site.input in step.inputs:
            layer, steps = replay.layers[site.layer], tuple(replay.step(name) for name in site.steps)
            names = frozenset(filter(None, (layer.id, program.provenance(step).module)))
            yield Weighted(steps, site.input, site.output, (layer.norm.kind, layer.channel_count), names, layer=layer)
        elif step.is_product or _WITH_WEIGHTS.fullmatch(step.plain_op):
            weights = sorted(float_constants(replay, step), key=lambda constant: -constant[1].numel())
            data = [name for name in step.inputs if name in replay.computing or name in program.inputs]
            if weights and data:
                name, weight = weights[0]
                names = frozenset(filter(None, (step.name, program.provenance(step).module, program.stored_as(name))))
                kind = tuple(sorted(size for size in weight.shape if size > 1))
                yield Weighted((step,), data[0], _after_the_bias(replay, step), kind, names, name)


def _after_the_bias(replay: Replay, step: Step) -> str:
    """One side may have folded in what the other adds or normalises next."""
    end, sites = step.outputs[0], {site.input: site for site in replay.sites.values() if not site.folded}
    while len(readers := replay.readers.get(end, ())) == 1:
        if (site := sites.get(end)) and replay.layers[site.layer].norm.stores_statistics:
            return site.output
        if readers[0].plain_op != "add" or not any(replay.is_constant(name) for name in readers[0].inputs):
            break
        end = readers[0].outputs[0]
    return end


@dataclass(frozen=True, eq=False)
class Landmark:
    """A step of the model, the other side's that stands in its place, and those that have its weight."""

    own: Weighted
    aligned: Weighted | None
    parallel: tuple[Weighted, ...]

    @property
    def candidates(self) -> list[Weighted]:
        """The steps that it may correspond to, likeliest first."""
        first = [self.aligned] if self.aligned in self.parallel else []
        return [step for step in dict.fromkeys([*first, *self.parallel, self.aligned]) if step]

    @property
    def has_anothers_weight(self) -> bool:
        """Whether its place and its name are those of one step, and its weight is that of another."""
        if self.aligned is None or self.own.layer or self.aligned in self.parallel:
            return False
        return bool(self.parallel and self.own.names & self.aligned.names)


def landmarks(own: Replay, other: Replay) -> dict[str, Landmark]:
    """By the name of each one's first step."""
    ours, theirs = list(weighted_steps(own)), list(weighted_steps(other))
    parallel = _parallel(own, ours, other, theirs)

    def scores(row: int) -> list[float]:
        step, same = ours[row], set(parallel[ours[row]])
        found = (SAME_DIRECTION if rival in same else SAME_SHAPE * (rival.kind == step.kind) for rival in theirs)
        return [x and x + SAME_NAME * bool(rival.names & step.names) for x, rival in zip(found, theirs, strict=True)]

    pairs = aligned(len(ours), len(theirs), scores)
    return {
        step.steps[0].name: Landmark(step, theirs[pairs[row]] if row in pairs else None, tuple(parallel[step]))
        for row, step in enumerate(ours)
    }


def _parallel(
    own: Replay, ours: Sequence[Weighted], other: Replay, theirs: Sequence[Weighted]
) -> Mapping[Weighted, list[Weighted]]:
    index, products = Directions(), [step for step in theirs if step.weight]
    for step in products:
        index.add(to_array(other.program.constant(step.weight)))
    found = {}
    for step in ours:
        if step.layer:
            found[step] = [rival for rival in theirs if rival.kind == step.kind and _is_alike(step.layer, rival.layer)]
        else:
            found[step] = [products[at] for at in index.parallel_to(to_array(own.program.constant(step.weight)))]
    return found


def _is_alike(own: Layer, other: Layer | None) -> bool:
    assert other is not None
    a, b = (np.concatenate([layer.parameters.scale, layer.parameters.bias]) for layer in (own, other))
    with np.errstate(all="ignore"):
        return a.shape == b.shape and bool(np.linalg.norm(a - b) <= _SAME_VECTOR * np.linalg.norm(b))
