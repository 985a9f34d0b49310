"""A scale or bias is subnormal in float32 or float64.

Why: The results are right, so it is a note, but some CPUs compute with subnormals many times
more slowly.

Example: Weight decay shrinks the scale and bias of an unused channel to 1e-41.

Remedy: Set these values to zero, or let the runtime flush subnormals
(`torch.set_flush_denormal`, or onnxruntime's `session.set_denormal_as_zero`).
"""

from collections.abc import Iterator

import numpy as np

from bndiag.numerics.formats import FP16, format_of, subnormal_mask
from bndiag.records import Finding
from bndiag.rules.evidence import Evidence
from bndiag.rules.wording import indices, of_channels, smallest

NAME = "subnormal-parameters"


def check(evidence: Evidence) -> Iterator[Finding]:
    for layer in evidence.layers:
        # An fp16 subnormal is a normal number in the float32 that CPUs compute in.
        wide = {name: layer.stored[name] for name in ("scale", "bias") if name in layer.stored}
        masks = {name: subnormal_mask(array) for name, array in wide.items() if format_of(array.dtype) is not FP16}
        names = [name for name, mask in masks.items() if mask.any()]
        if names:
            mask = np.logical_or.reduce([masks[name] for name in names])
            worst = smallest(np.abs(getattr(layer.parameters, names[0])), masks[names[0]])
            yield Finding(
                rule=NAME,
                severity="note",
                layer=layer.id,
                channels=indices(mask),
                message=f"{of_channels(mask)} have a subnormal {' or '.join(names)}, down to {worst}",
                remedy="set them to 0, or let the runtime flush subnormals, if a CPU runs this model slowly",
            )
