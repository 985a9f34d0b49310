"""A model's copy while it is being repaired."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bndiag.exact.edits import LayerEdit
from bndiag.graph.model import Layer
from bndiag.graph.nodes import Rewrite
from bndiag.numerics.formats import Array
from bndiag.records import Change, Skipped
from bndiag.runtimes.grafted import Graft


class Editor(Protocol):
    """Collects changes, then writes a copy with all else kept. A change that the file cannot hold gives False."""

    def can_hold(self, layer: Layer, name: str) -> bool: ...

    def set_parameter(self, layer: Layer, name: str, values: Array) -> None: ...

    def set_epsilon(self, layer: Layer, epsilon: float) -> bool: ...

    def set_inference(self, layer: Layer) -> bool: ...

    def producer_bias(self, layer: Layer) -> Array | None:
        """The bias of the step that feeds this layer alone, if it can be changed."""

    def set_producer_bias(self, layer: Layer, values: Array) -> None: ...

    def subtract_before(self, layer: Layer, values: Array, rank: int) -> bool: ...

    def refold(self, step: str, gain: Array, shift: Array, later_axes: int) -> bool:
        """Changes constants so that the step's own result gets this gain and shift in each channel."""

    def rewrite(self, rewrites: Sequence[Rewrite]) -> None:
        """All or none of them. Their constants are arrays in the right types. Raises `Unsupported`."""

    def step_name(self, part: str) -> str:
        """The name that this layer or step has in the written file."""

    def write(self, path: Path) -> list[Path]:
        """Returns the files that it wrote, the model itself last."""


class Draft:
    """`layers` holds each layer as the written file should have it.

    `intended` holds what the changes that alter the function make of a layer, and `rewrites` those of other steps; all
    other changes must leave the function as it is. `epsilons` holds those that only the source can set, and
    `source_rewrites` the steps that only it can change. `recalibrated` has each layer with new statistics, as it was
    just then, with the channels that got them.
    """

    def __init__(self, layers: Sequence[Layer], editor: Editor) -> None:
        self.layers, self.editor = {layer.id: layer for layer in layers}, editor
        self.changes: list[Change] = []
        self.source_changes: list[str] = []
        self.skipped: list[Skipped] = []
        self.intended: dict[str, LayerEdit] = {}
        self.rewrites: list[Rewrite] = []
        self.grafts: dict[Graft, Any] = {}
        """The reference's steps that the file gets, each with its nodes."""
        self.epsilons: dict[str, float] = {}
        self.source_rewrites: list[Rewrite] = []
        self.recalibrated: dict[str, tuple[Layer, Array]] = {}

    def stored_layers(self) -> list[Layer]:
        """Those that have all their parameters in the file."""
        return [layer for layer in self.layers.values() if not (layer.missing or layer.fold)]

    @property
    def corrected(self) -> set[str]:
        """The layers and steps that were changed to compute as the reference or the source does."""
        layers = {change.layer for change in self.changes if change.kind != "recalibration"}.intersection(self.intended)
        return layers | {rewrite.step for rewrite in self.rewrites}

    def note(self, layer: Layer, kind: str, description: str, mask: Array | None = None) -> None:
        channels = () if mask is None else tuple(np.flatnonzero(mask).tolist())
        self.changes.append(Change(layer=layer.id, kind=kind, channels=channels, description=description))

    def skip(self, what: str, reason: str) -> None:
        self.skipped.append(Skipped(what, reason, "repair"))

    def in_source(self, layer: Layer, statement: str) -> None:
        self.source_changes.append(f"model.get_submodule({layer.id!r}){statement}")

    def store(self, layer: Layer, **vectors: Array) -> Array | None:
        """Stores these parameters, in their own dtypes. Gives the channels that changed; None if the file cannot."""
        with np.errstate(over="ignore"):
            rounded = {name: vector.astype(getattr(layer, name).dtype) for name, vector in vectors.items()}
        differs = {name: vector.astype(float) != getattr(layer.parameters, name) for name, vector in rounded.items()}
        changed = {name: vector for name, vector in rounded.items() if differs[name].any()}
        if not all(self.editor.can_hold(layer, name) for name in changed):
            return None
        for name, array in changed.items():
            self.editor.set_parameter(layer, name, array)
        self.layers[layer.id] = replace(self.layers[layer.id], **changed)  # type: ignore[arg-type]
        return np.logical_or.reduce(list(differs.values()))

    def intend(self, layer_id: str) -> None:
        layer = self.layers[layer_id]
        if layer.is_known:
            self.intended[layer_id] = LayerEdit.of(layer)


@dataclass(frozen=True, eq=False)
class Patch:
    """One repair of one layer. `apply` takes the layer as the repairs before it have left it, so any can be dropped."""

    kind: str
    layer: str
    apply: Callable[[Draft, Layer], None]

    def apply_to(self, draft: Draft) -> None:
        self.apply(draft, draft.layers[self.layer])


@dataclass(frozen=True, eq=False)
class StepPatch:
    """One repair of steps outside the layers, or of many layers at once. `layer` names the first, or is empty."""

    kind: str
    layer: str
    apply_to: Callable[[Draft], None]


AnyPatch = Patch | StepPatch


def drafted(layers: Sequence[Layer], editor: Editor, patches: Sequence[AnyPatch]) -> Draft:
    draft = Draft(layers, editor)
    for patch in patches:
        patch.apply_to(draft)
    return draft
