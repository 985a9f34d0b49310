"""Step by step the model is sound, and one of the runtime's optimisations makes it drift.

Why: Asking for inner tensors switches off the fusions that may be the fault. The cause is `fusion` if a run with
only the named steps fused shows the drift, and `kernel` if the drift stays with every tensor an output. Within
tolerance it is a note.

Example: A runtime folds a batch norm into the convolution before it, and leaves epsilon out.

Remedy: Make the named tensor an output of the graph, or lower the runtime's optimisation level, and
report the steps to its makers.
"""

from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.support.wording import count, some

NAME = "optimization-error"
_MOST_NAMES = 6


def check(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measured
    runtime = "the deployed runtime" if measured.run.backend == "torch" else measured.run.backend  # torch stands in
    for rerun in (*evidence.reruns("fusion"), *evidence.reruns("kernel")):
        parts = list(dict.fromkeys(measured.part_of.get(step, step) for step in rerun.steps))
        names = some((f"{part} ({measured.parts[part].op})" for part in parts), _MOST_NAMES)
        effect = f"that alone takes the drift from {rerun.drift_after:.1e} to {rerun.drift_before:.1e}"
        if rerun.change == "fusion":
            message = f"{runtime} fuses {names}, and {effect}"
            remedy = f"keep them apart by making {rerun.setting} an output of the graph, or turn that fusion off"
        else:
            message = f"optimised, {runtime} gives other results in {count(len(parts), 'step')}, {names}, "
            message += f"and {effect}"
            remedy = "lower the runtime's optimisation level"
        yield Finding(
            rule=NAME,
            severity="error" if evidence.over_tolerance else "note",
            layer=parts[0],
            message=message,
            remedy=remedy,
            cause=rerun.change,
            steps=rerun.steps,
        )
