"""Other pooling: the maximum or the mean, whether padding counts, and whether a last partial window is kept."""

from collections.abc import Iterator
from dataclasses import replace

from bndiag.explain.causes.correction import Correction, Place
from bndiag.explain.causes.step.windows import POOLS, Window
from bndiag.graph.nodes import Rewrite

RULE = "pooling-mismatch"
_PAIRS = ("MaxPool", "AveragePool"), ("GlobalMaxPool", "GlobalAveragePool"), ("ReduceMax", "ReduceMean")
_OTHER_KIND = {own: other for pair in _PAIRS for own, other in (pair, pair[::-1])}
_COUNTING = "leaves the padding out of the mean", "counts the padding in the mean"
_ROUNDING = "drops a last, partial window", "keeps a last, partial window"


def corrections(place: Place) -> Iterator[Correction]:
    node = place.node
    if node.op in POOLS:
        window = Window.of(place)
        if node.op == "AveragePool":
            yield _switched(place, "count_include_pad", _COUNTING)
        if replace(window, ceil_mode=not window.ceil_mode).output != window.output:
            yield _switched(place, "ceil_mode", _ROUNDING, reshapes=True)
    if node.op in _OTHER_KIND:
        yield from _other_kind(place)


def _switched(place: Place, name: str, words: tuple[str, str], reshapes: bool = False) -> Correction:
    other = 0 if place.node.attributes.get(name) else 1
    rewrite = Rewrite(place.step.name, attributes={name: other}, reshapes=reshapes)
    own, theirs = f"{words[1 - other]} ({name}={1 - other})", f"{words[other]} ({name}={other})"
    cause, line = name.replace("_", "-"), f"use {name}={bool(other)}"
    return Correction(RULE, cause, place.part, own, theirs, line, (rewrite,), aspect=name, common=True)


def _other_kind(place: Place) -> Iterator[Correction]:
    op = _OTHER_KIND[place.node.op]
    own, theirs = ("mean", "maximum") if "Max" in op else ("maximum", "mean")
    name = f"{'Max' if 'Max' in op else 'Avg'}Pool"
    for counted in (0, 1) if op == "AveragePool" else (None,):
        attributes = {"count_include_pad": counted, "storage_order": None, "dilations": None} if op in POOLS else {}
        line = (
            f"the {name} of the same window"
            if op in POOLS
            else f"x.{'amax' if 'Max' in op else 'mean'} over the same axes"
        )
        line += "" if counted is None else f" with count_include_pad={bool(counted)}"
        yield Correction(
            RULE,
            "kind",
            place.part,
            f"takes the {own}",
            f"takes the {theirs}" + (", padding included" if counted else ""),
            f"use {line}",
            (Rewrite(place.step.name, op, attributes),),
            aspect="count_include_pad",
            common=True,
        )
