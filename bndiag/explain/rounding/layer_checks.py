"""Recomputing every layer: as it ran, and alone in both memory layouts."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import mpmath
import numpy as np
import torch
from torch import Tensor

from bndiag.cases.starting import Started
from bndiag.errors import CannotRun, Unsupported
from bndiag.exact.spilling import evict
from bndiag.explain.rounding.recompute import SAMPLED_ELEMENTS, SAMPLED_LATER, ExactGroups, ExactLayer
from bndiag.graph.model import Layer
from bndiag.measures.criteria import Criteria
from bndiag.numerics.batch_norm import PARAMETER_NAMES, Parameters
from bndiag.numerics.oracle import Oracle
from bndiag.options.settings import Settings
from bndiag.records import Run, Skipped
from bndiag.rules.evidence import Recomputed
from bndiag.runtimes import batch_norm, norm_kernels
from bndiag.runtimes.batch_norm import site_parameters, uses_batch_statistics
from bndiag.runtimes.devices import device_name
from bndiag.runtimes.onnxruntime.providers import CUDA
from bndiag.runtimes.program import Program, Target, Value, is_float
from bndiag.runtimes.runtime import LAYOUTS, runtime_for
from bndiag.support.wording import some

_DRAWN_SHAPES = {2: (128,), 3: (2, 64), 4: (2, 8, 8), 5: (2, 4, 4, 4)}  # without the channel axis
_LAYERS_AHEAD = 2
"""A GPU reduces so many later layers while the host finishes one."""


class LayerChecks:
    """Collects `recomputed` over the batches. The layouts are tried on each layer's first input."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self.recomputed: dict[str, Recomputed] = {}
        self._target, self._settings, self._runtime = target, settings, runtime_for(target)
        self._random = np.random.default_rng(settings.seed)
        self._oracles: dict[str, Oracle] = {}
        self._failures: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._done = self._total = 0

    @property
    def skipped(self) -> list[Skipped]:
        return [
            Skipped(f"{what} of {some(ids, 2)}", reason, "recomputation")
            for (what, reason), ids in self._failures.items()
        ]

    def describe(self, assumptions: tuple[str, ...]) -> Run:
        versions = {"torch": str(torch.__version__), "mpmath": mpmath.__version__}
        target, runtime, provider = self._target, self._runtime, self._target.provider
        versions[target.backend] = runtime.version()
        if target.device.type == "cuda":
            versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
            if target.precision == "fp32" and (provider is None or provider.name == CUDA):
                assumptions += ("TF32 is off, unlike the runtime's default; see its effect with --precision tf32",)
        return Run(
            backend=target.backend,
            device=runtime.place(),
            device_name=device_name(target.device),
            exact_device=str(target.exact_device),
            precision=target.precision,
            simulated=target.simulated,
            tolerance=self._settings.tolerance_for(target.precision),
            elements=sum(result.elements for result in self.recomputed.values()),
            mpmath_checked=sum(result.mpmath_checked for result in self.recomputed.values()),
            versions=versions,
            assumptions=assumptions,
            layout=LAYOUTS[1 if target.channels_last else 0],
            provider=provider.name if provider else None,
        )

    def describe_run(self, started: Started, criteria: Criteria, assumptions: Iterable[str]) -> Run:
        feed = started.feed
        return replace(
            self.describe((*started.assumptions, *assumptions)),
            precision=criteria.precision,
            tolerance=criteria.tolerance,
            input_source=feed.source,
            inputs=feed.description,
            samples=feed.samples,
            placement=dict(started.runner.placement),
        )

    def add_run(self, program: Program, actual: Mapping[str, Value]) -> None:
        layers, values = program.layer_by_id, {**actual, **program.inputs}
        sites = [site for site in program.sites if not site.folded and is_float(actual.get(site.output))]
        sites = [site for site in sites if actual[site.output].numel()]
        self._done, self._total = 0, sum(actual[site.output].numel() for site in sites)
        calls, pending = [], deque[Callable[[], None]]()
        for site in sites:  # Reading parameters waits for a GPU, so it comes before any reduction.
            try:
                calls.append((site, site_parameters(program, site, layers[site.layer], values)))
            except Unsupported as reason:
                self._failures["the recomputation", str(reason)].append(site.layer)
        for site, parameters in calls:
            evict()
            layer, y = layers[site.layer], actual[site.output]
            x = (
                batch_norm.sum_before(program, site, values)
                if site.addends
                else batch_norm.input_of(layer, site, actual, y)
            )
            if layer.norm.stores_statistics:
                x, y = (batch_norm.channel_first(tensor, layer) for tensor in (x, y))
                pending.append(self._start(layer, parameters, x, y, uses_batch_statistics(site, layer)))
            else:
                self._check_groups(layer, x, y, "run")
            while len(pending) > _LAYERS_AHEAD * (y.is_cuda and not self._settings.exact):
                pending.popleft()()
        for finish in pending:
            finish()

    def add_drawn(self, layers: Sequence[Layer]) -> None:
        """A layer that did not run gets inputs drawn from the normal distribution that its statistics describe."""
        shapes = {layer.id: _DRAWN_SHAPES.get(layer.rank or 4, _DRAWN_SHAPES[4]) for layer in layers}
        self._done, self._total = 0, sum(layer.channel_count * math.prod(shapes[layer.id]) for layer in layers)
        for layer in layers:
            if not layer.channel_count or (layer.missing and layer.mode != "batch"):
                self._failures["the recomputation", "its parameters are not in the file"].append(layer.id)
                continue
            if not layer.norm.stores_statistics:
                self._check_drawn_groups(layer)
                continue
            parameters = layer.parameters
            noise = self._random.standard_normal((*shapes[layer.id], layer.channel_count))
            with np.errstate(invalid="ignore"):
                x = parameters.mean + np.sqrt(np.maximum(parameters.variance, 0)) * noise
            drawn = torch.from_numpy(x).movedim(-1, 1).contiguous()
            drawn = drawn.to(self._target.exact_device, self._target.dtype_of(layer))
            self._start(layer, parameters, drawn, None, layer.mode != "inference")()

    def _oracle(self, layer: Layer, parameters: Parameters) -> Oracle:
        known = self._oracles.get(layer.id)
        if known is None or not all(
            np.array_equal(getattr(known.parameters, key), getattr(parameters, key), equal_nan=True)
            for key in (*PARAMETER_NAMES, "epsilon")
        ):
            self._oracles[layer.id] = Oracle(parameters)
        return self._oracles[layer.id]

    def _advance(self, elements: int) -> None:
        self._done += elements
        self._settings.progress("mpmath", self._done, self._total)

    @torch.no_grad()
    def _check_groups(self, layer: Layer, x: Tensor, y: Tensor, source: Literal["run", "statistics"]) -> None:
        oracle = self._oracle(layer, layer.parameters)
        exact = ExactGroups(oracle, x, layer.norm, y.dtype == torch.float64, layer.one_pass)
        (residuals,) = exact.start_residuals([y], self._random, self._settings.exact, self._advance)()
        found = Recomputed(source, residuals, {}, x.numel(), exact.checked, exact.spread)
        if (before := self.recomputed.get(layer.id)) and before.spread:
            counts = before.elements + found.elements, before.mpmath_checked + found.mpmath_checked
            found = Recomputed(source, before.residuals + residuals, {}, *counts, before.spread + exact.spread)
        self.recomputed[layer.id] = found

    def _check_drawn_groups(self, layer: Layer) -> None:
        """Runs torch's kernel on standard normal values, over the axes that are usual for this norm."""
        norm, shape = norm_kernels.usual_form(layer.norm, layer.channel_count)
        arrays = self._random.standard_normal(shape), layer.parameters.scale, layer.parameters.bias
        x, scale, bias = (
            torch.from_numpy(array).to(self._target.device, self._target.dtype_of(layer)) for array in arrays
        )
        y = norm_kernels.kernel(norm, x, scale, bias, layer.epsilon)
        self._check_groups(replace(layer, norm=norm), x, y, "statistics")

    @torch.no_grad()
    def _start(
        self, layer: Layer, parameters: Parameters, x: Tensor, y: Tensor | None, training: bool
    ) -> Callable[[], None]:
        """Calling the result finishes the check."""
        is_known = layer.id in self.recomputed
        if x.ndim < 2 or x.shape[1] != parameters.scale.size:
            x = batch_norm.by_channel(x, parameters.scale.size)
        runs = {}
        for layout in () if is_known else LAYOUTS[: 1 if x.ndim == 2 else 2]:
            try:
                runs[layout] = self._runtime.batch_norm(layer, parameters, x, layout, training)
            except CannotRun as error:
                self._failures[f"the {layout} kernel", str(error)].append(layer.id)
        outputs = ([] if y is None else [y]) + [run.output.to(x.device) for run in runs.values()]
        if not outputs:
            return lambda: None
        exact = ExactLayer(
            self._oracle(layer, parameters), x, training, SAMPLED_LATER if is_known else SAMPLED_ELEMENTS
        )
        started = exact.start_residuals(outputs, self._random, self._settings.exact, self._advance)

        @torch.no_grad()
        def finish() -> None:
            residuals, before = started(), self.recomputed.get(layer.id)
            alone = zip(runs.items(), residuals[len(outputs) - len(runs) :], strict=True)
            layouts: dict[str, tuple] = {layout: (run.kernel, own) for (layout, run), own in alone}
            if y is None:
                worse = residuals[int(np.argmax([residual.relative_error for residual in residuals]))]
                self.recomputed[layer.id] = Recomputed("statistics", worse, layouts, x.numel(), exact.checked)
            elif before is None:
                self.recomputed[layer.id] = Recomputed("run", residuals[0], layouts, x.numel(), exact.checked)
            elif before.residuals.squared_error.shape == residuals[0].squared_error.shape:
                self.recomputed[layer.id] = replace(
                    before,
                    residuals=before.residuals + residuals[0],
                    elements=before.elements + x.numel(),
                    mpmath_checked=before.mpmath_checked + exact.checked,
                )

        return finish
