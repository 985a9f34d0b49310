"""A model with the layers of its source, as its folds have them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix

import numpy as np
import onnx

from bndiag.errors import BndiagError
from bndiag.formats.onnx.affine import names_for
from bndiag.formats.onnx.products import Arithmetic
from bndiag.formats.pytorch.weights import is_averaged
from bndiag.graph.folds import Departure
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


def with_source(model: Model, source: Model) -> Model:
    """For --source: the layers have the source's names, and the kept ones are checked against it too."""
    unfolding = _Unfolding(model, source)
    if objection := unfolding.objection(of_layers=True):
        raise BndiagError(objection)
    steps = UniqueNames([*model.origin.module_paths, *(each.id for each in model.layers)])
    ids = [layer.name if layer.name in found.steps else steps.claim(layer.name) for found, layer in unfolding.folds]
    unfolded = unfolding.model(ids, checks_kept=True)
    origin = replace(unfolded.origin, source=source.path, absent=unfolding.absent)
    return replace(unfolded, origin=origin, skipped=(*model.skipped, *unfolding.skipped(), *_unread(source)))


def with_original(model: Model, original: Model) -> Model:
    """For a reference: each folded layer has the name of its step. The model is unchanged if it holds none."""
    stored = len(_stored_layers(original))
    if model.framework != "onnx" or model.origin.source or stored <= sum(not each.missing for each in model.layers):
        return model
    unfolding = _Unfolding(model, original)
    if unfolding.objection(of_layers=False):
        return model
    candidates = [each.candidate for each in unfolding.folds]
    ids = names_for([each.steps[:1] if each.product else each.steps for each in candidates], unfolding.arithmetic.graph)
    unfolded = unfolding.model(ids, checks_kept=False)
    paths = {**model.origin.module_paths, **{each.id: each.name for each in unfolded.layers if each.fold}}
    return replace(unfolded, origin=replace(model.origin, module_paths=paths))


def _stored_layers(source: Model) -> list[Layer]:
    return [each for each in source.layers if each.channel_count and not each.missing]


def _other_readings(source: Model) -> Iterator[Layer]:
    """Of three vectors, a file of Keras weights does not say whether the first is the scale or the bias."""
    for each in _stored_layers(source) if source.framework == "keras" else ():
        if each.epsilon_source != "model" and (each.scale == 1).all() and each.bias.any():
            yield replace(each, scale=each.bias, bias=np.zeros_like(each.bias))


def _out_of_place(cause: str, how: str, layer: Layer) -> Departure:
    return Departure("parameter-mismatch", cause, how, layer.parameters, is_named=False, corrects=False)


def _hides_its_filters(node: onnx.NodeProto) -> bool:
    return node.op_type in ("ConvInteger", "QLinearConv") or (node.op_type, node.domain) == (
        "Conv",
        "com.microsoft.nchwc",
    )


def _unread(source: Model) -> Iterator[Skipped]:
    return (replace(each, what=f"the source's {each.what}") for each in source.skipped if each.kind == "other-weights")


