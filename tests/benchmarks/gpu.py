"""The benchmarks on a CUDA GPU. They run in this process, after a warm-up, so that start-up is left out."""

import statistics
import time
from collections import deque
from functools import partial

import numpy as np
import torch

import bndiag
from bndiag.explain.rounding.recompute import ExactLayer
from bndiag.measures import fused
from bndiag.numerics.batch_norm import Parameters
from bndiag.numerics.oracle import Oracle
from tests.benchmarks import bare_resnet, workloads
from tests.benchmarks.timing import row
from tests.graphs import random_parameters

IMAGES, BARE_BATCH, LAYERS = 1024, 32, 16


def seconds(work, repeats):
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def bare_rate(cudnn, weight_gradients):
    net = bare_resnet.resnet50().cuda().requires_grad_(weight_gradients)
    x = torch.randn(BARE_BATCH, 3, 224, 224, dtype=torch.float64, device="cuda", requires_grad=not weight_gradients)
    torch.backends.cudnn.enabled = cudnn
    try:
        return BARE_BATCH / seconds(lambda: bare_resnet.forward_and_backward(net, x), 10)
    finally:
        torch.backends.cudnn.enabled = True


def throughput(folder, repeats):
    (model, _), photos = workloads.resnet50(folder), workloads.photos(folder, IMAGES)
    bare = max(bare_rate(cudnn=True, weight_gradients=True), bare_rate(cudnn=False, weight_gradients=False))
    for backend in ("torch", "onnxruntime"):
        torch.cuda.empty_cache()
        rate = IMAGES / seconds(partial(bndiag.scan, model, photos, device="cuda", backend=backend), repeats)
        figures = f"{rate:.0f} images/s", "float64 forward and backward", f"{bare:.0f} images/s", f"{rate / bare:.2f}x"
        row(f"`scan`, {IMAGES:,} images, {backend}", *figures)


def small_card(folder, _):
    """A card of 16 GB, as torch's allocator simulates it."""
    (model, _), photos = workloads.resnet50(folder), workloads.photos(folder, IMAGES)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(16e9 / torch.cuda.mem_get_info()[1])
    start = time.perf_counter()
    (report,) = bndiag.scan(model, photos, device="cuda", backend="torch").models
    rate, peak = IMAGES / (time.perf_counter() - start), torch.cuda.max_memory_allocated() / 1e9
    torch.cuda.set_per_process_memory_fraction(1.0)
    again = sum("ran out of memory" in note for note in report.run.assumptions)
    row("The same on torch, in 16 GB", f"{rate:.0f} images/s, {peak:.1f} GB", "fresh starts", again, "")


def recompute(_, repeats):
    for channels, side in ((256, 56), (1024, 14), (2048, 7)):
        recompute_maps(channels, side, repeats)


def recompute_maps(channels, side, repeats):
    oracle = Oracle(Parameters(*random_parameters(channels, dtype=np.float64).values(), 1e-5))
    x, y = torch.randn(2, 1024, channels, side, side, device="cuda")

    def rate(work):
        return LAYERS * x.numel() / seconds(work, 5 * repeats) / 1e9

    def reduce_all():
        """As a scan does, it finishes each layer on the host while the GPU reduces the next two."""
        pending = deque()
        for _ in range(LAYERS):
            pending.append(ExactLayer(oracle, x, False).start(y))
            if len(pending) > 2:
                pending.popleft()()
        return [finish() for finish in pending]

    read, ours = rate(lambda: [(x.sum(), y.sum()) for _ in range(LAYERS)]), rate(reduce_all)
    assert not fused.failures
    fused.failures.append("off, for the eager figure")
    eager = rate(reduce_all)
    fused.failures.clear()
    figures = f"{ours:.0f} G elements/s (without Triton {eager:.0f})", "reading both tensors", f"{read:.0f} G/s"
    row(f"BN recompute and error reduction, {side}x{side}", *figures, f"{ours / read:.2f}x")
