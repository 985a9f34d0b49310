"""Converting a float32 model to fp16 or bf16, with the fewest nodes left in float32."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from bndiag.cases.batches import Batch, batches, in_small_batches, start_in_small_batches, start_model
from bndiag.errors import BndiagError, CannotRun, Unsupported
from bndiag.explain.quantization.trials import engine_for
from bndiag.explain.rounding.blame import Shares
from bndiag.explain.rounding.trace import Trace
from bndiag.formats.onnx.constants import Scope
from bndiag.formats.onnx.file import model_of
from bndiag.formats.onnx.narrowing import BF16_SINCE, Narrowing, cannot_raise, raised
from bndiag.graph.model import Model
from bndiag.job import Inputs
from bndiag.judge.output_check import Judged, OutputCheck
from bndiag.measures.drift import joined_values, wanted_outputs
from bndiag.measures.metric import distance
from bndiag.numerics.formats import BF16, Array, FloatFormat
from bndiag.options.settings import DEFAULT_TOLERANCES, Settings
from bndiag.records import Change, MixedPrecision
from bndiag.repair.precision.activations import ActivationRanges
from bndiag.repair.precision.selection import Plan, choose, fraction, multiply_adds, split
from bndiag.runtimes.devices import torch_dtype
from bndiag.runtimes.program import Program, Value, arrays_of

_MOST_BATCHES = 64
"""The nodes are chosen on this many batches at most. The proof uses all."""
_HEADROOM = 2
"""Other inputs give somewhat larger activations than those that were seen."""
_NAN_SHARE = 1e3
"""Ranks the node that makes the first NaN or Inf before all others."""


@dataclass(frozen=True, eq=False)
class _Sample:
    program: Program
    expected: Mapping[str, Array]
    count: int
    joined: Mapping[str, Value]
    """The values that tell the parts of its outputs apart."""


class _Nodes:
    """The `forced` nodes are always in float32: they read or give a value that the narrow format cannot hold."""

    def __init__(
        self, model: Model, inputs: Inputs, settings: Settings, narrow: FloatFormat, ends: Collection[str]
    ) -> None:
        self.samples: list[_Sample] = []
        self._types, self._seen = dict.fromkeys(ends, torch_dtype(narrow.name)), ActivationRanges(model)
        for batch in batches(start_in_small_batches(model, inputs, settings), settings.progress):
            self._seen.add(batch)
            if not self.samples:
                self._wanted = wanted_outputs(batch.program, settings.outputs)
            if len(self.samples) < _MOST_BATCHES:
                expected = arrays_of(self._wanted, [batch.actual])
                joined = joined_values(batch.program, self._wanted.values(), batch.actual)
                self.samples.append(_Sample(batch.program, expected, batch.samples, joined))
        self.narrowing = narrowing = Narrowing(model.source, narrow, self._seen.shapes, self._seen.nodes, ends)
        beyond = {name for name, size in self._seen.peaks.items() if size > narrow.largest / _HEADROOM}
        forced = [
            node.name
            for node, _ in narrowing.nodes
            if node.name in narrowing.places
            and (narrowing.beyond_range(node) or not beyond.isdisjoint((*node.input, *node.output)))
        ]
        self.forced = [name for name in self.samples[0].program.with_whole_layers(forced) if name in narrowing.places]
        converted = replace(model_of(narrowing.converted(()).source), stored_format=narrow)
        self._target = start_model(converted, inputs, in_small_batches(model, inputs, settings))[0].runner.target
        self._outputs: dict[frozenset[str], list[dict[str, Value]]] = {}

    def _runs(
        self, wide: Collection[str], samples: Sequence[_Sample], keep: Collection[str]
    ) -> Iterator[dict[str, Value]]:
        """Runs the model with the `wide` nodes in float32. Values keep the names of the float32 model."""
        converted = self.narrowing.converted(wide)
        engine = engine_for(converted.source, self._target)
        names = {name: converted.names.get(name, name) for name in keep}
        for sample in samples:
            inputs = {name: x.to(self._types.get(name, x.dtype)) for name, x in sample.program.inputs.items()}
            found = engine.run(inputs, list(names.values()), {}, optimize=False)
            yield {name: found[own] for name, own in names.items() if own in found}

    def plain_drift(self) -> float:
        return self._drift(frozenset(), self.samples)

    def drift(self, chosen: Collection[str], samples: Sequence[_Sample] | None = None) -> float:
        return self._drift(frozenset((*self.forced, *chosen)), samples or self.samples)

    def _drift(self, wide: frozenset[str], samples: Sequence[_Sample]) -> float:
        if wide not in self._outputs:
            self._outputs[wide] = list(self._runs(wide, self.samples, self._wanted.values()))
        check = OutputCheck({label: Judged(value, label, "same") for label, value in self._wanted.items()})
        for sample, outputs in zip(self.samples, self._outputs[wide], strict=True):
            if sample in samples:
                check.add(Batch(sample.program, sample.joined, 0, 1, 1), {"traced": outputs}, sample.expected, {})
        if (drift := check.drift("")) is None:
            raise Unsupported("it gives no output that can be compared")
        is_broken = math.isnan(drift.relative_error) or any(output.mismatch for output in drift.outputs)
        return math.inf if is_broken else drift.relative_error

    def cost(self, part: str) -> int:
        return 1

    def shares(self, chosen: Collection[str]) -> Mapping[str, float]:
        """The converted model's values are traced against the exact run of the float32 model."""
        shares = dict.fromkeys((choice for choice in self.narrowing.choices if choice not in self.forced), 0.0)
        ranked, found = split(self.samples)[0], Shares[str]()
        keep = [name for step in ranked[0].program.steps for name in step.outputs]
        for sample, actual in zip(ranked, self._runs([*self.forced, *chosen], ranked, keep), strict=True):
            trace = Trace(sample.program, {**sample.program.inputs, **actual}, self._wanted, linear=False)
            if not math.isfinite(trace.batch.drift) and (first := trace.first_non_finite()):
                return shares | {node: _NAN_SHARE for node in self._around(first.part) if node in shares}
            contributions, total = trace.blame({})
            found.add(contributions.items(), total)
        return {node: found.share(node) for node in shares}

    def _around(self, step: str) -> list[str]:
        """The steps just before are suspect too, since a divisor or a variance may have lost its digits there."""
        graph = self.samples[0].program.graph
        operands = graph.step(step).inputs
        return [step, *(graph.computing[name].name for name in operands if name in graph.computing)]

    def narrow_fractions(self, wide: Collection[str]) -> tuple[float | None, float | None]:
        """Returns the fractions of the weights and of the multiply-adds that are in the narrow format."""
        narrow, sizes, work = self.narrowing.narrow_nodes(wide), {}, dict[str, int]()
        given = {step.name for step in self.samples[0].program.steps if step.given}
        for node, scope in self.narrowing.nodes:

            def shape_of(name: str, scope: Scope = scope) -> Sequence[int] | None:
                return self._seen.shapes.get(name) or getattr(scope.value(name), "shape", None)

            constants = [name for name in node.input if name and scope.is_constant(name)]
            if node.name not in given and len(constants) < len(list(filter(None, node.input))):
                sizes[node.name] = sum(math.prod(shape_of(name) or ()) for name in constants)
                work |= multiply_adds([node], shape_of)
        return fraction(sizes, narrow), fraction(work, narrow)


