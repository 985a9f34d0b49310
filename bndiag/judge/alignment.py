"""How the model's outputs line up with the other side's, and where the two differ in more than values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import filterfalse

from bndiag.cases.fitting import is_output_name, output_number, plain_name
from bndiag.formats.pytorch.module import to_tensor
from bndiag.graph.steps import Step
from bndiag.judge.last_steps import Ending, find_ending, tail
from bndiag.judge.pairing import (
    OutputPair,
    Theirs,
    is_ground_truth,
    open_questions,
    pair_outputs,
    repeats,
)
from bndiag.measures.detections import find_detections
from bndiag.measures.drift import activation_before
from bndiag.measures.metric import PROBABILITY_FLOOR, distance
from bndiag.numerics.formats import Array
from bndiag.numerics.formats import is_float as holds_floats
from bndiag.rules.evidence import Difference
from bndiag.runtimes.program import Program, Value, is_float
from bndiag.sides.matching.matcher import same_within
from bndiag.sides.matching.sketches import orient
from bndiag.support.wording import count, some, spell_shape

_CLEARLY_DIFFERENT = 1e-2
"""A last step changes far more than this, so below it none is looked for."""
_SAME = 1e-4
_FEWEST_IN_ORDER = 3


@dataclass
class Alignment:
    """`pairs`, `endings` and `unequal` go by output; the last says why it differs at any tolerance. `doubts` says of a
    tensor of the other side why it may be an output that was not compared.

    `set_aside` names the other side's tensors that stand for no value of the model, even with the `endings`.
    """

    pairs: dict[str, OutputPair]
    endings: dict[str, Ending] = field(default_factory=dict)
    mismatches: list[Difference] = field(default_factory=list)
    unequal: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    set_aside: set[str] = field(default_factory=set)


class Aligner:
    """`outputs` holds the arrays of the `wanted` outputs, and `actual` the model's run step by step.

    Where the user has `chosen` the outputs, their number and order are not judged.
    """

    def __init__(
        self,
        program: Program,
        actual: Mapping[str, Value],
        wanted: Mapping[str, str],
        outputs: Mapping[str, Array],
        theirs: Theirs,
        imposed: Mapping[str, str],
        chosen: bool,
    ) -> None:
        self._program, self._actual, self._wanted, self._outputs = program, actual, wanted, outputs
        self._theirs, self._other = theirs, theirs.called
        self._producers = program.graph.producers
        inner = [label for label in outputs if wanted[label] not in program.outputs.values()]
        self.found = Alignment(pair_outputs(outputs, wanted, inner, theirs, imposed))
        if not chosen and theirs.outputs is None:
            self._pair_where_the_dump_ends()
            self._pair_what_the_dump_goes_on_to()
            self._doubt_beside_strays()
        in_other_order = self._reordered_detections()
        for label, pair in self.found.pairs.items():
            if label in in_other_order:
                self.found.set_aside.add(pair.key)
            else:
                self._check_ending(label, pair)
        if not chosen:
            self._check_count()
            self._check_order(imposed)
        if not chosen and theirs.outputs is None and not self.found.mismatches:
            self.found.doubts |= open_questions(outputs, self.found.pairs, theirs)

    def _reordered_detections(self) -> set[str]:
        """The outputs of those whose rows are not the other side's one for one. They are compared as sets."""
        own = {label: self._outputs[label] for label in self.found.pairs}
        theirs = {label: self._theirs.arrays[pair.key] for label, pair in self.found.pairs.items()}
        matchings = (
            (found, found.match(own, theirs, 0)) for found in find_detections(self._program, self._wanted, own)
        )
        return {label for found, rows in matchings if rows and not rows.is_in_order for label in found.labels}

    def _add(self, cause: str, how: str, label: str | None = None, ending: Ending | None = None) -> None:
        step = self._producers.get(self._wanted[label]) if label else None
        parts = (self._program.part_of.get(step.name, step.name),) if step else ()
        mismatch = Difference("output-mismatch", cause, how, side=self._theirs.role, parts=parts)
        if ending and step:
            line = f"return {ending.step.code}" if ending.step else "remove it"
            left = ending.left if math.isfinite(ending.left) else None
            mismatch = replace(mismatch, leftover=left, line=line, rewrites=ending.rewrites(step))
        self.found.mismatches.append(mismatch)

    def _pair(self, label: str, key: str) -> None:
        found, orientation = self._theirs.fit(key, self._outputs[label])
        self.found.pairs[label] = OutputPair(key, orientation, found, "order")

    def _pair_where_the_dump_ends(self) -> None:
        """Nobody stops a dump one Sigmoid short of the output, unless it holds one kind of layer alone."""
        matches = self._theirs.matches
        kinds = {self._producers[match.value].op for match in matches.values()}
        if self.found.pairs or (len(matches) > 1 and len(kinds) == 1):
            return
        keys = {match.value: key for key, match in matches.items()}
        for label in self._outputs:
            ends = ((keys[value], after) for value, after in tail(self._program, self._wanted[label]) if value in keys)
            key, after = next(ends, ("", ()))
            if after and (len(matches) == 1 or any(step.role != "view" for step in after)):
                self._pair(label, key)

    @property
    def _paired(self) -> list[str]:
        return [pair.key for pair in self.found.pairs.values()]

    def _pair_what_the_dump_goes_on_to(self) -> None:
        """Where the model's output is an inner tensor of the dump, the dump's own output takes its place."""
        theirs = self._theirs
        for label, pair in list(self.found.pairs.items()):
            if pair.by == "option" or pair.orientation is None or not holds_floats(self._outputs[label]):
                continue
            spare = [
                key for key in theirs.arrays if key not in (*self._paired, *theirs.matches) and not is_ground_truth(key)
            ]
            if declared := is_output_name(pair.key):  # another tensor that is named so is another output
                spare = theirs.after_all_known(filterfalse(is_output_name, spare), self._paired)
            own = orient(theirs.arrays[pair.key], self._outputs[label].shape, pair.orientation)
            further = [key for key in spare if self._is_one_step_on(own, key)]
            named = declared or plain_name(pair.key) == plain_name(label)
            if not (further or named) and len(theirs.matches) >= _FEWEST_IN_ORDER and self._ends_with(pair.key):
                further = theirs.after_all_known(theirs.strays(self._paired), self._paired)
            if further:
                self._pair(label, further[-1])

    def _doubt_beside_strays(self) -> None:
        """A result that nothing in the model computes may be the dump's real output, or one that the model lacks."""
        theirs, paired = self._theirs, self._paired
        if any(map(is_output_name, paired)) or any(pair.by == "option" for pair in self.found.pairs.values()):
            return
        strays = theirs.strays(paired)
        if not theirs.searched or any(
            key not in paired for key in theirs.matches
        ):  # among layers, it may be one that was folded away
            sizes = {value.numel() for value in self._actual.values() if is_float(value)}
            ranks = {array.ndim for array in self._outputs.values()}
            foreign = [
                key for key in strays if theirs.arrays[key].size not in sizes and theirs.arrays[key].ndim in ranks
            ]
            strays = [*theirs.after_all_known(strays, paired), *([] if paired else foreign)]
        if strays:
            self.found.doubts[strays[0]] = (
                "the model computes nothing like it, so it may be an output that differs or is missing; "
                f"if it is none, leave it out with --map {strays[0]}="
            )

    def _is_one_step_on(self, output: Array, key: str) -> bool:
        array, drift = self._theirs.arrays[key], self._theirs.fit(key, output)[0]
        ending = find_ending([("", ())], {"": to_tensor(output)}, array, drift)
        limit = same_within(array, self._theirs.text_errors.get(key, 0.0)) if holds_floats(array) else _SAME
        return ending is not None and ending.left < limit

    def _ends_with(self, key: str) -> bool:
        """Whether the dump is in the model's running order, and no later tensor of it is known."""
        places = {name: place for place, name in enumerate(self._producers)}
        known = {pair.key: self._wanted[label] for label, pair in self.found.pairs.items()}
        known |= {name: match.value for name, match in self._theirs.matches.items() if name not in known}
        keys = [name for name in self._theirs.arrays if name in known]
        order = [places.get(known[name], -1) for name in keys]
        return keys[-1] == key and (order == sorted(order) or len(self._wanted) > 1)

    def _check_ending(self, label: str, pair: OutputPair) -> None:
        own, expected, value = self._outputs[label], self._theirs.arrays[pair.key], self._wanted[label]
        drift = math.inf
        if pair.orientation:
            floor = PROBABILITY_FLOOR if activation_before(value, self._producers) else 0
            drift = distance(own, orient(expected, own.shape, pair.orientation), floor)
        if pair.orientation is None:
            self.found.unequal[label] = f"its shape is {spell_shape(own.shape)}, not {spell_shape(expected.shape)}"
        elif self._is_transposed_alone(pair):
            self.found.unequal[label] = "its axes are in another order"
        elif drift <= _CLEARLY_DIFFERENT:
            return
        ending = find_ending(list(tail(self._program, value)), self._actual, expected, drift, self._theirs.any_layout)
        only_reshaped = (
            ending and not (ending.step or pair.orientation) and all(step.role == "view" for step in ending.dropped)
        )
        if ending and not only_reshaped:
            self._add(*_describe(label, ending, self._other), label, ending)
        elif not ending and (earlier := self._earlier_twin(label)):
            self._add(
                "last-step-missing",
                f"{_called(label)} equals {self._other}'s {earlier}, which goes on to {pair.key}",
                label,
            )
        elif label in self.found.unequal:
            self._add(
                "shape", f"the output {label} is not {self._other}'s {pair.key}: {self.found.unequal[label]}", label
            )
        else:
            return
        if ending:
            self.found.endings[label] = ending
        if not ending or (ending.step and ending.step.role == "ranking"):
            self.found.set_aside.add(pair.key)

    def _is_transposed_alone(self, pair: OutputPair) -> bool:
        """Whether the dump's inner tensors show it to be in the model's layout, and this output is not."""
        if pair.orientation == "same" or not pair.distance < _CLEARLY_DIFFERENT:
            return False
        inner = (match for key, match in self._theirs.matches.items() if key != pair.key)
        layouts = {
            match.orientation for match in inner if sum(size > 1 for size in self._actual[match.value].shape[1:]) > 1
        }
        return layouts == {"same"}

    def _earlier_twin(self, label: str) -> str | None:
        """An inner tensor of the other side that equals this output."""
        outputs, own = {*self._paired, *(self._theirs.outputs or ())}, self._outputs[label]
        theirs = replace(self._theirs, arrays=self._theirs.find_inner() if holds_floats(own) else {})
        return next((key for key in theirs.arrays if key not in outputs and theirs.fit(key, own)[0] < _SAME), None)

    def _check_count(self) -> None:
        theirs, paired = self._theirs, self._paired
        surplus = len(theirs.outputs or ()) - len(self._wanted)
        spare = [
            key for key in theirs.outputs or () if key not in paired and surplus > 0 and not theirs.has_spare_outputs
        ]
        if theirs.outputs is None and len(paired) == len(self._wanted):
            known = [theirs.arrays[key] for key in paired]
            named = [key for key in theirs.named_outputs(self._wanted.values()) if key not in paired]
            # A layer may be called "out" too, but hardly "output_1".
            named = [key for key in named if key not in theirs.matches or output_number(key) is not None]
            spare = [key for key in named if not repeats(theirs.arrays[key], known)]
        for key in spare:
            self.found.unequal[key] = "the model has no such output"
        if spare:
            self._add("count", f"{self._other} has {count(len(spare), 'output')} that the model lacks: {some(spare)}")
        alone = [label for label in self._outputs if label not in self.found.pairs]
        if alone and theirs.outputs is not None and surplus < 0 and not self._program.has_spare_outputs:
            self.found.unequal |= dict.fromkeys(alone, f"{self._other} has no such output")
            self._add("count", f"the model has {count(len(alone), 'output')} that {self._other} lacks: {some(alone)}")

    def _check_order(self, imposed: Mapping[str, str]) -> None:
        pairs, known = self.found.pairs, self._theirs.outputs
        labels = [label for label in self._wanted if label in pairs and pairs[label].key not in imposed]
        keys = [pairs[label].key for label in labels]
        places = [known.index(key) if known and key in known else output_number(key) for key in keys]
        by_name = not (known and self._program.outputs_by_position) and all(
            pairs[label].by == "name" for label in labels
        )
        in_order = places == sorted(places, key=lambda place: place or 0)
        has_spare = self._theirs.has_spare_outputs or self._program.has_spare_outputs
        is_ordered = self._theirs.ordered and self._program.has_ordered_outputs and not has_spare
        if None in places or by_name or in_order or not is_ordered:
            return
        for label, place, right in zip(labels, places, sorted(places, key=lambda place: place or 0), strict=True):
            if place != right:
                self.found.unequal[label] = "it stands in another place among the outputs"
        self._add("order", f"the outputs come in another order: {some(labels)} are {self._other}'s {some(keys)}")


def _describe(label: str, ending: Ending, other: str) -> tuple[str, str]:
    """The cause, and both sides' last steps in words."""
    own, output = _operators(ending.dropped), _called(label)
    if ending.step is None:
        return "last-step-added", f"{output} ends in {own}, which {other} does not apply"
    if not ending.dropped:
        return "last-step-missing", f"{other} applies {ending.step.name} to {output}, and the model does not"
    return "last-step-other", f"{output} ends in {own}, and {other}'s in {ending.step.name}"


def _called(label: str) -> str:
    return "the output" if label == "output" else f"the output {label}"


def _operators(steps: tuple[Step, ...]) -> str:
    return " and ".join(step.op for step in [step for step in steps if step.role != "view"] or steps)
