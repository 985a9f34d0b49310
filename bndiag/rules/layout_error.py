"""In the other memory layout, a layer's kernel errs enough to take the drift over tolerance.

Why: Each batch norm is also run alone in both layouts. A far worse result is put in the layer's place and followed
to the outputs. It is a warning, since this deployment is sound.

Example: A runtime's channel-last kernel takes a shortcut that its channel-first kernel does not.

Remedy: Check the layout that you deploy in with `--layout`, and the kernel with `bndiag probe`.
"""

from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence

NAME = "layout-error"


def check(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measured
    for rerun in evidence.reruns("layout"):
        (layer,) = rerun.steps
        is_stated = any(finding.rule == "cancellation" and finding.layer == layer for finding in evidence.earlier)
        if is_stated or rerun.drift_after <= measured.run.tolerance:
            continue
        kernel, residuals = measured.recomputed[layer].layouts[rerun.setting]
        yield Finding(
            rule=NAME,
            severity="warning",
            layer=layer,
            message=f"in {rerun.setting} ({kernel}), its own relative error is {residuals.relative_error:.1e}, and the "
            f"drift would be {rerun.drift_after:.1e} in place of {rerun.drift_before:.1e}",
            remedy=f"if you deploy in that layout, check it with --layout {rerun.setting.replace('_', '-')}",
            cause=rerun.setting,
        )
