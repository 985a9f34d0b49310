"""What a comparison says of its pairs: how far each is off, and which layers and products were judged alone."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.explain.search.anchors import Anchor
from bndiag.graph.steps import Step
from bndiag.records import Comparison, Pair
from bndiag.runtimes.program import Program
from bndiag.sides.matching.candidates import Match

_INTEGER_PRODUCTS = (
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "QGemm"),
    *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits"),
)


def with_pairs(
    of_outputs: Comparison,
    replay: Replay,
    matches: Sequence[Match],
    anchors: Sequence[Anchor],
    residuals: Mapping[str, float],
) -> Comparison:
    """Lists the pairs in running order. Outputs that are no anchors, such as integers, come last."""
    accumulated, keys = _accumulated(replay, anchors, of_outputs.role), {match.key for match in matches}
    pairs = [
        Pair(
            other=match.key,
            model=replay.part(match.value),
            matched_by=match.by,
            transposed=match.orientation != "same",
            residual=residuals.get(match.value),
            accumulated_error=accumulated.get(match.value),
        )
        for match in sorted((m for m in matches if m.value in replay.producers), key=lambda m: replay.position(m.value))
    ]
    pairs += [pair for pair in of_outputs.pairs if pair.other not in keys]
    return replace(of_outputs, pairs=tuple(pairs), coverage=_coverage(replay, [anchor.value for anchor in anchors]))


def _accumulated(replay: Replay, anchors: Sequence[Anchor], role: str) -> dict[str, float]:
    """Measures against the same run as the drift: the actual one for a reference, the exact one for a suspect."""
    by_value, found = {anchor.value: anchor for anchor in anchors}, dict[str, float]()

    def observe(name: str, value: Tensor) -> None:
        if name in by_value and value.shape == by_value[name].target.shape:
            found[name] = by_value[name].residual(value)

    if role == "actual":
        replay.run(observe=observe)
    else:
        for name in by_value:
            observe(name, replay.actual[name])
    return found


def counted_parts(program: Program, steps: Iterable[Step]) -> set[tuple[str, str]]:
    """The layers and products among these steps, each after its kind. A folded convolution is one of both."""
    found = set()
    for step in steps:
        if layer := program.layer_by_id.get(program.part_of.get(step.name, "")):
            found.add(("batch norms" if layer.norm.stores_statistics else "other norms", layer.id))
        if step.is_product or step.op in _INTEGER_PRODUCTS:
            found.add(("products", step.name))
    return found


def _coverage(replay: Replay, values: Iterable[str]) -> dict[str, tuple[int, int]]:
    """A layer or product is judged alone if no other of its kind lies between it and a matched tensor."""
    anchored, alone = set(values), set[tuple[str, str]]()
    for value in anchored:
        parts = counted_parts(replay.program, replay.upstream([value], anchored))
        sizes = Counter(kind for kind, _ in parts)
        alone.update((kind, part) for kind, part in parts if sizes[kind] == 1)
    judged, totals = (
        Counter(kind for kind, _ in parts) for parts in (alone, counted_parts(replay.program, replay.steps))
    )
    return {kind: (judged[kind], total) for kind, total in sorted(totals.items())}
