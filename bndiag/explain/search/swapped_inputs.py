"""Two inputs of one shape that the model takes for each other."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations, islice

from bndiag.errors import Unsupported
from bndiag.exact.replay import Replay
from bndiag.explain.outcome import drift_at
from bndiag.explain.search.anchors import Anchor
from bndiag.explain.search.explanation import Explanation
from bndiag.runtimes.grafted import Counterpart, Graft, Start

SWAPPED = "swapped"
_MOST_PAIRS = 10
"""Each pair costs a run."""
_CLEARLY = 4
"""Without the exchange, the drift must be this many times what it may be with it."""


def swapped_inputs(replay: Replay, ends: Sequence[Anchor], level: float) -> Explanation | None:
    """The pair with which the drift at the `ends` falls to this level, if there is one."""
    program = replay.program
    inputs, names = program.inputs, program.input_names

    def taking(value: str, other: str) -> Graft:
        counterpart = Counterpart(f"{other} as given", tuple(inputs[other].shape))
        return Graft(value, counterpart, None, program, (), (Start(other, counterpart),))

    kinds = {name: (x.shape, x.dtype) for name, x in inputs.items()}
    pairs = ((a, b) for a, b in combinations(inputs, 2) if kinds[a] == kinds[b] and not inputs[a].equal(inputs[b]))
    values = [end.value for end in ends]
    for a, b in islice(pairs, _MOST_PAIRS) if ends else ():
        grafts = taking(a, b), taking(b, a)
        with suppress(Unsupported):  # Token numbers are no valid types of token.
            left = drift_at(ends, replay.grafted(grafts).run(values))
            if left <= level and not drift_at(ends, replay.plain(values)) <= _CLEARLY * max(left, level):
                first, second = names.get(a, a), names.get(b, b)
                readers = [step.name for name in (a, b) for step in replay.readers.get(name, ())]
                return Explanation(
                    "input-mismatch",
                    SWAPPED,
                    f"the model takes its input {first} for {second}, and {second} for {first}",
                    parts=tuple(readers[:1]),
                    leftover=left,
                    grafts=grafts,
                    line="give the exporter its input_names in the order of the arguments of forward",
                )
    return None
