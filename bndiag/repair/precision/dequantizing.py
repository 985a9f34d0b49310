"""Putting the fewest tensors of a quantised model back in float."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from bndiag.errors import BndiagError, Unsupported
from bndiag.explain.quantization.examination import Followed
from bndiag.explain.quantization.quantized_model import Subject
from bndiag.explain.quantization.runs import Bench
from bndiag.explain.quantization.shares import Blame
from bndiag.explain.quantization.survey import Survey
from bndiag.explain.quantization.trials import Trials
from bndiag.formats.onnx.graphs import is_op
from bndiag.formats.onnx.quantized.inventory import Quantized
from bndiag.options.settings import INT8
from bndiag.records import Change, MixedPrecision
from bndiag.repair.precision.selection import Plan, choose, fraction, multiply_adds, split

_FUSED_WITH_ITS_QUANTIZER = ("Conv", "ConvTranspose", "Gemm")
"""onnxruntime runs these on integers if, and only if, their input and their result are quantised."""


class _Tensors:
    def __init__(self, trials: Trials, blame: Blame) -> None:
        self._trials, self._blame = trials, blame

    def shares(self, chosen: Collection[Quantized]) -> Mapping[Quantized, float]:
        shares = self._blame.simulated(self._trials.with_copies(chosen))
        return {candidate: self._trials.share(shares, candidate) for candidate in self._trials.candidates}

    def cost(self, part: Quantized) -> int:
        return len(self._trials.with_copies([part]))

    def drift(self, chosen: Collection[Quantized]) -> float:
        return self._trials.drift(chosen)


@torch.inference_mode(False)
def plan(compared: Followed, most: int | None) -> Plan:
    """With `most` and no tolerance of the user's, it takes the best so many."""
    survey, tolerance = compared.survey, compared.survey.tolerance
    model, settings = survey.subject.model, survey.settings
    _check(survey, most)
    assert survey.twin is not None
    trials = Trials(survey.subject, Bench(survey.target, survey.reference_samples, survey.judged))
    is_wanted = most is not None or trials.drift(()) > tolerance
    unsigned = trials.try_unsigned() if is_wanted else None
    ranked = survey.twin, survey.judged, split(survey.samples)[0]
    blame = Blame(*ranked) if survey.gives_maps else Blame.with_logits(*ranked, survey.target.exact_device)
    goal = None if most is not None and settings.tolerance is None else tolerance
    try:
        chosen = choose(_Tensors(trials, blame), goal, most, settings.progress)
    except Unsupported as reason:
        raise BndiagError(f"{model.path}: its tensors cannot be ranked, since {reason}") from None
    subject, in_float, unseen = survey.subject, trials.with_copies(chosen), split(trials.bench.samples)[1]
    record = MixedPrecision(
        precision=INT8,
        in_float=tuple(map(subject.name, in_float)),
        unseen_samples=sum(sample.count for sample in unseen),
        unseen_drift=trials.drift(chosen, unseen) if unseen else None,
        narrow_weights=_quantized_weights(subject, in_float),
        narrow_multiply_adds=_quantized_work(survey, in_float),
        nodes_to_exclude=tuple(dict.fromkeys(_to_exclude(subject, in_float))),
    )
    changes = [_change(subject, tensor) for tensor in in_float]
    if unsigned:
        description = "stored the int8 weights as uint8, whose kernel does not saturate; their values are the same"
        changes.insert(0, Change(layer="all weights", kind="unsigned", channels=(), description=description))
    before = compared.outcome.verdict.drift
    return Plan(trials.source(chosen), changes, record, before.relative_error if before else None, tolerance)


def _check(survey: Survey, most: int | None) -> None:
    path, elsewhere = survey.subject.model.path, survey.elsewhere
    if survey.started.feed.source != "given":
        raise BndiagError(
            f"{path}: its ranges were set on real samples, so its tensors are ranked on such; pass --input"
        )
    if survey.problem:
        raise BndiagError(f"{path} does not run with its tensors in float: {survey.problem}")
    if elsewhere is None or any(sample.expected.keys() != survey.judged.keys() for sample in survey.reference_samples):
        raise BndiagError(f"{path}: an output has no floats of the reference to go by; choose others with --outputs")
    if most is None and not elsewhere <= survey.tolerance:
        raise BndiagError(
            f"{path}: with all in float that can be, the drift is still {elsewhere:.1e}, over the tolerance of "
            f"{survey.tolerance:.2g}; bndiag compare says why"
        )


def _change(subject: Subject, tensor: Quantized) -> Change:
    description = f"put the {tensor.kind} {subject.name(tensor)} back in float"
    if tensor in subject.floats.bounds:
        description += ", with the activation that its range stood for"
    return Change(layer=subject.step(tensor), kind="float", channels=(), description=description)


def _to_exclude(subject: Subject, in_float: Sequence[Quantized]) -> Iterator[str]:
    """A quantiser spares an activation only if the nodes on both sides are excluded.

    With a weight goes its node's result, or onnxruntime would quantise the weight again as it loads the model.
    """
    inventory = subject.inventory
    results = {tensor.node.name: tensor for tensor in subject.tensors if tensor.node and not tensor.is_constant}
    for tensor in in_float:
        nodes = [*filter(None, [tensor.node]), *inventory.users(tensor)]
        if tensor.is_dynamic:
            nodes = inventory.users(tensor)
        elif tensor.is_constant and tensor.node and is_op(tensor.node, *_FUSED_WITH_ITS_QUANTIZER):
            result = results.get(tensor.node.name)
            nodes += inventory.users(result) if result and not result.is_dynamic else []
        yield from (subject.counterparts.name(node) for node in nodes if "QuantizeLinear" not in node.op_type)


def _quantized_weights(subject: Subject, in_float: Collection[Quantized]) -> float | None:
    sizes: dict[object, int] = {tensor: found.values.size for tensor, found in subject.stored.items()}
    own = {name for tensor in subject.tensors for name in (tensor.real, *tensor.dequantizers[0].input)}
    in_use = {name for name, readers in subject.inventory.readers.items() if readers} - own
    sizes |= {name: array.size for name, array in subject.model.weights() if array.ndim > 1 and name in in_use}
    return fraction(sizes, subject.stored.keys() - set(in_float))


def _quantized_work(survey: Survey, in_float: Collection[Quantized]) -> float | None:
    """A node counts if it reads quantised tensors, and none of those around it is back in float."""
    assert survey.twin is not None
    inventory = survey.subject.inventory
    with torch.no_grad():
        values = survey.twin.run(survey.samples[0].inputs, whole=True)

    def shape_of(name: str) -> Sequence[int] | None:
        return getattr(values[name] if name in values else inventory.scope.value(name), "shape", None)

    narrow = {node.name for tensor in inventory.tensors for node in inventory.users(tensor)}
    narrow -= {node.name for tensor in in_float for node in inventory.users(tensor)}
    narrow -= {tensor.node.name for tensor in in_float if tensor.node and not tensor.is_dynamic}
    return fraction(multiply_adds(inventory.graph.node, shape_of), narrow)
