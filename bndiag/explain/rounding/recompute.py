"""A layer's outputs against exact arithmetic: float64 in bulk, and mpmath as the oracle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bndiag.layers.norm import Norm
from bndiag.measures import fused
from bndiag.numerics import double_double
from bndiag.numerics.formats import Array, FloatFormat, format_of
from bndiag.numerics.oracle import Oracle, all_outputs, nearest_float
from bndiag.rules.evidence import Residuals, Spread
from bndiag.runtimes import batch_norm
from bndiag.runtimes.devices import start_fetch

SAMPLED_ELEMENTS, SAMPLED_LATER = 32, 2
"""The elements checked in a layer's first batch and in later ones. mpmath is slow, and a bug would touch most."""
_AGREEMENT = 1e-11
"""How far, against the size of its terms, the bulk result may lie from mpmath's."""
_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class Reduction:
    """An output's residuals, the size of each channel's terms, and some elements for mpmath to check.

    The first of those is the worst, and `worst` is its flat index.
    """

    residuals: Residuals
    term_size: Array
    worst: int
    channels: Array
    x: Array
    bulk: Array


class ExactLayer:
    """The exact output of a layer for one input, shaped (samples, channels, positions)."""

    def __init__(self, oracle: Oracle, x: Tensor, training: bool, sampled: int = SAMPLED_ELEMENTS) -> None:
        self._sampled = sampled
        self._oracle, self._training, p = oracle, training, oracle.parameters
        self._x = batch_norm.by_channel(x, p.scale.size)
        self._mean, self._gain, self._gain_low = p.mean, oracle.gain_high, oracle.gain_low
        if training:
            self._mean, variance = (moment.cpu().numpy() for moment in batch_norm.batch_moments(self._x.double()))
            with np.errstate(all="ignore"):
                self._gain, self._gain_low = p.scale / np.sqrt(variance + p.epsilon), np.zeros_like(p.scale)
        self.checked = 0

    def _on_device(self, *vectors: Array) -> Tensor:
        return torch.from_numpy(np.stack(vectors)).to(self._x.device, non_blocking=True)

    @cached_property
    def _exact(self) -> tuple[Tensor, Tensor | None]:
        """The result has a high part and, for a float64 layer, a low one, since float64 cannot judge itself."""
        vectors = self._on_device(self._mean, self._gain, self._gain_low, self._oracle.parameters.bias)
        mean, gain, gain_low, bias = vectors[..., None]
        plain = self._x.to(torch.float64, copy=True).sub_(mean)
        torch.addcmul(bias, plain, gain, out=plain)
        if self._x.dtype != torch.float64:
            return plain, None
        high, low = double_double.normalize(self._x, mean, gain, gain_low, bias)
        return torch.where(low.isfinite(), high, plain), low.nan_to_num(0, 0, 0)

    def start(self, y: Tensor, random: np.random.Generator) -> Callable[[], Reduction]:
        """Reduces the output without waiting for a GPU, which the result does when it is called.

        `error_ulps` is in ulps of the exact result, or of the channel's scale or bias if larger, since
        a result near 0 says little. `term_ulps` is in ulps of the channel's largest of x * gain,
        mean * gain and bias: about 1 for a sound kernel, however much it cancels.
        """
        p, stored, y = self._oracle.parameters, format_of(y.dtype), y.reshape(self._x.shape)
        floor = np.maximum(np.maximum(np.abs(p.scale), np.abs(p.bias)), stored.smallest_normal)
        constants = self._on_device(self._mean, self._gain, p.bias, floor)

        def eager() -> Callable[[], Reduction]:
            return self._fetch(self._figures(y, constants[-1]), stored, random)

        if "_exact" in vars(self) or (figures := fused.batch_norm_figures(self._x, y, constants)) is None:
            return eager()
        fetched = self._fetch(figures, stored, random)
        return lambda: found if np.isfinite((found := fetched()).residuals.squared_error).all() else eager()()

    def _figures(self, y: Tensor, floor: Tensor) -> fused.Figures:
        high, low = self._exact
        error = y.to(torch.float64, copy=True).sub_(high)
        error = (error if low is None else error.sub_(low)).abs_()
        by_row = error.amax(2)
        row = by_row.argmax()[None]
        worst = row * error.shape[2] + error.flatten(0, 1).index_select(0, row).argmax()
        squares = [torch.linalg.vector_norm(tensor, dim=(0, 2)) ** 2 for tensor in (error, high)]
        powers = high.abs().clamp_(min=floor[:, None])
        powers.view(torch.int64).bitwise_and_(_EXPONENT_BITS)
        peaks = torch.maximum(self._x.amax((0, 2)), -self._x.amin((0, 2))).double()
        return fused.Figures([*squares, by_row.amax(0), error.div_(powers).amax((0, 2)), peaks], self._x, high, worst)

    def _fetch(
        self, figures: fused.Figures, stored: FloatFormat, random: np.random.Generator
    ) -> Callable[[], Reduction]:
        _, channel_count, length = figures.x.shape
        picks = torch.from_numpy(random.integers(figures.x.numel(), size=self._sampled))
        picks = torch.cat([figures.worst, picks.to(self._x.device, non_blocking=True)])
        if self._training:  # Each channel's statistics cost as much as all its elements.
            channels = picks // length % channel_count
            picks += (channels[:1] - channels) * length
        fetched = start_fetch(torch.cat([*figures.by_channel, picks, figures.x.take(picks), figures.exact.take(picks)]))

        def reduction() -> Reduction:
            by_channel, picked = np.split(fetched(), [-3 * (self._sampled + 1)])
            squared_error, squared_size, max_abs, scaled_error, peaks = by_channel.reshape(-1, channel_count).copy()
            with np.errstate(all="ignore"):
                terms = np.maximum(peaks, np.abs(self._mean)) * np.abs(self._gain)
                terms = np.maximum(terms, np.abs(self._oracle.parameters.bias))
                term_ulps = max_abs / np.where(terms < np.inf, stored.ulp(terms), np.inf)
                error_ulps = scaled_error * 2.0**stored.fraction_bits
            places, x, bulk = picked.reshape(3, -1)
            distinct = np.sort(np.unique(places, return_index=True)[1])
            channels = places[distinct].astype(np.int64) // length % channel_count
            residuals = Residuals(squared_error, squared_size, max_abs, error_ulps, term_ulps)
            return Reduction(residuals, terms, int(places[0]), channels, x[distinct], bulk[distinct])

        return reduction

    def spot_check(self, reduction: Reduction, random: np.random.Generator) -> bool:
        """Whether mpmath agrees with the bulk on the worst element and on a sample of others."""
        channels, bulk = reduction.channels.tolist(), reduction.bulk
        batch = self._x[:, channels[0]].flatten().double().cpu().numpy() if self._training else None
        lines = {channel: self._oracle.line(channel, batch) for channel in set(channels)}
        exact = np.array([nearest_float(lines[at].at(x)) for at, x in zip(channels, reduction.x.tolist(), strict=True)])
        self.checked = len(channels)
        with np.errstate(invalid="ignore"):
            close = np.abs(bulk - exact) <= _AGREEMENT * reduction.term_size[channels]
        return bool(np.all(close | ~(np.isfinite(bulk) | np.isfinite(exact))))

    def check_all(self, advance: Callable[[int], None]) -> None:
        """Replaces the bulk result with mpmath's, for every element."""
        samples, channels, _ = self._x.shape
        rows = self._x.transpose(0, 1).flatten(1).double().cpu().numpy()
        parts = torch.from_numpy(all_outputs(self._oracle, rows, self._training, advance))
        high, low = parts.reshape(2, channels, samples, -1).transpose(1, 2).to(self._x.device)
        self._exact, self.checked = (high, low), rows.size

    def start_residuals(
        self, outputs: Sequence[Tensor], random: np.random.Generator, checks_all: bool, advance: Callable[[int], None]
    ) -> Callable[[], list[Residuals]]:
        """mpmath checks a sample of the elements, and all of them if it disagrees.

        Outputs that are equal, as two layouts often give, are reduced once.
        """
        started = None if checks_all else self.start(outputs[0], random)

        def residuals() -> list[Residuals]:
            if started is None or not self.spot_check(first := started(), random):
                self.check_all(advance)
                first = self.start(outputs[0], random)()
            found = [first.residuals]
            for y in outputs[1:]:
                same = (known for other, known in zip(outputs, found, strict=False) if _equal(y, other))
                found.append(next(same, None) or self.start(y, random)().residuals)
            return found

        return residuals


