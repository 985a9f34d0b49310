"""The model holds no batch-norm layer.

Why: Exporters fold batch norms into convolutions, or into a Mul and an Add, by default. Only a
gain and a shift are left, from which mean, variance and epsilon cannot be recovered, so no rule on
the statistics has checked anything. It is a warning. The drift of the other steps is still measured.

Example: `torch.onnx.export(model, x, "model.onnx")` turns all 53 batch norms of ResNet-50 into
convolution weights.

Remedy: From PyTorch, export with `optimize=False`, or with `dynamo=False, do_constant_folding=False`.
Keras 3 cannot keep batch norms in ONNX, so scan the Keras file. A model that never had any needs no
change; `gate` accepts it with `--allow-no-batch-norm`.
"""

from collections.abc import Iterator

from bndiag.records import Finding
from bndiag.rules.evidence import Evidence

NAME = "no-batch-norm"
_HOW_TO_KEEP = {
    "pytorch": "export again with torch.onnx.export(..., optimize=False) or (..., dynamo=False, "
    "do_constant_folding=False), or scan the original checkpoint",
    "tensorflow": "scan the Keras file that this model was converted from, or compare with its outputs (--ref)",
    None: "export again without folding or optimisation, or scan the original checkpoint",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    if evidence.layers:
        return
    origin = evidence.measured.origin
    if evidence.framework != "onnx":
        message = (
            "no batch-norm layer was found; if the model had any, they were folded away before it was saved, "
            "or are plain function calls, which only a run shows"
        )
        remedy = "if it had any, scan a checkpoint from before the layers were fused, or let the model run"
    elif origin.had_batch_norms:
        message = "no batch-norm layer is left to check: they were folded into other steps on export"
        remedy = _HOW_TO_KEEP[origin.exported_from]
    elif origin.had_batch_norms is None:
        message = "no batch-norm layer was found; if the model had any, they were folded away on export"
        remedy = f"if it had any, {_HOW_TO_KEEP[origin.exported_from]}"
    else:
        message = "the model has no batch-norm layer, and shows no sign that one was folded away"
        remedy = "none needed; gate accepts such a model with --allow-no-batch-norm"
    yield Finding(rule=NAME, severity="warning", message=message, remedy=remedy)
