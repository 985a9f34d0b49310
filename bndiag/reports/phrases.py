"""The sentences that the formats share."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import PurePath

from bndiag.outcomes import changes, deciding_measure, in_task_terms, on_other_statistics, spell_score
from bndiag.records import (
    Case,
    Finding,
    MixedPrecision,
    ModelReport,
    OutputDrift,
    Repair,
    Report,
    Run,
    ShownStep,
    TensorResult,
    Trend,
)
from bndiag.support.wording import count, some

_LARGE_SHARE = 0.05
"""A step with a smaller share of the drift is not worth a row, unless all are asked for."""
_MOST_OUTPUTS = 3


def figure(value: float | None) -> str:
    return "-" if value is None else "0" if value == 0 else f"{value:.1e}"


def ulps(value: float | None) -> str:
    return (
        "-" if value is None else f"{value:.1f}" if value < 100 else f"{value:.0f}" if value < 1e5 else f"{value:.0e}"
    )


def percent(share: float | None) -> str:
    return "-" if share is None else f"{round(share * 100):d}%" if math.isfinite(share) else str(share)


def verdict(model: ModelReport) -> str:
    """One line, without the model's name."""
    if model.run is None:
        return f"COULD NOT BE CHECKED: {model.error}"
    parts = [_outcome(model, model.run)]
    drift_is_the_reason = bool(model.failures and model.coverage and model.coverage.different) and not _failing(model)
    stale = any(finding.rule == "stale-statistics" and not finding.suppressed for finding in model.findings)
    if stale and model.statistics and model.statistics.better:
        parts.append(on_other_statistics(model.statistics.on(model.statistics.better)))
    elif not drift_is_the_reason or (model.coverage and model.coverage.compared != "outputs"):
        parts.append(_evidence(model, model.run.tolerance))
    elif model.drift:
        parts += (words for words in in_task_terms(model.drift, True) if words not in parts[0])
    changed = any((finding.rule, finding.cause) == ("baseline-change", "outputs") for finding in model.findings)
    if changed and model.coverage and (moved := model.coverage.baseline_drift):
        parts.insert(
            1,
            f"the outputs differ from the baseline's by {figure(moved)}"
            if math.isfinite(moved)
            else "other outputs than the baseline's",
        )
    if model.status != "reported" and model.coverage and model.coverage.not_compared:
        parts.append(f"{some(model.coverage.not_compared, 2)} not compared")
    if any(skipped.kind == "baseline" for skipped in model.skipped):
        parts.append("not fully compared with the baseline")
    return "; ".join(parts + (unproved(model.repair) if model.repair else []))


def _failing(model: ModelReport) -> list[Finding]:
    return [finding for finding in model.findings if finding.fails]


def _counted(findings: Sequence[Finding]) -> str:
    """For example "1 error, 2 warnings"."""
    severities = Counter[str](finding.severity for finding in findings)
    return ", ".join(count(severities[severity], severity) for severity in ("error", "warning") if severities[severity])


def layer_count(model: ModelReport) -> str:
    layers = (*model.layers, *model.layers_without_statistics)
    return count(len(layers), "BN layer" if all(result.kind == "batch_norm" for result in layers) else "norm layer")


def _outcome(model: ModelReport, run: Run) -> str:
    """The status, and for a failure its reason."""
    found = _counted([finding for finding in model.findings if not finding.suppressed])
    if model.status == "reported":
        has_layers = model.layers or model.layers_without_statistics
        if model.tensors and model.drift:
            return f"{found or 'no errors'} in {count(len(model.tensors), 'quantised tensor')}"
        return f"{found or 'no errors'} in {layer_count(model)}" if has_layers else "no BN layers to check"
    status = "COULD NOT BE CHECKED" if model.status == "error" else model.status.upper()
    if model.status != "error" and run.input_source in ("random", "statistics"):
        status += " on random inputs"
    if failing := _failing(model):
        rules = dict.fromkeys(finding.rule for finding in failing)
        return f"{status} because of {_counted(failing)} ({some(rules, 2)})"
    if model.failures:
        return f"{status}: {'; '.join(model.failures)}"
    return f"{status} with {found}" if found else status


def unproved(repair: Repair) -> list[str]:
    return [f"not proved: {', '.join(repair.not_proved)}"] if repair.not_proved else []


def mixed_precision(mixed: MixedPrecision) -> Iterator[tuple[str, str]]:
    parts = {"weights": mixed.narrow_weights, "multiply-adds": mixed.narrow_multiply_adds}
    fractions = [f"{math.floor(part * 1000) / 10:g}% of the {what}" for what, part in parts.items() if part is not None]
    if fractions:
        yield mixed.precision, f"{' and '.join(fractions)} are in {mixed.precision}"
    if mixed.costs:
        costs = (
            f"{role} {cost.bytes / 1e6:.3g} MB and {cost.latency * 1e3:.3g} ms" for role, cost in mixed.costs.items()
        )
        yield "cost", f"size, and latency of a batch here: {', '.join(costs)}"
    if mixed.unseen_drift is not None:
        unseen = count(mixed.unseen_samples, "sample")
        yield "unseen", f"drift {figure(mixed.unseen_drift)} on the {unseen} held back from the ranking"


