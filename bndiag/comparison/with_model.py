"""Comparing a model with another model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bndiag.analysis.drift import judged_terms, wanted_outputs
from bndiag.comparison.anchors import Anchor
from bndiag.comparison.batches import Batch, batches, start_model
from bndiag.comparison.candidates import Match
from bndiag.comparison.diagnosis import all_edits
from bndiag.comparison.edits import Edits
from bndiag.comparison.fitting import Explanation
from bndiag.comparison.layer_pairs import LayerPair, differences, pair_layers
from bndiag.comparison.other_weights import unlike_weights
from bndiag.comparison.outcome import Outcome, describe, judge, weigh
from bndiag.comparison.replay import Replay
from bndiag.comparison.totals import DriftTotals
from bndiag.comparison.with_dump import DumpComparison
from bndiag.errors import BndiagError
from bndiag.evidence import Difference
from bndiag.inputs.feed import InputArrays
from bndiag.loaders.dumps import Dump
from bndiag.loaders.weights import to_array
from bndiag.memory import release_memory
from bndiag.model import Layer, Model
from bndiag.numerics.formats import Array
from bndiag.records import Comparison, Skipped
from bndiag.settings import Settings
from bndiag.wording import count, some


def compare_models(model: Model, reference: Model, inputs: Any, settings: Settings) -> Outcome:
    """A reference that runs is compared tensor by tensor too; of any other, the parameters are all there is."""
    if model.source is None:
        pairs = _pairs(model, model.layers, reference, settings)
        outcome = Outcome(_comparison(reference, pairs))
        outcome.differences = [describe(each, "reference", None) for each in _explanations(pairs)]
        return _with_other_weights(outcome, model, reference, pairs)
    started, settings = start_model(model, inputs, settings)
    runs = batches(started)
    if reference.source is None:
        return _against_weights(model, reference, runs, settings)
    return _against_runs(reference, runs, settings)


def _pairs(model: Model, layers: Sequence[Layer], reference: Model, settings: Settings) -> list[LayerPair]:
    pairs = pair_layers(layers, reference.layers, settings.pairs)
    if not pairs:
        raise BndiagError(
            f"{reference.path}: none of its {count(len(reference.layers), 'batch norm')} pairs with one of the "
            f"{len(layers)} in {model.path}, and the two cannot both be run; compare with a dump of its outputs"
        )
    return pairs


def _explanations(pairs: Sequence[LayerPair]) -> list[Explanation]:
    """One cause in every layer is one explanation."""
    groups: dict[object, list[Explanation]] = defaultdict(list)
    for pair in pairs:
        for each in differences(pair):
            groups[(each.source.variant, f"{each.source.value:.3g}") if each.source else each].append(each)
    found = []
    for group in groups.values():
        first = group[0]
        if first.source and len(group) == len(pairs) > 1:
            edits = all_edits(group)
            found.append(replace(first, edits=edits, source=replace(first.source, layers=tuple(edits))))
        else:
            found += group
    return sorted(found, key=lambda each: each.rule == "parameter-mismatch")  # these edits hold the others


def _comparison(reference: Model, pairs: Sequence[LayerPair]) -> Comparison:
    paired = {each.other.id for each in pairs}
    unmatched = tuple(each.id for each in reference.layers if each.id not in paired)
    return Comparison(
        role="reference",
        path=reference.path,
        unit="layer",
        pairs=tuple(each.record for each in pairs),
        unmatched=unmatched,
    )


def _with_other_weights(outcome: Outcome, model: Model, reference: Model, pairs: Sequence[LayerPair]) -> Outcome:
    paired = {each.own.id for each in pairs}
    if alone := [each.id for each in model.layers if each.id not in paired]:
        outcome.skipped.append(Skipped(f"the comparison of {some(alone, 2)}", "the reference has no such layer"))
    if unknown := sum("assumed" in (each.own.epsilon_source, each.other.epsilon_source) for each in pairs):
        reason = "one side stores none; give it with --assume-epsilon"
        outcome.skipped.append(Skipped(f"the comparison of epsilon in {count(unknown, 'layer')}", reason))
    differing, lacking = unlike_weights(model, reference)
    if outcome.comparison.unmatched or alone:
        reason = "the two models do not have the same layers, as after folding; compare with a dump"
        outcome.skipped.append(Skipped("the weights outside the paired layers", reason))
    elif differing or lacking:
        how = f"the weights {some(differing, 2)} differ from the reference's"
        how = how if differing else f"the model has nothing like the reference's weights {some(lacking, 2)}"
        cause = "weights" if differing else "missing-weights"
        outcome.differences.append(Difference(rule="unexplained-drift", cause=cause, side="reference", how=how))
    else:
        outcome.assumptions.append("the reference is not run: its other weights agree, and its graph is assumed equal")
    return outcome


def _against_weights(model: Model, reference: Model, runs: Iterable[Batch], settings: Settings) -> Outcome:
    """The reference's outputs are those of the model with the reference's batch norms."""
    totals, worst = DriftTotals(), None
    pairs: list[LayerPair] = []
    for batch in runs:
        replay = Replay(batch.program, batch.actual)
        if not pairs:
            pairs = _pairs(model, batch.program.layers, reference, settings)
            explanations = _explanations(pairs)
        ends = _edited_outputs(replay, all_edits(explanations), settings)
        deployed = batch.program.deployed([each.value for each in ends.values()])
        for label, anchor in ends.items():
            totals.add(label, "traced", anchor, batch.actual[anchor.value])
            if anchor.value in deployed:
                totals.add(label, "deployed", anchor, deployed[anchor.value])
        drift = judge(list(ends.values()), batch.actual)
        if worst is None or drift > worst[0] or math.isnan(drift):
            worst = drift, replay, list(ends.values())
    assert worst is not None
    _, replay, anchors = worst
    found, exact_drift, _ = weigh(replay, anchors, explanations, "reference")
    # By construction nothing would be left of the exact run's drift, so what the runtime adds is the fair figure.
    plain = replay.plain([each.value for each in anchors])
    corrected = max(each.drift(replay.actual[each.value], plain[each.value]) for each in anchors)
    outcome = Outcome(_comparison(reference, pairs), found, totals.drift(bool(replay.skipped)), exact_drift)
    outcome.corrected_drift, outcome.skipped = corrected if math.isfinite(corrected) else 0.0, replay.skipped
    return _with_other_weights(outcome, model, reference, pairs)


def _edited_outputs(replay: Replay, edits: Edits, settings: Settings) -> dict[str, Anchor]:
    program = replay.program
    terms = judged_terms(program, wanted_outputs(program, settings.outputs), replay.producers, replay.actual)
    labels = {term.output: term.value for term in terms if not term.is_logits}
    if not labels:
        raise BndiagError("the exact run reaches no float output; name a tensor with --outputs")
    values = replay.run(set(labels.values()), edits=edits)
    return {
        label: Anchor.of(replay, Match(label, value, "same"), to_array(values[value]), 0.0)
        for label, value in labels.items()
    }


def _against_runs(reference: Model, runs: Iterable[Batch], settings: Settings) -> Outcome:
    layers: dict[str, Sequence[Layer]] = {}

    def exact_values(_: Dump, batch: Batch) -> Mapping[str, Array]:
        """The reference's exact run on the same inputs, so that its own runtime's errors stay out."""
        given = {f"input_{n}": to_array(each) for n, each in enumerate(batch.program.inputs.values())}
        size = len(first) if (first := next(iter(given.values()))).ndim > 1 else 1
        own_settings = replace(settings, precision=None, backend="auto", batch_size=size, shapes={})
        started, _settings = start_model(reference, InputArrays("the model's inputs", [given]), own_settings)
        parts: dict[str, list[Array]] = defaultdict(list)
        is_last = batch.first + batch.samples == batch.total
        for each in batches(started):
            if is_last and each.first + each.samples == each.total:
                started.runner.rest()
            layers.setdefault("reference", each.program.layers)
            for name, array in activations(each).items():
                parts[name].append(
                    array[: each.samples] if each.samples < len(next(iter(each.program.inputs.values()))) else array
                )
        del started, each
        if is_last:
            reference.runners.clear()
            release_memory()
        return {
            name: each[0] if len(each) == 1 else np.concatenate(each) for name, each in parts.items() if each[0].ndim
        }

    comparison = DumpComparison(Dump(reference.path, [{}]), "reference", settings, exact_values)
    for batch in runs:
        comparison.add(batch)
        layers.setdefault("model", batch.program.layers)
    # A difference without a known cause may be harmless, such as a bias moved into the mean: the tensors decide.
    pairs = pair_layers(layers["model"], layers["reference"], {})
    certain = [each for each in pairs if each.record.matched_by == "value"]
    known = [each for each in _explanations(certain) if each.source or each.cause == "clamped"]
    return comparison.outcome(known)


def activations(batch: Batch) -> dict[str, Array]:
    """Every step's exact result, in float32, under the name of its layer, step or output."""
    found: dict[str, torch.Tensor] = {}
    replay = Replay(batch.program, batch.actual, lambda name, value: found.update({name: value.float()}))
    return {key: to_array(found[value]) for key, value in batch.program.tensor_names(replay.shapes).items()}
