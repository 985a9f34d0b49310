"""How the other side of a comparison was matched, in the terminal."""

from rich.console import Console

from bndiag.records import Comparison, ModelReport, Pair
from bndiag.reports.phrases import figure, module_paths
from bndiag.reports.terminal.console import print_hint, print_labelled, print_table, shorten
from bndiag.rules.ranking import size_for_sorting
from bndiag.rules.wording import kind_of_step
from bndiag.support.wording import count

_TOP_PAIRS = 4
_MANY_CAUSES = 3
"""So many fill the screen, and say more than the table would."""


def show_matching(console: Console, comparison: Comparison) -> None:
    pairs = comparison.pairs
    total = count(len(pairs) + len(comparison.unmatched), comparison.unit)
    parts = [f"{comparison.path}: {len(pairs):,} of {total} matched"]
    if transposed := sum(pair.transposed for pair in pairs):
        parts.append(f"{transposed} of them transposed")
    if guessed := sum(pair.matched_by in ("shape", "order") for pair in pairs):
        parts.append(f"{guessed} by shape or order alone")
    print_labelled(console, "ref" if comparison.role == "reference" else "actual", ", ".join(parts))
    if comparison.coverage:
        judged = (f"{alone} of {every} {kind_of_step(kind)}" for kind, (alone, every) in comparison.coverage.items())
        print_labelled(console, "checked", f"individually: {', '.join(judged)}")


def show_pairs(console: Console, model: ModelReport, everything: bool, only: str | None = None) -> None:
    """All pairs in running order, or those of the step `only`, or those that are at fault."""
    paths = module_paths(model)
    for comparison in model.comparisons:
        if only:
            pairs = [pair for pair in comparison.pairs if pair.model == only]
        else:
            pairs = list(comparison.pairs) if everything else _at_fault(model, comparison)
        if not pairs:
            continue
        others = shorten([pair.other for pair in pairs], console.width // 3)
        rows = [
            (paths.get(pair.model, pair.model), other + "*" * pair.transposed, pair.matched_by, figure(pair.residual))
            for pair, other in zip(pairs, others, strict=True)
        ]
        console.print()
        print_table(console, ("model's step", f"their {comparison.unit}", "matched\nby", "own\ndifference"), rows)
        print_hint(console, "own difference: relative, with the step's inputs taken from the other side")
        if any(pair.transposed for pair in pairs):
            print_hint(console, "* transposed between channel-last and channel-first")
        if everything and comparison.unmatched:
            print_labelled(console, "no pair", ", ".join(comparison.unmatched))
        if len(comparison.pairs) > len(pairs) and not only:
            print_hint(console, f"{count(len(comparison.pairs) - len(pairs), 'more pair')}: --all lists them")


def _at_fault(model: ModelReport, comparison: Comparison) -> list[Pair]:
    """The pairs at which an error was found; if it has no single place, those that differ most."""
    errors = [finding for finding in model.findings if finding.severity == "error"]
    if len(errors) >= _MANY_CAUSES and all(finding.rule != "unexplained-drift" for finding in errors):
        return []
    places = {finding.layer for finding in errors}
    measured = [pair for pair in comparison.pairs if places and pair.residual is not None]
    pairs = [pair for pair in measured if pair.model in places] or measured
    return sorted(pairs, key=lambda pair: -size_for_sorting(pair.residual))[:_TOP_PAIRS]
