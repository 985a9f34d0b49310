"""The layers and weights that stay unpaired. They show a wrong source, a lost batch norm or a skipped check."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix

from bndiag.formats.pytorch.weights import is_averaged
from bndiag.graph.model import Layer, Model
from bndiag.records import Skipped
from bndiag.rules.untrained_statistics import is_untrained
from bndiag.support.wording import count, some
from bndiag.unfolding.placing import Placing

_UNREADABLE = {("ConvInteger", ""), ("QLinearConv", ""), ("Conv", "com.microsoft.nchwc")}
"""The filters of these operators, given with their domains, cannot be paired."""


class Leftovers:
    def __init__(self, model: Model, source: Model, placing: Placing) -> None:
        self.model, self.source, self.placing = model, source, placing
        self.candidates, self.banks = placing.candidates, placing.candidates.weights.banks
        self._unplaced = list({layer.id: layer for layer in placing.unplaced}.values())  # Readings share an id.

    def objection(self, fitting: int | None) -> str | None:
        """Why the source cannot be used, if so. At least half the layers must be `fitting`, unless that is None."""
        nodes = self.candidates.arithmetic.graph.node
        unreadable = {node.op_type for node in nodes if (node.op_type, node.domain) in _UNREADABLE}
        if unreadable and all(placement.candidate.kept for placement in self.placing.placed):
            return (
                f"{self.model.path}: --source cannot read the filters of its {some(sorted(unreadable))} steps; "
                "check the file from before it was quantised or optimised for one processor"
            )
        if (why := self._why_of_another_model(fitting)) is None:
            return None
        remedy = "give --source the very checkpoint that was exported"
        if other := next(self._unread(), None):
            remedy = f"if {other.what} were exported, choose them with --weights"
        return f"{self.source.path} is not the source of {self.model.path}: {why}; {remedy}"

    def _why_of_another_model(self, fitting: int | None) -> str | None:
        placed, unplaced = len(self.placing.placed), len(self._unplaced)
        convolutions = sum(product.is_convolution for product in self.candidates.arithmetic.products)
        unpaired = sum(product.is_convolution for product in self.candidates.unpaired_products)
        if self.banks and unpaired > convolutions / 2:
            return f"it lacks the filters of {unpaired} of the model's {count(convolutions, 'convolution')}"
        if not self.banks and unplaced > placed:
            return "it holds no filters, without which a fold cannot be read"
        if not (placed or self.placing.elsewhere) or (fitting is not None and fitting < placed / 2):
            return f"{fitting or 'none'} of its {count(placed + unplaced, 'batch norm')} fit the model's weights"
        return None

    @cached_property
    def absent(self) -> tuple[str, ...]:
        """The names of the trained batch norms that the model has lost.

        An export may drop a whole branch, so each unused bank excuses the layers that could follow it.
        """
        placed = {placement.layer.variance.tobytes() for placement in self.placing.placed}
        lost = [layer for layer in self._unplaced if layer.variance.tobytes() not in placed]
        lost = [layer for layer in lost if not (is_untrained(layer) or is_averaged(layer.id))]
        unused = [bank for bank in self.banks if bank not in self.candidates.paired_banks]
        unused = [bank for bank in unused if not is_averaged(f"{bank.name}.") and bank.weight.squeeze().ndim > 1]
        room = Counter(size for bank in unused for size in bank.weight.shape)

        def nearness(layer: Layer) -> int:
            return max((len(commonprefix([layer.id, bank.name])) for bank in unused), default=0)  # noqa: RUF071

        absent = []
        for layer in sorted(lost, key=nearness, reverse=True) if self.banks else ():
            room[layer.channel_count] -= 1
            if room[layer.channel_count] < 0:
                absent.append(layer.name)
        return tuple(absent)

    def skipped(self) -> Iterator[Skipped]:
        of_the_copy = any(is_averaged(placement.layer.id) for placement in self.placing.placed[:1])
        unplaced = (layer.name for layer in self._unplaced if is_averaged(layer.id) == of_the_copy)
        if names := [name for name in unplaced if name not in self.absent]:
            what = f"{count(len(names), 'batch norm')} of {self.source.path} ({some(names, 2)})"
            yield Skipped(what, "nothing in the model holds them, as with a head that only training uses", "unmatched")
        for layer, step in self.placing.elsewhere.items():
            what = "the epsilon" if self.placing.traces.has_all_parameters(step, layer) else "the parameters"
            if layer.has_epsilon or what != "the epsilon":
                yield Skipped(f"{what} of {layer.name}", f"{step} applies it in a form that is not read", "unmatched")
        for step, what in self.placing.unchecked.items():
            yield Skipped(f"{what} in {step}", "it is folded in beside the batch norm", "unmatched")
        if self.banks and (names := self._steps_with_other_weights()):
            what = f"the weights of {count(len(names), 'step')} ({some(names, 2)})"
            yield Skipped(what, f"{self.source.path} has others, or none", "unmatched")
        yield from self._unread()

    def _unread(self) -> Iterator[Skipped]:
        choices = (skipped for skipped in self.source.skipped if skipped.kind == "other-weights")
        return (replace(skipped, what=f"the source's {skipped.what}") for skipped in choices)

    def _steps_with_other_weights(self) -> list[str]:
        known = set(self.placing.elsewhere.values())
        for candidate, _ in self.placing.placed:
            known.update(candidate.steps[-1:] if candidate.kept and candidate.bent.any() else candidate.steps)
        for candidate in (candidate for candidate in self.candidates.all if candidate.product):
            in_order = self.source.framework == "keras" or not candidate.reordered  # Keras flattens channels last.
            if in_order and (candidate.is_unchanged or self.candidates.adds_its_bias_later(candidate)):
                known.add(candidate.steps[0])
        steps = [product.node.name for product in self.candidates.unpaired_products]
        steps += [candidate.steps[0] for candidate in self.candidates.all if candidate.product or candidate.kept]
        return [step for step in dict.fromkeys(steps) if step not in known]
