"""What a hand-made dump leaves open.

Pairing by value decides it in the model's favour, so the user is asked instead.
"""

from collections.abc import Mapping

from bndiag.cases.fitting import is_output_name, plain_name
from bndiag.judge.pairing import OutputPair, Theirs
from bndiag.numerics.formats import Array


def open_questions(outputs: Mapping[str, Array], pairs: Mapping[str, OutputPair], theirs: Theirs) -> dict[str, str]:
    """For each output whose pair rests on a guess that could hide a fault: the guess, and how to settle it."""
    pairs = {label: pairs[label] for label in outputs if label in pairs}
    found = {}
    for label, pair in pairs.items():
        if pair.by != "option" and _is_laid_out_otherwise(outputs[label], pair, theirs):
            found[label] = (
                f"it is {theirs.called}'s {pair.key} only in another layout, though its input is in the model's; "
                f"if that is meant, pass --map {pair.key}={label}"
            )
    guessed = {label: pair.key for label, pair in pairs.items() if not _is_settled(label, pair)}
    if len(outputs) > 1 and guessed and (reason := _doubt(guessed, pairs, theirs)):
        maps = " ".join(f"--map {key}={label}" for label, key in guessed.items())
        found |= dict.fromkeys(guessed, f"{reason}; if the pairs are right, pass {maps}")
    return found


def _is_settled(label: str, pair: OutputPair) -> bool:
    return pair.by == "option" or plain_name(pair.key) == plain_name(label) or is_output_name(pair.key)


def _doubt(guessed: Mapping[str, str], pairs: Mapping[str, OutputPair], theirs: Theirs) -> str | None:
    """Unnamed outputs are told by their place: they come last, and in the model's order."""
    keys = [pair.key for pair in pairs.values()]
    if any(map(is_output_name, keys)):
        return f"{theirs.called} names its outputs, and this equals another of its tensors"
    if not theirs.written_in_order:
        return f"the files of {theirs.called} have no order, so they do not say which output is which"
    known = [key for key in theirs.arrays if key in keys or key in theirs.matches]
    if set(known[-len(keys) :]) != set(keys):
        return f"{theirs.called} does not say which of its tensors are outputs"
    if known[-len(keys) :] != keys:
        return f"by their values, the outputs are those of {theirs.called} in another order"
    return None


def _is_laid_out_otherwise(own: Array, pair: OutputPair, theirs: Theirs) -> bool:
    if not theirs.has_models_layout or pair.orientation is None or pair.key in theirs.shapeless:
        return False
    return pair.orientation != "same" or theirs.arrays[pair.key].squeeze().shape != own.squeeze().shape