def _evidence(model: ModelReport, tolerance: float) -> str:
    """What was compared with what, and how that came out."""
    drift, coverage = model.drift, model.coverage
    if drift is None and coverage and coverage.compared == "weights":
        agree = model.status != "error" and not any(
            finding.cause and finding.severity == "error" for finding in model.findings
        )
        return "weights match; outputs not compared" if agree else "only weights compared"
    if drift is None:
        judged = model.status in ("passed", "failed") and not (coverage and coverage.not_compared)
        checked = "statistics checked" if model.layers or model.layers_without_statistics else "no BN layers to check"
        return f"{checked}; outputs not compared" if judged else "drift not measured"
    against = short_name(drift.against) + f" on {drift.case}" * bool(drift.case)
    if unequal := next((output for output in drift.outputs if output.mismatch), None):
        return f"the output {unequal.name} differs from {against}: {unequal.mismatch}"
    side = "within" if drift.relative_error <= tolerance else "over"
    limit = f"{tolerance:.1e}".replace(".0e", "e") if tolerance else "0"
    found = f"drift {drift.relative_error:.1e} from {against}, {side} the tolerance of {limit}"
    if math.isnan(drift.relative_error):
        found = f"NaN or Inf in the outputs, compared with {against}"
    terms = in_task_terms(drift, bool(model.comparisons and model.run and model.run.input_source == "given"))
    if deciding := deciding_measure(drift, tolerance):
        terms = [deciding, *(words for words in terms if words not in deciding)]
    found = "; ".join([*terms, found] if deciding else [found, *terms])
    if drift.differs(tolerance) and model.status == "passed" and not model.repair:
        found += ", but accepted by the baseline"
    if coverage and coverage.compared == "inner-tensors":
        return f"compared only as far as {some((output.name for output in drift.outputs), 2)}: {found}"
    return "partial " * drift.partial + found


def short_name(against: str) -> str:
    """A file's name alone; the report has its whole path elsewhere."""
    return PurePath(against).name or against


def gravity(model: ModelReport) -> str:
    """For the verdict's colour: "error", "warning" or "fine"."""
    severities = {finding.severity for finding in model.findings if not finding.suppressed}
    if "error" in severities or model.status in ("failed", "error"):
        return "error"
    return "warning" if "warning" in severities else "fine"


def trend_verdict(trend: Trend) -> str:
    collapsed = sum(layer.first_collapse is not None for layer in trend.layers)
    broken = sum(layer.first_non_finite is not None for layer in trend.layers)
    found = f"{collapsed} of {count(len(trend.layers), 'BN layer')} collapsed, {broken} went NaN or Inf"
    if any(trend.gaps):
        last = f" (at the end, {on_other_statistics(trend.gaps[-1])})" if trend.gaps[-1] else ""
        found = f"stale statistics in {sum(trend.stale) or 'none'}{last}; {found}"
    return f"{count(len(trend.paths), 'checkpoint')}: {found}"


def tally(report: Report) -> str:
    statuses = Counter(model.status for model in report.models)
    words = {"reported": "reported", "passed": "passed", "failed": "failed", "error": "could not be checked"}
    parts = (f"{statuses[status]} {word}" for status, word in words.items() if statuses[status])  # type: ignore[index]
    return f"{count(len(report.models), 'model')}: {', '.join(parts)}"


def title(finding: Finding) -> str:
    return finding.rule + (f" at {place(finding.layer, finding.module_path)}" if finding.layer else "")


def place(name: str, module_path: str | None) -> str:
    """The name that the user wrote, and then the one that --ignore and the file know."""
    return f"{module_path} ({name})" if module_path and module_path != name else name


def module_paths(model: ModelReport) -> dict[str, str]:
    """By the id of a layer or the name of a step, for those that have one."""
    paths = {result.name: result.module_path for result in model.trace}
    paths |= {result.id: result.module_path for result in (*model.layers, *model.layers_without_statistics)}
    return {name: path for name, path in paths.items() if path}


def has_culprit(model: ModelReport) -> bool:
    """Whether the shares of the drift show more than rounding noise."""
    if not (model.drift and model.run) or any(finding.rule == "rounding-noise" for finding in model.findings):
        return False
    confirmed = any(substitution.confirmed for substitution in model.drift.substitutions)
    return confirmed or model.drift.first_non_finite is not None or model.drift.differs(model.run.tolerance)


