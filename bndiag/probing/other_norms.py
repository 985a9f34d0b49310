"""The probes of the layer, RMS and group norm kernels: their cases, exact results and verdicts."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import mpmath
import numpy as np

from bndiag.layers.group_norm import GroupNorm
from bndiag.layers.layer_norm import BERT_EPSILON, LayerNorm
from bndiag.layers.norm import Norm
from bndiag.numerics.batch_norm import MEAN_SQUARE
from bndiag.numerics.formats import BF16, FP16, FP32, Array, FloatFormat
from bndiag.numerics.oracle import BITS
from bndiag.probing.cases import LAYOUTS, Answer, ProbeCase
from bndiag.probing.judging import ONE_PASS_ROUNDINGS, Results, blank, by_numbers, limit_of
from bndiag.records import Probe

_CHANNELS, _GROUPS, _WIDTH = 8, 2, 96
_NORMS = (LayerNorm(), LayerNorm(formula=MEAN_SQUARE), GroupNorm(_GROUPS))
_LARGE_MEAN, _CONSTANT_ROWS, _OVERFLOW = "large-mean", "constant-rows", "fp16-overflow"


def _case(norm: Norm, trial: str, stored: FloatFormat, deviation: float = 1.0, mean: float | Array = 0.3) -> ProbeCase:
    """Group norms have no scale and no bias, as in an exported graph, and RMS norms no bias."""
    random, has_groups = np.random.default_rng(0), isinstance(norm, GroupNorm)
    shape, size = ((4, _CHANNELS, 2 * _WIDTH // _CHANNELS), _CHANNELS) if has_groups else ((4, _WIDTH), _WIDTH)
    x = random.normal(0, deviation, shape) + np.reshape(mean, (-1, *[1] * (len(shape) - 1)))
    scale = np.ones(size) if has_groups else random.uniform(0.5, 1.5, size)
    bias = random.uniform(-1, 1, size) if norm.kind == "layer_norm" else np.zeros(size)
    x, scale, bias = map(stored.round, (x, scale, bias))
    name = f"{norm.kind.replace('_', '-')}-{trial}" if trial else norm.kind.replace("_", "-")
    return ProbeCase(name, stored.dtype, LAYOUTS[0], "batch", x, scale, bias, 0 * bias, 0 * bias, None, norm=norm)


def norm_cases() -> Iterator[ProbeCase]:
    """docs/probe.md says what each is for."""
    for norm in _NORMS:
        yield from (replace(_case(norm, "", stored), epsilon=0.125) for stored in (FP32, FP16, BF16))
        yield _case(norm, _LARGE_MEAN, FP32, mean=1000)
        for stored, levels in itertools.product((FP32, FP16), (np.zeros(4), np.array([0.1, -4.7, 5.3, 300.7]))):
            yield replace(_case(norm, _CONSTANT_ROWS, stored, deviation=0, mean=levels), epsilon=BERT_EPSILON)
        yield _case(norm, _OVERFLOW, FP16, deviation=1024)


def _exact(case: ProbeCase) -> tuple[Answer, float]:
    """The result from mpmath, and the largest squared mean in units of variance + epsilon."""
    assert case.norm is not None
    with mpmath.workprec(BITS):
        x = np.frompyfunc(mpmath.mpf, 1, 1)(case.x.reshape(-1, _WIDTH))
        mean = x.sum(1, keepdims=True) / _WIDTH * case.norm.formula.centred
        variance = ((x - mean) ** 2).sum(1, keepdims=True) / _WIDTH
        divisor = np.frompyfunc(mpmath.sqrt, 1, 1)(variance + case.epsilon)
        scale, bias = (1, 0) if isinstance(case.norm, GroupNorm) else (case.scale, case.bias)
        y = ((x - mean) / divisor * scale + bias).astype(float).reshape(case.x.shape)
        largest_term = float(np.abs(x / divisor * scale).max())
        if case.name.endswith(_CONSTANT_ROWS):
            # These terms are far beyond fp16, so only a kernel that works in float32 can form them, and round them.
            largest_term *= limit_of(replace(case, dtype=FP32.dtype)) / limit_of(case)
        return Answer(y, max(largest_term, np.abs(y).max(), 1)), float(((mean / divisor) ** 2).max())


def judge_norm(case: ProbeCase, results: Results, backend: str, device: str) -> Probe:
    probe = replace(blank(case, backend, device), kernel=results.kernel)
    if results.refusal:
        return replace(probe, status="unsupported", note=results.refusal)
    (exact, squared_mean), y = _exact(case), results.arrays["y"]
    probe = by_numbers(probe, case, {"y": (y, exact)})
    if y.size != case.x.size or not np.isfinite(y).all():
        return probe
    lost, size = float(np.abs(y.ravel() - exact.value.ravel()).max()), max(np.abs(exact.value).max(), 1)
    if probe.status == "pass" and lost > limit_of(case) * size:
        return replace(probe, weakness=True, note=f"cancellation costs {lost:.1e} in outputs of about 1")
    is_one_pass = lost <= ONE_PASS_ROUNDINGS * FP32.unit_roundoff * squared_mean * size
    if probe.status == "fail" and case.name.endswith(_LARGE_MEAN) and is_one_pass:
        note = f"the variance loses digits to the mean, as E[x^2] - E[x]^2 does: the output is off by {lost:.1e}"
        return replace(probe, status="pass", weakness=True, note=note)
    return probe
