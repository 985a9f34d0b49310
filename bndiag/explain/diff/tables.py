"""Embedding tables. A run reads only some of their rows, and may choose those by position alone."""

from collections.abc import Iterator, Mapping

from torch import Tensor, broadcast_tensors
from torch.nn.functional import normalize

from bndiag.exact.replay import Replay
from bndiag.explain.causes.correction import Correction
from bndiag.explain.diff.constants import weight_name
from bndiag.explain.diff.landmarks import Landmark, float_constants
from bndiag.explain.diff.listing import Item, kind_of
from bndiag.explain.diff.trace import PairedRun
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.weights.causes import RULE, WrongWeight
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.nodes import Rewrite
from bndiag.runtimes.program import is_float
from bndiag.support.wording import some

_PASSING_ON = ("gather", "slice", "expand", "cast")
_SAME_ROW = 1 - 1e-5
"""The least cosine of a row with itself after rounding to 16 bits."""


def in_unread_rows(trace: PairedRun, landmarks: Mapping[str, Landmark], other: str) -> Iterator[Explanation]:
    """Two lookups that agree on these tokens give other results for each token whose rows differ."""
    own, theirs = trace.replay, trace.theirs.replay
    for mine, its in ((landmark.own, landmark.aligned) for landmark in landmarks.values()):
        step = mine.steps[0]
        if not (its and kind_of(step) == kind_of(its.steps[0]) == "gather" and trace.is_sound(step.outputs[0])):
            continue
        old, new = own.program.constant(mine.weight), theirs.program.constant(its.weight)
        if old.ndim != 2 or old.shape != new.shape or old.equal(new := new.to(old)):
            continue
        sizes = new.float().norm(dim=1)
        differs = ~((old - new).float().norm(dim=1) <= trace.theirs.tolerance * sizes.clamp(min=sizes.mean()))
        # Rows that were read and differ show that a scale has moved into the table, or that indices are mapped.
        if differs.any() and _agree_where_read(trace, step.name, mine.value, differs):
            name, rows = weight_name(theirs, its.steps[0], its.weight), differs.nonzero().flatten().tolist()
            cause = WrongWeight.of(name, to_array(old[differs]), to_array(new[differs]), None).cause
            how = f"{name} is not {other}'s in {len(rows)} of {len(old)} rows ({some(map(str, rows), 3)})"
            rewrite = Rewrite(step.name, constants={mine.weight: to_array(new)})
            correction = Correction(RULE, cause, step.name, "", "", f"load {name} again", (rewrite,))
            module = theirs.program.provenance(its.steps[0]).module
            how += ", which these inputs do not read"
            yield Explanation(RULE, cause, how, corrections=(correction,), module_path=module, unseen=1)


def _agree_where_read(trace: PairedRun, reader: str, indices: str, differs: Tensor) -> bool:
    read = trace.read(reader, indices)
    return isinstance(read, Tensor) and not is_float(read) and not differs[read.long().to(differs.device)].any()


def read_by_position(own: Item, theirs: Item) -> WrongWeight | None:
    """For two like steps, such as the sums that add positions: the table of one side that lacks the other's rows.

    An exporter may have stored the rows that it saw in place of the lookup. If they are in the table, its indices are
    at fault and not its weights.
    """
    operands = [_fixed_operand(item) for item in (own, theirs)]
    if not (operands[0] and operands[1]):
        return None
    (mine, a), (its, b) = operands[0], operands[1]
    for replay, value, rows in ((theirs.replay, its, a), (own.replay, mine, b)):
        if (
            (found := _table_behind(replay, value))
            and a.shape[-2:] == b.shape[-2:]
            and found[1].shape[-1] == a.shape[-1]
        ):
            name, table = found
            cosines = normalize(rows.flatten(0, -2).double()) @ normalize(table.flatten(0, -2).to(rows).double()).T
            if cosines.abs().amax(1).min() < _SAME_ROW:
                a, b = broadcast_tensors(a, b)
                return WrongWeight.of(name, to_array(a), to_array(b), None)
    return None


def _fixed_operand(item: Item) -> tuple[str, Tensor] | None:
    replay = item.replay
    for name in item.steps[0].inputs:
        if name not in replay.computing and name not in replay.program.inputs:
            value = replay.program.constant(name) if replay.is_constant(name) else replay.actual.get(name)
            if isinstance(value, Tensor) and is_float(value) and value.ndim > 1:
                return name, value
    return None


def _table_behind(replay: Replay, value: str) -> tuple[str, Tensor] | None:
    while (step := replay.producers.get(value)) and (step.role == "view" or kind_of(step) in _PASSING_ON):
        for name, table in float_constants(replay, step):
            return (weight_name(replay, step, name), table) if table.ndim > 1 else None
        value = step.inputs[0]
    return None
