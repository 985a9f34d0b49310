"""torch's batch norm under test, or a user's function with the signature of `torch.nn.functional.batch_norm`."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.errors import summarize
from bndiag.numerics.formats import Array
from bndiag.probing.cases import Case
from bndiag.probing.judging import GRADIENTS, Results

_TIMED_SHAPE, _REPEATS = (64, 256, 56, 56), 10


def _array(tensor: Tensor) -> Array:
    return tensor.detach().double().cpu().numpy()


class TorchKernel:
    def __init__(self, device: torch.device, function: Callable[..., Tensor] | None = None, name: str = "") -> None:
        self._device, self._name = device, name
        self._function: Callable[..., Tensor] = function or functional.batch_norm

    def run(self, case: Case, flush: bool) -> Results:
        """Half-precision inputs get float32 parameters, as in mixed-precision training, which cuDNN demands."""
        dtype = getattr(torch, case.dtype)
        x = torch.tensor(case.x).to(self._device, dtype)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if case.layout == "channels_last" else x
        wide = torch.promote_types(dtype, torch.float32)
        scale, bias, mean, variance = (
            torch.tensor(each).to(self._device, wide) for each in (case.scale, case.bias, case.mean, case.variance)
        )
        leaves = [each.requires_grad_(case.gradient is not None) for each in (x, scale, bias)]
        statistics = (None, None) if case.mode == "batch" else (mean, variance)
        training, kernel = case.mode != "inference", self._name or "torch CPU"
        if x.is_cuda and not self._name:
            chosen = torch._C._select_batch_norm_backend(x, scale, bias, mean, variance, training, case.epsilon)
            kernel = "cuDNN" if chosen.name == "Cudnn" else "torch native CUDA"

        def forward(x: Tensor) -> Tensor:
            with torch.no_grad() if case.gradient is None else torch.enable_grad():
                return self._function(x, *statistics, scale, bias, training, case.momentum, case.epsilon)

        try:
            torch.set_flush_denormal(flush)
            try:
                y = forward(x)
            except RuntimeError:  # a function that is not written for autograd, such as one that calls .numpy()
                x, scale, bias = (each.detach() for each in leaves)
                y = forward(x)
            torch.set_flush_denormal(False)
            arrays = {
                "y": _array(y),
                "x": _array(x),
                "running_mean": _array(mean),
                "running_variance": _array(variance),
            }
        except Exception as error:
            return Results(kernel, refusal=summarize(error, 160))
        if y.device != x.device:
            return Results(kernel, fault=f"the output is on {y.device}, not on {x.device}")
        if case.name == "training-float64" and not self._name:
            arrays |= _saved_statistics(x, scale, bias, case)
        results = Results(kernel, arrays)
        return results if case.gradient is None else self._backward(results, case, y, leaves)

    def _backward(self, results: Results, case: Case, y: Tensor, leaves: list[Tensor]) -> Results:
        if not y.requires_grad:
            return replace(results, no_backward="the function is not differentiable")
        try:  # the gradient is contiguous whatever the layout, as a loss gives it
            found = torch.autograd.grad(y, leaves, torch.tensor(case.gradient).to(y), materialize_grads=True)
            arrays = {**results.arrays, **dict(zip(GRADIENTS, map(_array, found), strict=True))}
        except Exception as error:
            return replace(results, no_backward=summarize(error, 160))
        profiled = case.name == "channels-last-backward" and y.is_cuda
        return replace(results, arrays=arrays, note=self._profile_backward() if profiled else None)

    def _backward_passes(self) -> Iterator[tuple[list[str], float]]:
        """The kernels and the milliseconds, for a gradient from a convolution and then for one from a loss."""
        x = torch.randn(_TIMED_SHAPE, device=self._device).half().contiguous(memory_format=torch.channels_last)
        ones = [torch.ones(x.shape[1], device=self._device) for _ in range(4)]
        y = self._function(
            x.requires_grad_(), *ones[:2], *(each.requires_grad_() for each in ones[2:]), True, 0.1, 1e-5
        )
        weight = torch.ones(8, x.shape[1], 1, 1).to(x).contiguous(memory_format=torch.channels_last)
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, True  # for the convolution alone
        losses = functional.conv2d(y, weight).sum(), functional.mse_loss(y, torch.zeros(x.shape).to(x))
        gradients = [torch.autograd.grad(loss, y, retain_graph=True)[0] for loss in losses]
        torch.backends.cudnn.enabled = enabled
        for gradient in gradients:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                torch.autograd.grad(y, x, gradient, retain_graph=True)
                torch.cuda.synchronize(self._device)
            names = (re.search(r"\w*(batch_?norm|bn_b)\w*", each.key, re.IGNORECASE) for each in profile.key_averages())
            start = time.perf_counter()
            for _ in range(_REPEATS):
                torch.autograd.grad(y, x, gradient, retain_graph=True)
            torch.cuda.synchronize(self._device)
            yield sorted({each[0] for each in names if each}), (time.perf_counter() - start) * 1e3 / _REPEATS

    def _profile_backward(self) -> str:
        try:
            (usual, fast), (direct, slow) = self._backward_passes()
        except Exception as error:
            return f"it could not be profiled: {summarize(error, 100)}"
        times = f"{slow:.2f} ms from a loss and {fast:.2f} ms from a convolution"
        remedy = "; pass the gradient on as .contiguous(memory_format=torch.channels_last)" * (slow > 1.2 * fast)
        if not usual or not direct:
            return f"the profiler shows no batch-norm kernel; {times}{remedy}"
        if usual == direct:
            return f"it keeps {usual[0]}; {times}{remedy}"
        return f"from a loss it runs {direct[-1]}, not {usual[-1]}; {times}{remedy}"

    def convolve(self, x: Array, weight: Array) -> Array:
        """With the runtime's default settings."""
        data, filters = (torch.tensor(each).to(self._device, torch.float32) for each in (x, weight))
        return _array(functional.conv2d(data, filters))


def _saved_statistics(x: Tensor, scale: Tensor, bias: Tensor, case: Case) -> dict[str, Array]:
    """What the forward pass keeps for the backward one."""
    with torch.no_grad():
        use_cudnn = torch.backends.cudnn.enabled
        saved = torch._batch_norm_impl_index(x, scale, bias, None, None, True, case.momentum, case.epsilon, use_cudnn)
    return {"saved_mean": _array(saved[1]), "saved_inverse_std": _array(saved[2])}