class ExactGroups(ExactLayer):
    """The exact output of a norm that takes its statistics over groups other than its channels."""

    def __init__(self, oracle: Oracle, x: Tensor, norm: Norm, judges_itself: bool, one_pass: bool) -> None:
        """With `judges_itself`, the run is in float64 too. With `one_pass`, it squares `x` itself."""
        self._oracle, self._norm, self.checked, p = oracle, norm, 0, oracle.parameters
        self._sampled, self._training = 0, False
        self._x, (groups, axes) = norm.channels(x, p.scale.size), norm.groups(x.double(), p.scale.size)
        self._judges_itself, (mean, variance) = judges_itself, norm.moments(groups, axes)
        numbers = torch.arange(mean.numel(), dtype=torch.int32, device=x.device).reshape(mean.shape)
        self._group_of = numbers.expand(groups.shape).reshape(self._x.shape)
        scale, bias = self._on_device(p.scale, p.bias)
        self._exact = norm.exact(x.double(), scale, bias, p.epsilon).reshape(self._x.shape), None
        divisor, subtracted = norm.divisor(variance, p.epsilon), mean.abs() * norm.formula.subtracts_mean
        squared = groups - mean if norm.formula.centred and not one_pass else groups
        ratio = (subtracted / divisor).nan_to_num(0, 0).max()
        figures = torch.stack([variance.min(), variance.max(), squared.abs().max() ** 2, ratio, divisor.min()]).tolist()
        self.spread = Spread(*figures[:4])
        with np.errstate(all="ignore"):
            self._mean, self._gain = np.full_like(p.scale, subtracted.max().item()), p.scale / np.float64(figures[4])

    def _by_mpmath(self, members: Tensor, picked: Tensor) -> Tensor:
        """Returns the high and the low parts, stacked. Both arguments are flat indices into one group."""
        group, values = (self._x.flatten()[tensor].double().cpu().numpy() for tensor in (members, picked))
        channels = (picked // self._x.shape[2] % self._x.shape[1]).cpu().numpy()
        return self._on_device(*self._oracle.group_outputs(group, channels, values, self._norm.formula))

    def spot_check(self, reduction: Reduction, random: np.random.Generator) -> bool:
        members = (self._group_of == self._group_of.flatten()[reduction.worst]).flatten().nonzero()[:, 0]
        picked = members[random.permutation(len(members))[:SAMPLED_ELEMENTS]]
        gaps = self._by_mpmath(members, picked)[0] - self._exact[0].flatten()[picked]
        self.checked = len(picked)
        is_close = not gaps.nan_to_num(0, 0, 0).abs().max() > _AGREEMENT * reduction.term_size.max()
        return is_close and not self._judges_itself

    def check_all(self, advance: Callable[[int], None]) -> None:
        parts = self._x.new_empty((2, self._x.numel()), dtype=torch.float64)
        for members in self._group_of.flatten().argsort().reshape(int(self._group_of.max()) + 1, -1):
            parts[:, members] = self._by_mpmath(members, members)
            advance(len(members))
        high, low = parts.reshape(2, *self._x.shape)
        self._exact, self.checked = (high, low), self._x.numel()


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b.reshape(a.shape))
