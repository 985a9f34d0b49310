"""Making a layer behave as the reference does, where a comparison has confirmed how."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bndiag.comparison.search.edits import AffineEdit, LayerEdit
from bndiag.graph.model import Layer
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.formats import FP16, Array, format_of
from bndiag.records import Skipped
from bndiag.repair.diagnosed import Diagnosed
from bndiag.repair.draft import Draft, Patch
from bndiag.repair.repairs.rescaling import within_fp16
from bndiag.repair.repairs.steps import can_repair
from bndiag.rules.evidence import Difference
from bndiag.support.wording import some

KINDS = ("epsilon", "mode", "epsilon-formula", "parameter-mismatch")
_SAME_EPSILON = 1e-6
"""An epsilon stored in float32 differs by less."""
_FAULTS_OF_THE_OTHER_SIDE = ("cancellation", "uninitialized-memory", "rounding-noise")


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[Patch]:
    """An edit of the parameters holds the layer's new epsilon too, so those come last."""
    differences = filter(_is_the_models, diagnosed.before.differences)
    for difference in sorted(differences, key=lambda each: each.rule == "parameter-mismatch"):
        for layer, edit in difference.edits.items():
            if layer not in draft.layers:
                continue
            if difference.rule == "epsilon-mismatch" and isinstance(edit, LayerEdit):
                yield Patch("epsilon", layer, partial(_set_epsilon, edit.parameters.epsilon))
            elif difference.rule == "batch-statistics":
                yield Patch("mode", layer, _set_inference)
            elif isinstance(edit, LayerEdit | AffineEdit):
                yield Patch(difference.rule, layer, partial(_set_parameters, difference, edit))


def left_alone(differences: Sequence[Difference], layers: Collection[str]) -> Iterator[Skipped]:
    """The differences that no repair covers."""
    for each in filter(_is_the_models, differences):
        if not can_repair(each) and (not each.edits or any(part not in layers for part in each.edits)):
            place = f" at {some(each.parts, 2)}" if each.parts else ""
            yield Skipped(f"the repair of {each.rule}{place}", "fix knows no change that corrects it", "repair")


def _is_the_models(difference: Difference) -> bool:
    return difference.rule not in _FAULTS_OF_THE_OTHER_SIDE and difference.cause != "other-side-training"


def _set_epsilon(epsilon: float, draft: Draft, layer: Layer) -> None:
    if draft.editor.set_epsilon(layer, epsilon):
        draft.layers[layer.id] = replace(layer, epsilon=epsilon)
        draft.note(layer, "epsilon", f"epsilon {layer.epsilon:.4g} is now {epsilon:.4g}")
        draft.intend(layer.id)
    else:
        draft.epsilons[layer.id] = epsilon
        draft.in_source(layer, f".eps = {epsilon:.6g}")


def _set_inference(draft: Draft, layer: Layer) -> None:
    if draft.editor.set_inference(layer):
        draft.layers[layer.id] = replace(layer, mode="inference")
        draft.note(layer, "mode", "now uses its stored statistics")
        draft.intend(layer.id)
    else:
        draft.in_source(layer, ".eval()")


def _set_parameters(difference: Difference, edit: LayerEdit | AffineEdit, draft: Draft, layer: Layer) -> None:
    """For the epsilon that the layer will have, also where a line of source is to set it."""
    old = replace(layer.parameters, epsilon=draft.epsilons.get(layer.id, layer.epsilon))
    vectors = _storable(old, edit)
    if format_of(layer.variance.dtype) is FP16:
        vectors |= within_fp16(replace(old, **vectors))  # type: ignore[arg-type]
    changed = None if layer.missing else draft.store(layer, **vectors)
    if changed is None:
        draft.skip(f"the repair of {layer.id}", "the layer lacks a parameter that it needs")
        return
    draft.note(layer, difference.rule, f"corrected the parameters ({difference.cause})", changed)
    draft.intend(layer.id)


def _storable(old: Parameters, edit: LayerEdit | AffineEdit) -> dict[str, Array]:
    """Parameters that behave as the edit with the file's own epsilon."""
    if isinstance(edit, AffineEdit):
        gain, shift = edit.gain.cpu().numpy(), edit.shift.cpu().numpy()
        return {"scale": old.scale * gain, "bias": old.bias * gain + shift}
    new = edit.parameters
    vectors = {name: getattr(new, name) for name in PARAMETER_NAMES}
    if np.isclose(new.epsilon, old.epsilon, rtol=_SAME_EPSILON, atol=0):
        return vectors
    variance = new.variance + new.epsilon - old.epsilon
    fits = np.isfinite(variance) & (variance >= 0)  # elsewhere the scale makes up for the old variance
    vectors["variance"] = np.where(fits, variance, old.variance)
    vectors["scale"] = np.where(fits, new.scale, new.gain * np.sqrt(old.variance + old.epsilon))
    return vectors
