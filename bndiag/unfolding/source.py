"""A model with the layers of its source, as its folds have them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bndiag.errors import BndiagError
from bndiag.formats.onnx.affine import names_for
from bndiag.formats.onnx.products import Arithmetic
from bndiag.formats.pytorch.weights import is_averaged
from bndiag.graph.model import Layer, Model, Producer
from bndiag.graph.steps import Site
from bndiag.layers.batch_norm import BatchNorm
from bndiag.records import Skipped
from bndiag.rules.untrained_statistics import is_untrained
from bndiag.support.wording import UniqueNames, count, some
from bndiag.unfolding.candidates import Candidate, Candidates
from bndiag.unfolding.epsilon import fit_epsilon
from bndiag.unfolding.filters import banks_of
from bndiag.unfolding.placing import Placed, Placing
from bndiag.unfolding.rounding import Rounding
from bndiag.unfolding.terms import Check

FOLDED = "folded"


class OtherModel(BndiagError):
    """The source is not the model's."""


def with_source(model: Model, source: Model) -> Model:
    """For --source: the layers have the source's names, and the kept ones are checked against it too."""
    unfolding = _Unfolding(model, source)
    steps = UniqueNames([*model.origin.module_paths, *(each.id for each in model.layers)])
    ids = [layer.name if layer.name in found.steps else steps.claim(layer.name) for found, layer in unfolding.folds]
    unfolded = unfolding.model(ids, checks_kept=True)
    origin = replace(unfolded.origin, source=source.path, absent=unfolding.absent)
    return replace(unfolded, origin=origin, skipped=(*model.skipped, *unfolding.skipped(), *_unread(source)))


def with_original(model: Model, original: Model) -> Model:
    """For a reference: each folded layer has the name of its step. The model is unchanged if it holds none."""
    stored = sum(not each.missing for each in original.layers)
    if model.framework != "onnx" or model.origin.source or stored <= sum(not each.missing for each in model.layers):
        return model
    try:
        unfolding = _Unfolding(model, original)
    except OtherModel:
        return model
    candidates = [each.candidate for each in unfolding.folds]
    ids = names_for([each.steps[:1] if each.product else each.steps for each in candidates], unfolding.arithmetic.graph)
    unfolded = unfolding.model(ids, checks_kept=False)
    paths = {**model.origin.module_paths, **{each.id: each.name for each in unfolded.layers if each.fold}}
    return replace(unfolded, origin=replace(model.origin, module_paths=paths))


def _unread(source: Model) -> Iterator[Skipped]:
    return (replace(each, what=f"the source's {each.what}") for each in source.skipped if each.kind == "other-weights")


