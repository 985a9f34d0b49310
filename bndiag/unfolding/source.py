"""Giving a model back the batch norms that were folded into it, as layers with its source's parameters."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bndiag.errors import BndiagError
from bndiag.formats.onnx.affine import names_for
from bndiag.graph.folds import Departure
from bndiag.graph.model import Layer, Model, Producer, batch_norms
from bndiag.graph.steps import Site
from bndiag.layers.batch_norm import BatchNorm
from bndiag.support.wording import UniqueNames
from bndiag.unfolding.candidates import Candidate, FoldCandidates, Rounding
from bndiag.unfolding.epsilon import fit_epsilon
from bndiag.unfolding.filters import WeightIndex
from bndiag.unfolding.fold_check import FoldCheck
from bndiag.unfolding.placing import Placement, Placing
from bndiag.unfolding.traces import Traces
from bndiag.unfolding.unplaced import Leftovers

FOLDED = "folded"


def with_source(model: Model, source: Model) -> Model:
    """For --source: the layers have the source's names, and the kept ones are checked against it too."""
    unfolding = _Unfolding(model, source)
    if objection := unfolding.leftovers.objection(unfolding.fitting):
        raise BndiagError(objection)
    steps = UniqueNames([*model.origin.module_paths, *(layer.id for layer in model.layers)])
    ids = [layer.name if layer.name in found.steps else steps.claim(layer.name) for found, layer in unfolding.folds]
    unfolded = unfolding.model(ids, checks_kept=True)
    origin = replace(unfolded.origin, source=source.path, absent=unfolding.leftovers.absent)
    return replace(unfolded, origin=origin, skipped=(*model.skipped, *unfolding.leftovers.skipped()))


def with_original(model: Model, original: Model) -> Model:
    """For a reference: each folded layer has the name of its step. The model is unchanged if it holds none."""
    stored = len(_stored_layers(original))
    if model.framework != "onnx" or model.origin.source or stored <= sum(not layer.missing for layer in model.layers):
        return model
    unfolding = _Unfolding(model, original)
    if unfolding.leftovers.objection(fitting=None):
        return model
    groups = [candidate.steps[:1] if candidate.product else candidate.steps for candidate, _ in unfolding.folds]
    ids = names_for(groups, unfolding.arithmetic.graph)
    unfolded = unfolding.model(ids, checks_kept=False)
    paths = {**model.origin.module_paths, **{layer.id: layer.name for layer in unfolded.layers if layer.fold}}
    return replace(unfolded, origin=replace(model.origin, module_paths=paths))


def _stored_layers(source: Model) -> list[Layer]:
    return [layer for layer in source.layers if layer.channel_count and not layer.missing]


def _other_readings(source: Model) -> Iterator[Layer]:
    """Of three vectors, a file of Keras weights does not say whether the first is the scale or the bias."""
    for layer in _stored_layers(source) if source.framework == "keras" else ():
        if layer.epsilon_source != "model" and (layer.scale == 1).all() and layer.bias.any():
            yield replace(layer, scale=layer.bias, bias=np.zeros_like(layer.bias))


def _out_of_place(cause: str, how: str, layer: Layer) -> Departure:
    return Departure("parameter-mismatch", cause, how, layer.parameters, is_named=False, corrects=False)


