"""One side takes a variance as E[x^2] - E[x]^2, which loses digits where the mean is large."""

import torch

from bndiag.explain.search.explanation import Explanation
from bndiag.explain.search.segment import Problem
from bndiag.numerics.formats import FP32

_MOST_ROUNDINGS = 16
"""A long sum in float32 loses no more than this many roundings of the mean square."""


def explain(problem: Problem) -> list[Explanation]:
    """A one-pass variance leaves each group off by one gain, within what those roundings can do to it."""
    segment = problem.segment
    site = segment.replay.sites.get(segment.steps[-1].name)
    own = problem.originals.get(site.layer) if site else None
    if not (site and own) or own.norm.stores_statistics or not own.norm.formula.centred:
        return []
    size, y = own.parameters.scale.size, segment.values[site.output]
    if segment.anchor.target.shape != y.shape:
        return []
    x, axes = own.norm.groups(segment.replay.layer_input(site, segment.values, segment.values), size)
    mean, variance = own.norm.moments(x, axes)
    bias = torch.from_numpy(own.parameters.bias).to(y)[:, None]
    ours, theirs = (
        (own.norm.channels(side.double(), size) - bias).reshape(x.shape) for side in (y, segment.anchor.target)
    )
    gains = (ours * theirs).sum(axes, keepdim=True) / ours.square().sum(axes, keepdim=True).clamp(
        min=FP32.smallest_normal
    )
    allowed = _MOST_ROUNDINGS * FP32.unit_roundoff * (mean**2 + variance) / (variance + own.parameters.epsilon)
    leftover = (theirs - gains * ours).norm().item() / segment.anchor.size
    is_within = ((gains**-2 - 1).abs() <= allowed) | (ours.abs().amax(axes, keepdim=True) == 0)
    is_one_way = (gains > 1).all() or (gains < 1).all()  # Another epsilon would move all gains one way.
    if is_one_way or not (leftover <= problem.goal and is_within.all()):
        return []
    how = f"the mean is up to {(mean.abs() / own.norm.divisor(variance, own.parameters.epsilon)).max():,.0f} deviations"
    offsets = {site.output: segment.anchor.target - y}
    return [Explanation("cancellation", "one-pass", how, leftover=leftover, place=site.layer, offsets=offsets)]
