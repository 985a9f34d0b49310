"""The run gave NaN or Inf, and no other rule accounts for the step that made the first one.

Why: Every figure after that step is meaningless. It is an error.

Example: A convolution's weights hold a NaN, or a Log gets a negative input.

Remedy: Look at that step's weights and inputs. With random inputs, try real ones first.
"""

import math
from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.support.wording import count

NAME = "non-finite-output"


def check(evidence: Evidence) -> Iterator[Finding]:
    found, drift, run = evidence.measured.non_finite, evidence.measured.drift, evidence.measured.run
    if not found or not drift or math.isfinite(drift.relative_error) or evidence.has_error(found.part):
        return
    on_random = run.input_source == "random" and not found.overflow
    outcome = f"its exact result is finite, so {run.precision} is too narrow for a weight or a sum"
    yield Finding(
        rule=NAME,
        severity="error",
        layer=found.part,
        message=f"this {found.op} made the first NaN or Inf, in {count(found.count, 'element')}; "
        + (outcome if found.overflow else "it does so in exact arithmetic too"),
        remedy="keep this step in a wider type"
        if found.overflow
        else "check this step's weights and inputs" + ("; the inputs were random, so try --input" if on_random else ""),
    )
