"""Each quantised tensor's share of the output error, by the path integral of `rounding.blame`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.explain.quantization.trials import Metrics, Sample, TermSums
from bndiag.explain.quantization.twin import LocalError, Twin
from bndiag.explain.rounding.blame import NOT_FINITE, Nudge, Probes, Shares, contributions_at, integrate, weighted_error
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.measures.error_sums import ErrorSum, dot
from bndiag.measures.metric import LOGIT_FLOOR, Metric
from bndiag.options.settings import Progress
from bndiag.runtimes.program import Value

WHOLE, CLIPPING, KERNEL = "whole", "clipping", "kernel"
_LOGITS_WEIGHT = 9
"""In a ranking with logits, their error weighs this many times as much as that of the outputs."""
_MOST_SLACK = 2
"""The integration errors of the batches mostly cancel, so each may be this multiple of a lone batch's limit."""


@dataclass
class TensorShares(Shares[tuple[Quantized, str]]):
    """Each tensor contributes to the error as a whole, and within that by clipping and by its kernel.

    `local` holds each tensor's own error, and `clipped` counts its clipped values. The errors of `unbounded` tensors
    are not finite, as with a mask of -Inf, so no path leads through them: the other shares are with these in float.
    """

    local: dict[Quantized, ErrorSum] = field(default_factory=lambda: defaultdict(ErrorSum))
    clipped: Counter[Quantized] = field(default_factory=Counter)
    unbounded: set[Quantized] = field(default_factory=set)

    def of(self, tensor: Quantized, part: str = WHOLE) -> float:
        return self.share((tensor, part))

    def of_all(self, tensors: Collection[Quantized]) -> float:
        return sum(map(self.of, tensors))


