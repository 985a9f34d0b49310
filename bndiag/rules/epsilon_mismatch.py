"""The other side used another epsilon, or a layer's differs from that of nearly all others of its kind.

Why: Keras uses 1e-3 by default, and PyTorch and ONNX 1e-5. Within one model it is a warning for an odd one out, and
a note where a whole section differs, as a pretrained backbone and its head often do.

Example: A port passes eps=1e-3 to 44 layers and forgets one.

Remedy: Look up the epsilon that the layer was trained with, and use that.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from bndiag.graph.model import Layer
from bndiag.records import Finding
from bndiag.rules.departures import folded_epsilon, subject
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, other_side, to_change, where
from bndiag.support.wording import count, some

NAME = "epsilon-mismatch"
_ODD_FRACTION = 0.1
_A_STACK = 8
"""Among fewer layer norms, one that a neck or a head has built its own way is no exception."""
_CLEARLY_OTHER = 1.5
_DEFAULTS = {
    "1.000e-03": "the default of Keras and TensorFlow",
    "1.000e-05": "the default of PyTorch and ONNX",
    "1.001e-05": "the least that TensorFlow's fused kernel allowed before 2.12",
    "1.000e-06": "as in T5, Llama and Flax",
    "1.000e-12": "as in BERT",
    "2.000e-05": "the default of Chainer",
    "0.000e+00": "what ncnn uses when none is given",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    for kind in dict.fromkeys(layer.norm.kind for layer in evidence.layers):
        yield from _odd_ones([layer for layer in evidence.layers if layer.norm.kind == kind])


def _odd_ones(layers: Sequence[Layer]) -> Iterator[Finding]:
    groups: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.epsilon_source in ("model", "fitted") and not layer.departure:
            groups[f"{layer.epsilon:.1e}"].append(layer)  # Keras's 1.001e-5 stands for 1e-5
    usual, *others = sorted(groups.values(), key=len, reverse=True) or [[]]
    for layer in layers if usual else ():  # rounding can hide an epsilon, and still show that it is another
        low, high = layer.fold.epsilon_range if layer.fold and not layer.departure else (0, math.inf)
        if not (layer.has_epsilon or low / _CLEARLY_OTHER <= usual[0].epsilon <= high * _CLEARLY_OTHER):
            similar = next((other for other in others if low <= other[0].epsilon <= high), None)
            if similar is None:
                others.append([layer])
            else:
                similar.append(layer)
    for group in others:
        odd = len(usual) >= 2 * len(group) and len(group) <= max(2, _ODD_FRACTION * len(usual))
        odd = odd and (layers[0].norm.stores_statistics or len(usual) >= _A_STACK)
        for layer in group if odd else group[:1]:
            uses = (
                f"{subject([layer]) if layer.fold else 'it'} uses"
                if odd
                else f"{count(len(group), 'layer')}, from this one on, use"
            )
            yield Finding(
                rule=NAME,
                severity="warning" if odd else "note",
                layer=layer.id,
                message=f"{uses} {folded_epsilon(layer)}, where {count(len(usual), 'other layer')} "
                f"use {usual[0].epsilon:.4g}",
                remedy="check which epsilon this layer was trained with",
            )


def report(difference: Difference, evidence: Evidence) -> Finding:
    fitted = difference.value or 0.0
    layers = [layer for layer in evidence.layers if layer.id in difference.parts]
    own = sorted({layer.epsilon for layer in layers if layer.has_epsilon} or {layers[0].epsilon})
    uses = "uses" if len(difference.parts) == 1 else "use"
    default = _DEFAULTS.get(f"{fitted:.3e}")
    message = f"{where(difference)} {uses} epsilon {some(f'{layer:.4g}' for layer in own)}"
    if len(layers) == 1 and layers[0].fold:
        message = f"{subject(layers)} uses {folded_epsilon(layers[0])}"
    message += f", but {other_side(difference)} behaves as {fitted:.4g}" + (f" ({default})" if default else "")
    if difference.rival is not None:
        message += f", or as {difference.rival:.4g}, which these variances cannot tell apart"
    right = fitted if difference.side == "reference" else own[0]
    remedy = f"set epsilon to {right:.4g} in {where(difference)} of {to_change(difference)}"
    return mismatch(difference, evidence, message, remedy, fitted_epsilon=fitted)
