"""Kernels with the faults that users have reported, each called as `torch.nn.functional.batch_norm` is."""

import os

import torch
from torch.nn.functional import batch_norm


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.zeros_like(gradient)


class IgnoresTheGradientsLayout(NoGradient):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.contiguous().view(gradient.movedim(1, -1).shape).movedim(-1, 1)


def zero_gradient(x, *rest):
    return batch_norm(NoGradient.apply(x) if x.ndim in (2, 4, 5) else x, *rest)


def needs_statistics(x, mean, *rest):
    if mean is None:
        raise ValueError("running statistics are required")
    return batch_norm(x, mean, *rest)


def clamps_epsilon(*arguments):
    return batch_norm(*arguments[:-1], max(arguments[-1], 1e-5))


def epsilon_outside(x, mean, variance, scale, bias, training, momentum, epsilon):
    if not training:
        variance = ((variance.double().sqrt() + epsilon) ** 2 - epsilon).to(variance)
    return batch_norm(x, mean, variance, scale, bias, training, momentum, epsilon)


def unwritten(x, *rest):
    y = batch_norm(x, *rest)
    return torch.full_like(y, 0xCD, dtype=torch.uint8).repeat_interleave(8, -1).view(y.dtype) if x.itemsize == 8 else y


def overwrites_its_input(x, *rest):
    return x.detach().copy_(batch_norm(x, *rest).detach())


def forgets_to_update(x, mean, variance, *rest):
    return batch_norm(x, *(None if each is None else each.clone() for each in (mean, variance)), *rest)


def wrong_backward_layout(x, *rest):
    y = batch_norm(x, *rest)
    return y if x.is_contiguous() else IgnoresTheGradientsLayout.apply(y)


def one_pass(x, mean, variance, scale, bias, training, momentum, epsilon):
    """E[x^2] - E[x]^2, in the input's own type."""
    axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    mean = x.mean(axes, keepdim=True)
    variance = (x * x).mean(axes, keepdim=True) - mean * mean
    return ((x - mean) / (variance + epsilon).sqrt() * scale.reshape(shape) + bias.reshape(shape)).to(x.dtype)


def halves_its_input(x, *rest):
    return batch_norm(x.bfloat16().to(x.dtype), *rest)


def crashes(x, *rest):
    if x.shape == (1, 3, 3, 3):
        os.abort()
    print("noise on standard output")
    return batch_norm(x, *rest)


def other_shape(x, *rest):
    return batch_norm(x, *rest).flatten()


def other_type(x, *rest):
    return batch_norm(x, *rest).double()


def breaks_on_channels_last(x, *rest):
    return batch_norm(x.view(-1).view(x.shape), *rest)


def float32_alone(x, *rest):
    assert x.dtype == torch.float32
    return batch_norm(x, *rest)


def hardly_anything(x, mean, variance, scale, bias, training, *rest):
    if (x.dtype, x.ndim, training, x.is_contiguous()) != (torch.float32, 4, False, True):
        raise NotImplementedError
    return batch_norm(x, mean, variance, scale, bias, training, *rest)


def one_block(x, *rest):
    return batch_norm(x, *rest) * (torch.arange(x.numel()) < 1024).reshape(x.shape)
