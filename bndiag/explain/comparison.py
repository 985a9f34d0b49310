"""A comparison from start to end: open the sides, judge, and then explain the worst batch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from bndiag.cases.batches import check_runnable
from bndiag.cases.feed import ConfiguredInputs
from bndiag.cases.variations import Variation
from bndiag.errors import BndiagError, describe, wants_traceback
from bndiag.explain.correspondence import Correspondence
from bndiag.explain.coverage import counted_parts
from bndiag.explain.diff.differ import Differ
from bndiag.explain.explainer import Explainer
from bndiag.explain.first_departure import with_first_departure
from bndiag.explain.knowledge import Knowledge
from bndiag.explain.outcome import Outcome, without_quantization, without_their_rounding
from bndiag.explain.weights.comparison import compare_weights
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.model import Model
from bndiag.job import Inputs, Job, SideSource
from bndiag.judge.comparison import Judgement, judge
from bndiag.judge.side_check import Follower, SideCheck, WorstBatch
from bndiag.judge.verdict import Verdict
from bndiag.options.settings import NEWS, Settings
from bndiag.outcomes import why_different
from bndiag.records import Comparison, Pair, Skipped
from bndiag.rules.evidence import Difference
from bndiag.runtimes.original import OriginalProgram
from bndiag.runtimes.program import is_float
from bndiag.sides.model import IdenticalSide, ModelSide, exported_part
from bndiag.sides.original import OriginalSide
from bndiag.sides.readers import read_side
from bndiag.sides.side import Role, Side
from bndiag.support.memory import release_memory
from bndiag.unfolding.source import with_original

SEARCH = "the search for causes"


@dataclass(frozen=True)
class Compared:
    """An outcome for each side, the one that gives the drift first; and the `model` and `inputs` as they were used."""

    model: Model
    inputs: Inputs
    outcomes: Sequence[Outcome]


@contextmanager
def may_fail(what: str, skipped: list[Skipped]) -> Iterator[None]:
    """Guards work that only explains. A bug in it is listed as skipped, and leaves the verdict as it is."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BndiagError) or wants_traceback(error):
            raise
        skipped.append(Skipped(what, describe(error), "explanation"))


def compare(model: Model, job: Job, follower: Follower | None = None) -> Compared:
    """With a `follower`, which explains in its own way, no causes are searched for."""
    settings, sides, skipped = job.settings, _open_sides(model, job), list[Skipped]()
    reference = sides.get("reference")
    if reference and reference.model and not settings.static:
        model = exported_part(model, reference.model, settings)
    if reference and reference.model and model.framework != "original":
        if settings.static and model.is_quantized and not reference.model.is_quantized:
            model = _with_float_weights(model, reference.model)
        with may_fail("the search for folded layers", skipped):
            model = with_original(model, reference.model)
        model = replace(model, skipped=(*model.skipped, *skipped)) if skipped else model
    cannot_run = isinstance(reference, ModelSide) and not (reference.gives_outputs and model.source is not None)
    unrun = reference if settings.static or cannot_run else None
    running = {role: side for role, side in sides.items() if side is not unrun}
    inputs = job.inputs.given if isinstance(job.inputs, ConfiguredInputs) else job.inputs
    found = judge(model, running, job.inputs, settings, follower) if running else Judgement(model, inputs, ())
    for verdict, _ in found.verdicts:
        if verdict.run and verdict.drift and verdict.drift.differs(verdict.run.tolerance):
            settings.progress(f"{NEWS}{why_different(verdict.drift, verdict.run.tolerance)}", 1, 1)
    searches = not (follower or settings.verdict_only)
    outcomes = [_explained(verdict, check, found.model, settings, searches) for verdict, check in found.verdicts]
    if unrun:
        assert unrun.model is not None
        why = unrun.not_runnable.reason if isinstance(unrun, ModelSide) and unrun.not_runnable else None
        by_weights = compare_weights(model, unrun.model, found.inputs, settings, why, is_alone=not running)
        outcomes.append(replace(by_weights, assumptions=list(unrun.assumptions)))
    return Compared(found.model, found.inputs, outcomes)


def _with_float_weights(model: Model, reference: Model) -> Model:
    """Each weight that is a rounding of the reference's becomes that one. The others keep their rounded numbers."""
    from bndiag.explain.quantization.quantized_model import QuantizedModel  # these import onnx
    from bndiag.formats.onnx.file import model_of

    quantized = QuantizedModel(model, [reference])
    quantized.floats.constants |= {
        tensor: quantized.stored[tensor].values.astype("float32") for tensor in quantized.unknown
    }
    return replace(model_of(quantized.in_float(quantized.tensors)), path=model.path)


