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
from bndiag.numerics.formats import Array, format_of
from bndiag.numerics.oracle import Oracle, all_outputs, nearest_float
from bndiag.rules.evidence import Residuals, Spread
from bndiag.runtimes import batch_norm
from bndiag.runtimes.devices import send, start_fetch

SAMPLED_ELEMENTS, SAMPLED_LATER = 32, 2
"""The elements checked in a layer's first batch and later, each a channel's worst where the statistics are stored.

mpmath is slow, and a bug would show in the worst.
"""
_AGREEMENT = 1e-11
"""How far, against the size of its terms, the bulk result may lie from mpmath's."""
_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class Reduction:
    """An output's residuals. The other arrays have the size of each channel's terms, and its worst element."""

    residuals: Residuals
    term_size: Array
    x: Array
    bulk: Array

    @property
    def worst_channel(self) -> int:
        return int(self.residuals.max_abs_error.argmax())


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
        return send(np.stack(vectors), self._x.device)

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

    def start(self, y: Tensor) -> Callable[[], Reduction]:
        """Reduces the output without waiting for a GPU, which the result does when it is called.

        `error_ulps` is in ulps of the exact result, or of the channel's scale or bias if larger, since
        a result near 0 says little. `term_ulps` is in ulps of the channel's largest of x * gain,
        mean * gain and bias: about 1 for a sound kernel, however much it cancels.
        """
        p, stored, y = self._oracle.parameters, format_of(y.dtype), y.reshape(self._x.shape)
        floor = np.maximum(np.maximum(np.abs(p.scale), np.abs(p.bias)), stored.smallest_normal)
        constants = self._on_device(self._mean, self._gain, p.bias, floor)

        figures = None if "_exact" in vars(self) else fused.batch_norm_figures(self._x, y, constants)
        fetched = start_fetch(self._figures(y, constants[-1]) if figures is None else figures)

        def reduction() -> Reduction:
            found = fetched().copy()
            if figures is not None and not np.isfinite(found).all():
                found = self._figures(y, constants[-1]).cpu().numpy()
            squared_error, squared_size, max_abs, scaled_error, peaks, x, bulk = found
            with np.errstate(all="ignore"):
                terms = np.maximum(np.maximum(peaks, np.abs(self._mean)) * np.abs(self._gain), np.abs(p.bias))
                term_ulps = max_abs / np.where(terms < np.inf, stored.ulp(terms), np.inf)
                error_ulps = scaled_error * 2.0**stored.fraction_bits
            return Reduction(Residuals(squared_error, squared_size, max_abs, error_ulps, term_ulps), terms, x, bulk)

        return reduction

    def _figures(self, y: Tensor, floor: Tensor) -> Tensor:
        """What `fused.batch_norm_figures` gives, by torch's operators."""
        high, low = self._exact
        error = y.to(torch.float64, copy=True).sub_(high)
        error = (error if low is None else error.sub_(low)).abs_()
        (max_abs, samples), channels = error.amax(2).max(0), torch.arange(len(floor), device=floor.device)
        worst = samples, channels, error[samples, channels].argmax(1)
        squares = [torch.linalg.vector_norm(tensor, dim=(0, 2)) ** 2 for tensor in (error, high)]
        powers = high.abs().clamp_(min=floor[:, None])
        powers.view(torch.int64).bitwise_and_(_EXPONENT_BITS)
        peaks = torch.maximum(self._x.amax((0, 2)), -self._x.amin((0, 2)))
        return torch.stack([*squares, max_abs, error.div_(powers).amax((0, 2)), peaks, self._x[worst], high[worst]])

    def spot_check(self, reduction: Reduction, random: np.random.Generator) -> bool:
        """Whether mpmath agrees with the bulk on the worst element, and on the worst of some other channels."""
        worst = reduction.worst_channel
        # A channel's own statistics cost as much as all its elements, so only one channel has them computed.
        batch = self._x[:, worst].flatten().double().cpu().numpy() if self._training else None
        channels = list(
            {worst, *random.permutation(len(reduction.x))[: 0 if self._training else self._sampled].tolist()}
        )
        bulk = reduction.bulk[channels]
        exact = np.array([nearest_float(self._oracle.line(at, batch).at(float(reduction.x[at]))) for at in channels])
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
        started = None if checks_all else self.start(outputs[0])

        def residuals() -> list[Residuals]:
            if started is None or not self.spot_check(first := started(), random):
                self.check_all(advance)
                first = self.start(outputs[0])()
            found = [first.residuals]
            for y in outputs[1:]:
                same = (known for other, known in zip(outputs, found, strict=False) if _equal(y, other))
                found.append(next(same, None) or self.start(y)().residuals)
            return found

        return residuals


class ExactGroups(ExactLayer):
    """The exact output of a norm that takes its statistics over groups other than its channels."""

    def __init__(self, oracle: Oracle, x: Tensor, norm: Norm, judges_itself: bool, one_pass: bool) -> None:
        """With `judges_itself`, the run is in float64 too. With `one_pass`, it squares `x` itself."""
        self._oracle, self._norm, self.checked, p = oracle, norm, 0, oracle.parameters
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
        channel = reduction.worst_channel
        place = (self._exact[0][:, channel] == reduction.bulk[channel]).flatten().byte().argmax()
        members = (self._group_of == self._group_of[:, channel].flatten()[place]).flatten().nonzero()[:, 0]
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
