"""torch's norms under test, or a user's function with the signature of `torch.nn.functional.batch_norm`."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bndiag.errors import summarize
from bndiag.numerics.formats import Array
from bndiag.probing.cases import ProbeCase, matrix
from bndiag.probing.judging import GRADIENTS, Results
from bndiag.runtimes import norm_kernels
from bndiag.support.wording import spell_shape

_USUAL = ("float32", 4)
"""The type and the rank that every kernel must take."""
_TIMED_SHAPE, _REPEATS = (64, 256, 56, 56), 10


def _array(tensor: Tensor) -> Array:
    return tensor.detach().double().cpu().numpy()


def _wrong_kind(y: object, x: Tensor) -> str | None:
    if not isinstance(y, Tensor):
        return f"it returned {type(y).__name__}, not a tensor"
    if y.device != x.device:
        return f"the output is on {y.device}, not on {x.device}"
    if y.shape != x.shape:
        return f"the output is {spell_shape(y.shape)}, not {spell_shape(x.shape)}"
    return None if y.dtype == x.dtype else f"the output is {y.dtype}, not {x.dtype}"


class TorchKernel:
    default_precision = None

    def __init__(self, device: torch.device, function: Callable[..., Tensor] | None = None, name: str = "") -> None:
        self._device, self._name = device, name
        self._function: Callable[..., Tensor] = function or functional.batch_norm

    def _tensors(self, case: ProbeCase) -> list[Tensor]:
        """x and the four parameters.

        Half-precision inputs get float32 parameters, as in mixed-precision training, which cuDNN demands.
        """
        dtype = getattr(torch, case.dtype)
        x = torch.tensor(case.x).to(self._device, dtype)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if case.layout == "channels_last" else x
        wide = torch.promote_types(dtype, torch.float32)
        vectors = (case.scale, case.bias, case.mean, case.variance)
        return [x, *(torch.tensor(vector).to(self._device, wide) for vector in vectors)]

    def run(self, case: ProbeCase, flush: bool) -> Results:
        x, scale, bias, mean, variance = self._tensors(case)
        leaves = [tensor.requires_grad_(case.gradient is not None) for tensor in (x, scale, bias)]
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
                x, scale, bias = (leaf.detach() for leaf in leaves)
                y = forward(x)
            torch.set_flush_denormal(False)
            if fault := _wrong_kind(y, x):
                return Results(kernel, fault=fault)
            tensors = {"y": y, "x": x, "running_mean": mean, "running_variance": variance}
            arrays = {name: _array(tensor) for name, tensor in tensors.items()}
        except Exception as error:
            reason = self._reason(error)
            return Results(kernel, refusal=reason) if self._is_declared(error, case) else Results(kernel, fault=reason)
        if case.name == "training-float64" and not self._name:
            arrays |= _saved_statistics(x, scale, bias, case)
        results = Results(kernel, arrays)
        return results if case.gradient is None else self._backward(results, case, y, leaves)

    def run_norm(self, case: ProbeCase) -> Results:
        assert case.norm is not None
        dtype, name = getattr(torch, case.dtype), "torch CUDA" if self._device.type == "cuda" else "torch CPU"
        x, scale, bias = (torch.tensor(array).to(self._device, dtype) for array in (case.x, case.scale, case.bias))
        try:
            return Results(name, {"y": _array(norm_kernels.kernel(case.norm, x, scale, bias, case.epsilon))})
        except RuntimeError as error:
            return Results(name, refusal=self._reason(error))

    def _reason(self, error: Exception) -> str:
        return (f"it raised {type(error).__name__}: " if self._name else "") + summarize(error, 160)

    def _is_declared(self, error: Exception, case: ProbeCase) -> bool:
        """Whether raising means unsupported, and not broken.

        A user's kernel says so with NotImplementedError, or by leaving out a whole type or rank, as cuDNN does.
        """
        if not self._name or isinstance(error, NotImplementedError):
            return True
        simplest = (plain for plain in matrix() if (plain.layout, plain.mode) == ("channels_first", "inference"))
        for plain in simplest:
            if (plain.dtype, plain.x.ndim) == (case.dtype, case.x.ndim):
                return (case.dtype, case.x.ndim) != _USUAL and not self._runs(plain)
        return False

    def _runs(self, case: ProbeCase) -> bool:
        x, scale, bias, mean, variance = self._tensors(case)
        try:
            self._function(x, mean, variance, scale, bias, False, case.momentum, case.epsilon)
        except Exception:
            return False
        return True

    def _backward(self, results: Results, case: ProbeCase, y: Tensor, leaves: list[Tensor]) -> Results:
        if not y.requires_grad:
            return replace(results, no_backward="the function is not differentiable")
        try:  # the gradient is contiguous whatever the layout, as a loss gives it
            found = torch.autograd.grad(y, leaves, torch.tensor(case.gradient).to(y), materialize_grads=True)
            arrays = {**results.arrays, **dict(zip(GRADIENTS, map(_array, found), strict=True))}
        except Exception as error:
            if not self._is_declared(error, case):
                return replace(results, backward_fault=self._reason(error))
            return replace(results, no_backward=self._reason(error))
        profiled = case.name == "channels-last-backward" and y.is_cuda
        return replace(results, arrays=arrays, note=self._profile_backward() if profiled else None)

    def _backward_passes(self) -> Iterator[tuple[list[str], float]]:
        """The kernels and the milliseconds, for a gradient from a convolution and then for one from a loss."""
        x = torch.randn(_TIMED_SHAPE, device=self._device).half().contiguous(memory_format=torch.channels_last)
        ones = [torch.ones(x.shape[1], device=self._device) for _ in range(4)]
        y = self._function(x.requires_grad_(), *ones[:2], *(one.requires_grad_() for one in ones[2:]), True, 0.1, 1e-5)
        weight = torch.ones(8, x.shape[1], 1, 1).to(x).contiguous(memory_format=torch.channels_last)
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, True  # for the convolution alone
        losses = functional.conv2d(y, weight).sum(), functional.mse_loss(y, torch.zeros(x.shape).to(x))
        gradients = [torch.autograd.grad(loss, y, retain_graph=True)[0] for loss in losses]
        torch.backends.cudnn.enabled = enabled
        for gradient in gradients:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                torch.autograd.grad(y, x, gradient, retain_graph=True)
                torch.cuda.synchronize(self._device)
            names = (
                re.search(r"\w*(batch_?norm|bn_b)\w*", event.key, re.IGNORECASE) for event in profile.key_averages()
            )
            start = time.perf_counter()
            for _ in range(_REPEATS):
                torch.autograd.grad(y, x, gradient, retain_graph=True)
            torch.cuda.synchronize(self._device)
            yield sorted({name[0] for name in names if name}), (time.perf_counter() - start) * 1e3 / _REPEATS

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
        data, filters = (torch.tensor(array).to(self._device, torch.float32) for array in (x, weight))
        return _array(functional.conv2d(data, filters))


def _saved_statistics(x: Tensor, scale: Tensor, bias: Tensor, case: ProbeCase) -> dict[str, Array]:
    """What the forward pass keeps for the backward one."""
    with torch.no_grad():
        use_cudnn = torch.backends.cudnn.enabled
        saved = torch._batch_norm_impl_index(x, scale, bias, None, None, True, case.momentum, case.epsilon, use_cudnn)
    return {"saved_mean": _array(saved[1]), "saved_inverse_std": _array(saved[2])}
