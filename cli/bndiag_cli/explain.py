"""bndiag explain"""

from typing import Annotated

import typer


def explain(
    rule: Annotated[str | None, typer.Argument(help="A rule's name. Without it, all are listed.")] = None,
) -> None:
    """Show a rule's manual entry.

    \b
    Example:
      bndiag explain cancellation
    """
    from rich.table import Table

    from bndiag.reports.terminal.console import new_console, print_labelled, text
    from bndiag.rules import RULES, manual_entry

    console = new_console()
    if rule is None:
        table = Table.grid(padding=(0, 2, 0, 0))
        for name in sorted(RULES):
            table.add_row(text(name, "bold"), text(manual_entry(name).summary))
        console.print(table)
        return
    entry = manual_entry(rule)
    console.print(text(f"{entry.name}: ", "bold") + text(entry.summary))
    for label, content in (("why", entry.why), ("example", entry.example), ("remedy", entry.remedy)):
        console.print()
        print_labelled(console, label, content, "bold")
