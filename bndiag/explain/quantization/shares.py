"""Each quantised tensor's share of the output error, by the path integral of `analysis.blame`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from bndiag.errors import Unsupported
from bndiag.explain.quantization.runs import Metrics, Sample, Sums, added, error_sums
from bndiag.explain.quantization.twin import LocalError, Twin
from bndiag.explain.rounding.blame import Nudge, Probes, integrate
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.measures.error_sums import ErrorSum, dot
from bndiag.measures.metric import LOGIT_FLOOR, Metric
from bndiag.measures.padding import padding_at, zeroed
from bndiag.options.settings import Progress
from bndiag.runtimes.program import Value

WHOLE, CLIPPING, KERNEL = "whole", "clipping", "kernel"
_NOT_FINITE = "the outputs hold NaN or Inf"
_LOGITS_WEIGHT = 9
"""Against the outputs' 1."""
_MOST_SLACK = 2
"""The misses of the batches' integrals mostly cancel, so each may be this many times what one batch alone may have."""


@dataclass
class Shares:
    """`parts` has each tensor's contribution to the squared error `total`: as a whole, and by clipping and by kernels.

    `local` is its own error, and `clipped` counts its values that are. The errors of the `unbounded` tensors are not
    finite, as with a mask of -Inf, so no path leads through them: the others' shares are with these in float.
    """

    total: float = 0.0
    parts: dict[tuple[Quantized, str], float] = field(default_factory=lambda: defaultdict(float))
    local: dict[Quantized, ErrorSum] = field(default_factory=lambda: defaultdict(ErrorSum))
    clipped: Counter[Quantized] = field(default_factory=Counter)
    unbounded: set[Quantized] = field(default_factory=set)

    def of(self, tensor: Quantized, part: str = WHOLE) -> float:
        return self.parts.get((tensor, part), 0.0) / self.total if self.total else 0.0


class Blame:
    """Of the error against the samples' expected values, which must be those of the model in float."""

    def __init__(self, twin: Twin, metrics: Metrics, samples: Sequence[Sample]) -> None:
        self._twin, self._metrics, self._samples = twin, metrics, samples
        sizes = added(error_sums({"": sample.expected}, sample, metrics) for sample in samples)
        self._weights = {key[1:]: 1 / (metrics[key[1]][key[2]].squared_size(sums) or 1) for key, sums in sizes.items()}

    @classmethod
    def with_logits(cls, twin: Twin, metrics: Metrics, samples: Sequence[Sample], device: torch.device) -> "Blame":
        """For a ranking that must hold on other samples.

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
            errors = added(error_sums({"": twin.run(s.inputs, quantize)}, s, metrics) for s in samples)
        blame = cls(twin, metrics, samples)
        drifts = {key[1:]: blame._weights[key[1:]] * sums.squared_error for key, sums in errors.items()}
        of_logits = sum(each for key, each in drifts.items() if key[0] in logits)
        for name in logits if of_logits else ():
            blame._weights[name, "logits"] *= _LOGITS_WEIGHT * (sum(drifts.values()) - of_logits) / of_logits
        return blame

    def as_run(self, seen: Callable[[Sample], Mapping[str, Value]], sums: Sums, progress: Progress) -> Shares:
        """Of a real run, whose levels `seen` gives, and whose errors have these `sums`. Raises `Unsupported`."""
        shares, count = Shares(), len(self._samples)
        total = sum(weight * sums["traced", *key].squared_error for key, weight in self._weights.items())
        for done, sample in enumerate(self._samples):
            progress("shares", done, count)
            self._add(shares, sample, (), seen(sample), total / count * min(math.sqrt(count), _MOST_SLACK))
        if shares.unbounded and not math.isfinite(total):
            raise Unsupported(_NOT_FINITE)
        rest = max(total - shares.total, 0.0)
        for tensor in shares.unbounded:
            shares.parts[tensor, WHOLE] += rest / len(shares.unbounded)
            shares.total += rest / len(shares.unbounded)
            shares.local[tensor] = ErrorSum(math.inf, 1.0, 1)
        return shares

    def simulated(self, in_float: Collection[Quantized]) -> Shares:
        """With these tensors in float. It is good for ranking, and takes one point of the path."""
        shares = Shares()
        for sample in self._samples:
            self._add(shares, sample, in_float, {}, None)
        shares.total = shares.total or float(bool(shares.unbounded))
        for tensor in shares.unbounded:  # they rank first
            shares.parts[tensor, WHOLE] = shares.total
        return shares

    def _add(
        self,
        shares: Shares,
        sample: Sample,
        in_float: Collection[Quantized],
        seen: Mapping[str, Value],
        size: float | None,
    ) -> None:
        """The integral is made right to a small part of `size`. Without one, it has a single point."""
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
            raise Unsupported(_NOT_FINITE)
        if total == 0:
            return
        found: dict[float, dict[tuple[str, str], float]] = {}

        def at(t: float) -> dict[str, float]:
            found[t] = self._contributions(sample, errors, directions, t)
            return {value: each for (value, part), each in found[t].items() if part == WHOLE}

        if size is None:
            at(0.5)
        else:
            integrate(at, total, None, size)
        shares.total += total
        for (value, part), contribution in ((key, each) for one in found.values() for key, each in one.items()):
            shares.parts[self._twin.tensors[value], part] += contribution / len(found)

    def _directions(self, outputs: Mapping[str, Value], sample: Sample) -> tuple[dict[str, Tensor], float]:
        """The error, weighted so that each part of each output counts by its drift; and its square."""
        directions, total = {}, 0.0
        for name, expected in sample.expected.items():
            if outputs[name].shape != expected.shape:
                raise Unsupported(f"the shape of {name} depends on the values; name an earlier tensor with --outputs")
            directions[name], padding = torch.zeros_like(outputs[name]), padding_at(name, sample.padding)
            for part, metric in self._metrics[name].items():
                pair = outputs[name], expected.to(outputs[name].device, torch.float64)
                error = metric.difference(*(zeroed(each, padding) for each in pair))[0]
                directions[name][metric.index] += self._weights[name, part] * error
                total += self._weights[name, part] * dot(error, error).item()
        return directions, total

    def _contributions(
        self, sample: Sample, errors: Mapping[str, LocalError], directions: Mapping[str, Tensor], t: float
    ) -> dict[tuple[str, str], float]:
        for guarded in (False, True):
            probes = Probes[tuple[str, str]](t, guarded)
            with torch.enable_grad():
                outputs = self._twin.run(sample.inputs, partial(_nudged, probes, errors))
                found = probes.contributions(outputs, directions)
            if math.isfinite(sum(found.values())):
                break
        return found


def _nudged(
    probes: Probes[tuple[str, str]], errors: Mapping[str, LocalError], tensor: Quantized, value: str, x: Tensor
) -> Tensor:
    if (error := errors.get(value)) is None:
        return x
    x = probes.nudge(x, Nudge((value, WHOLE), error.whole))
    for part, each in ((CLIPPING, error.clipping), (KERNEL, error.kernel)):
        x = x if each is None else probes.watch(x, Nudge((value, part), each))
    return x
