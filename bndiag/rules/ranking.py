"""Putting measurements and findings together as one model's report, most urgent first."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bndiag.errors import BndiagError
from bndiag.graph.model import Layer, Origin
from bndiag.numerics.formats import Array, subnormal_mask
from bndiag.records import (
    SEVERITIES,
    ChannelResult,
    Finding,
    LayerResult,
    LayoutResult,
    ModelReport,
    StepResult,
)
from bndiag.rules.dead_channel import summarized
from bndiag.rules.evidence import Measurements, Residuals
from bndiag.support.wording import some

_GROWTH_POINTS = 16
_LEAST_SHARE, _MOST_STEPS = 0.01, 20


def find_part(name: str, layers: Sequence[Layer], steps: Iterable[str], origin: Origin) -> str:
    """The layer or step that --layer means, by its id or its module path.

    A whole name goes before a part of one, and then a layer before another step.
    """
    groups = [layer.id for layer in layers], list(steps)
    if any(name in group for group in groups):
        return name
    paths = origin.module_paths
    whole = ([finding for finding in group if paths.get(finding) == name] for group in groups)
    partial = (
        [finding for finding in group if name.lower() in f"{finding} {paths.get(finding) or ''}".lower()]
        for group in groups
    )
    matches = next(filter(None, (*whole, *partial)), [])
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise BndiagError(f"--layer {name} fits {some(matches, 3)}; give more of the name")
    raise BndiagError(
        f"--layer: no batch norm, and no other step that ran, is named {name!r}; "
        "--all lists the batch norms, and `trace` in the JSON report every step"
    )


def model_report(
    path: str, measured: Measurements, findings: Sequence[Finding], detailed: str | None, causes: Sequence[Finding] = ()
) -> ModelReport:
    """`detailed` names the layer or step to report in full. `causes` are findings that lead, in their order."""
    if detailed is not None:
        detailed = measured.inner_steps.get(detailed, detailed)
        detailed = find_part(detailed, measured.layers, {**measured.parts, **measured.residuals}, measured.origin)
    paths = measured.origin.module_paths
    parts = {name: replace(result, module_path=paths.get(name)) for name, result in measured.parts.items()}
    measured = replace(measured, parts=parts)
    by_layer: dict[str | None, list[Finding]] = defaultdict(list)
    for finding in (*causes, *findings):
        by_layer[finding.layer].append(finding)
    results = [_layer_result(layer, measured, by_layer[layer.id], layer.id == detailed) for layer in measured.layers]
    results = [replace(result, position=position) for position, result in enumerate(results, 1)]
    blamed = {finding.layer: index for index, finding in reversed(list(enumerate(causes)))}
    results.sort(key=lambda result: (blamed.get(result.id, len(causes)), _urgency(result, measured)))
    order: dict[str | None, int] = {result.id: index for index, result in enumerate(results)}
    incomplete = {layer.id for layer in measured.layers if {"mean", "variance"} & set(layer.missing)}
    ranked = sorted(findings, key=lambda finding: (SEVERITIES.index(finding.severity), order.get(finding.layer, -1)))
    return ModelReport(
        path=path,
        status="reported",
        run=measured.run,
        layers=tuple(result for result in results if result.id not in incomplete),
        layers_without_statistics=tuple(result for result in results if result.id in incomplete),
        steps=_steps_that_matter(measured, {part for part in order if part}),
        findings=tuple(
            replace(finding, module_path=finding.module_path or paths.get(finding.layer or ""))
            for finding in (*causes, *summarized(ranked, detailed))
        ),
        drift=measured.drift,
        skipped=tuple(measured.skipped),
        trace=tuple(measured.parts.values()),
        coverage=measured.coverage,
        statistics=measured.statistics,
        step_path=_step_path(measured, detailed) if detailed and detailed not in order else (),
        tensors=tuple(measured.quantization.tensors) if measured.quantization else (),
    )


def _path(measured: Measurements, part: str) -> list[StepResult]:
    path = [measured.parts[name] for name in measured.paths.get(part, ())]
    return [step for step in path if step.accumulated_error is not None]


def _step_path(measured: Measurements, step: str) -> tuple[StepResult, ...]:
    """The step alone, if it was not followed to an output."""
    unmeasured = StepResult(name=step, op="step", local_error=None, accumulated_error=None, share=None)
    path = _path(measured, step)
    if not path or path[0].name != step:
        path.insert(0, measured.parts.get(step, unmeasured))
    return tuple(_amplified(path))


def size_for_sorting(value: float | None) -> float:
    """What was not measured comes last, and NaN first."""
    return -1 if value is None else math.inf if math.isnan(value) else abs(value)


def _urgency(result: LayerResult, measured: Measurements) -> tuple[float, ...]:
    """The first NaN, errors, suspects and warnings come first; within each, the largest share."""
    return (
        measured.non_finite is None or measured.non_finite.part != result.id,
        result.severity != "error",
        result.id not in measured.suspects,
        result.severity != "warning",
        -size_for_sorting(result.share),
        -size_for_sorting(result.residual),
        -size_for_sorting(result.local_error),
        -(result.dead_channels or 0),
        -size_for_sorting(1 / result.min_variance if result.min_variance else None),
    )


def _steps_that_matter(measured: Measurements, layers: set[str]) -> tuple[StepResult, ...]:
    broken = measured.non_finite.part if measured.non_finite else None
    steps = [result for result in measured.parts.values() if result.name not in layers]
    steps = [result for result in steps if size_for_sorting(result.share) >= _LEAST_SHARE or result.name == broken]
    return tuple(sorted(steps, key=lambda step: (step.name != broken, -size_for_sorting(step.share)))[:_MOST_STEPS])


def _layer_result(layer: Layer, measured: Measurements, findings: Sequence[Finding], detailed: bool) -> LayerResult:
    variances = layer.parameters.variance if "variance" not in layer.missing else None
    result = LayerResult(
        id=layer.id,
        name=layer.name,
        module_path=measured.origin.module_paths.get(layer.id),
        kind=layer.norm.kind,
        form=layer.kind,
        mode=layer.mode,
        dtype=layer.variance.dtype.name,
        channel_count=layer.channel_count if layer.channel_count > (not layer.norm.stores_statistics) else None,
        min_variance=None if variances is None else float(variances.min()),
        max_variance=None if variances is None else float(variances.max()),
        variance_quartiles=() if variances is None else _quartiles(variances),
        epsilon=None if layer.epsilon_source == "unknown" else layer.epsilon,
        folded_into=layer.fold.steps if layer.fold else (),
        epsilon_source=layer.epsilon_source,
        subnormal_channels=None if variances is None else int(subnormal_mask(layer.variance).sum()),
        dead_channels=None if variances is None else int(layer.parameters.dead.sum()),
        residual=measured.residuals.get(layer.id),
        severity=min((finding.severity for finding in findings), key=SEVERITIES.index, default=None),
    )
    recomputed = measured.recomputed.get(layer.id)
    if recomputed:
        residuals = recomputed.residuals
        result = replace(
            result,
            input_source=recomputed.input_source,
            local_error=residuals.relative_error,
            max_abs_error=float(residuals.max_abs_error.max()),
            error_ulps=float(residuals.error_ulps.max()),
            term_ulps=float(residuals.term_ulps.max()),
            worst_channel=residuals.worst_channel,
            elements=recomputed.elements,
            mpmath_checked=recomputed.mpmath_checked,
            layouts=tuple(_layout(layout, *result) for layout, result in recomputed.layouts.items()),
        )
    if recomputed and (seen := recomputed.spread) and recomputed.input_source == "run":
        least, largest = seen.least_variance, seen.largest_variance
        result = replace(result, min_variance=least, max_variance=largest, max_square=seen.largest_square)
    if part := measured.parts.get(layer.id):
        result = replace(result, accumulated_error=part.accumulated_error, share=part.share)
        if layer.fold:  # it has no arithmetic but that of its steps
            result = replace(result, input_source="run", local_error=part.local_error)
    path = _path(measured, layer.id)
    picks = np.linspace(0, len(path) - 1, min(len(path), _GROWTH_POINTS)).round().astype(int)
    result = replace(result, growth=tuple(path[index].accumulated_error or 0.0 for index in picks))
    if detailed:
        channels = _channels(layer, recomputed.residuals if recomputed else None, findings)
        result = replace(result, channels=tuple(channels), path=tuple(_amplified(path)))
    return result


def _quartiles(variances: Array) -> tuple[float, ...]:
    ordered = np.sort(variances[(variances > 0) & (variances < np.inf)]).tolist()
    return tuple(ordered[round(quarter * (len(ordered) - 1) / 4)] for quarter in range(5)) if ordered else ()


def _layout(layout: str, kernel: str, residuals: Residuals) -> LayoutResult:
    return LayoutResult(
        layout=layout,
        kernel=kernel,
        relative_error=residuals.relative_error,
        max_abs_error=float(residuals.max_abs_error.max()),
        error_ulps=float(residuals.error_ulps.max()),
        term_ulps=float(residuals.term_ulps.max()),
        worst_channel=residuals.worst_channel,
    )


def _amplified(path: Sequence[StepResult]) -> Iterator[StepResult]:
    before = None
    for step in path:
        yield replace(step, amplification=(step.accumulated_error or 0) / before if before else None)
        before = step.accumulated_error


def _channels(layer: Layer, residuals: Residuals | None, findings: Sequence[Finding]) -> Iterator[ChannelResult]:
    columns = {name: getattr(layer.parameters, name) for name in layer.stored}
    if not layer.missing:
        columns["gain"] = layer.parameters.gain
    if residuals is not None and residuals.error_ulps.size == layer.channel_count:
        columns |= {"max_abs_error": residuals.max_abs_error, "error_ulps": residuals.error_ulps}
    flagged = [(finding.rule, set(finding.channels)) for finding in findings]
    for channel in range(layer.channel_count):
        values = {name: float(column[channel]) for name, column in columns.items()}
        yield ChannelResult(
            channel=channel,
            rules=tuple(rule for rule, channels in flagged if channel in channels),
            **{
                name: values.get(name)
                for name in ("scale", "bias", "mean", "variance", "gain", "max_abs_error", "error_ulps")
            },
        )
