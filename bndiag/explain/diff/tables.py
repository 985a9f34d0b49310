"""Embedding tables. A run reads only some of their rows, and may choose those by position alone."""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, broadcast_tensors
from torch.nn.functional import normalize

from bndiag.exact.replay import Replay
from bndiag.explain.causes.correction import Correction
from bndiag.explain.diff.constants import weight_name
from bndiag.explain.diff.landmarks import float_constants
from bndiag.explain.diff.listing import Item, kind_of
from bndiag.explain.diff.trace import PairedRun
from bndiag.explain.diff.values import gap
from bndiag.explain.search.explanation import Explanation
from bndiag.explain.weights.causes import RULE, WrongWeight
from bndiag.formats.pytorch.module import to_tensor
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import Step
from bndiag.numerics.filled_values import HIGHEST_FILL
from bndiag.runtimes.program import is_float
from bndiag.support.wording import some

_LOOKUPS = ("gather", "slice")
_PASSING_ON = (*_LOOKUPS, "expand", "cast")
_SAME_ROW = 1 - 1e-5
"""The least cosine of a row with itself after rounding to 16 bits."""


def in_unread_rows(trace: PairedRun, theirs: Model, other: str) -> Iterator[Explanation]:
    """A lookup that gives the same with one of their tables gives another result for each row that differs."""
    tables, lookups = dict[str, Tensor](), defaultdict(list)
    for step in (step for step in trace.replay.steps if kind_of(step) in _LOOKUPS):
        for constant, table in ((name, x) for name, x in float_constants(trace.replay, step) if x.ndim > 1):
            tables[constant] = table
            lookups[constant].append(step)
    shapes = {tuple(table.shape) for table in tables.values()}
    stored = [(name, array) for name, array in theirs.weights() if array.shape in shapes] if tables else []
    for constant, old in tables.items():
        alike = ((name, to_tensor(x, share=True).to(old.device)) for name, x in stored if x.shape == old.shape)
        options = [(_other_rows(old, new, trace.theirs.tolerance), name, new) for name, new in alike]
        differing, name, new = min(options, key=lambda option: len(option[0]), default=([], "", old))
        if not (differing and all(_gives_the_same(trace, step, constant, new) for step in lookups[constant])):
            continue
        name, (mine, its) = theirs.origin.weight_names.get(name, name), (x.flatten(0, -2).double() for x in (old, new))
        cause = WrongWeight.of(name, to_array(mine[differing]), to_array(its[differing]), None).cause
        how = f"{name} is not {other}'s in {len(differing)} of {len(mine)} rows ({some(map(str, differing), 3)})"
        rewrites = tuple(Rewrite(step.name, constants={constant: to_array(new.double())}) for step in lookups[constant])
        correction = Correction(RULE, cause, rewrites[0].step, "", "", f"load {name} again", rewrites)
        how, module = f"{how}, which these inputs do not read", name.rpartition(".")[0] or None
        yield Explanation(RULE, cause, how, corrections=(correction,), module_path=module, unseen=1)


def _gives_the_same(trace: PairedRun, step: Step, constant: str, table: Tensor) -> bool:
    """It does not where a scale has moved into the table, or where the indices are mapped."""
    own, other = (trace.results(step, changed)[step.outputs[0]] for changed in ({}, {constant: table}))
    return isinstance(other, Tensor) and bool(other.any()) and gap(own, other) <= trace.theirs.tolerance


def _other_rows(old: Tensor, new: Tensor, tolerance: float) -> list[int]:
    old, new = (table.flatten(0, -2).float() for table in (old, new))
    if old.equal(new):
        return []
    is_masked = (old <= HIGHEST_FILL) & (new <= HIGHEST_FILL)  # Any fill does the same.
    old, new = (table.masked_fill(is_masked, 0).nan_to_num_(0) for table in (old, new))
    sizes = new.norm(dim=1)
    return (~((old - new).norm(dim=1) <= tolerance * sizes.clamp(min=sizes.mean()))).nonzero().flatten().tolist()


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
