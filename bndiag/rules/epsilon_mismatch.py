"""A layer's epsilon differs from that of nearly all the others.

Why: One layer was probably built with another framework's default: Keras uses 1e-3, PyTorch and
ONNX 1e-5. It is a warning for an odd one out, and a note where a whole section differs, as a
pretrained backbone and its head often do.

Example: A port passes eps=1e-3 to 44 layers and forgets one.

Remedy: Look up the epsilon that the layer was trained with, and use that.
"""

from collections import defaultdict
from collections.abc import Iterator

from bndiag.evidence import Evidence
from bndiag.model import Layer
from bndiag.records import Finding
from bndiag.rules.phrases import epsilon_of
from bndiag.wording import count

NAME = "epsilon-mismatch"
_ODD_FRACTION = 0.1


def check(evidence: Evidence) -> Iterator[Finding]:
    groups: dict[str, list[Layer]] = defaultdict(list)
    for layer in evidence.layers:
        if layer.epsilon_source == "model":
            groups[f"{layer.epsilon:.1e}"].append(layer)  # Keras's 1.001e-5 stands for 1e-5
    usual, *others = sorted(groups.values(), key=len, reverse=True) or [[]]
    for group in others:
        odd = len(usual) >= 2 * len(group) and len(group) <= max(2, _ODD_FRACTION * len(usual))
        for layer in group if odd else group[:1]:
            subject = "it uses" if odd else f"{count(len(group), 'layer')}, from this one on, use"
            yield Finding(
                rule=NAME,
                severity="warning" if odd else "note",
                layer=layer.id,
                message=f"{subject} {epsilon_of(layer)}, where {count(len(usual), 'other layer')} "
                f"use {usual[0].epsilon:.4g}",
                remedy="check which epsilon this layer was trained with",
            )
