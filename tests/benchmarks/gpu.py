"""The benchmarks on a CUDA GPU. They run in this process, after a warm-up, so that start-up is left out."""

import statistics
import time

import numpy as np
import torch

import bndiag
from bndiag.analysis import fused
from bndiag.analysis.recompute import ExactLayer
from bndiag.backends.devices import tf32
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.oracle import Oracle
from tests.benchmarks import bare_resnet, workloads
from tests.benchmarks.timing import row
from tests.graphs import random_parameters

IMAGES, BARE_BATCH = 1024, 32


def seconds(work, repeats):
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def throughput(folder, repeats):
    (model, _), photos = workloads.resnet50(folder), workloads.photos(folder, IMAGES)
    net, x = bare_resnet.resnet50().cuda(), torch.randn(BARE_BATCH, 3, 224, 224, dtype=torch.float64, device="cuda")
    with tf32(False):
        bare = BARE_BATCH / seconds(lambda: bare_resnet.forward_and_backward(net, x), 20)
    for backend in ("torch", "onnxruntime"):
        torch.cuda.empty_cache()
        rate = IMAGES / seconds(lambda each=backend: bndiag.scan(model, photos, device="cuda", backend=each), repeats)
        ours, theirs, beside = f"{rate:.0f} images/s", f"{bare:.0f} images/s", "float64 forward and backward"
        target = "0.4x" if backend == "torch" else "-"
        row(
            f"`scan`, {IMAGES:,} images, {backend}",
            ours,
            beside,
            theirs,
            f"{rate / bare:.2f}x",
            target,
            rate >= 0.4 * bare,
        )


def recompute(_, repeats):
    oracle = Oracle(Parameters(*random_parameters(256, dtype=np.float64).values(), 1e-5))
    x, y = torch.randn(2, 1024, 256, 56, 56, device="cuda")

    def rate(work):
        return x.numel() / seconds(work, 5 * repeats) / 1e9

    read, ours = rate(lambda: (x.sum(), y.sum())), rate(lambda: ExactLayer(oracle, x, False).reduce(y))
    assert not fused.failures
    fused.failures.append("off, for the eager figure")
    eager = rate(lambda: ExactLayer(oracle, x, False).reduce(y))
    fused.failures.clear()
    figures = f"{ours:.0f} G elements/s (without Triton {eager:.0f})", "reading both tensors", f"{read:.0f} G/s"
    row("BN recompute and error reduction", *figures, f"{ours / read:.2f}x", "0.5x", ours >= read / 2)
