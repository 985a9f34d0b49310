"""Another last step, where other faults have hidden it from the comparison of the outputs."""

from collections.abc import Iterator

from bndiag.explain.causes.correction import Correction, Place
from bndiag.graph.nodes import LAST, Rewrite
from bndiag.judge.last_steps import last_steps
from bndiag.runtimes.program import is_float

RULE = "output-mismatch"
_LAST_OPS = ("sigmoid", "softmax", "logsoftmax")


def corrections(place: Place) -> Iterator[Correction]:
    step, result = place.step, place.value(place.step.outputs[0])
    if step.outputs[0] not in place.replay.program.outputs.values() or not is_float(result):
        return
    others = [step for step in last_steps(result.ndim) if step.role != "ranking" and step.node.op != "Relu"]
    if step.plain_op not in _LAST_OPS:
        for other in others:
            words = "ends the model", f"goes on with {other.name}", f"return {other.code}"
            rewrite = Rewrite(step.name, after=(other.node,), stage=LAST)
            yield Correction(RULE, "last-step-missing", place.part, *words, (rewrite,), common=other.role != "other")
        return
    own, dropped = f"ends the model in {step.op}", Rewrite(step.name, source=step.inputs[0])
    yield Correction(RULE, "last-step-added", place.part, own, "has no such step", "remove it", (dropped,), common=True)
    for other in others:
        rewrite = Rewrite(step.name, source=step.inputs[0], instead=(other.node,))
        yield Correction(
            RULE, "last-step-other", place.part, own, f"ends in {other.name}", f"return {other.code}", (rewrite,)
        )
