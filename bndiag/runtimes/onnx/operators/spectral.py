"""The Fourier transforms and windows of audio front ends. Complex numbers are a last axis of size 2."""

import math
from collections.abc import Callable

import torch
from onnx import TensorProto
from torch import Tensor

from bndiag.runtimes.onnx.operators.registry import Context, operator

_WINDOWS = {
    "HannWindow": (0.5, 0.5, 0.0),
    "HammingWindow": (25 / 46, 21 / 46, 0.0),
    "BlackmanWindow": (0.42, 0.5, 0.08),
}


def _transform(x: Tensor, length: int | None, axis: int, inverse: int, onesided: int) -> Tensor:
    axis %= x.ndim
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    signal = wide[..., 0] if x.shape[-1] == 1 else torch.complex(wide[..., 0], wide[..., 1])
    if inverse and onesided:
        return torch.fft.irfft(signal, length, axis).unsqueeze(-1).to(x.dtype)
    spectrum = (torch.fft.ifft if inverse else torch.fft.fft)(signal, length, axis)
    if onesided:
        spectrum = spectrum.narrow(axis, 0, spectrum.shape[axis] // 2 + 1)
    return torch.stack([spectrum.real, spectrum.imag], -1).to(x.dtype)


@operator("DFT", since=17)
def dft_by_attribute(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return _transform(x, None if length is None else int(length), axis, inverse, onesided)


@operator("DFT", since=20)
def dft(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft_by_attribute(x, length, axis=-2 if axis is None else int(axis), inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    x = x.unsqueeze(-1) if x.ndim == 2 else x
    size = int(length) if length is not None else x.shape[1] if window is None else len(window)
    frames = x.unfold(1, size, int(step)).transpose(-1, -2)
    return _transform(frames if window is None else frames * window[:, None], None, 2, 0, onesided)


def _window(a0: float, a1: float, a2: float) -> Callable[..., Tensor]:
    def window(
        size: Tensor, *, output_datatype: int = TensorProto.FLOAT, periodic: int = 1, context: Context
    ) -> Tensor:
        index = torch.arange(int(size), dtype=torch.float64, device=context.device)
        angle = 2 * math.pi * index / (int(size) - (0 if periodic else 1))
        return (a0 - a1 * angle.cos() + a2 * (2 * angle).cos()).to(context.dtype(output_datatype))

    return window


for _name, _coefficients in _WINDOWS.items():
    operator(_name)(_window(*_coefficients))


@operator("HammingWindow", since=29)
def hamming_window(
    size: Tensor, *, alpha: float = 0.5400000214576721, beta: float = 0.46000000834465027, context: Context, **rest: int
) -> Tensor:
    return _window(alpha, beta, 0.0)(size, context=context, **rest)
