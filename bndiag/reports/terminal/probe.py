"""The probes in the terminal: the matrix as one table, then the named ones."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rich.console import Console

from bndiag.records import Probe, Report
from bndiag.reports.phrases import figure
from bndiag.reports.terminal.console import print_hint, print_labelled, print_table, text
from bndiag.support.wording import count, some

_MOST_REASONS = 6
_MODES = {"inference": "eval", "training": "train", "batch": "no stats"}
_LABELS = {"fail": "FAIL", "unsupported": "unsupp.", "skipped": "skipped"}
_Key = TypeVar("_Key")


def _grouped(probes: Iterable[Probe], key: Callable[[Probe], _Key]) -> dict[_Key, list[Probe]]:
    groups = defaultdict(list)
    for probe in probes:
        groups[key(probe)].append(probe)
    return groups


def _where(probe: Probe) -> str:
    return f"{probe.backend}, {probe.device}".replace(" without cuDNN", " native").removesuffix(", unknown")


def _cell(probes: Sequence[Probe]) -> str:
    statuses = Counter(probe.status for probe in probes)
    if statuses["fail"]:
        return f"{statuses['fail']} FAIL"
    if statuses["pass"]:
        return "ok" if statuses["pass"] == len(probes) else f"{statuses['pass']}/{len(probes)}"
    return "-" if statuses["unsupported"] else "skip"


def show_probes(console: Console, report: Report, everything: bool) -> None:
    statuses = Counter[str](probe.status for probe in report.probes)
    line = ", ".join(f"{statuses[status]:,} {status}" for status in ("pass", "fail", "unsupported", "skipped"))
    verdict, style = ("FAILED", "bold red") if statuses["fail"] else ("PASSED", "bold green")
    console.print(text(f"{verdict}: {line}", style))
    print_labelled(console, "with", ", ".join(f"{name} {version}" for name, version in report.versions.items()))
    matrix = [probe for probe in report.probes if probe.name == "matrix" and probe.dtype]
    rows = [
        (
            where,
            dtype.replace("bfloat", "bf").replace("float", "fp"),
            *(
                _cell([probe for probe in probes if probe.mode == mode and probe.direction == "forward"])
                for mode in _MODES
            ),
            _cell([probe for probe in probes if probe.direction == "backward"]),
            figure(max((probe.error for probe in probes if probe.error is not None), default=None)),
        )
        for (where, dtype), probes in _grouped(matrix, lambda probe: (_where(probe), str(probe.dtype))).items()
    ]
    console.print()
    print_table(console, ("ranks 2-7, both layouts", "dtype", *_MODES.values(), "backward", "max\nerror"), rows)
    print_hint(console, "7/11: 7 of 11 cases ran and passed; -: the runtime supports none of them")
    for where, probes in _grouped(matrix, _where).items():
        if len(kernels := Counter(probe.kernel for probe in probes if probe.kernel and probe.error is not None)) > 1:
            print_labelled(console, "kernels", f"{where}: " + "; ".join(f"{name} ({n})" for name, n in kernels.items()))
    console.print()
    named = (probe for probe in report.probes if probe.name != "matrix")
    for name, probes in _grouped(named, lambda probe: probe.name).items():
        _show_named(console, name, probes)
    for status in _LABELS:
        _show_reasons(console, status, [probe for probe in report.probes if probe.status == status], everything)


def _show_named(console: Console, name: str, probes: Sequence[Probe]) -> None:
    statuses = {probe.status for probe in probes}
    if "fail" in statuses:
        print_labelled(console, "FAIL", name, "bold red")
    elif "pass" in statuses and any(probe.weakness for probe in probes):
        print_labelled(console, "weak", name, "yellow")
    else:
        print_labelled(console, "pass" if "pass" in statuses else "skipped", name, "green")
    # Under a failure, a passing runtime's note would pass for its reason.
    shown = "fail" if "fail" in statuses else "pass"
    noted = _grouped((probe for probe in probes if probe.note and probe.status == shown), lambda case: case.note)
    for note, group in noted.items():
        layouts = {probe.layout for probe in group}
        layout = f" ({layouts.pop()})" if len(layouts) == 1 < len({probe.layout for probe in probes}) else ""
        kernels = some(dict.fromkeys(probe.kernel or _where(probe) for probe in group))
        print_labelled(console, "", f"{kernels}{layout}: {note}")


def _show_reasons(console: Console, status: str, probes: Sequence[Probe], everything: bool) -> None:
    failed = status == "fail"
    groups = _grouped(probes, lambda probe: (_where(probe), probe.name if failed else "", probe.note))
    if groups and failed:
        console.print()
    for (where, name, note), group in list(groups.items())[: None if everything else _MOST_REASONS]:
        first = group[0]
        details = f" {name}, {first.dtype}, {first.layout}, rank {first.rank}, {first.mode}"
        case = details if name and first.dtype else ""
        times = f" ({count(len(group), 'probe')})" if len(group) > 1 else ""
        print_labelled(console, _LABELS[status], f"{where}{case}: {note}{times}", "bold red" if failed else "dim")
    if len(groups) > _MOST_REASONS and not everything:
        print_labelled(console, "", f"and {len(groups) - _MOST_REASONS} more; --all lists them")
