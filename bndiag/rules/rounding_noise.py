"""The drift is ordinary rounding in the chosen precision, and no layer is at fault.

Why: Each step rounds about as much as its format must, and the errors add up. No repair of a batch
norm will help. It is a warning when the drift is over tolerance, and otherwise a note in TF32,
fp16 and bf16. In a comparison it is a warning that the other side was made in such a format.

Example: On a recent NVIDIA GPU, convolutions round their operands to TF32 by default, and ResNet-18
drifts a thousand times further than on a CPU.

Remedy: Use a wider precision, or accept it with `--tolerance`. Turn TF32 off with
`torch.backends.cudnn.conv.fp32_precision = "ieee"`, or onnxruntime's `use_tf32=0`.
"""

from collections.abc import Iterator

from bndiag.evidence import Difference, Evidence, shares_are_whole
from bndiag.records import Finding
from bndiag.rules.phrases import other_side
from bndiag.settings import DEFAULT_TOLERANCES

NAME = "rounding-noise"


def check(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measured
    drift, precision = measured.drift, measured.run.precision
    if drift is None or measured.suspects or measured.non_finite or evidence.has_error():
        return
    if not shares_are_whole(drift.explained) or min(drift.shares.values()) < -1:
        return
    traced = max(output.traced_error for output in drift.outputs)
    if evidence.over_tolerance and not drift.relative_error <= 3 * traced:
        return  # the shares describe the traced run, and the deployed one is much worse
    if evidence.over_tolerance or precision in ("tf32", "fp16", "bf16"):
        kind, share = next(iter(drift.shares.items()))
        wider = "turn TF32 off" if precision == "tf32" else "use a wider precision"
        if kind.startswith("flipped"):  # values near a boundary fall to either side, in any precision
            wider = "judge the tensors before the quantiser or mask with --outputs"
        yield Finding(
            rule=NAME,
            severity="warning" if evidence.over_tolerance else "note",
            message=f"the drift of {drift.relative_error:.1e} is {precision} rounding, {share:.0%} of it in {kind}; "
            "no layer is at fault",
            remedy=f"{wider}, or accept it with --tolerance",
            cause=precision,
        )


def report(difference: Difference, evidence: Evidence) -> Finding:
    cause, expected = difference.cause, evidence.measured.run.precision != "fp32" and not evidence.over_tolerance
    shape = "the digits lost in text" if cause == "text" else f"{cause} rounding"
    better = {"text": "with more digits", "tf32": "with TF32 off"}.get(cause, "in fp32")
    return Finding(
        rule=NAME,
        severity="note" if expected else "warning",
        message=f"{other_side(difference)} departs by about {difference.residual:.1e} a tensor, with the size "
        f"and shape of {shape}" + ("" if evidence.has_error() else "; no layer is at fault"),
        remedy=f"make it again {better}, or accept it with --tolerance {DEFAULT_TOLERANCES.get(cause, '')}".rstrip(),
        cause=cause,
    )