class _Unfolding:
    @np.errstate(all="ignore")
    def __init__(self, model: Model, source: Model) -> None:
        self._model, self._source = model, source
        layers = [each for each in source.layers if each.channel_count and not each.missing]
        if not layers:
            raise OtherModel(f"{source.path}: holds no batch norm; give --source the weights from before the export")
        self._banks = banks_of(source)
        self._candidates = Candidates(model, self._banks, Rounding.of(*(each.variance for each in layers[:1])))
        self._placing = Placing(self._candidates, layers, self._banks)
        self.arithmetic: Arithmetic = self._candidates.arithmetic
        self.folds = [each for each in self._placing.placed if not each.candidate.kept]
        usual = self._usual_epsilon()
        self._checks = {
            each.candidate: Check(
                each.candidate,
                each.layer.parameters if each.layer.has_epsilon else replace(each.layer.parameters, epsilon=usual),
                each.layer.has_epsilon,
            )
            for each in self._placing.placed
        }
        self._departures = {candidate: each.departure() for candidate, each in self._checks.items()}
        self._refuse_another_model(len(layers))

    def _usual_epsilon(self) -> float:
        """Where the source has none, it stands in for one that a fold does not show."""
        found = [each.candidate.kept.epsilon for each in self._placing.placed if each.candidate.kept]
        fits = (fit_epsilon(each.candidate, each.layer.parameters) for each in self.folds)
        found += [each.plainest(self._source.layers[0].epsilon) for each in fits if each.is_known]
        epsilon, times = Counter(found).most_common(1)[0] if found else (0.0, 0)
        return epsilon if times > 1 else self._source.layers[0].epsilon

    def _refuse_another_model(self, total: int) -> None:
        fitting = sum(each is None or each.is_named for each in self._departures.values())
        convolutions = [each for each in self.arithmetic.products if each.is_convolution]
        strangers = [each for each in self._candidates.strangers if each.is_convolution]
        if self._banks and len(strangers) > len(convolutions) / 2:
            why = f"it lacks the filters of {len(strangers)} of the model's {count(len(convolutions), 'convolution')}"
        elif not fitting or fitting < len(self._departures) / 2:
            why = f"{fitting or 'none'} of its {count(total, 'batch norm')} fit the model's weights"
        else:
            return
        raise OtherModel(
            f"{self._source.path} is not the source of {self._model.path}: {why}; "
            "give --source the very checkpoint that was exported"
        )

    @property
    def absent(self) -> tuple[str, ...]:
        """If the model has all the source's filters, no unused branch accounts for a trained layer that it lacks."""
        if not self._banks or not self._candidates.paired_banks.issuperset(self._banks):
            return ()
        placed = {each.layer.variance.tobytes() for each in self._placing.placed}
        lost = (each for each in self._placing.unplaced if each.variance.tobytes() not in placed)
        return tuple(each.name for each in lost if not (is_untrained(each) or is_averaged(each.id)))

    def skipped(self) -> Iterator[Skipped]:
        absent, placed = self.absent, self._placing.placed
        twin = is_averaged(placed[0].layer.id)
        if names := [e.name for e in self._placing.unplaced if e.name not in absent and is_averaged(e.id) == twin]:
            what = f"{count(len(names), 'batch norm')} of {self._source.path} ({some(names, 2)})"
            yield Skipped(what, "nothing in the model holds them, as with a head that only training uses", "unmatched")
        taken = {step for each in placed if not each.candidate.kept for step in each.candidate.steps}
        others = [each.node.name for each in self._candidates.strangers]
        others += [each.steps[0] for each in self._candidates.all if each.product and each.bent.any()]
        others += [each.kept.id for each in self._candidates.all if each.kept and not self._is_placed(each.kept)]
        if names := [each for each in dict.fromkeys(others) if each not in taken and self._banks]:
            what = f"the weights of {count(len(names), 'step')} ({some(names, 2)})"
            yield Skipped(what, f"{self._source.path} has others, or none", "unmatched")

    def _is_placed(self, kept: Layer) -> bool:
        return any(each.candidate.kept is kept for each in self._placing.placed)

    @np.errstate(all="ignore")
    def model(self, ids: Sequence[str], checks_kept: bool) -> Model:
        """`ids` are those of the `folds`."""
        departures = {each.kept: found for each, found in self._departures.items() if each.kept and checks_kept}
        layers = [replace(each, departure=departures.get(each)) for each in self._model.layers]
        layers += [self._layer(each, name) for each, name in zip(self.folds, ids, strict=True)]
        order = {name: place for place, name in enumerate(node.name for node in self.arithmetic.graph.node)}

        def position(layer: Layer) -> int:
            steps = layer.fold.steps if layer.fold else layer.site.steps if layer.site else (layer.id,)
            return order.get(steps[-1], len(order))

        return replace(self._model, layers=tuple(sorted(layers, key=position)))

    def _layer(self, placed: Placed, name: str) -> Layer:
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
            fold=check.fold(),
            departure=self._departures[candidate],
        )


def _site(candidate: Candidate, name: str) -> Site | None:
    """None where no value of the model is the layer's output."""
    product, span = candidate.product, candidate.span
    if product is None:
        return Site(name, candidate.steps, span[0].input, span[-1].node.output[0], folded=True)
    last = span[-1].node if span else product.node
    return (
        None if product.does_more else Site(name, candidate.steps, product.node.input[0], last.output[0], folded=True)
    )