class _Unfolding:
    @np.errstate(all="ignore")
    def __init__(self, model: Model, source: Model) -> None:
        self._model, self._source = model, source
        layers = [*_stored_layers(source), *_other_readings(source)]
        if not layers:
            raise BndiagError(f"{source.path}: holds no batch norm; give --source the weights from before the export")
        self._banks, vectors = banks_of(source)
        self._candidates = Candidates(model, self._banks, Rounding.of(*(each.variance for each in layers[:1])))
        self._placing = Placing(self._candidates, layers, self._banks, vectors)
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
        same_order = source.framework != "keras"
        self._departures = {candidate: each.departure(same_order) for candidate, each in self._checks.items()}
        self._fitting = sum(each is None or each.is_named for each in self._departures.values())
        for candidate, layer in self._placing.repeated():
            how = "has been applied once already, by the step before"
            self._departures[candidate] = _out_of_place("twice", how, layer)
        for (candidate, layer), bank in self._placing.misplaced():
            how = f"follows the filters of {bank.name}, and in the source other ones"
            self._departures[candidate] = _out_of_place("misplaced", how, layer)

    def _usual_epsilon(self) -> float:
        """Where the source has none, it stands in for one that a fold does not show."""
        found = [each.candidate.kept.epsilon for each in self._placing.placed if each.candidate.kept]
        fits = (fit_epsilon(each.candidate, each.layer.parameters) for each in self.folds)
        found += [each.plainest(self._source.layers[0].epsilon) for each in fits if each.is_known]
        epsilon, times = Counter(found).most_common(1)[0] if found else (0.0, 0)
        return epsilon if times > 1 else self._source.layers[0].epsilon

    def objection(self, of_layers: bool) -> str | None:
        """Why the source is not this model's: by its filters, and if `of_layers` by most batch norms too."""
        fitting, total = self._fitting, len(_stored_layers(self._source))
        unreadable = {node.op_type for node in self.arithmetic.graph.node if _hides_its_filters(node)}
        if unreadable and not self.folds:
            return (
                f"{self._model.path}: --source cannot read the filters of its {some(sorted(unreadable))} steps; "
                "check the file from before it was quantised or optimised for one processor"
            )
        convolutions = [each for each in self.arithmetic.products if each.is_convolution]
        strangers = [each for each in self._candidates.strangers if each.is_convolution]
        if self._banks and len(strangers) > len(convolutions) / 2:
            why = f"it lacks the filters of {len(strangers)} of the model's {count(len(convolutions), 'convolution')}"
        elif not self._banks and len(self._placing.unplaced) > len(self._placing.placed):
            why = "it holds no filters, without which a fold cannot be read"
        elif not self._departures or (of_layers and fitting < len(self._departures) / 2):
            why = f"{fitting or 'none'} of its {count(total, 'batch norm')} fit the model's weights"
        else:
            return None
        remedy = "give --source the very checkpoint that was exported"
        if other := next(_unread(self._source), None):
            remedy = f"if {other.what} were exported, choose them with --weights"
        return f"{self._source.path} is not the source of {self._model.path}: {why}; {remedy}"

    @property
    def _unplaced(self) -> list[Layer]:
        """Each once, however many readings it has."""
        return list({each.id: each for each in self._placing.unplaced}.values())

    @cached_property
    def absent(self) -> tuple[str, ...]:
        """The trained layers that the model lacks, beyond those that can belong to the filters that it lacks too."""
        placed = {each.layer.variance.tobytes() for each in self._placing.placed}
        lost = [each for each in self._unplaced if each.variance.tobytes() not in placed]
        lost = [each for each in lost if not (is_untrained(each) or is_averaged(each.id))]
        unused = [each for each in self._banks if each not in self._candidates.paired_banks]
        unused = [each for each in unused if not is_averaged(f"{each.name}.") and each.weight.squeeze().ndim > 1]
        room = Counter(size for each in unused for size in each.weight.shape)

        def nearness(layer: Layer) -> int:
            return max((len(commonprefix([layer.id, each.name])) for each in unused), default=0)  # noqa: RUF071

        absent = []
        for layer in sorted(lost, key=nearness, reverse=True) if self._banks else ():
            room[layer.channel_count] -= 1
            absent += [layer.name] if room[layer.channel_count] < 0 else []
        return tuple(absent)

    def skipped(self) -> Iterator[Skipped]:
        absent, placed = self.absent, self._placing.placed
        twin = is_averaged(placed[0].layer.id)
        if names := [e.name for e in self._unplaced if e.name not in absent and is_averaged(e.id) == twin]:
            what = f"{count(len(names), 'batch norm')} of {self._source.path} ({some(names, 2)})"
            yield Skipped(what, "nothing in the model holds them, as with a head that only training uses", "unmatched")
        for step, what in self._placing.unchecked.items():
            yield Skipped(f"{what} in {step}", "it is folded in beside the batch norm", "unmatched")
        taken = {step for each in placed if not each.candidate.kept for step in each.candidate.steps}
        others = [each.node.name for each in self._candidates.strangers]
        paired, is_keras = [each for each in self._candidates.all if each.product], self._source.framework == "keras"
        taken |= {each.steps[0] for each in paired if each.is_unchanged and (is_keras or not each.reordered)}
        taken |= {
            each.candidate.steps[0] for each in placed if each.candidate.kept and _moves_only_a_bias(each.candidate)
        }
        others += [each.steps[0] for each in paired if not (each.span or self._candidates.adds_its_bias_later(each))]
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
            fold=replace(check.fold(), unchecked=self._placing.unchecked.get(candidate.steps[0], "")),
            departure=self._departures[candidate],
        )


def _moves_only_a_bias(candidate: Candidate) -> bool:
    """Whether a kept layer and the step before it have traded a term, and are together as in the source."""
    return candidate.product is not None and not candidate.bent.any()


def _site(candidate: Candidate, name: str) -> Site | None:
    """None where no value of the model is the layer's output."""
    product, span = candidate.product, candidate.span
    if candidate.holds_more:
        return None
    if product is None:
        return Site(name, candidate.steps, span[0].input, span[-1].node.output[0], folded=True)
    last = span[-1].node if span else product.node
    return (
        None if product.does_more else Site(name, candidate.steps, product.node.input[0], last.output[0], folded=True)
    )