def is_large(share: float | None) -> bool:
    return share is not None and abs(share) >= _LARGE_SHARE


def cause(model: ModelReport) -> str:
    """The drift's summary, with the names that the user wrote."""
    summary, paths = model.drift.summary if model.drift else "", module_paths(model)
    return re.sub(r"[^\s,]+", lambda word: paths.get(word[0], word[0]), summary)


def drift_lines(model: ModelReport, everything: bool = False) -> Iterator[tuple[str, str]]:
    """What the drift is, and the better-known measures of the outputs that drift most.

    A quantised model is deployed on other kernels than it is traced on, so both runs are given.
    """
    if (drift := model.drift) is None:
        return
    meaning = "means the relative L2 error of the worst output"
    has_logits = any(output.activation for output in drift.outputs)
    yield "drift", meaning + (", or of its logits" if has_logits else ": |error| / |expected|")
    outputs = sorted(drift.outputs, key=_badness, reverse=True)
    shown = outputs if everything else outputs[:_MOST_OUTPUTS]
    for output in shown:
        measures = _measures(output, short_name(drift.against), len(outputs) > 1, with_runs=bool(model.tensors))
        yield "output", f"{output.name}: {', '.join(measures)}"
    if len(outputs) > len(shown):
        yield "output", f"{count(len(outputs) - len(shown), 'more output')}, with less drift"


def _badness(output: OutputDrift) -> tuple[bool, float]:
    is_broken = output.mismatch is not None or math.isnan(output.relative_error)
    return is_broken or output.exceeded is not None, math.inf if is_broken else output.relative_error


def _measures(output: OutputDrift, against: str, with_drift: bool, with_runs: bool) -> Iterator[str]:
    if output.mismatch:
        yield output.mismatch
        return
    if with_drift:
        yield f"drift {figure(output.relative_error)}"
    if with_runs and output.deployed_error is not None:
        yield f"{figure(output.deployed_error)} as deployed and {figure(output.traced_error)} step by step"
    yield f"largest absolute error {figure(output.max_abs_error)}"
    if output.cosine_similarity is not None:
        yield f"cosine similarity {output.cosine_similarity:.6f}"
    if output.top1_agreement is not None:
        rounded_down = math.floor(round(output.top1_agreement * 1e4, 6)) / 100  # so that 100% means all
        yield f"top-1 agreement with {against} {rounded_down:g}%"
    if output.worst_sample and output.predictions and output.predictions.changed and not output.exceeded:
        yield f"worst in {output.worst_sample.name}"
    yield from (measure.message for measure in output.measures if measure.name == "column" and measure.excess > 1)


TENSOR_HEADERS = ("step", "quantised tensor", "stored as", "own error", "clipped", "share")


def tensor_row(tensor: TensorResult) -> tuple[str, ...]:
    clipped = "-" if not tensor.clipped else f"{tensor.clipped:.1%}" if tensor.clipped >= 1e-3 else "<0.1%"
    place, stored = tensor.module_path or tensor.step, f"{tensor.dtype}/{tensor.granularity}"
    return place, tensor.kind, stored, figure(tensor.local_error), clipped, percent(tensor.share)


def oracle_check(run: Run) -> str:
    return (
        f"{run.mpmath_checked:,} of the {run.elements:,} float64 batch-norm results were checked "
        "against 200-bit arithmetic (mpmath)"
    )


def since_baseline(drift: float) -> str:
    return (
        f"the float64 outputs differ from the baseline's by {figure(drift)} (relative error)"
        if drift
        else "the outputs are as in the baseline"
    )


def manner(run: Run) -> str:
    layout = " and channels last" if run.layout == "channels_last" else ""
    return f"in {'simulated ' * run.simulated}{run.precision}{layout}"


def placement(run: Run, everything: bool = False) -> Iterator[tuple[str, str]]:
    """What each provider took, if the user has named one. The one with most nodes only counts them."""
    ranked = sorted(run.placement.items(), key=lambda item: -len(item[1])) if run.provider or everything else []
    for place, (provider, nodes) in enumerate(ranked):
        names = f": {', '.join(nodes) if everything else some(nodes)}" if place else ""
        yield "nodes", f"{provider} took {count(len(nodes), 'node')} as deployed{names}"


