"""What a bug report needs for each cause: the few steps as an ONNX file, their inputs, both results and a script."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import numpy as np
import onnx

from bndiag.cases.batches import Batch, batches, start_model
from bndiag.errors import BndiagError, CannotRun
from bndiag.explain.examination import Examination
from bndiag.formats.onnx.pieces import cut_out
from bndiag.formats.pytorch.weights import to_array
from bndiag.graph.steps import downstream
from bndiag.judge.output_check import Judged
from bndiag.measures.metric import distance
from bndiag.numerics.formats import Array
from bndiag.options.settings import Settings, rounding_level
from bndiag.records import Finding, ModelReport, Skipped
from bndiag.reports.text import finding_lines
from bndiag.runtimes.devices import CPU
from bndiag.runtimes.onnxruntime.session import Session
from bndiag.sides.matching.candidates import Match
from bndiag.sides.matching.sketches import orient
from bndiag.support.wording import printable


@dataclass(frozen=True)
class _Example:
    piece: onnx.ModelProto
    inputs: Mapping[str, Array]
    expected: Array
    actual: Array


def with_reproducers(report: ModelReport, examined: Examination, settings: Settings, folder: Path) -> ModelReport:
    """Writes a folder within `folder` for each error that its steps alone show. `folder` is absent or empty."""
    findings, skipped = list(report.findings), list(report.skipped)
    errors = [(place, finding) for place, finding in enumerate(findings) if finding.severity == "error"]
    try:
        with tempfile.TemporaryDirectory(dir=folder.resolve().parent, prefix=".bndiag-") as scratch:
            draft = Path(scratch, "draft")
            for number, (place, finding) in enumerate(errors, 1):
                if example := next(_examples(finding, examined, settings, Path(scratch, "trial.onnx")), None):
                    name = f"{number}-{finding.rule}"
                    _write(example, finding, draft / name)
                    findings[place] = replace(finding, reproducer=str(folder / name))
                else:
                    reason = "no few steps show it by themselves, in onnxruntime on the CPU"
                    skipped.append(Skipped(f"the reproducer of {finding.rule}", reason, "explanation"))
            if draft.exists():
                draft.replace(folder.resolve())  # This fails if a file has appeared there meanwhile.
    except OSError as error:
        raise BndiagError(f"cannot write {folder}: {error.strerror}") from error
    return replace(report, findings=tuple(findings), skipped=tuple(skipped))


def _examples(finding: Finding, examined: Examination, settings: Settings, file: Path) -> Iterator[_Example]:
    """One for each batch on which the steps, given the other side's tensors, do not give its result."""
    if examined.correspondence is None or finding.layer is None:
        return
    level = rounding_level(examined.model.stored_format.name) / 10
    for batch in batches(start_model(examined.model, examined.inputs, replace(settings, precision=None))[0]):
        for inputs, output, expected in _stretches(finding.layer, batch, _their_tensors(examined, batch)):
            typed = {name: (array.dtype, array.shape) for name, array in inputs.items()}
            result = to_array(batch.actual[output])
            piece = cut_out(examined.model.source, typed, {output: (result.dtype, [None] * result.ndim)})
            onnx.save(piece, file)
            with suppress(CannotRun):
                actual = Session(file, CPU, optimize=True).run(inputs)[output]
                if actual.shape != expected.shape or not distance(actual, expected) <= level:
                    yield _Example(piece, inputs, expected, actual)


def _their_tensors(examined: Examination, batch: Batch) -> dict[str, Array]:
    """By the model's values, and in their layout where the sizes agree."""
    assert examined.correspondence is not None
    paired = examined.correspondence
    tensors, found = paired.reference.tensors(batch), {}
    arrays = {**tensors.inner, **tensors.arrays}
    pairs: list[Match | Judged] = [*paired.matches, *paired.judged.values()]
    for pair in pairs:
        if pair.key in arrays and hasattr(own := batch.actual.get(pair.value), "shape"):
            array, like = arrays[pair.key], to_array(own)
            found[pair.value] = (
                orient(array, like.shape, pair.orientation) if array.size == like.size else array
            ).astype(like.dtype)
    return found


def _stretches(part: str, batch: Batch, theirs: Mapping[str, Array]) -> Iterator[tuple[dict[str, Array], str, Array]]:
    """The inputs of the steps around the part, the value that they give and the other side's tensor for that."""
    program = batch.program
    own = {part, *(step for site in program.sites if site.layer == part for step in site.steps)}
    known = {**{name: to_array(x) for name, x in program.inputs.items()}, **theirs}
    for end in (name for step in downstream(program.steps, own, theirs) for name in step.outputs if name in theirs):
        reads = (name for step in program.graph.upstream([end], known, with_sizes=True) for name in step.inputs)
        yield {name: known[name] for name in reads if name in known and name != end}, end, theirs[end]


def _write(example: _Example, finding: Finding, folder: Path) -> None:
    folder.mkdir(parents=True)
    onnx.save(example.piece, folder / "steps.onnx")
    np.savez(folder / "inputs.npz", *example.inputs.values())
    np.save(folder / "expected.npy", example.expected)
    np.save(folder / "actual.npy", example.actual)
    (folder / "show.py").write_bytes(resources.files(__package__).joinpath("reproducer_script.py").read_bytes())
    lines = [
        *finding_lines(finding)[:-1],
        "",
        "steps.onnx    the model's steps around it",
        "inputs.npz    their inputs, in order, as the other side computed them",
        "expected.npy  the other side's result",
        "actual.npy    what onnxruntime gave on the CPU",
        "show.py       runs the steps and compares; it needs numpy and onnxruntime",
    ]
    (folder / "README.txt").write_text("".join(printable(line) + "\n" for line in lines), encoding="utf-8")
