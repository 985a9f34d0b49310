"""Comparing two models by their weights, where one of them cannot be run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from bndiag.cases.batches import batches, start_model
from bndiag.errors import BndiagError
from bndiag.exact.edits import Edits
from bndiag.exact.replay import Replay
from bndiag.explain.outcome import Outcome, describe, weigh
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.explanation import all_edits
from bndiag.explain.weights.causes import OTHER_CHECKPOINT, RULE, by_cause, in_words
from bndiag.explain.weights.differences import explain_departures, explain_pairs, with_statistics_joined
from bndiag.explain.weights.pairing import LayerPair, pair_layers
from bndiag.explain.weights.stored import StoredWeights
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Layer, Model, batch_norms
from bndiag.job import Inputs
from bndiag.judge.verdict import Verdict
from bndiag.measures.drift import judged_terms, wanted_outputs
from bndiag.options.settings import Settings
from bndiag.records import Comparison, Pair, Skipped
from bndiag.rules.evidence import ALL_OUTPUTS, Difference
from bndiag.rules.wording import is_harmless
from bndiag.sides.matching.candidates import Match
from bndiag.support.wording import count, some

_CAN_BE_MADE_UP_FOR = ("values", "statistics", "variance-scaled", "biased-variance", "sums-not-divided", "mean-ignored")


def compare_weights(
    model: Model, reference: Model, inputs: Inputs, settings: Settings, why_unrun: str | None, is_alone: bool
) -> Outcome:
    """Where the model runs, each difference's effect is measured by giving it the reference's batch norms.

    `why_unrun` is the reason that an original is not run, with the next step. If this comparison `is_alone`,
    the outputs are not compared, unless --static asks for no more.
    """
    batch = None if model.source is None or settings.static else next(batches(start_model(model, inputs, settings)[0]))
    layers = batch.program.layers if batch else model.layers
    if len(batch_norms(layers)) == len(layers) or len(batch_norms(reference.layers)) == len(reference.layers):
        # Bare tensors show only batch norms. The others' scales and biases are compared as weights in any case.
        model, reference = (replace(side, layers=tuple(batch_norms(side.layers))) for side in (model, reference))
        layers = batch_norms(layers)
    pairs = _pairs(model, layers, reference, settings)
    unfolded = [layer for layer in layers if layer.fold and not model.origin.source]
    explanations = explain_pairs([pair for pair in pairs if pair.own not in unfolded])
    sound = [layer for layer in unfolded if not _has_other_filters(layer)]
    explanations += [*explain_departures(sound, named=True), *explain_departures(sound, named=False)]
    explanations = with_statistics_joined(explanations)
    records, paired = tuple(pair.record for pair in pairs), {pair.other.id for pair in pairs}
    unmatched = tuple(layer.id for layer in reference.layers if layer.id not in paired)
    comparison = Comparison(role="reference", path=reference.path, unit="layer", pairs=records, unmatched=unmatched)
    outcome = Outcome(Verdict("reference", reference.path, compared="weights"), comparison)
    outcome.differences = [describe(explanation, "reference", None) for explanation in explanations]
    if explanations and batch and not batch.program.opaque:
        replay = Replay(batch.program, batch.actual)
        if ends := _edited_outputs(replay, all_edits(explanations), settings):
            weighed = weigh(replay, list(ends.values()), explanations, "reference")[0]
            # With no outputs to vouch for the model, a difference counts even if these inputs do not show it.
            outcome.differences = [replace(found, effect=None) if is_harmless(found) else found for found in weighed]
    unrun = model if model.source is None else reference
    how = why_unrun or {"keras": "export it to ONNX, or pass it as --ref"}.get(unrun.framework)
    how = how or f"pass {'--factory' if unrun is model else '--ref-factory'}, or --trust for a whole module"
    reason = f"{PurePath(unrun.path).name} is read and not run; {how}"
    if settings.static:
        how = how if unrun.source is None else "drop --static"
        outcome.skipped.append(Skipped("the outputs", "--static runs nothing", "static"))
    else:
        outcome.skipped.append(Skipped("the outputs", reason, "outputs"))
        not_compared = {ALL_OUTPUTS: f"{reason}; or compare the weights alone with --static"} if is_alone else {}
        outcome.verdict = replace(outcome.verdict, not_compared=not_compared)
    outcome = _with_other_weights(outcome, model, reference, pairs, why_unrun, how)
    if not (pairs or outcome.differences) and (layers or reference.layers):
        has_both = batch_norms(layers) and batch_norms(reference.layers)
        unpaired = f"none of its {count(len(reference.layers), 'batch norm')} pairs with one in {model.path}"
        problem = unpaired if has_both else f"its weights alone cannot be held against {model.path}"
        raise BndiagError(f"{reference.path}: {problem}, and the two cannot both be run; {how}")
    return outcome


def _has_other_filters(layer: Layer) -> bool:
    """Then the weight before the folded layer is at fault, and not the layer."""
    return layer.departure is not None and layer.departure.cause == "filters" and bool(layer.departure.channels)


def _pairs(model: Model, layers: Sequence[Layer], reference: Model, settings: Settings) -> list[LayerPair]:
    same_names = {layer.id for layer in layers} == {layer.id for layer in reference.layers}
    by_name = {layer.name: layer for layer in reference.layers if not model.origin.source}
    folded = {layer: by_name[layer.name] for layer in layers if layer.fold and layer.name in by_name}
    others = [layer for layer in reference.layers if layer not in folded.values()]
    own = [layer for layer in layers if layer not in folded]
    pairs = pair_layers(own, others, settings.pairs, names_first=same_names)
    pairs += [LayerPair(a, b, Pair(other=b.id, model=a.id, matched_by="value")) for a, b in folded.items()]
    return pairs


def _with_other_weights(
    outcome: Outcome, model: Model, reference: Model, pairs: Sequence[LayerPair], why_unrun: str | None, how: str
) -> Outcome:
    """A reference that is not run can show a difference, but never that the outputs agree."""
    not_compared = dict(outcome.verdict.not_compared)
    if unknown := sum(not _epsilons_known(pair) for pair in pairs):
        reason = "one side stores none; give it with --assume-epsilon"
        if all(pair.other.has_epsilon and pair.own.fold for pair in pairs if not _epsilons_known(pair)):
            reason = "rounding hides it in the folded weights"
        outcome.skipped.append(Skipped(f"the comparison of epsilon in {count(unknown, 'layer')}", reason, "epsilon"))
    paired = {pair.own.id for pair in pairs}
    unpaired = [layer for layer in model.layers if layer.id not in paired]
    unpaired += [layer for layer in reference.layers if layer.id in outcome.comparison.unmatched]
    alone = [norm.id for norm in batch_norms(unpaired)]
    if others := [layer.id for layer in unpaired if not layer.norm.stores_statistics]:
        reason = "no norm of the other side pairs with it"
        outcome.skipped.append(Skipped(f"the comparison of epsilon in {some(others, 2)}", reason, "epsilon"))
    folds = [layer.fold for layer in model.layers if layer.fold]
    compared = {key for fold in folds for key in fold.tensors}
    for layer in (layer for layer in model.layers if layer.fold and _has_other_filters(layer)):
        compared -= {key for key in layer.fold.tensors if key[0] > layer.channel_count} if layer.fold else set()
    stored = StoredWeights(model, reference, compared, any_gains=bool(alone))
    if stored.unchecked:
        reason = "the model has nothing like it; an exporter leaves out what is not used"
        outcome.skipped.append(Skipped(f"the comparison of {some(stored.unchecked, 2)}", reason, "static"))
    for fold in (fold for fold in folds if fold.unchecked):
        not_compared[ALL_OUTPUTS] = f"{fold.steps[0]} holds {fold.unchecked}, which weights alone cannot confirm; {how}"
    if alone:  # Folding a layer changes one filter bank and its bias, and no more.
        not_compared[ALL_OUTPUTS] = (
            f"only one side has the batch norm {some(alone, 2)}, as after folding, so the weights cannot be compared; "
            + (f"{reference.path} is not run, since {why_unrun}" if why_unrun else "compare with a dump of the outputs")
        )
    outcome.verdict = replace(outcome.verdict, not_compared=not_compared)
    found = []
    for cause, places in by_cause([[weight] for weight in stored.wrong], stored.layers).items():
        words = in_words(cause, [stored.wrong[place] for place in places], stored.layers, "the reference")
        module = stored.wrong[places[0]].name.rpartition(".")[0] or None
        found.append(Difference(RULE, cause, words, side="reference", module_path=module))
    if not (found or alone) and (stored.lacking or stored.surplus):
        sides = ("model", "reference") if stored.lacking else ("reference", "model")
        words = f"the {sides[0]} has nothing like the {sides[1]}'s {some(stored.lacking or stored.surplus, 2)}"
        found.append(Difference(RULE, "absent", words, side="reference"))
    if not found:
        return outcome
    # A bias or a factor can move between a layer and the step before it. Without a run, that is no confirmed cause.
    is_whole = found[0].cause == OTHER_CHECKPOINT
    doubtful = [difference for difference in outcome.differences if difference.cause in _CAN_BE_MADE_UP_FOR]
    if not is_whole and (unsure := [part for difference in doubtful for part in difference.parts]):
        words = f"{found[0].how}; the parameters of {some(unsure, 2)} differ too, which may make up for that"
        found[0] = replace(found[0], how=words)
    outcome.differences = [*(difference for difference in outcome.differences if difference not in doubtful), *found]
    return outcome


def _epsilons_known(pair: LayerPair) -> bool:
    sources = {pair.own.epsilon_source, pair.other.epsilon_source}
    return pair.own.has_epsilon and pair.other.has_epsilon and sources != {"option"}


def _edited_outputs(replay: Replay, edits: Edits, settings: Settings) -> dict[str, Anchor]:
    program = replay.program
    terms = judged_terms(program, wanted_outputs(program, settings.outputs), replay.producers, replay.actual)
    labels = {term.output: term.value for term in terms if not term.metric.is_logits}
    values = replay.run(set(labels.values()), edits=edits)
    return {
        label: Anchor.of(replay, Match(label, value, "same"), to_array(values[value]), 0.0)
        for label, value in labels.items()
    }
