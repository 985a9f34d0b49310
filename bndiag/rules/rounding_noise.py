"""The drift is ordinary rounding in the chosen precision, and no layer is at fault.

Why: Each step rounds about as much as its format must, and the errors add up. It is a warning when the drift is over
tolerance, and otherwise a note in TF32, fp16 and bf16. In a comparison it is a warning that the other side was made in
such a format.

Example: On a recent NVIDIA GPU, convolutions round their operands to TF32 by default, and ResNet-18 drifts a thousand
times further than on a CPU.

Remedy: Use a wider precision, or accept it with `--tolerance`. Turn TF32 off with
`torch.backends.cudnn.conv.fp32_precision = "ieee"`, or onnxruntime's `use_tf32=0`.
"""

from collections.abc import Iterator

from bndiag.options.settings import DEFAULT_TOLERANCES
from bndiag.records import Finding
from bndiag.rules.evidence import DEPLOYED_MARGIN, Difference, Evidence, shares_are_whole
from bndiag.rules.wording import kind_of_step, other_side

NAME = "rounding-noise"
_HEADROOM = 2
"""A tolerance that is advised is this many times the drift, so that it passes no more than it must."""


def check(evidence: Evidence) -> Iterator[Finding]:
    measured = evidence.measured
    drift, precision = measured.drift, measured.run.precision
    if (
        drift is None
        or any(output.mismatch for output in drift.outputs)
        or measured.quantization
        or measured.fake_quantized
        or evidence.reruns("precision")
        or measured.suspects
        or measured.non_finite
        or evidence.has_error()
    ):
        return
    if not shares_are_whole(drift.explained) or min(drift.shares.values()) < -1:
        return
    traced = max(output.traced_error for output in drift.outputs)
    if evidence.over_tolerance and not drift.relative_error <= DEPLOYED_MARGIN * traced:
        return  # the shares describe the traced run, and the deployed one is much worse
    if evidence.over_tolerance or precision in ("tf32", "fp16", "bf16"):
        # Sound steps can still add up to more than rounding should, where the model magnifies their errors.
        modest = (
            evidence.over_tolerance
            and drift.excess <= 1
            and drift.relative_error <= _HEADROOM * DEFAULT_TOLERANCES[precision]
        )
        accept = f", or accept it with --tolerance {_HEADROOM * drift.relative_error:.0e}" if modest else ""
        kind = next(iter(drift.shares))
        wider = "turn TF32 off" if precision == "tf32" else "use a wider precision"
        if kind.startswith("flipped"):  # values near a boundary fall to either side, in any precision
            wider = "judge the tensors before the quantiser or mask with --outputs"
        yield Finding(
            rule=NAME,
            severity="warning" if evidence.over_tolerance else "note",
            message=f"the drift of {drift.relative_error:.1e} from {drift.against} is {precision} rounding, "
            f"mainly in {kind_of_step(kind)}; no layer is at fault",
            remedy=wider + accept,
            cause=precision,
        )


def report(difference: Difference, evidence: Evidence) -> Finding:
    cause, drift = difference.cause, evidence.measured.drift
    expected = evidence.measured.run.precision != "fp32" and (evidence.has_error() or not evidence.over_tolerance)
    shape = {
        "text": "the digits lost in text",
        "tf32": "convolutions and matrix multiplications on 10-bit operands (TF32 on a GPU, or fp16 weights)",
    }.get(cause, f"{cause} rounding")
    better = {"text": "with more digits", "tf32": "with TF32 off and fp32 weights"}.get(cause, "in fp32")
    message = f"the tensors of {other_side(difference)} each have a relative error of about {difference.residual:.1e}, "
    message += f"which has the size and the pattern of {shape}"
    remedy = f"run both sides {better}" if cause != "text" else f"write the dump again {better}"
    if (
        drift
        and not evidence.has_error()
        and drift.relative_error <= DEFAULT_TOLERANCES.get(cause, DEFAULT_TOLERANCES["fp16"])
    ):
        message += "; no layer is at fault"
        remedy += (
            f", or accept it with --tolerance {_HEADROOM * drift.relative_error:.0e}"
            if evidence.over_tolerance and drift.excess <= 1
            else ""
        )
    return Finding(rule=NAME, severity="note" if expected else "warning", message=message, remedy=remedy, cause=cause)
