"""Matching one batch of a side's tensors to the model, with raw files read in the type that fits best."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bndiag.cases.batches import Batch
from bndiag.cases.fitting import is_output_name
from bndiag.exact.replay import Replay
from bndiag.numerics.formats import Array, is_float
from bndiag.runtimes.program import Program, Value
from bndiag.sides.matching.matcher import Matcher, copies_of_inputs
from bndiag.sides.matching.sketches import sketch
from bndiag.sides.side import Side, Tensors


@dataclass(frozen=True)
class Reading:
    """`dtype` is the one that the `side`'s raw files were read as."""

    side: Side
    tensors: Tensors
    matcher: Matcher
    replay: Replay
    dtype: str | None


def replay_with_sketches(program: Program, actual: Mapping[str, Value]) -> tuple[Replay, dict[str, Array]]:
    sketches: dict[str, Array] = {}
    replay = Replay(program, actual, lambda name, x: sketches.update({name: sketch(x)}) if x.numel() else None)
    return replay, sketches


def activations(
    arrays: Mapping[str, Array], program: Program, outputs: Collection[str], imposed: Mapping[str, str]
) -> dict[str, Array]:
    """Drops a dump's copies of the inputs, and the tensors that the user has left out. `outputs` are the side's."""
    results = {key for key in arrays if key in outputs or key in program.outputs or is_output_name(key)}
    copies = copies_of_inputs({key: array for key, array in arrays.items() if key not in results}, program)
    return {key: array for key, array in arrays.items() if imposed.get(key) != "" and key not in copies}


def imposed_pairs(arrays: Mapping[str, Array], imposed: Mapping[str, str]) -> dict[str, str]:
    return {key: name for key, array in arrays.items() if is_float(array) and (name := imposed.get(key))}


def best_reading(side: Side, batch: Batch, as_read: Tensors, imposed: Mapping[str, str]) -> Reading:
    replay, sketches = replay_with_sketches(batch.program, batch.actual)
    readings = []
    for other, dtype in side.readings():
        tensors = as_read if other is side else other.tensors(batch)
        arrays = activations(tensors.inner, batch.program, tensors.outputs or (), imposed)
        matcher = Matcher(replay, sketches, arrays, other.dump.channels_last, other.dump.text_errors)
        readings.append(Reading(other, tensors, matcher, replay, dtype))
    best = max(readings, key=lambda reading: reading.matcher.resemblance + len(reading.matcher.unwritten) / 2)
    best.matcher.impose(imposed_pairs(best.tensors.inner, imposed))
    best.matcher.match()
    return best
