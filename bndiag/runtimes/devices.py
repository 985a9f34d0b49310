"""Choosing a torch device, and controlling the memory layout and TF32 on it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from bndiag.errors import OptionError, summarize
from bndiag.numerics.formats import FORMATS, Array

CPU = torch.device("cpu")
_MOST_BATCH_ELEMENTS = 128 * 3 * 224 * 224
"""A larger batch runs no faster on an H200, and cuDNN takes longer to choose its algorithms for it."""


def choose_device(choice: str) -> torch.device:
    """`choice` is auto, cpu, cuda or cuda:N. A GPU counts only once a kernel has run on it."""
    if choice == "cpu":
        return CPU
    index = int(choice.partition(":")[2] or 0)
    problem = gpu_problem(index)
    if problem is None:
        return torch.device("cuda", index)
    if choice == "auto":
        return CPU
    raise OptionError("device", f"--device {choice}: no working CUDA GPU ({problem}); use --device cpu")


def gpu_problem(index: int) -> str | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if torch.version.cuda is None:
            return "this build of torch has no CUDA"
        if not torch.cuda.is_available():
            return "torch finds no GPU or no driver"
        if index >= torch.cuda.device_count():
            return f"the last GPU is cuda:{torch.cuda.device_count() - 1}"
        try:
            torch.ones(1, device=torch.device("cuda", index)).add(1).item()
        except RuntimeError as error:
            return summarize(error, 100)
    return None


def batch_elements(device: torch.device) -> int:
    """Input elements to run at a time: two 224x224 photos on a CPU, and what fills half a GPU's room with ResNet-50."""
    if device.type != "cuda":
        return 320_000
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(int(min(free + torch.cuda.memory_reserved(device), allowed)) // 5000, _MOST_BATCH_ELEMENTS)


def send(array: Array, device: torch.device) -> Tensor:
    """For a small array. From ordinary memory, the copy would wait for all the work that a GPU has been given."""
    x = torch.from_numpy(array)
    return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)


def start_fetch(x: Tensor) -> Callable[[], Array]:
    """The result waits for `x` alone, so a GPU goes on with the work that it was given in the meantime."""
    if not x.is_cuda:
        return x.cpu().numpy
    copy, copied = x.to(CPU, non_blocking=True), torch.cuda.current_stream(x.device).record_event()

    def fetched() -> Array:
        copied.synchronize()
        return copy.numpy()

    return fetched


def device_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def torch_dtype(precision: str) -> torch.dtype:
    return getattr(torch, FORMATS[precision].dtype)


def in_channels_last(x: Tensor) -> Tensor:
    """Only images and volumes have such a layout in torch."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    return x.to(memory_format=layout) if layout else x


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Turns TF32 on or off for convolutions and matrix multiplications, and restores the user's choice.

    Each has an older switch too, and reading that raises while it disagrees with the newer ones.
    """
    cudnn: Any = torch.backends.cudnn
    switches = (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)
    on_cpu: Any = torch.backends.mkldnn
    before = [(switch, switch.fp32_precision) for switch in (*switches, on_cpu.matmul)]
    older, older_matmul = _older_cudnn_switch(), _older_matmul_switch()
    try:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_tf32 = enabled
        cudnn.allow_tf32 = enabled
        for switch in switches:
            switch.fp32_precision = "tf32" if enabled else "ieee"
        yield
    finally:
        cudnn.allow_tf32 = older
        torch.set_float32_matmul_precision(older_matmul)
        for switch, setting in before:
            switch.fp32_precision = setting


def _older_cudnn_switch() -> bool:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # the user has set the newer ones alone, so it is as torch began
        return True


def _older_matmul_switch() -> str:
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    with suppress(RuntimeError):  # it is the CPU's newer switch that disagrees
        return "high" if torch.backends.cuda.matmul.allow_tf32 else "highest"
    return "highest"


def round_to_tf32(x: Tensor) -> Tensor:
    """A float32 operand as a tensor core sees it: 10 fraction bits, to nearest with ties away."""
    if x.dtype != torch.float32:
        return x
    rounded = ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(x.isfinite(), rounded, x)