def context(model: ModelReport) -> Iterator[tuple[str, str]]:
    """Labelled lines on what ran, what was assumed and what was skipped."""
    yield from drift_lines(model)
    if run := model.run:
        if run.backend:
            yield "ran", f"{run.backend} on {run.device} {manner(run)}"
            yield from placement(run)
        if run.inputs:
            yield "inputs", run.inputs
        yield from case_lines(run)
        yield from statistics_lines(model)
        for comparison in model.comparisons:
            total = count(len(comparison.pairs) + len(comparison.unmatched), comparison.unit)
            yield comparison.role, f"{comparison.path}: {len(comparison.pairs):,} of {total} matched"
        yield from (("assumed", assumption) for assumption in run.assumptions)
    if model.repair:
        yield from (("changed", f"{change.layer}: {change.description}") for change in model.repair.changes)
        yield from (("source", change) for change in model.repair.source_changes)
        yield from recalibration_lines(model.repair)
        if mixed := model.repair.mixed_precision:
            yield from mixed_precision(mixed)
            yield from (("exclude", ", ".join(nodes)) for nodes in [mixed.nodes_to_exclude] if nodes)
    if model.coverage and model.coverage.baseline_drift is not None:
        yield "baseline", since_baseline(model.coverage.baseline_drift)
    if model.drift and model.drift.summary:
        yield "cause", cause(model)
    yield from (("skipped", f"{skipped.what}: {skipped.reason}") for skipped in model.skipped)
    yield from (("fails", failure) for failure in model.failures)


def statistics_lines(model: ModelReport) -> Iterator[tuple[str, str]]:
    """What other statistics than the stored ones do to the outputs, and which layers that comes from."""
    if (gap := model.statistics) is None:
        return
    fresh, ways = gap.on("fresh"), []
    sources = {"fresh": "fresh ones", "batch": f"those of each batch of {gap.batch_size}", "own": "each sample's own"}
    for other in gap.others if fresh.score or gap.better else (fresh,):
        effect = (
            f"{other.predictions.changed:,} of {other.predictions.total:,}"
            if other.predictions
            else figure(other.relative_error)
        )
        effect = spell_score(other.score, other.score.reference) if other.score else effect
        ways.append(f"{effect} on {sources[other.source]}")
    if fresh.score:
        line = (
            f"{fresh.score.name} {spell_score(fresh.score, fresh.score.model)} on stored statistics, {', '.join(ways)}"
        )
        line += f"; on fresh ones, {changed}" if (changed := changes(fresh)) else ""
    else:
        measure = "predictions that change" if fresh.predictions else "the gap"
        line = f"{measure} with other statistics: {', '.join(ways)}"
    yield "stats", f"{line} ({count(gap.samples, 'sample')})"
    if tried := gap.substitution:
        first = (f"{layer.module_path or layer.id} {percent(layer.share)}" for layer in gap.layers[: len(tried.layers)])
        effect = f"replacing these alone takes it from {tried.drift_before:.2g} to {tried.drift_after:.2g}"
        yield "gap", f"largest shares: {', '.join(first)}; {effect}" + ", so it is widespread" * (not tried.confirmed)


def recalibration_lines(repair: Repair) -> Iterator[tuple[str, str]]:
    if found := repair.recalibration:
        parts = [
            f"gap to fresh statistics {found.before.relative_error:.2g} before, {found.after.relative_error:.2g} after"
        ]
        if score := found.score:
            parts.insert(
                0, f"{score.name} {spell_score(score, score.model)} before, {spell_score(score, score.reference)} after"
            )
        yield (
            "unseen",
            f"{'; '.join(parts)} ({count(found.samples, 'sample')}, each half on the other half's statistics)",
        )


def case_lines(run: Run) -> Iterator[tuple[str, str]]:
    """What else was tried, with each drift if one of them differs. The steps of a model with state are one line."""
    steps = [case for case in run.cases if case.label.startswith("step ")]
    others = [case for case in run.cases if case not in steps]
    differs = any(case.differs for case in run.cases)

    def result(case: Case) -> str:
        return "does not fit" if case.relative_error == math.inf else figure(case.relative_error)

    if others:
        yield (
            "also",
            "ran on " + "; ".join(f"{case.label}: {result(case)}" if differs else case.label for case in others),
        )
    if steps:
        yield (
            "state",
            f"drift of steps 2 to {len(steps) + 1}, each side on its own state: {', '.join(map(result, steps))}",
        )


def step_rows(finding: Finding, most: int | None = None) -> list[tuple[str, str]]:
    """The model's steps beside the other side's, each with its module and its source line."""

    def column(steps: Sequence[ShownStep]) -> list[str]:
        lines = []
        for step in steps:
            within = (step.module_path or step.name).removeprefix(finding.module_path or "").lstrip(".")
            place = ", ".join(filter(None, (within, step.source)))
            lines.append(f"{step.computes}  [{place}]" if place else step.computes)
        if most is not None and len(lines) > most:
            lines[most - 1 :] = [f"and {len(lines) - most + 1} more"]
        return lines or ["(no step)"]

    if not (finding.model_steps or finding.other_steps):
        return []
    return list(zip_longest(column(finding.model_steps), column(finding.other_steps), fillvalue=""))
