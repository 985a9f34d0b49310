"""The other model's exact tensors, to be looked up by their numbers."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bndiag.exact.replay import Replay
from bndiag.graph.steps import channels_to_end, channels_to_front
from bndiag.numerics.filled_values import HIGHEST_FILL
from bndiag.numerics.formats import Array
from bndiag.runtimes.grafted import Counterpart
from bndiag.runtimes.program import Value

_SAMPLED = 64
_SAMPLE_SLACK = 4
"""A sample's error may be this many times that of the whole tensor."""
_MOST_COMPARED, _MOST_PERMUTED = 16, 4
"""So many of the likeliest tensors are compared in full, and so many with their axes in every order."""
_HIGHEST_RANK = 6
_TIED = 1 + 1e-6


class Found(NamedTuple):
    """`equals` are all the other side's values that are as near as the first of them, which is `gap` away."""

    equals: tuple[Counterpart, ...]
    gap: float


def _plain(x: Tensor) -> Tensor:
    """In float64, with a mask's fill as -1 so that it hides no error, and NaN as 0."""
    x = x.double()
    least, most = (end.item() for end in x.aminmax())
    return x if least > HIGHEST_FILL and most < math.inf else x.masked_fill(x <= HIGHEST_FILL, -1).nan_to_num(0, 0)


def gap(own: Value, theirs: Tensor) -> float:
    """The relative distance of two tensors. It is infinite if their shapes differ."""
    if not isinstance(own, Tensor) or own.shape != theirs.shape:
        return math.inf
    if not own.numel():
        return 0.0
    if own.is_complex() or theirs.is_complex():
        own, theirs = (torch.view_as_real(x.to(torch.complex128).resolve_conj()) for x in (own, theirs))
    a, b = _plain(own), _plain(theirs)
    error = torch.dist(a, b).item()
    return error and error / (b.norm().item() or error)


def _is_real(value: Value) -> bool:
    return isinstance(value, Tensor) and not value.is_complex() and value.numel() > 0


def _kind(x: Tensor) -> torch.dtype:
    return torch.float64 if x.is_floating_point() else x.dtype


def _fingerprint(x: Tensor) -> Array | None:
    """Three moments, which no order of the elements changes, and then a sample. None for a tensor of one value."""
    flat = _plain(x).reshape(-1)
    mean, size, spread = flat.mean(), flat.norm() / math.sqrt(len(flat)), flat.abs().mean()
    sample = flat[_positions(len(flat), flat.device)]
    found = torch.cat([torch.stack([size, mean, spread]), sample]).cpu().numpy()
    is_flat = math.isclose(found[0], abs(found[1]), rel_tol=1e-15) and bool((flat == flat[0]).all())
    return None if is_flat and (len(flat) > 1 or not (x.is_floating_point() and found[0])) else found


def _positions(size: int, device: torch.device) -> Tensor:
    golden = (math.sqrt(5) - 1) / 2
    return (torch.arange(_SAMPLED, dtype=torch.float64, device=device) * golden % 1 * size).long()


