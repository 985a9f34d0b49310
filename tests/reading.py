"""Shorthand for scanning a model and reading its report."""

import bndiag


def scanned(model, inputs=None, **options):
    (report,) = bndiag.scan(model, inputs, **{"device": "cpu", **options}).models
    return report


def findings(report, rule):
    return [each for each in report.findings if each.rule == rule]


def only(report, rule):
    (finding,) = findings(report, rule)
    return finding


def alarms(report):
    return [(each.rule, each.layer) for each in report.findings if each.severity != "note"]


def layer(report, name):
    return next(each for each in (*report.layers, *report.layers_without_statistics) if each.id == name)


def skipped_text(report):
    return " | ".join(f"{each.what}: {each.reason}" for each in report.skipped)


def compared(model, inputs=None, **options):
    (report,) = bndiag.compare(model, inputs, **{"device": "cpu", **options}).models
    return report


def causes(report):
    return [(each.rule, each.layer, each.cause) for each in report.findings if each.severity == "error"]