def _in_opset_for(model: Model, narrow: FloatFormat, inputs: Inputs, settings: Settings) -> Model:
    if narrow is not BF16 or model.source.opset >= BF16_SINCE:
        return model
    newer = replace(model_of(raised(model.source, BF16_SINCE)), inputs=model.inputs)
    old, new = (
        next(batches(start_model(version, inputs, in_small_batches(model, inputs, settings))[0]))
        for version in (model, newer)
    )
    expected, found = (arrays_of(batch.program.outputs, [batch.actual]) for batch in (old, new))
    for name, array in expected.items():
        is_same = name in found and found[name].shape == array.shape
        if not (is_same and distance(found[name], array) <= DEFAULT_TOLERANCES["fp32"]):
            raise cannot_raise(model.source, BF16_SINCE, f"bf16 needs it, and onnx's converter changes {name}")
    return newer


@torch.inference_mode(False)
def plan(
    model: Model, inputs: Inputs, settings: Settings, narrow: FloatFormat, most: int | None, ends: Collection[str] = ()
) -> Plan:
    """`most` does not count the nodes that would overflow. The inputs and outputs in `ends` become narrow too."""
    model = _in_opset_for(model, narrow, inputs, replace(settings, precision=None))
    tolerance = settings.tolerance_for(narrow.name)
    try:
        nodes = _Nodes(model, inputs, replace(settings, precision=None), narrow, ends)
        goal = None if most is not None and settings.tolerance is None else tolerance
        chosen = choose(nodes, goal, most, settings.progress)
    except (Unsupported, CannotRun) as reason:
        raise BndiagError(f"{model.path} cannot be converted to {narrow.name}: {reason}") from None
    wide, unseen = [*nodes.forced, *chosen], split(nodes.samples)[1]
    weights, work = nodes.narrow_fractions(wide)
    record = MixedPrecision(
        precision=narrow.name,
        in_float=tuple(wide),
        unseen_samples=sum(sample.count for sample in unseen),
        unseen_drift=nodes.drift(chosen, unseen) if unseen else None,
        narrow_weights=weights,
        narrow_multiply_adds=work,
    )
    reasons = dict.fromkeys(nodes.forced, f"a value there is near or beyond the end of {narrow.name}'s range")
    reasons |= dict.fromkeys(chosen, "it has a large share of the drift")
    changes = [
        Change(layer=name, kind="float", channels=(), description=f"kept in fp32, since {reason}")
        for name, reason in reasons.items()
    ]
    return Plan(nodes.narrowing.converted(wide).source, changes, record, nodes.plain_drift(), tolerance)
