"""Making a layer behave as the reference does, where a comparison has confirmed how."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bndiag.exact.edits import AffineEdit, LayerEdit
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

KINDS = ("epsilon", "mode", "epsilon-formula", "variance-formula", "parameter-mismatch")
_KINDS = {"epsilon-mismatch": "epsilon", "batch-statistics": "mode"}
"""By rule, where they are named otherwise."""
_EPSILON_STORAGE_ERROR = 1e-6
"""An epsilon stored in float32 differs by less."""
_FAULTS_OF_THE_OTHER_SIDE = ("cancellation", "uninitialized-memory", "rounding-noise")


class LayerCorrection(NamedTuple):
    kind: str
    cause: str
    layer: str
    edit: LayerEdit | AffineEdit


def corrections(diagnosed: Diagnosed, draft: Draft) -> list[LayerCorrection]:
    """Those that a comparison has confirmed and, in the other layers, those towards --source.

    An edit of the parameters holds the layer's new epsilon too, so those come last.
    """
    found = [
        LayerCorrection(_KINDS.get(difference.rule, difference.rule), difference.cause, layer, edit)
        for difference in filter(_is_the_models, diagnosed.differences)
        for layer, edit in difference.edits.items()
        if layer in draft.layers and isinstance(edit, LayerEdit | AffineEdit)
    ]
    compared = {correction.layer for correction in found}
    for layer in draft.layers.values() if diagnosed.model.origin.source else ():
        if (own := layer.departure) and own.is_certain and layer.id not in compared:
            edit = LayerEdit(own.wanted, norm=layer.norm)
            found.append(LayerCorrection(_KINDS.get(own.rule, own.rule), own.cause, layer.id, edit))
    return sorted(found, key=lambda correction: correction.kind == "parameter-mismatch")


def patches(diagnosed: Diagnosed, draft: Draft) -> Iterator[Patch]:
    for change in (
        correction for correction in corrections(diagnosed, draft) if not draft.layers[correction.layer].fold
    ):
        if change.kind == "epsilon" and isinstance(change.edit, LayerEdit):
            yield Patch(change.kind, change.layer, partial(_set_epsilon, change.edit.parameters.epsilon))
        else:
            yield Patch(
                change.kind, change.layer, _set_inference if change.kind == "mode" else partial(_set_parameters, change)
            )


def left_alone(differences: Sequence[Difference], layers: Collection[str]) -> Iterator[Skipped]:
    """The differences that no repair covers."""
    for difference in filter(_is_the_models, differences):
        if not can_repair(difference) and (
            not difference.edits or any(part not in layers for part in difference.edits)
        ):
            place = f" at {some(difference.parts, 2)}" if difference.parts else ""
            yield Skipped(f"the repair of {difference.rule}{place}", "fix knows no change that corrects it", "repair")


def unconfirmed(diagnosed: Diagnosed) -> Iterator[Skipped]:
    """The departures from --source that only a reference's tensors could show to be faults."""
    compared = {part for difference in diagnosed.before.differences for part in difference.parts}
    layers = diagnosed.model.layers if diagnosed.model.origin.source else ()
    if names := [
        layer.id for layer in layers if layer.departure and not (layer.departure.is_certain or layer.id in compared)
    ]:
        reason = "no known fault accounts for the difference from the source; a run against --ref can confirm it"
        yield Skipped(f"the repair of {some(names, 2)}", reason, "repair")


def _is_the_models(difference: Difference) -> bool:
    return difference.rule not in _FAULTS_OF_THE_OTHER_SIDE and difference.cause != "other-side-training"


def _set_epsilon(epsilon: float, draft: Draft, layer: Layer) -> None:
    if draft.editor.set_epsilon(layer, epsilon):
        draft.layers[layer.id] = replace(layer, epsilon=epsilon)
        draft.note(layer, "epsilon", f"epsilon {layer.epsilon:.4g} is now {epsilon:.4g}")
        draft.intend(layer.id)
    elif layer.site and not layer.norm.stores_statistics:
        draft.skip(f"the repair of {layer.id}", "it is written out with no epsilon to change")
    elif layer.site:  # written out without one
        own = layer.parameters
        if draft.store(layer, variance=own.variance + epsilon) is not None:
            draft.note(layer, "epsilon", f"added epsilon {epsilon:.4g} to the variances")
            draft.intend(layer.id)
    else:
        draft.epsilons[layer.id] = epsilon
        draft.in_source(layer, f".{layer.epsilon_name} = {epsilon:.6g}")


def _set_inference(draft: Draft, layer: Layer) -> None:
    if draft.editor.set_inference(layer):
        draft.layers[layer.id] = replace(layer, mode="inference")
        draft.note(layer, "mode", "now uses its stored statistics")
        draft.intend(layer.id)
    else:
        draft.in_source(layer, ".eval()")


def _set_parameters(correction: LayerCorrection, draft: Draft, layer: Layer) -> None:
    """For the epsilon that the layer will have, also where a line of source is to set it."""
    lacking = "the layer lacks a parameter that it needs, or computes it"
    if layer.missing and layer.norm.stores_statistics:
        draft.skip(f"the repair of {layer.id}", lacking)
        return
    old = replace(layer.parameters, epsilon=draft.epsilons.get(layer.id, layer.epsilon))
    vectors = _storable(old, correction.edit)
    if format_of(layer.variance.dtype) is FP16 and not layer.missing:
        vectors |= within_fp16(replace(old, **vectors))  # type: ignore[arg-type]
    if isinstance(correction.edit, LayerEdit) and correction.edit.norm != layer.norm:
        draft.skip(f"the repair of {layer.id}", "fix does not change a norm's formula; change it in the source")
        return
    if not layer.norm.stores_statistics:
        vectors = {name: vectors[name] for name in ("scale", "bias")}
    fits = all(vector.size == layer.channel_count for vector in vectors.values())
    if (changed := draft.store(layer, **vectors) if fits else None) is None:
        draft.skip(f"the repair of {layer.id}", lacking)
        return
    draft.note(layer, correction.kind, f"corrected the parameters ({correction.cause})", changed)
    draft.intend(layer.id)


def _storable(old: Parameters, edit: LayerEdit | AffineEdit) -> dict[str, Array]:
    """Parameters that behave as the edit with the file's own epsilon."""
    if isinstance(edit, AffineEdit):
        gain, shift = edit.gain.cpu().numpy(), edit.shift.cpu().numpy()
        return {"scale": old.scale * gain, "bias": old.bias * gain + shift}
    new = edit.parameters
    vectors = {name: getattr(new, name) for name in PARAMETER_NAMES}
    if edit.training or np.isclose(new.epsilon, old.epsilon, rtol=_EPSILON_STORAGE_ERROR, atol=0):
        return vectors
    variance = new.variance + new.epsilon - old.epsilon
    fits = np.isfinite(variance) & (variance >= 0)  # elsewhere the scale makes up for the old variance
    vectors["variance"] = np.where(fits, variance, old.variance)
    vectors["scale"] = np.where(fits, new.scale, new.gain * np.sqrt(old.variance + old.epsilon))
    return vectors
