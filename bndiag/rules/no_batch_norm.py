"""The model holds no batch-norm layer.

Why: Exporters fold batch norms into convolutions, or into a Mul and an Add, by default. Only a
gain and a shift are left, from which mean, variance and epsilon cannot be recovered, so no rule on
the statistics has checked anything. It is a warning. The drift of the other steps is still measured.

Example: `torch.onnx.export(model, x, "model.onnx")` turns all 53 batch norms of ResNet-50 into
convolution weights.

Remedy: Export with `optimize=False`, or with `dynamo=False, do_constant_folding=False`. Keras 3
cannot keep them in ONNX. Or scan the checkpoint that the model was exported from.
"""

from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence

NAME = "no-batch-norm"
_EXPORT = (
    "export again with torch.onnx.export(..., optimize=False) or (..., dynamo=False, "
    "do_constant_folding=False), or scan the original checkpoint"
)


def check(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.layers:
        exported = evidence.framework == "onnx"
        yield Finding(
            rule=NAME,
            severity="warning",
            message="no batch-norm layer is left to check; if the model had any, they were folded away "
            + ("on export" if exported else "before it was saved, or are plain function calls, which only a run shows"),
            remedy=_EXPORT if exported else "scan a checkpoint from before the layers were fused, or let the model run",
        )
