"""A layer's outputs against exact arithmetic: float64 in bulk, and mpmath as the oracle."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from bndiag.backends import batch_norm
from bndiag.evidence import Residuals
from bndiag.numerics import double_double
from bndiag.numerics.formats import format_of
from bndiag.numerics.oracle import Oracle

SAMPLED_ELEMENTS = 32
_AGREEMENT = 1e-11
"""How far, against the size of its terms, the bulk result may lie from mpmath's."""
_EXPONENT_BITS = 0x7FF << 52


class ExactLayer:
    """The exact output of a layer for one input, as `high + low`, shaped (samples, channels, positions)."""

    def __init__(self, oracle: Oracle, x: Tensor, training: bool) -> None:
        self._oracle, self._training, parameters = oracle, training, oracle.parameters
        self._x = batch_norm.by_channel(x, parameters.scale.size).double()
        scale, bias, mean, gain, gain_low = (
            torch.from_numpy(each).to(x.device)[:, None]
            for each in (parameters.scale, parameters.bias, parameters.mean, oracle.gain_high, oracle.gain_low)
        )
        if training:
            mean, variance = (each[:, None] for each in batch_norm.batch_moments(self._x))
            gain, gain_low = scale / (variance + parameters.epsilon).sqrt(), torch.zeros_like(scale)
        self._low: Tensor | None = None
        self._high = torch.addcmul(bias, self._x - mean, gain)
        if x.dtype == torch.float64:  # float64 cannot judge itself
            high, low = double_double.normalize(self._x, mean, gain, gain_low, bias)
            self._high, self._low = torch.where(low.isfinite(), high, self._high), low.nan_to_num(0, 0, 0)
        self._usual_size = torch.maximum(scale.abs(), bias.abs())
        self._term_size = torch.maximum(torch.maximum(_peaks(self._x)[:, None], mean.abs()) * gain.abs(), bias.abs())
        self.checked = 0

    def _error(self, y: Tensor) -> Tensor:
        error = y.reshape(self._high.shape) - self._high
        return error if self._low is None else error - self._low

    def spot_check(self, y: Tensor, random: np.random.Generator) -> bool:
        """Whether mpmath agrees with the bulk on the worst element of `y` and on a sample of others."""
        shape = self._x.shape
        worst = np.unravel_index(int(self._error(y).abs().argmax()), shape)
        samples, channels, positions = (random.integers(size, size=SAMPLED_ELEMENTS) for size in shape)
        if self._training:  # each channel's statistics cost as much as all its elements
            channels[:] = worst[1]
        picked = np.unique(np.column_stack([worst, [samples, channels, positions]]), axis=1)
        index = tuple(torch.from_numpy(each).to(self._x.device) for each in picked)
        x, bulk = (each[index].cpu().numpy() for each in (self._x, self._high))
        allowed = _AGREEMENT * self._term_size[index[1], 0].cpu().numpy()
        exact = np.empty_like(x)
        for channel in np.unique(picked[1]).tolist():
            exact[picked[1] == channel] = self._by_mpmath(channel, x[picked[1] == channel])[0]
        self.checked = x.size
        with np.errstate(invalid="ignore"):
            return bool(np.all((np.abs(bulk - exact) <= allowed) | ~(np.isfinite(bulk) | np.isfinite(exact))))

    def check_all(self, advance: Callable[[int], None]) -> None:
        """Replaces the bulk result with mpmath's, for every element."""
        x = self._x.cpu().numpy()
        high, low = np.empty_like(x), np.empty_like(x)
        for channel in range(x.shape[1]):
            values = x[:, channel]
            high[:, channel], low[:, channel] = (
                each.reshape(values.shape) for each in self._by_mpmath(channel, values.ravel())
            )
            advance(values.size)
        self._high, self._low = (torch.from_numpy(each).to(self._x.device) for each in (high, low))
        self.checked = x.size

    def _by_mpmath(self, channel: int, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._training:
            return self._oracle.batch_outputs(channel, values, self._x[:, channel].flatten().cpu().numpy())
        return self._oracle.outputs(channel, values)

    def residuals(self, y: Tensor) -> Residuals:
        """`error_ulps` is in ulps of the exact result, or of the channel's scale or bias if larger, since
        a result near 0 says little. `term_ulps` is in ulps of the channel's largest of x * gain,
        mean * gain and bias: about 1 for a sound kernel, however much it cancels.
        """
        error = self._error(y).abs_()
        max_abs = error.amax((0, 2))
        columns = (
            torch.linalg.vector_norm(error, dim=(0, 2)) ** 2,
            torch.linalg.vector_norm(self._high, dim=(0, 2)) ** 2,
            max_abs,
            error.div_(_ulp(self._high.abs().clamp_(min=self._usual_size), y.dtype)).amax((0, 2)),
            max_abs / _ulp(self._term_size[:, 0], y.dtype),
        )
        return Residuals(*torch.stack(columns).cpu().numpy())

    def all_residuals(self, outputs: Sequence[Tensor]) -> list[Residuals]:
        """Outputs that are equal, as two layouts often give, are reduced once."""
        found: list[Residuals] = []
        for y in outputs:
            same = (each for other, each in zip(outputs, found, strict=False) if _equal(y, other))
            found.append(next(same, None) or self.residuals(y))
        return found


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b.reshape(a.shape))


def _peaks(x: Tensor) -> Tensor:
    return torch.maximum(x.amax((0, 2)), -x.amin((0, 2)))


def _ulp(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    stored = format_of(dtype)
    powers = (sizes.clamp(min=stored.smallest_normal).view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return powers.mul_(2.0**-stored.fraction_bits)
