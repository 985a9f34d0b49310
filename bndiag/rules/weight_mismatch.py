"""A weight is not the other side's.

Why: The weight is `not-loaded` if it is unrelated to any of the other side's, `exchanged` if it is another layer's, and
has other `values` if it is related, as after further training. Where most layers differ, `other-checkpoint` is one
finding.

Example: `load_state_dict(strict=False)` skips a key that was renamed, and the layer keeps its random weights.

Remedy: Load the weights strictly, and check the mapping of the keys that the finding names.
"""

from bndiag.records import Finding
from bndiag.rules.evidence import Difference, Evidence
from bndiag.rules.wording import mismatch, or_by_fix

NAME = "weight-mismatch"
_REMEDIES = {
    "not-loaded": "load the weights with strict=True, and check the keys that it reports",
    "exchanged": "correct the mapping of these keys where the weights are copied",
    "values": "check whether it was loaded whole, and not trained further, averaged or rounded since",
    "absent": "check whether a layer was left out; a comparison that runs both sides shows whether it is used",
    "other-checkpoint": "check which checkpoint each side was made from, and whether it is the averaged one",
}


def report(difference: Difference, evidence: Evidence) -> Finding:
    remedy = _REMEDIES[difference.cause] + or_by_fix(difference, evidence)
    is_local = difference.cause != "other-checkpoint"
    layer, module = next(iter(difference.parts), None), difference.module_path
    place = {"layer": layer if is_local else None, "module_path": module if is_local else None}
    return mismatch(difference, evidence, difference.how, remedy, **place)
