"""The child process in which kernels run, so that a crash or a process-wide switch stays there."""

import os
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bndiag.errors import BndiagError, CannotRun, summarize
from bndiag.numerics.formats import FORMATS, FP32, TF32
from bndiag.options.runtimes import Provider
from bndiag.probing.cases import ProbeCase, all_cases, flushing
from bndiag.probing.judging import blank, judge
from bndiag.probing.other_norms import judge_norm, norm_cases
from bndiag.records import Probe
from bndiag.supervise import tell
from bndiag.support.imports import importable

if TYPE_CHECKING:
    from bndiag.probing.onnx_kernel import OnnxKernel
    from bndiag.probing.torch_kernel import TorchKernel

TF32_DEFAULT = "tf32-default"
_CUTS = 4
_FP32_LIMIT, _TF32_LIMIT = 16 * FP32.unit_roundoff, _CUTS * TF32.unit_roundoff
"""For a convolution: a float32 kernel may round its sums, and TF32 cuts each input once."""


@dataclass(frozen=True)
class ProbeJob:
    """`backend` is a runtime, or the user's package.module:function. It starts at case number `first`.

    `device` is torch's name for it, and `place` the report's. `provider` is as the user wrote it.
    """

    backend: str
    device: str
    cudnn: bool = True
    flush: bool = False
    first: int = 0
    provider: str | None = None
    place: str = ""

    @property
    def where(self) -> str:
        return self.place or self.device

    @property
    def is_custom(self) -> bool:
        return ":" in self.backend

    @property
    def is_torch(self) -> bool:
        return self.backend == "torch" or self.is_custom

    @property
    def label(self) -> str:
        return self.backend if self.cudnn else f"{self.backend} without cuDNN"

    def cases(self) -> list[ProbeCase]:
        if self.flush:
            return [flushing()]
        cases = all_cases()
        default = replace(flushing(), name=TF32_DEFAULT)
        return cases if self.is_custom or not self.cudnn else [default, *cases, *norm_cases()]


def _onnx_kernel(job: ProbeJob) -> "OnnxKernel":
    import torch

    from bndiag.probing.onnx_kernel import BackendKernel, OrtKernel
    from bndiag.runtimes.backends.adapter import BackendRuntime
    from bndiag.runtimes.onnxruntime.providers import available
    from bndiag.runtimes.program import Target
    from bndiag.runtimes.runtime import runtime_for

    device, provider = torch.device(job.device), available(Provider.parse(job.provider)) if job.provider else None
    runtime = runtime_for(Target(job.backend, device, device, "fp32", provider=provider))
    if isinstance(runtime, BackendRuntime):
        return BackendKernel(runtime)
    return OrtKernel(runtime.target)


def _kernel(job: ProbeJob) -> "TorchKernel | OnnxKernel":
    import torch

    from bndiag.formats.pytorch.module import users_code
    from bndiag.probing.torch_kernel import TorchKernel

    device = torch.device(job.device)
    torch.set_num_threads(1)  # the cases are tiny, and flushing is a setting of each thread
    if not job.is_torch:
        return _onnx_kernel(job)
    torch.backends.cudnn.enabled = job.cudnn
    if not job.is_custom:
        return TorchKernel(device)
    try:
        with users_code(), importable(job.backend):
            function = pkgutil.resolve_name(job.backend)
    except (Exception, SystemExit) as error:
        raise BndiagError(f"--kernel {job.backend} failed: {type(error).__name__}: {summarize(error)}") from error
    if not callable(function):
        raise BndiagError(f"--kernel {job.backend} is not a function")
    return TorchKernel(device, function, job.backend)


def _tf32_default(kernel: "TorchKernel | OnnxKernel", probe: Probe) -> Probe:
    """A 1x1 convolution of numbers with 13 and 2 significant bits, which float32 computes exactly and TF32 cannot."""
    random = np.random.default_rng(0)
    x, weight = random.integers(4096, 8192, (8, 64, 16, 16)) / 4096, random.integers(1, 4, (64, 64, 1, 1)) / 2
    exact = np.einsum("nchw,oc->nohw", x, weight[..., 0, 0])
    try:
        error = float(np.abs(kernel.convolve(x, weight) / exact - 1).max())
    except (CannotRun, RuntimeError) as reason:
        return replace(probe, status="unsupported", note=summarize(reason, 160))
    probe = replace(probe, error=error, limit=_TF32_LIMIT)
    if error <= _FP32_LIMIT:
        return replace(probe, status="pass")
    if (chosen := kernel.default_precision) and error <= (limit := _CUTS * FORMATS[chosen].unit_roundoff):
        note = f"it computes fp32 models in {chosen} by default: error {error:.1e}"
        return replace(probe, status="pass", limit=limit, weakness=True, note=note)
    if error <= _TF32_LIMIT:
        return replace(probe, status="pass", weakness=True, note=f"convolutions use TF32 by default: error {error:.1e}")
    return replace(probe, status="fail", note=f"a convolution is off by {error:.1e}")


def _run(job: ProbeJob) -> Iterator[list[Probe]]:
    import torch

    cases, kernel = job.cases()[job.first :], _kernel(job)
    for case in cases:
        if case.name == TF32_DEFAULT:
            yield [_tf32_default(kernel, blank(case, job.label, job.where))]
            continue
        results = kernel.run_norm(case) if case.norm else kernel.run(case, flush=job.flush)
        if job.device != "cpu":
            torch.cuda.synchronize(job.device)  # after a bad access the GPU is lost to this process, so it ends
        torch.set_flush_denormal(False)  # or NumPy would flush too
        if case.norm:
            yield [judge_norm(case, results, job.label, job.where)]
        else:
            yield list(judge(case, results, job.label, job.where, strict=job.is_torch))


def tell_probes(job: ProbeJob) -> None:
    """Tells the parent those of each case as soon as it is finished."""
    try:
        for probes in _run(job):
            tell(probes)
    except BndiagError:
        raise
    except (Exception, SystemExit) as error:  # After a bad access, only a new process can use the GPU.
        sys.stderr.write(f"{type(error).__name__}: {summarize(error)}\n")
        os._exit(1)
