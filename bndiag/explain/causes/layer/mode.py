"""One side uses the batch's own statistics, and the other the stored ones."""

from bndiag.exact.edits import LayerEdit
from bndiag.explain.causes.variant import Variant
from bndiag.graph.model import Layer


class _OtherMode(Variant):
    def edit(self, original: LayerEdit, value: float) -> LayerEdit:
        return LayerEdit(original.parameters, original.training != self.suits(original.norm), original.norm)

    def applies_to(self, layer: Layer, original: LayerEdit) -> bool:
        return "mean" not in layer.missing

    def words(self, value: float, edit: LayerEdit) -> tuple[str, str]:
        return "other-side-training" if edit.training else "model-training", ""


OTHER_MODE = _OtherMode("mode", "", lambda parameters, _: parameters, rule="batch-statistics", usually_everywhere=True)
VARIANTS = (OTHER_MODE,)
