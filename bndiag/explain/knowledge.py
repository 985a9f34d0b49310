"""What the other side's own file tells the search for causes, beyond its tensors."""

from collections.abc import Sequence

from bndiag.exact.rounding import narrowest
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.noise import NARROW_FORMATS, Precisions
from bndiag.explain.weights.differences import explain_departures, explain_pairs
from bndiag.explain.weights.pairing import pair_layers, weights_format
from bndiag.graph.model import Layer, Model
from bndiag.numerics.formats import FORMATS, FP32, FloatFormat
from bndiag.options.settings import Settings
from bndiag.sides.original import OriginalSide
from bndiag.sides.side import Side, Tensors


class Knowledge:
    def __init__(self, side: Side, tensors: Tensors, model: Model, settings: Settings) -> None:
        self._model, self.is_saved = model, side.is_saved
        self.precisions = _precisions(side, model, settings)
        programs = [run.program for run in tensors.runs or ()]
        self._layers = programs[0].layers if programs else side.model.layers if side.model else None
        self.is_fake_quantized = any(program.fake_quantized for program in programs)

    def known_differences(self, layers: Sequence[Layer]) -> list[Explanation]:
        """The differences that the parameters of the model's `layers` show without a search.

        A difference without a known cause may be harmless, such as a bias moved into the mean, so it is left to the
        tensors. Without --source, folded layers were checked against the other side, and their departures count too.
        """
        if self._layers is None:
            return []
        source = self._model.origin.source
        pairs = pair_layers([layer for layer in layers if layer.site or not layer.fold], self._layers, {})
        certain = [pair for pair in pairs if pair.record.matched_by == "value"]
        own = [pair for pair in certain if not pair.own.fold or (source and not pair.own.departure)]
        found = [difference for difference in explain_pairs(own) if difference.source or difference.cause == "clamped"]
        return found if source else [*found, *explain_departures(layers, named=True)]


def _precisions(side: Side, model: Model, settings: Settings) -> Precisions:
    def narrow(stored: FloatFormat) -> FloatFormat | None:
        return stored if stored.fraction_bits < FP32.fraction_bits else None

    casts = settings.float_precision is None
    if isinstance(side, OriginalSide):
        computed = narrow(FORMATS.get(side.description.precision, FP32))
        stored = FORMATS.get(side.description.weights or "", model.stored_format)
        return Precisions((computed,) if computed else (), narrow(stored), casts)
    if side.model:
        formats = {weights_format(model), weights_format(side.model)}
        return Precisions((), narrowest(*formats) if len(formats) > 1 else None)
    # A dump that bndiag wrote says how it was computed, so no other format is suspected.
    stated = side.dump.precision
    suspected = tuple(fmt for fmt in NARROW_FORMATS if stated not in FORMATS or fmt.name == stated)
    return Precisions(suspected, narrow(model.stored_format), casts)
