"""The gate over many models."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bndiag.configuration import Configuration
from bndiag.discovery import find_model
from bndiag.errors import BndiagError
from bndiag.gating.baseline import Baseline
from bndiag.gating.policy import Policy, judge, policy_from
from bndiag.options import settings_from
from bndiag.pipeline import examine, expand, for_each
from bndiag.records import ModelReport, Report, Skipped
from bndiag.settings import Settings


@dataclass(frozen=True)
class _Check:
    source: Any
    values: Mapping[str, Any]
    settings: Settings
    policy: Policy


def run_gate(
    model: Any, configuration: Configuration, flags: Mapping[str, Any], options: Mapping[str, Any], update: bool
) -> Report:
    """`flags` and `options` override the configuration. All is validated before any model runs."""
    if options.get("static") and ("ref" in flags or "actual" in flags):
        raise BndiagError("--static runs nothing, so it cannot compare; drop it, or --ref and --actual")
    checks = [
        _Check(source, {**own, **flags}, settings_from(options, own), policy_from(own, flags))
        for source, own in _entries(model, configuration, flags)
    ]
    path = flags.get("baseline") or configuration.defaults.get("baseline")
    if update and path is None:
        raise BndiagError("--update-baseline needs --baseline FILE, or a baseline in the configuration")
    baseline = Baseline(path, must_exist=not update) if path else None

    def verdict(check: _Check) -> ModelReport:
        report, policy = _examine(check), check.policy
        if baseline:
            if update:
                baseline.record(report, check.settings.static)
            report, policy = baseline.apply(report, policy, check.settings.static)
        return judge(report, policy)

    reports = for_each([(each.source, partial(verdict, each)) for each in checks], checks[0].settings.progress)
    if baseline and update and baseline.entries:
        baseline.write()
    return Report(command="gate", models=tuple(reports))


def _entries(model: Any, configuration: Configuration, flags: Mapping[str, Any]) -> list[tuple[Any, Mapping[str, Any]]]:
    """Each model to check, with its configured options. A model can be listed more than once."""
    models = list(model) if isinstance(model, list | tuple) else [] if model is None else [model]
    if models:
        return [(source, own) for source in expand(models) for own in configuration.options_for(source)]
    if configuration.models:
        return [(source, configuration.merged(own)) for path, own in configuration.models for source in expand([path])]
    others = [Path(flags[key]) for key in ("ref", "actual") if isinstance(flags.get(key), str | os.PathLike)]
    return [(find_model(configuration, others)[0], configuration.merged({}))]


def _examine(check: _Check) -> ModelReport:
    values, settings = check.values, check.settings
    ref, actual = values.get("ref"), values.get("actual")
    if (ref is not None or actual is not None) and not settings.static:
        report = examine(check.source, values.get("input"), settings, ref, actual).report
        # With a dump to check it against, a folded model is no surprise.
        findings = (replace(f, severity="note") if f.rule == "no-batch-norm" else f for f in report.findings)
        return replace(report, findings=tuple(findings))
    report = examine(check.source, values.get("input"), settings).report
    if ref is not None or actual is not None:
        report = replace(report, skipped=(*report.skipped, Skipped("the comparison", "--static runs nothing")))
    if report.layers or report.layers_without_statistics:
        return report
    if not values.get("allow-no-batch-norm"):
        raise BndiagError(
            f"{report.path}: no batch norm is left to check, as after folding; export with them kept, "
            "give a dump with --ref, or pass --allow-no-batch-norm"
        )
    if report.drift is None and not settings.static:
        raise BndiagError(f"{report.path}: nothing was checked, since it has no batch norm and was not run")
    allowed = (
        replace(f, suppressed="by --allow-no-batch-norm") if f.rule == "no-batch-norm" else f for f in report.findings
    )
    return replace(report, findings=tuple(allowed))