def _open_sides(model: Model, job: Job) -> dict[Role, Side]:
    sources: dict[Role, SideSource] = {"actual": job.actual, "reference": job.reference}
    sides = {
        role: read_side(source, role, model, job.settings) for role, source in sources.items() if source is not None
    }
    if isinstance(suspect := sides.get("actual"), ModelSide) and not suspect.gives_outputs:
        check_runnable(model)
        refusal = f"--actual {suspect.dump.path} holds weights alone; pass it as MODEL, and the other as --ref"
        raise suspect.not_runnable or BndiagError(refusal)
    if job.settings.static and ("actual" in sides or sides["reference"].model is None):
        raise BndiagError("--static runs nothing, so it compares weights alone; drop it, or give a model as --ref")
    return sides


def _explained(verdict: Verdict, check: SideCheck, model: Model, settings: Settings, searches: bool) -> Outcome:
    side, worst, check.worst = check.side, check.worst, None
    assert worst is not None
    outcome = Outcome(
        verdict,
        Comparison(role=verdict.role, path=verdict.path, unit="tensor", pairs=verdict.pairs),
        list(verdict.mismatches),
        skipped=list(verdict.skipped),
        assumptions=list(verdict.assumptions),
        correspondence=Correspondence(side, check.outputs.judged, check.alignment.unequal, check.alignment.endings),
    )
    program, failures, is_quantized = worst.batch.program, list[Skipped](), side.model and side.model.is_quantized
    if isinstance(program, OriginalProgram):
        with may_fail(SEARCH, failures):
            outcome = with_first_departure(outcome, program.inner, worst.tensors.inner) if searches else outcome
    elif program.opaque:
        reason = f"the module cannot be followed, since {program.opaque}; export it to ONNX"
        failures.append(Skipped(SEARCH, reason, "explanation"))
    elif isinstance(side, IdenticalSide):
        outcome = _with_identical_steps(outcome, worst)
    elif searches and (worst.batch.actual or model.framework == "onnx"):
        with may_fail(SEARCH, failures):
            knowledge = Knowledge(side, worst.tensors, model, settings)
            worst.tensors.release_runs()
            release_memory()
            if problem := worst.tensors.exact.problem:
                outcome.assumptions.append(f"only the reference's outputs are compared ({problem})")
            is_quantized = is_quantized or knowledge.is_fake_quantized
            theirs = worst.tensors.exact.replay
            if theirs and theirs.program.batch_size == program.batch_size:
                is_blurred = bool(is_quantized or model.is_quantized or program.fake_quantized)
                outcome = Differ(model, check, worst, settings, knowledge.precisions, is_blurred).explain(outcome)
            elif worst.batch.actual:
                outcome = Explainer(check, worst, settings).explain(outcome, knowledge)
            outcome.differences = [_with_its_case(difference, worst) for difference in outcome.differences]
            outcome.reference_drift = 0.0 if is_quantized else max(worst.tensors.own_drifts.values(), default=0.0)
    if all(difference.rule == "rounding-noise" for difference in outcome.differences):
        outcome.differences += verdict.unequal
    outcome.skipped += failures
    if isinstance(side, OriginalSide):  # It gives every layer unasked, so one that the model lacks is no gap.
        outcome.skipped = [skipped for skipped in outcome.skipped if skipped.kind != "unmatched"]
        outcome = without_their_rounding(outcome, side.description)
    if is_quantized:
        outcome = without_quantization(outcome, verdict.path)
    return without_quantization(outcome, model.path) if program.fake_quantized else outcome


def _with_its_case(difference: Difference, worst: WorstBatch) -> Difference:
    if worst.given is None:
        return difference
    given = Variation([to_array(x) for x in worst.given.batch.program.inputs.values()])
    return replace(difference, right_on=given.label)


def _with_identical_steps(outcome: Outcome, worst: WorstBatch) -> Outcome:
    program = worst.batch.program
    layers = program.part_of
    names = program.tensor_names({name for name, value in worst.batch.actual.items() if is_float(value)})
    steps = {key: program.graph.producers[value].name for key, value in names.items()}
    pairs = [
        Pair(other=key, model=layers.get(step, step), matched_by="name", residual=0.0) for key, step in steps.items()
    ]
    pairs += [pair for pair in outcome.comparison.pairs if pair.other not in steps]
    totals = Counter(kind for kind, _ in counted_parts(program, program.steps))
    coverage = {kind: (total, total) for kind, total in sorted(totals.items())}
    comparison = replace(outcome.comparison, pairs=tuple(pairs), coverage=coverage)
    return replace(outcome, comparison=comparison, exact_drift=0.0, residuals={pair.model: 0.0 for pair in pairs})