class _Unfolding:
    """`fitting` counts the placed layers that agree with the source, or differ from it in a known way."""

    @np.errstate(all="ignore")
    def __init__(self, model: Model, source: Model) -> None:
        self._model, self._source = model, source
        layers = [*_stored_layers(source), *_other_readings(source)]
        if not layers:
            raise BndiagError(f"{source.path}: holds no batch norm; give --source the weights from before the export")
        candidates = FoldCandidates(model, WeightIndex(source), Rounding.of(layers[0].variance))
        self._placing = Placing(candidates, layers, Traces(model, candidates.arithmetic))
        self.leftovers = Leftovers(model, source, self._placing)
        self.arithmetic = candidates.arithmetic
        self.folds = [placement for placement in self._placing.placed if not placement.candidate.kept]
        usual = self._usual_epsilon()
        self._checks: dict[Candidate, FoldCheck] = {}
        for candidate, layer in self._placing.placed:
            parameters = layer.parameters if layer.has_epsilon else replace(layer.parameters, epsilon=usual)
            self._checks[candidate] = FoldCheck(candidate, parameters, layer.has_epsilon)
        same_order = source.framework != "keras"
        self._departures = {candidate: check.departure(same_order) for candidate, check in self._checks.items()}
        for candidate, found in self._departures.items():
            if found and candidate.kept and candidate.size != candidate.kept.channel_count:  # It repeats its vectors.
                self._departures[candidate] = replace(found, corrects=False)
        self.fitting = sum(departure is None or departure.is_named for departure in self._departures.values())
        for candidate, layer in self._placing.repeated():
            how = "has been applied once already, by the step before"
            self._departures[candidate] = _out_of_place("twice", how, layer)
        for (candidate, layer), step in self._placing.applied_again():
            self._departures[candidate] = _out_of_place("twice", f"is applied a second time, by {step}", layer)
        for (candidate, layer), bank in self._placing.misplaced():
            how = f"follows the filters of {bank.name}, and in the source other ones"
            self._departures[candidate] = _out_of_place("misplaced", how, layer)

    def _usual_epsilon(self) -> float:
        """The commonest epsilon in the model stands in where neither the source nor a fold shows one."""
        found = [candidate.kept.epsilon for candidate, _ in self._placing.placed if candidate.kept]
        first = batch_norms(self._source.layers)[0].epsilon
        fits = (fit_epsilon(candidate, layer.parameters) for candidate, layer in self.folds)
        found += [fit.plainest(first) for fit in fits if fit.is_known]
        epsilon, times = Counter(found).most_common(1)[0] if found else (0.0, 0)
        return epsilon if times > 1 else first

    @np.errstate(all="ignore")
    def model(self, ids: Sequence[str], checks_kept: bool) -> Model:
        """The model with a layer for each of the `folds`, under these `ids`."""
        departures = {candidate.kept: found for candidate, found in self._departures.items() if checks_kept}
        layers = [replace(layer, departure=departures.get(layer)) for layer in self._model.layers]
        layers += [self._layer(placement, name) for placement, name in zip(self.folds, ids, strict=True)]
        order = self._placing.candidates.node_order

        def position(layer: Layer) -> int:
            steps = layer.fold.steps if layer.fold else layer.site.steps if layer.site else (layer.id,)
            return order.get(steps[-1], len(order))

        return replace(self._model, layers=tuple(sorted(layers, key=position)))

    def _layer(self, placed: Placement, name: str) -> Layer:
        candidate, check = placed.candidate, self._checks[placed.candidate]
        has_filters = candidate.product and candidate.peaks is not None
        return replace(
            placed.layer,
            id=name,
            kind=FOLDED,
            mode="inference",
            epsilon=check.own.epsilon,
            epsilon_source="fitted" if check.shows_epsilon else "unknown",
            norm=BatchNorm(candidate.later_axes),
            producer=Producer(candidate.steps[0], np.asarray(candidate.peaks)) if has_filters else None,
            site=_site(candidate, name),
            slots={},
            subtracts_first=False,
            fold=replace(check.fold(), unchecked=self._placing.unchecked.get(candidate.steps[0], "")),
            departure=self._departures[candidate],
        )


def _site(candidate: Candidate, name: str) -> Site | None:
    """None where no value of the model is the layer's output."""
    product, span = candidate.product, candidate.span
    if candidate.holds_more or (product and product.does_more):
        return None
    if product is None:
        return Site(name, candidate.steps, span[0].input, span[-1].node.output[0], folded=True)
    last = span[-1].node if span else product.node
    return Site(name, candidate.steps, product.node.input[0], last.output[0], folded=True)
