"""A detector's outputs as a set of boxes. Their order and number follow from a ranking, which rounding can change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bndiag.graph.steps import Reads, Step
from bndiag.numerics.formats import Array, has_fractions, is_float
from bndiag.runtimes.program import Program

_SELECTIONS = ("nonmaxsuppression", "nms", "topk", "sort")
_WIDTHS = range(4, 8)
"""A row is a box, perhaps with a score, a class and the index of its image."""
_SAME_OBJECT, _OVERLAPS = 0.5, 0.1
"""Limits on the intersection over union."""
_THINNEST = 1e-9
_MOST_MARGIN = 0.15
"""A score this near to the lowest that is kept may fall on either side of the threshold in int8."""


@dataclass(frozen=True)
class Matching:
    """`own` and `theirs` have the matched rows of each output. The flags are for each detection of either side."""

    own: dict[str, Array]
    theirs: dict[str, Array]
    changed: Array
    clear: Array
    overlapping: int
    is_in_order: bool


@dataclass(frozen=True)
class Detections:
    """The output `boxes`, and the `others` that follow from the same selection."""

    boxes: str
    others: tuple[str, ...]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.boxes, *self.others

    def match(self, own: Mapping[str, Array], theirs: Mapping[str, Array], level: float) -> Matching | None:
        """None if the two sides' outputs are not of one form. `level` is the relative error that a score may have."""
        sides = [_Side(self, arrays) for arrays in (own, theirs)]
        if sides[0].form != sides[1].form:
            return None
        start = _first_coordinate(np.concatenate([side.rows[self.boxes] for side in sides]))
        mine, other = (side.table(start) for side in sides)
        corners = _corners(np.concatenate([mine[:, :4], other[:, :4]]))
        overlaps = _overlaps(corners[: len(mine)], corners[len(mine) :])
        overlaps *= sides[0].images[:, None] == sides[1].images
        extras = np.concatenate([mine, other])[:, 4:]
        is_label = np.array([not has_fractions(column) for column in extras.T], bool)
        alike = (mine[:, None, 4:][..., is_label] == other[:, 4:][..., is_label]).all(-1)
        rows, columns = _best_pairs(overlaps * alike)
        alone = [np.setdiff1d(np.arange(len(table)), taken) for table, taken in ((mine, rows), (other, columns))]
        scores = [column for column in extras.T[~is_label] if column.min() >= 0 and column.max() <= 1]
        clear = _above_cut(scores[0], len(mine), alone, level) if scores else np.ones(sum(map(len, alone)), bool)
        overlapping = (overlaps[alone[0]] > _OVERLAPS).any(1).sum() + (overlaps[:, alone[1]] > _OVERLAPS).any(0).sum()
        return Matching(
            sides[0].picked(rows),
            sides[1].picked(columns),
            np.concatenate([np.zeros(len(rows), bool), np.ones(len(clear), bool)]),
            np.concatenate([np.ones(len(rows), bool), clear]),
            int(overlapping),
            not len(clear) and np.array_equal(rows, columns),
        )


def find_detections(program: Program, values: Mapping[str, str], arrays: Mapping[str, Array]) -> Iterator[Detections]:
    """Among the outputs, whose `values` and `arrays` go by their labels."""
    if not any(step.role == "ranking" for step in program.steps):
        return
    groups: dict[str, list[str]] = {}
    for label in arrays:
        if selection := _last_selection(program, values[label]):
            groups.setdefault(selection, []).append(label)
    for selection, labels in groups.items():
        suppresses = program.graph.step(selection).plain_op.endswith(_SELECTIONS[:2])
        rows = [label for label in labels if is_float(arrays[label]) and arrays[label].ndim in (2, 3)]
        rows = [label for label in rows if arrays[label].shape[-1] in _WIDTHS]
        # The best few scores of a classifier are no boxes, and nor are rows that the selection has not picked.
        kept = None if suppresses else _number_kept(program, selection)
        selected = (label for label in rows if arrays[label].ndim == 3 and kept in (None, arrays[label].shape[1]))
        if rows := rows if suppresses else [label for label in selected if "logit" not in label.lower()]:
            boxes = max(rows, key=lambda label: arrays[label].ndim)
            yield Detections(boxes, tuple(label for label in labels if label != boxes))


def _number_kept(program: Program, selection: str) -> int | None:
    """The k of a top-k, unless the run computes it."""
    settings = program.provenance(program.graph.step(selection)).settings
    kept = settings.get("K", settings.get("k"))
    if isinstance(kept, Reads) and program.is_constant(kept.value):
        return int(program.constant(kept.value).item())
    return kept if isinstance(kept, int) else None


