"""The model's batch norms were folded away, or it holds no norm of any kind.

Why: Exporters fold batch norms by default. Only a gain and a shift are left, so no rule on the statistics has
checked anything. It is a warning. The drift is still measured.

Example: `torch.onnx.export(model, x, "model.onnx")` turns all 53 batch norms of ResNet-50 into
convolution weights.

Remedy: Pass the checkpoint or Keras file that it was exported from as `--source`. A model that never
had any needs no change; `gate` accepts it with `--allow-no-batch-norm`.
"""

from collections import Counter
from collections.abc import Iterator

from bndiag.graph.model import batch_norms
from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.support.wording import count

NAME = "no-batch-norm"
_SOURCES = {"pytorch": "checkpoint", "tensorflow": "Keras file", None: "checkpoint or Keras file"}
_SIGNS = {
    "dead-channel": "gains far above their neighbours'",
    "precision-overflow": "values beyond fp16",
    "cancellation": "large biases that may cancel",
    "folded-weight-range": "a range too wide for per-tensor int8",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    origin = evidence.measured.origin
    expected = batch_norms(evidence.layers) if origin.had_batch_norms else evidence.layers
    if expected or evidence.framework == "original":
        return
    remedy = f"pass the {_SOURCES[origin.exported_from]} that it was exported from as --source"
    if evidence.framework != "onnx":
        message = (
            "no batch-norm layer was found; if the model had any, they were folded away before it was saved, "
            "or are plain function calls, which only a run shows"
        )
        remedy = "if it had any, scan a checkpoint from before the layers were fused, or let the model run"
    elif origin.had_batch_norms:
        message = "no batch-norm layer is left to check: they were folded into other steps on export"
    elif origin.had_batch_norms is None:
        message = "no batch-norm layer was found; if the model had any, they were folded away on export"
        remedy = f"if it had any, {remedy}"
    else:
        message = "the model has no batch-norm layer, and shows no sign that one was folded away"
        remedy = "none needed; gate accepts such a model with --allow-no-batch-norm"
    signs = Counter(
        finding.rule for finding in evidence.earlier if finding.cause == "folded" and finding.rule in _SIGNS
    )
    if signs:
        message += "; the weights show " + ", ".join(
            f"{_SIGNS[rule]} in {count(n, 'step')}" for rule, n in signs.items()
        )
    yield Finding(rule=NAME, severity="warning", message=message, remedy=remedy)