class Blame:
    """Splits the error among the tensors. The samples must expect the values of the float twin."""

    def __init__(self, twin: Twin, metrics: Metrics, samples: Sequence[Sample]) -> None:
        self._twin, self._metrics, self._samples = twin, metrics, samples
        sizes = TermSums(sample.error_sums({"float": sample.expected}, metrics) for sample in samples)
        terms = (term for sample in samples[:1] for term in sample.terms(metrics))
        self._weights = {term.key: term.weight(sizes.get("float", term.key)) for term in terms}

    @classmethod
    def with_logits(cls, twin: Twin, metrics: Metrics, samples: Sequence[Sample], device: torch.device) -> "Blame":
        """Judges the logits too, so that the ranking holds on other samples.

        Only the few samples near a decision show an error in a classifier's probabilities, and all do in its logits.
        """
        if not (logits := [logit for logit in twin.logits() if logit not in metrics]):
            return cls(twin, metrics, samples)
        twin = Twin(twin.quantized, [*metrics, *logits], device)
        metrics = {**metrics, **{logit: {"logits": Metric(LOGIT_FLOOR)} for logit in logits}}

        def quantize(tensor: Quantized, value: str, x: Tensor) -> Tensor:
            return x + twin.local_error(tensor, value, x, {}).whole

        with torch.no_grad():
            samples = [replace(sample, expected=twin.run(sample.inputs)) for sample in samples]
            errors = TermSums(
                sample.error_sums({"int8": twin.run(sample.inputs, quantize)}, metrics) for sample in samples
            )
        blame = cls(twin, metrics, samples)
        drifts = {key: weight * errors.get("int8", key).squared_error for key, weight in blame._weights.items()}
        of_logits = sum(drift for (value, _), drift in drifts.items() if value in logits)
        for name in logits if of_logits else ():
            blame._weights[name, "logits"] *= _LOGITS_WEIGHT * (sum(drifts.values()) - of_logits) / of_logits
        return blame

    def as_run(self, seen: Callable[[Sample], Mapping[str, Value]], sums: TermSums, progress: Progress) -> TensorShares:
        """Splits the error `sums` of a real run, whose quantised levels `seen` gives. Raises `Unsupported`."""
        shares, count = TensorShares(), len(self._samples)
        total = sum(weight * sums.get("traced", key).squared_error for key, weight in self._weights.items())
        for done, sample in enumerate(self._samples):
            progress("shares", done, count)
            self._add(shares, sample, (), seen(sample), total / count * min(math.sqrt(count), _MOST_SLACK))
        if shares.unbounded and not math.isfinite(total):
            raise Unsupported(NOT_FINITE)
        rest = max(total - shares.total, 0.0)
        for tensor in shares.unbounded:
            shares.contributions[tensor, WHOLE] += rest / len(shares.unbounded)
            shares.total += rest / len(shares.unbounded)
            shares.local[tensor] = ErrorSum(math.inf, 1.0, 1)
        return shares

    def simulated(self, in_float: Collection[Quantized]) -> TensorShares:
        """Simulates a run with these tensors in float. One point of the path is enough for a ranking."""
        shares = TensorShares()
        for sample in self._samples:
            self._add(shares, sample, in_float, {}, None)
        shares.total = shares.total or float(bool(shares.unbounded))
        for tensor in shares.unbounded:  # they rank first
            shares.contributions[tensor, WHOLE] = shares.total
        return shares

    def _add(
        self,
        shares: TensorShares,
        sample: Sample,
        in_float: Collection[Quantized],
        seen: Mapping[str, Value],
        size: float | None,
    ) -> None:
        """The integral is refined until it is right to a small part of `size`. Without a size, it has one point."""
        errors: dict[str, LocalError] = {}
        unbounded, own = set[Quantized](), list[tuple[Quantized, ErrorSum, int]]()

        def quantize(tensor: Quantized, value: str, x: Tensor) -> Tensor:
            if tensor in in_float:
                return x
            error = self._twin.local_error(tensor, value, x, seen)
            if not (tensor.is_constant or error.whole.isfinite().all() or x.isnan().any()):
                unbounded.add(tensor)
                return x
            errors[value] = error
            if size is not None:
                sums = ErrorSum(dot(error.whole, error.whole).item(), dot(x, x).item(), x.numel())
                own.append((tensor, sums, 0 if error.clipping is None else int(error.clipping.count_nonzero())))
            return x + error.whole

        with torch.no_grad():
            directions, total = self._directions(self._twin.run(sample.inputs, quantize), sample)
        shares.unbounded |= unbounded
        if unbounded and seen:  # the real run's later levels follow from those errors
            self._add(shares, sample, [*in_float, *unbounded], {}, size)
            return
        for tensor, sums, clipped in own:
            shares.local[tensor] += sums
            shares.clipped[tensor] += clipped
        if not math.isfinite(total):
            raise Unsupported(NOT_FINITE)
        if total == 0:
            return
        passes: list[dict[tuple[str, str], float]] = []

        def run(probes: Probes[tuple[str, str]]) -> dict[str, Value]:
            return self._twin.run(sample.inputs, partial(_nudged, probes, errors))

        def at(t: float) -> dict[str, float]:
            passes.append(contributions_at(run, directions, t))
            return {value: contribution for (value, part), contribution in passes[-1].items() if part == WHOLE}

        if size is None:
            at(0.5)
        else:
            integrate(at, total, None, size)
        averaged = (
            ((self._twin.tensors[value], part), contribution / len(passes))
            for found in passes
            for (value, part), contribution in found.items()
        )
        shares.add(averaged, total)

    def _directions(self, outputs: Mapping[str, Value], sample: Sample) -> tuple[dict[str, Tensor], float]:
        for name, expected in sample.expected.items():
            if outputs[name].shape != expected.shape:
                raise Unsupported(f"the shape of {name} depends on the values; name an earlier tensor with --outputs")
        errors = ((term, sample.error(term, outputs)[0]) for term in sample.terms(self._metrics))
        return weighted_error(errors, self._weights, outputs)


def _nudged(
    probes: Probes[tuple[str, str]], errors: Mapping[str, LocalError], tensor: Quantized, value: str, x: Tensor
) -> Tensor:
    if (error := errors.get(value)) is None:
        return x
    x = probes.nudge(x, Nudge((value, WHOLE), error.whole))
    for part, portion in ((CLIPPING, error.clipping), (KERNEL, error.kernel)):
        x = x if portion is None else probes.watch(x, Nudge((value, part), portion))
    return x
