"""How the other side of a comparison was matched, in the terminal."""

from rich.console import Console

from bndiag.records import Comparison
from bndiag.reports.phrases import figure
from bndiag.rules.ranking import size_for_sorting
from bndiag.support.wording import count
from bndiag_cli.terminal import print_labelled, print_table, shorten, text

_TOP_PAIRS = 4
_KINDS = {"batch norms": "BN layers", "products": "convolutions and matrix products"}


def show_matching(console: Console, comparison: Comparison) -> None:
    pairs = comparison.pairs
    total = count(len(pairs) + len(comparison.unmatched), comparison.unit)
    parts = [f"{comparison.path}: {len(pairs):,} of {total} matched"]
    if transposed := sum(each.transposed for each in pairs):
        parts.append(f"{transposed} of them transposed")
    if guessed := sum(each.matched_by in ("shape", "order") for each in pairs):
        parts.append(f"{guessed} by shape or order alone")
    print_labelled(console, "ref" if comparison.role == "reference" else "actual", ", ".join(parts))
    if comparison.coverage:
        judged = (f"{alone} of {every} {_KINDS[kind]}" for kind, (alone, every) in comparison.coverage.items())
        print_labelled(console, "covers", f"{', '.join(judged)} one by one")


def show_pairs(console: Console, comparison: Comparison, everything: bool) -> None:
    """All pairs in running order, or those that depart most."""
    measured = [each for each in comparison.pairs if each.residual is not None]
    pairs = (
        comparison.pairs
        if everything
        else sorted(measured, key=lambda each: -size_for_sorting(each.residual))[:_TOP_PAIRS]
    )
    if not pairs:
        return
    others = shorten([each.other for each in pairs], console.width // 3 - 2)
    rows = [
        (each.model, other, each.matched_by + ", T" * each.transposed, figure(each.residual))
        for each, other in zip(pairs, others, strict=True)
    ]
    console.print()
    print_table(console, ("step", comparison.unit, "by", "residual"), rows)
    if everything and any(each.transposed for each in pairs):
        console.print(text("T: transposed between channel-last and channel-first", "dim"))
    if everything and comparison.unmatched:
        print_labelled(console, "no pair", ", ".join(comparison.unmatched))
    if len(comparison.pairs) > len(pairs):
        console.print(text(f"{count(len(comparison.pairs) - len(pairs), 'more pair')}: --all lists them", "dim"))
