"""Shorthand for scanning a model and reading its report."""

import bndiag


def scanned(model, inputs=None, **options):
    (report,) = bndiag.scan(model, inputs, **{"device": "cpu", **options}).models
    return report


def findings(report, rule):
    return [finding for finding in report.findings if finding.rule == rule]


def only(report, rule):
    (finding,) = findings(report, rule)
    return finding


def alarms(report):
    return [(finding.rule, finding.layer) for finding in report.findings if finding.severity != "note"]


def layer(report, name):
    return next(each for each in (*report.layers, *report.layers_without_statistics) if each.id == name)


def skipped_text(report):
    return " | ".join(f"{skip.what}: {skip.reason}" for skip in report.skipped)


def compared(model, inputs=None, **options):
    (report,) = bndiag.compare(model, inputs, **{"device": "cpu", **options}).models
    return report


def causes(report):
    return [(finding.rule, finding.layer, finding.cause) for finding in report.findings if finding.severity == "error"]