def _last_selection(program: Program, value: str) -> str | None:
    """A count of the detections follows from their shape, so shape arithmetic is followed too."""
    needed, found = {value}, list[tuple[bool, str]]()
    for step in reversed(program.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            if step.plain_op.endswith(_SELECTIONS) and _ranks_scores(program, step):
                found.append((not step.plain_op.endswith(_SELECTIONS[:2]), step.name))
    return min(found, key=lambda selection: selection[0])[1] if found else None


def _ranks_scores(program: Program, selection: Step) -> bool:
    """Packing a batch of sequences sorts it too, but by their lengths, which no float has led to."""
    steps = program.graph.upstream(selection.outputs)
    inputs = (program.inputs[name] for step in steps for name in step.inputs if name in program.inputs)
    return any(step.is_product for step in steps) or any(x.is_floating_point() for x in inputs)


class _Side:
    """One side's detections, without the rows that only fill an output of fixed size."""

    def __init__(self, detections: Detections, arrays: Mapping[str, Array]) -> None:
        boxes, self._boxes = arrays[detections.boxes], detections.boxes
        self._leading = leading = boxes.shape[:-1]
        is_real = (boxes != boxes[..., :1]).any(-1).ravel()
        self.images = np.nonzero(is_real)[0] // max(leading[-1], 1)
        listed = [label for label in detections.labels if arrays[label].shape[: len(leading)] == leading]
        self.rows = {
            label: arrays[label].reshape(is_real.size, *arrays[label].shape[len(leading) :])[is_real]
            for label in listed
        }
        self._rest = {label: arrays[label] for label in detections.labels if label not in listed}
        self.form = leading[:-1], {label: rows.shape[1:] for label, rows in self.rows.items()}

    def table(self, start: int) -> Array:
        """The four coordinates, and then each other number that a detection has one of."""
        boxes = self.rows[self._boxes]
        columns = [rows.reshape(-1, 1) for rows in self.rows.values() if rows.shape[1:] in ((), (1,))]
        return np.concatenate([np.roll(boxes, -start, 1), *columns], axis=1, dtype=np.float64)

    def picked(self, indices: Array) -> dict[str, Array]:
        """An output that counts the rows of each image then counts these."""
        found = {label: rows[indices][(None,) * (len(self._leading) - 1)] for label, rows in self.rows.items()}
        images = self._leading[0] if len(self._leading) > 1 else 1
        before, after = (np.bincount(owners, minlength=images) for owners in (self.images, self.images[indices]))
        for label, array in self._rest.items():
            is_count = array.size == images and np.array_equal(array.ravel(), before)
            found[label] = after.reshape(array.shape).astype(array.dtype) if is_count else array
        return found


def _first_coordinate(rows: Array) -> int:
    """The box is in the first four columns, unless whole numbers come before it."""
    starts = range(rows.shape[1] - 3)
    return next((start for start in starts if has_fractions(rows[:, start])), 0)


def _corners(boxes: Array) -> Array:
    """From two corners or, if not all boxes can be that, from a centre and a size."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if (second < first).any() and (second >= 0).all():
        first, second = first - second / 2, first + second / 2
    return np.concatenate([np.minimum(first, second), np.maximum(first, second) + _THINNEST], axis=1)


def _overlaps(some: Array, others: Array) -> Array:
    """The intersection over union of each pair."""
    sides = np.minimum(some[:, None, 2:], others[:, 2:]) - np.maximum(some[:, None, :2], others[:, :2])
    shared = sides.clip(min=0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (some, others)]
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(shared / (areas[0][:, None] + areas[1] - shared))


def _best_pairs(overlaps: Array) -> tuple[Array, Array]:
    """Greedily, from the largest overlap down."""
    rows, columns = np.nonzero(overlaps >= _SAME_OBJECT)
    pairs: dict[int, int] = {}
    taken = set[int]()
    for place in np.argsort(-overlaps[rows, columns], kind="stable"):
        if rows[place] not in pairs and columns[place] not in taken:
            pairs[rows[place]] = columns[place]
            taken.add(columns[place])
    order = sorted(pairs)
    return np.array(order, int), np.array([pairs[row] for row in order], int)


def _above_cut(scores: Array, own_count: int, alone: list[Array], level: float) -> Array:
    """Whether each unmatched detection scores clearly otherwise than the lowest that the other side has kept."""
    sides, margin, found = (scores[:own_count], scores[own_count:]), min(level, _MOST_MARGIN) * scores.max(), []
    for own, other, indices in zip(sides, sides[::-1], alone, strict=True):
        found.append(np.abs(own[indices] - other.min(initial=np.inf)) > margin)
    return np.concatenate(found)
