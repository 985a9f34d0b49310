"""The exact run over all samples, one batch norm at a time.

A layer's statistics depend on those of every layer before it. Estimating all layers in one pass and repeating that
diverges in a deep net, since each layer corrects an error that the earlier ones are correcting too. So every batch
waits at the next layer until all have arrived, and goes on with that layer's final statistics. The result does not
depend on how the samples are split into batches.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from torch import Tensor

from bndiag.cases.batches import Batch
from bndiag.exact.edits import Edits, LayerEdit
from bndiag.exact.exact_run import borrowed
from bndiag.exact.replay import Replay
from bndiag.exact.spilling import evict, spilled, spilling
from bndiag.explain.rounding.moments import without_repeats
from bndiag.graph.nodes import Rewrite
from bndiag.graph.steps import Step, downstream
from bndiag.runtimes.program import Value

_MOST_BYTES = 2**30
"""If the waiting tensors of all batches may take more, they go to temporary files."""

Estimator = Callable[[str, Iterator[Tensor] | None], LayerEdit]
"""From a layer's id and its inputs in every batch, what the layer is to compute."""


class _WaitingBatch:
    """One batch's run, stopped at each call of a layer that has no statistics yet."""

    def __init__(
        self, batch: Batch, layers: Collection[str], edits: Edits, rewrites: Sequence[Rewrite], is_whole: bool
    ) -> None:
        self._replay = replay = Replay(batch.program, batch.actual, is_whole=is_whole).changed(rewrites, edits)
        self._samples, self._pending = batch.samples, list(replay.steps)
        self._device = next(iter(batch.program.inputs.values())).device
        self._calls = {
            step: site for step, site in replay.sites.items() if site.layer in layers and step in replay.order
        }
        largest = max((value.numel() for value in batch.actual.values() if isinstance(value, Tensor)), default=0)
        self.is_large = 8 * largest * batch.total > _MOST_BYTES * batch.samples
        replay.forget_run(
            {name: value for step in replay.steps for name, value in borrowed(step, batch.actual).items()}
        )
        self._values: dict[str, Value] = {}
        self._inputs: dict[str, Tensor] = {}

    def reached(self) -> list[str]:
        return [self._calls[step].layer for step in self._inputs]

    def ahead(self) -> set[str]:
        return {site.layer for step, site in self._calls.items() if step not in self._inputs}

    def inputs_of(self, layer: str) -> Iterator[Tensor]:
        for step, x in self._inputs.items():
            if self._calls[step].layer == layer:
                yield without_repeats(x.to(self._device), self._replay.program, self._samples)
                evict()

    def advance(self, edits: Mapping[str, LayerEdit]) -> None:
        """Runs the layers that have these `edits` by now, and all that needs no other layer's statistics."""
        replay, known = self._replay, {name: self._unparked(value) for name, value in self._values.items()}
        for step, site in [(step, site) for step, site in self._calls.items() if site.layer in edits]:
            if step in self._inputs:
                y = edits[site.layer].apply(self._inputs.pop(step).to(self._device))
                known[site.output] = replay.program.finished(replay.step(step), y)
            del self._calls[step]
        outputs = {site.output for site in self._calls.values()}
        readers = {step.name for step in self._pending if not step.given and outputs.intersection(step.inputs)}
        blocked = {step.name for step in downstream(self._pending, readers)}
        steps = [step for step in self._pending if step.name not in blocked]
        self._pending = [step for step in self._pending if step.name in blocked]
        needed = {name for step in self._pending for name in step.inputs}
        needed |= {replay.sites[step.name].input for step in self._pending if step.name in replay.sites}

        def keep_input(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            if step.name in self._calls:
                self._inputs[step.name] = self._parked(replay.layer_input(self._calls[step.name], values, results))

        found = replay.run(needed, edits=edits, steps=steps, known=known, also=keep_input) if self._calls else {}
        live = (name for name in found if name in needed and name not in outputs)
        self._values = {
            name: self._values[name] if name in self._values else self._parked(found[name]) for name in live
        }

    def _parked(self, value: Value) -> Value:
        return spilled(value.cpu()) if self.is_large and isinstance(value, Tensor) else value

    def _unparked(self, value: Value) -> Value:
        return value.to(self._device) if isinstance(value, Tensor) else value


def run_layer_by_layer(
    batches: Iterable[Batch],
    layers: Collection[str],
    edits: Edits,
    rewrites: Sequence[Rewrite],
    estimate: Estimator,
    is_whole: bool = False,
) -> None:
    """Calls `estimate` once for each of the `layers` that the run reaches, with those before it already replaced.

    A layer with several calls waits for all of them. If one depends on another, its inputs are unknown and None.
    `is_whole` is as for a `Replay`.
    """
    done: dict[str, LayerEdit] = {}
    with ExitStack() as stack:
        runs = list[_WaitingBatch]()
        for batch in batches:
            runs.append(_WaitingBatch(batch, layers, edits, rewrites, is_whole))
            if runs[-1].is_large and not any(run.is_large for run in runs[:-1]):
                stack.enter_context(spilling())
            runs[-1].advance(done)
        while reached := list(dict.fromkeys(layer for run in runs for layer in run.reached())):
            ahead = set[str]().union(*(run.ahead() for run in runs))
            ready = [layer for layer in reached if layer not in ahead]
            for layer in ready:
                done[layer] = estimate(layer, (x for run in runs for x in run.inputs_of(layer)))
            if not ready:
                done[reached[0]] = estimate(reached[0], None)
            for run in runs:
                run.advance(done)