class TheirValues:
    """`tensors` has every value of their `replay`. Two tensors within the `tolerance` are taken for the same.

    The `hidden` ones lie within a norm or an activation, which is compared as a whole.
    """

    def __init__(self, replay: Replay, tensors: Mapping[str, Value], hidden: Collection[str], tolerance: float) -> None:
        self.replay, self.hidden, self.tolerance = replay, hidden, tolerance
        self.tensors = {name: x for name, x in tensors.items() if isinstance(x, Tensor)}
        groups: dict[tuple[int, torch.dtype], dict[str, Array]] = defaultdict(dict)
        for name in (*replay.program.inputs, *replay.computing):
            x = self.tensors.get(name)
            if x is not None and name not in hidden and _is_real(x) and (found := _fingerprint(x)) is not None:
                groups[x.numel(), _kind(x)][name] = found
        self._groups = {key: (list(group), np.stack(list(group.values()))) for key, group in groups.items()}

    def laid_out(self, counterpart: Counterpart) -> Tensor:
        return counterpart.as_own(self.tensors[counterpart.name])

    def position(self, name: str) -> int:
        return self.replay.position(name) if name in self.replay.producers else -1

    def is_near(self, own: Value, counterpart: Counterpart) -> bool:
        theirs = self.laid_out(counterpart)
        return gap(own, theirs) <= (self.tolerance if theirs.is_floating_point() else 0)

    def counterparts(self, name: str, like: Tensor, any_size: bool = False) -> Iterator[Counterpart]:
        """The ways in which their value could stand for a tensor `like` this: as it is, or with the channels moved."""
        theirs = self.tensors.get(name)
        if theirs is None or _kind(theirs) != _kind(like):
            return
        shape, own, rank = tuple(theirs.shape), tuple(like.shape), like.ndim
        if shape == own or (any_size and theirs.numel() != like.numel() and theirs.ndim == rank):
            yield Counterpart(name, shape)
        elif theirs.numel() == like.numel():
            moves = [channels_to_front(rank), channels_to_end(rank), (1, 0, *range(2, rank))]
            orders = dict.fromkeys(moves if theirs.ndim == rank > 1 else ())
            moved = (Counterpart(name, shape, order) for order in orders if len(order) == rank)
            yield from (counterpart for counterpart in moved if counterpart.permuted_shape == own)
            yield Counterpart(name, shape, own_shape=own)
            yield from [Counterpart(name, shape)] if any_size and theirs.ndim == rank else ()

    def find(self, x: Value) -> Found | None:
        """Their values that equal this one, in any layout. A tensor of one value equals none, since it says nothing."""
        group = self._groups.get((x.numel(), _kind(x))) if _is_real(x) else None
        if group is None or (own := _fingerprint(x)) is None:
            return None
        names, prints = group
        limit = self.tolerance if x.is_floating_point() else 0
        apart = np.abs(prints[:, :3] - own[:3]).max(1) / prints[:, 0]
        alike = np.flatnonzero(apart <= limit + np.finfo(np.float32).eps)
        by_sample = np.sqrt(np.square(prints[alike, 3:] - own[3:]).mean(1)) / prints[alike, 0]
        in_order = [names[alike[at]] for at in np.argsort(by_sample) if by_sample[at] <= _SAMPLE_SLACK * limit]
        candidates = [self._reshaped(name, x) for name in in_order[:_MOST_COMPARED]]
        if found := self._nearest(x, candidates, limit):
            return found
        likeliest = [names[at] for at in alike[np.argsort(apart[alike], kind="stable")][:_MOST_PERMUTED]]
        return self._nearest(x, [found for name in likeliest for found in self._permuted(name, x, own, limit)], limit)

    def _reshaped(self, name: str, like: Tensor) -> Counterpart:
        shape = tuple(self.tensors[name].shape)
        return Counterpart(name, shape, own_shape=None if shape == like.shape else tuple(like.shape))

    def _permuted(self, name: str, like: Tensor, fingerprint: Array, limit: float) -> Iterator[Counterpart]:
        theirs = self.tensors[name]
        if theirs.ndim != like.ndim or like.ndim > _HIGHEST_RANK or sorted(theirs.shape) != sorted(like.shape):
            return
        index = np.unravel_index(_positions(like.numel(), torch.device("cpu")).numpy(), like.shape)
        for order in permutations(range(like.ndim)):
            if (counterpart := Counterpart(name, tuple(theirs.shape), order)).permuted_shape == like.shape:
                sample = _plain(counterpart.as_own(theirs)[index]).cpu().numpy()
                if np.sqrt(np.square(sample - fingerprint[3:]).mean()) <= _SAMPLE_SLACK * limit * fingerprint[0]:
                    yield counterpart
                    return

    def _nearest(self, x: Tensor, candidates: Collection[Counterpart], limit: float) -> Found | None:
        gaps = {counterpart: gap(x, self.laid_out(counterpart)) for counterpart in candidates}
        if (least := min(gaps.values(), default=math.inf)) > limit:
            return None
        equals = (counterpart for counterpart, size in gaps.items() if size <= least * _TIED)
        plainest = sorted(equals, key=lambda equal: (equal.own_shape is not None, self.position(equal.name)))
        return Found(tuple(plainest), least)
