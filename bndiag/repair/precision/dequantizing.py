"""Putting the fewest tensors of a quantised model back in float."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from bndiag.errors import BndiagError, Unsupported
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.explain.quantization.scan import QuantizationScan
from bndiag.explain.quantization.shares import Blame
from bndiag.explain.quantization.trials import FloatTrials, Trial
from bndiag.formats.onnx.graphs import is_op
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.options.settings import INT8
from bndiag.records import Change, Drift, MixedPrecision
from bndiag.repair.precision.selection import Plan, choose, fraction, multiply_adds, split

_FUSED_WITH_ITS_QUANTIZER = ("Conv", "ConvTranspose", "Gemm")
"""onnxruntime runs these on integers if, and only if, their input and their result are quantised."""
_MARGIN = 1.25
"""Counts of predictions scatter, so a copy that only just meets their limits would miss them on other samples."""


class _Tensors:
    def __init__(self, trials: FloatTrials, blame: Blame, tolerance: float) -> None:
        self._trials, self._blame, self._tolerance = trials, blame, tolerance

    def shares(self, chosen: Collection[Quantized]) -> Mapping[Quantized, float]:
        shares = self._blame.simulated(self._trials.with_copies(chosen))
        return {tensor: shares.of_all(self._trials.with_copies([tensor])) for tensor in self._trials.candidates}

    def cost(self, part: Quantized) -> int:
        return len(self._trials.with_copies([part]))

    def drift(self, chosen: Collection[Quantized]) -> float:
        return judged_drift(self._trials.trial(chosen), self._tolerance)


def judged_drift(trial: Trial, tolerance: float) -> float:
    """One number that is within the tolerance if all measures are within their limits, with a margin."""
    return max(trial.drift(), tolerance * trial.outputs.excess * _MARGIN if trial.outputs.excess * _MARGIN > 1 else 0)


@torch.inference_mode(False)
def plan(scan: QuantizationScan, before: Drift | None, most: int | None, is_cured: bool) -> Plan:
    """With `most` and no tolerance from the user, the best `most` tensors go into float whatever the drift.

    A model that passes is left alone, unless it `is_cured` in part already.
    """
    model, settings, tolerance = scan.quantized.model, scan.settings, scan.tolerance
    assert scan.twin is not None
    trials = scan.trials(scan.reference_samples)
    is_wanted = most is not None or is_cured or trials.trial(()).outputs.differs(tolerance)
    unsigned = trials.try_unsigned() if is_wanted else None
    ranked = scan.twin, scan.judged, split(scan.samples)[0]
    blame = Blame(*ranked) if scan.gives_maps else Blame.with_logits(*ranked, scan.target.exact_device)
    goal = None if most is not None and settings.tolerance is None else tolerance
    try:
        chosen = choose(_Tensors(trials, blame, tolerance), goal, most, settings.progress) if is_wanted else []
    except Unsupported as reason:
        raise BndiagError(f"{model.path}: its tensors cannot be ranked, since {reason}") from None
    quantized, in_float, unseen = scan.quantized, trials.with_copies(chosen), split(trials.samples)[1]
    record = MixedPrecision(
        precision=INT8,
        in_float=tuple(map(quantized.name, in_float)),
        unseen_samples=sum(sample.count for sample in unseen),
        unseen_drift=trials.trial(chosen).drift(unseen) if unseen else None,
        narrow_weights=_quantized_weights(quantized, in_float),
        narrow_multiply_adds=_quantized_work(scan, in_float),
        nodes_to_exclude=tuple(dict.fromkeys(_to_exclude(quantized, in_float))),
        predictions_before=next((output.predictions for output in before.outputs if output.predictions), None)
        if before
        else None,
    )
    changes = [_change(quantized, tensor) for tensor in in_float]
    if unsigned:
        description = "stored the int8 weights as uint8, whose kernel does not saturate; their values are the same"
        changes.insert(0, Change(layer="all weights", kind="unsigned", channels=(), description=description))
    return Plan(trials.source(chosen), changes, record, before.relative_error if before else None, tolerance)


def check(scan: QuantizationScan, most: int | None) -> None:
    path, elsewhere = scan.quantized.model.path, scan.elsewhere
    if scan.started.feed.source != "given":
        raise BndiagError(
            f"{path}: its ranges were set on real samples, so its tensors are ranked on such; pass --input"
        )
    if scan.problem:
        raise BndiagError(f"{path} does not run with its tensors in float: {scan.problem}")
    if elsewhere is None or any(sample.expected.keys() != scan.judged.keys() for sample in scan.reference_samples):
        raise BndiagError(f"{path}: an output has no floats of the reference to go by; choose others with --outputs")
    if most is None and not elsewhere <= scan.tolerance:
        raise BndiagError(
            f"{path}: with all in float that can be, the drift is still {elsewhere:.1e}, over the tolerance of "
            f"{scan.tolerance:.2g}; bndiag compare says why"
        )


def _change(quantized: QuantizedModel, tensor: Quantized) -> Change:
    description = f"put the {tensor.kind} {quantized.name(tensor)} back in float"
    if tensor in quantized.floats.bounds:
        description += ", with the activation that its range stood for"
    return Change(layer=quantized.step(tensor), kind="float", channels=(), description=description)


def _to_exclude(quantized: QuantizedModel, in_float: Sequence[Quantized]) -> Iterator[str]:
    """A quantiser spares an activation only if the nodes on both sides are excluded.

    With a weight goes its node's result, or onnxruntime would quantise the weight again as it loads the model.
    """
    inventory = quantized.inventory
    results = {tensor.node.name: tensor for tensor in quantized.tensors if tensor.node and not tensor.is_constant}
    for tensor in in_float:
        nodes = [*filter(None, [tensor.node]), *inventory.users(tensor)]
        if tensor.is_dynamic:
            nodes = inventory.users(tensor)
        elif tensor.is_constant and tensor.node and is_op(tensor.node, *_FUSED_WITH_ITS_QUANTIZER):
            result = results.get(tensor.node.name)
            nodes += inventory.users(result) if result and not result.is_dynamic else []
        yield from (quantized.counterparts.name(node) for node in nodes if "QuantizeLinear" not in node.op_type)


def _quantized_weights(quantized: QuantizedModel, in_float: Collection[Quantized]) -> float | None:
    sizes: dict[object, int] = {tensor: found.values.size for tensor, found in quantized.stored.items()}
    own = {name for tensor in quantized.tensors for name in (tensor.real, *tensor.dequantizers[0].input)}
    in_use = {name for name, readers in quantized.inventory.readers.items() if readers} - own
    sizes |= {name: array.size for name, array in quantized.model.weights() if array.ndim > 1 and name in in_use}
    return fraction(sizes, quantized.stored.keys() - set(in_float))


def _quantized_work(scan: QuantizationScan, in_float: Collection[Quantized]) -> float | None:
    """A node counts if it reads quantised tensors, and none of those around it is back in float."""
    assert scan.twin is not None
    inventory = scan.quantized.inventory
    with torch.no_grad():
        values = scan.twin.run(scan.samples[0].inputs, whole=True)

    def shape_of(name: str) -> Sequence[int] | None:
        return getattr(values[name] if name in values else inventory.scope.value(name), "shape", None)

    narrow = {node.name for tensor in inventory.tensors for node in inventory.users(tensor)}
    narrow -= {node.name for tensor in in_float for node in inventory.users(tensor)}
    narrow -= {tensor.node.name for tensor in in_float if tensor.node and not tensor.is_dynamic}
    return fraction(multiply_adds(inventory.graph.node, shape_of), narrow)
