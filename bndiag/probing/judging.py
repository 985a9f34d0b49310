"""A kernel's results against the exact ones."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bndiag.numerics.filled_values import fill_pattern
from bndiag.numerics.formats import Array, nan_as_inf
from bndiag.probing.cases import FLUSHING, Answer, ProbeCase, answers
from bndiag.records import Probe

GRADIENTS = ("grad_x", "grad_scale", "grad_bias")
_ROUNDINGS = {"float64": 32, "float32": 16, "float16": 4, "bfloat16": 4}
"""The error allowed, in unit roundoffs of the largest term. Half-precision kernels sum in float32."""
_SAME_CLAMP = 1e-2
"""The epsilons that are fitted to the channels agree this closely if one clamp causes them all."""
ONE_PASS_ROUNDINGS = 4
"""E[x^2] - E[x]^2 rounds terms as large as the squared mean a few times."""
_SAVED = {"saved_mean": "batch_mean", "saved_inverse_std": "inverse_std"}


@dataclass(frozen=True)
class Results:
    """What a kernel gave: float64 arrays, channel-first, under the names of docs/probe.md.

    `refusal` is its reason for not running the case, `no_backward` for having no gradients, and
    `fault` and `backward_fault` something wrong that is not a number.
    """

    kernel: str = ""
    arrays: Mapping[str, Array] = field(default_factory=dict)
    refusal: str | None = None
    no_backward: str | None = None
    fault: str | None = None
    note: str | None = None
    backward_fault: str | None = None


def blank(case: ProbeCase, backend: str, device: str, direction: str = "forward") -> Probe:
    return Probe(
        name=case.name,
        backend=backend,
        device=device,
        dtype=case.dtype,
        layout=case.layout,
        rank=case.x.ndim,
        mode=case.mode,
        direction=direction,
        status="skipped",
    )


def _directions(case: ProbeCase) -> tuple[str, ...]:
    return ("forward",) if case.gradient is None else ("forward", "backward")


def not_run(case: ProbeCase, backend: str, device: str, note: str) -> list[Probe]:
    return [replace(blank(case, backend, device, direction), note=note) for direction in _directions(case)]


def judge(case: ProbeCase, results: Results, backend: str, device: str, strict: bool = False) -> Iterator[Probe]:
    """With `strict`, refusing to run without running statistics is a failure: the interface offers it."""
    exact = answers(case) if results.arrays else {}
    for direction in _directions(case):
        probe = replace(blank(case, backend, device, direction), kernel=results.kernel or None)
        if reason := results.refusal or (direction == "backward" and results.no_backward):
            refused = strict and case.name == "no-running-statistics"
            yield replace(probe, status="fail" if refused else "unsupported", note=reason)
        elif fault := results.fault or (direction == "backward" and results.backward_fault):
            yield replace(probe, status="fail", note=fault)
        elif direction == "forward":
            yield _forward(probe, case, results, exact)
        elif names := [name for name in GRADIENTS if name in results.arrays]:
            probe = by_numbers(probe, case, {name: (results.arrays[name], exact[name]) for name in names})
            yield replace(probe, note=probe.note or results.note)
        else:
            yield replace(probe, note="no gradient was given")


def limit_of(case: ProbeCase) -> float:
    return _ROUNDINGS[case.dtype] * case.format.unit_roundoff


def _error(actual: Array, exact: Answer) -> float:
    if actual.size != exact.value.size:
        return math.inf
    with np.errstate(all="ignore"):
        return nan_as_inf(float(np.abs(actual.reshape(exact.value.shape) - exact.value).max() / exact.size))


def by_numbers(probe: Probe, case: ProbeCase, pairs: Mapping[str, tuple[Array, Answer]]) -> Probe:
    errors = {name: _error(*pair) for name, pair in pairs.items()}
    name = max(errors, key=errors.__getitem__)
    probe = replace(probe, error=errors[name], limit=limit_of(case))
    if errors[name] <= limit_of(case):
        return replace(probe, status="pass")
    return replace(probe, status="fail", note=f"{name} {_what_is_wrong(*pairs[name])}")


def _what_is_wrong(actual: Array, exact: Answer) -> str:
    if pattern := fill_pattern(actual):
        return f"holds {pattern[1]:.6g}, which is unwritten memory ({pattern[0]})"
    if actual.size != exact.value.size:
        return f"has {actual.size} values, not {exact.value.size}"
    at = np.argmax(np.nan_to_num(np.abs(actual.ravel() - exact.value.ravel()), nan=np.inf))
    return f"is {actual.flat[at]:.6g} where it should be {exact.value.flat[at]:.6g}"


def _forward(probe: Probe, case: ProbeCase, results: Results, exact: Mapping[str, Answer]) -> Probe:
    arrays, y = results.arrays, results.arrays["y"]
    pairs = {"y": (y, exact["y"])}
    if case.mode != "inference":  # else nothing is saved, and the buffers may hold anything
        pairs |= {name: (arrays[name], exact[key]) for name, key in _SAVED.items() if name in arrays}
    probe = by_numbers(probe, case, pairs)
    kept = {"x": case.x}
    if case.mode == "inference":
        kept |= {"running_mean": case.mean, "running_variance": case.variance}
    given = (name for name in kept if name in arrays)
    if changed := [name for name in given if not np.array_equal(arrays[name].ravel(), kept[name].ravel())]:
        return replace(probe, status="fail", note=f"it overwrote {' and '.join(changed)}")
    if probe.status == "fail":
        return _known_fault(probe, case, y, exact)
    if case.mode == "training" and {"running_mean", "running_variance"} <= arrays.keys():
        if (convention := _convention(case, arrays, exact)) is None:
            return replace(probe, status="fail", note="the running statistics follow no known rule of updating")
        return replace(probe, note=convention if case.name == "training-float64" else None)
    lost = float(np.abs(y.ravel() - exact["y"].value.ravel()).max())
    if case.name in ("tiny-variance", "large-mean") and lost > limit_of(case) * np.abs(exact["y"].value).max():
        return replace(probe, weakness=True, note=f"cancellation costs {lost:.1e} in outputs of about 1")
    return probe


def _convention(case: ProbeCase, arrays: Mapping[str, Array], exact: Mapping[str, Answer]) -> str | None:
    count, new_mean = case.x.size // case.scale.size, exact["batch_mean"]
    weights = {"the batch": case.momentum, "the old value": 1 - case.momentum}
    estimates = {"unbiased": count / (count - 1), "biased": 1.0}
    fits = []
    for (who, weight), (kind, factor) in itertools.product(weights.items(), estimates.items()):
        mean = (1 - weight) * case.mean + weight * new_mean.value
        variance = (1 - weight) * case.variance + weight * factor * exact["batch_variance"].value
        errors = (
            _error(arrays["running_mean"], Answer(mean, new_mean.size)),
            _error(arrays["running_variance"], Answer(variance, variance.max())),
        )
        fits.append((max(errors), errors[1], f"momentum weighs {who}; the running variance is {kind}"))
    error, _, convention = min(fits)
    return convention if error <= limit_of(case) else None


def _known_fault(probe: Probe, case: ProbeCase, y: Array, exact: Mapping[str, Answer]) -> Probe:
    """Tells a documented weakness from a wrong result, and names a clamp on epsilon."""
    if y.size != case.x.size or fill_pattern(y):
        return probe
    y = y.reshape(case.x.shape)
    if case.name in ("subnormal-variance", FLUSHING):
        flushed = answers(replace(case, variance=0 * case.variance))["y"]
        if not np.isfinite(y).any() or _error(y, flushed) <= limit_of(case):
            return replace(probe, status="pass", weakness=True, note="subnormal variances are flushed to zero")
    if case.name in ("subnormal-variance", FLUSHING, "epsilon-clamp") and (clamp := _clamp(case, y)):
        return replace(probe, note=f"epsilon {case.epsilon:.0e} is clamped to {clamp:.4g}")
    if case.name == "large-mean":
        lost = float(np.abs(y - exact["y"].value).max() / np.abs(exact["y"].value).max())
        one_pass = case.format.unit_roundoff * (exact["batch_mean"].value ** 2 / exact["batch_variance"].value).max()
        if lost <= ONE_PASS_ROUNDINGS * one_pass:
            note = f"the variance loses digits to the mean, as E[x^2] - E[x]^2 does: the output is off by {lost:.1e}"
            return replace(probe, status="pass", weakness=True, note=note)
    return probe


def _clamp(case: ProbeCase, y: Array) -> float | None:
    """The larger epsilon that accounts for every channel's gain, if there is one. The variances are all but 0."""
    if not np.isfinite(y).all():
        return None
    with np.errstate(all="ignore"):
        gains = [np.polyfit(case.x[:, c].ravel(), y[:, c].ravel(), 1)[0] for c in range(len(case.scale))]
        epsilons = (case.scale / gains) ** 2
    alike = np.isfinite(epsilons).all() and np.allclose(epsilons, epsilons[0], _SAME_CLAMP, 0)
    return float(epsilons[0]) if alike and epsilons.min() > case.epsilon else None
