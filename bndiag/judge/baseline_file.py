"""The baseline's entries, and its file. docs/gate.md describes the format."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, summarize
from bndiag.judge.snapshot import Fingerprint, Recipe, Snapshot, Survey
from bndiag.records import SEVERITIES, Severity
from bndiag.support.files import atomic_file
from bndiag.support.wording import decode, spell_shape

BASELINE_VERSION = 3
_READABLE_VERSIONS = (1, 2, 3)
"""Format 2 has no surveys and no scores, and format 1 no snapshots at all."""

Key = tuple[str, str, str]
"""The model's path, the precision, and what it ran against: "static", "exact", or the other side's path."""


@dataclass(frozen=True)
class Known:
    rule: str
    layer: str | None
    severity: Severity
    channels: tuple[int, ...]
    cause: str | None
    fitted_epsilon: float | None


@dataclass(frozen=True)
class Entry:
    """One model in one precision, against one reference. `drift` is None where it was not measured.

    `differs` says that another measure than the drift was over its limit, and was accepted.
    """

    drift: float | None
    tolerance: float
    epsilons: dict[str, float | None]
    findings: tuple[Known, ...]
    snapshot: Snapshot | None = None
    score: float | None = None
    differs: bool = False


def portable(path: str | Path, baseline: Path) -> str:
    """Relative to the baseline and with "/", so that it holds from any folder and on any system."""
    try:
        return Path(os.path.relpath(path, baseline.parent)).as_posix()
    except ValueError:  # another drive
        return Path(path).as_posix()


def read_entries(path: Path) -> dict[Key, Entry]:
    try:
        content = json.loads(decode(path.read_bytes()))
        if content["bndiag_baseline"] not in _READABLE_VERSIONS:
            raise BndiagError(f"{path}: this baseline is of a newer format than bndiag reads; upgrade bndiag")
        return {
            (str(entry["path"]), str(entry["precision"]), str(entry["against"])): _entry(entry, path)
            for entry in content["models"]
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BndiagError(
            f"{path}: not a bndiag baseline, or damaged ({type(error).__name__}: {summarize(error, 80)}); "
            "restore it, or delete it and run with --update-baseline"
        ) from error


def write_entries(path: Path, entries: Mapping[Key, Entry]) -> None:
    content = {
        "bndiag_baseline": BASELINE_VERSION,
        "models": [_plain(key, entries[key], path) for key in sorted(entries)],
    }
    with atomic_file(path) as file:
        file.write(json.dumps(content, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def _entry(item: Mapping[str, Any], path: Path) -> Entry:
    return Entry(
        _number(item["drift"]),
        float(item["tolerance"]),
        {layer: _number(value) for layer, value in item["epsilons"].items()},
        tuple(map(_known, item["findings"])),
        _snapshot(item["snapshot"], path) if item.get("snapshot") else None,
        _number(item.get("score")),
        bool(item.get("differs")),
    )


def _number(value: float | str | None) -> float | None:
    return None if value is None else float(value)


def _known(item: Mapping[str, Any]) -> Known:
    if item["severity"] not in SEVERITIES:
        raise ValueError("a finding has an unknown severity")
    channels = tuple(int(channel) for channel in item["channels"].split())
    return Known(
        item["rule"], item["layer"], item["severity"], channels, item["cause"], _number(item["fitted_epsilon"])
    )


def _snapshot(item: Mapping[str, Any], path: Path) -> Snapshot:
    run = item["run"]
    recipe = Recipe(
        files=tuple((str(file["input"]), path.parent / file["path"]) for file in run.get("files", ())),
        image=dict(run.get("image", {})),
        seed=int(run["seed"]),
        shapes={name: _shape(text) for name, text in run.get("shapes", {}).items()},
        outputs=tuple(map(str, run.get("outputs", ()))),
        weights=run.get("weights"),
    )
    inputs, survey = tuple(map(_fingerprint, item["inputs"])), item.get("survey")
    outputs, layers = _fingerprints(item["outputs"]), _fingerprints(item["layers"])
    return Snapshot(recipe, inputs, outputs, layers, _survey(survey) if survey else None)


def _survey(item: Mapping[str, Any]) -> Survey:
    outputs, columns = _fingerprints(item["outputs"]), _fingerprints(item["columns"])
    predictions = tuple(map(int, item["predictions"].split()))
    return Survey(int(item["samples"]), _fingerprint(item["inputs"]), outputs, columns, predictions)


def _fingerprints(lines: Mapping[str, str]) -> dict[str, Fingerprint]:
    return {name: _fingerprint(line) for name, line in lines.items()}


def _shape(text: str) -> tuple[int, ...]:
    return () if text == spell_shape(()) else tuple(int(size) for size in text.split("x"))


def _fingerprint(line: str) -> Fingerprint:
    shape, size, non_finite, values = (field.strip() for field in line.split("|"))
    numbers = tuple(map(float, values.split()))
    found = Fingerprint(_shape(shape), None if size == "integers" else float(size), numbers, int(non_finite))
    if not all(map(math.isfinite, (*numbers, found.size or 0))):
        raise ValueError("a fingerprint holds NaN or Inf")
    return found


def _line(fingerprint: Fingerprint) -> str:
    """One line, so that a diff shows one for each tensor that moved."""
    size = "integers" if fingerprint.size is None else fingerprint.size
    values = " ".join(repr(value).removesuffix(".0") for value in fingerprint.values)
    return f"{spell_shape(fingerprint.shape)} | {size} | {fingerprint.non_finite} | {values}"


def _json_number(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else str(value)


def _plain(key: Key, entry: Entry, path: Path) -> dict[str, Any]:
    return {
        **dict(zip(("path", "precision", "against"), key, strict=True)),
        "tolerance": entry.tolerance,
        "drift": _json_number(entry.drift),
        "differs": entry.differs,
        "score": _json_number(entry.score),
        "findings": [{**vars(known), "channels": " ".join(map(str, known.channels))} for known in entry.findings],
        "epsilons": {layer: _json_number(epsilon) for layer, epsilon in entry.epsilons.items()},
        "snapshot": entry.snapshot and _plain_snapshot(entry.snapshot, path),
    }


def _plain_snapshot(snapshot: Snapshot, path: Path) -> dict[str, Any]:
    recipe = snapshot.recipe
    run = {
        "files": [{"input": name, "path": portable(file, path)} for name, file in recipe.files],
        "image": recipe.image,
        "shapes": {name: spell_shape(shape) for name, shape in recipe.shapes.items()},
        "outputs": recipe.outputs,
        "weights": recipe.weights,
    }
    return {
        "run": {key: value for key, value in run.items() if value} | {"seed": recipe.seed},
        "inputs": [_line(fingerprint) for fingerprint in snapshot.inputs],
        "outputs": _lines(snapshot.outputs),
        "layers": _lines(snapshot.layers),
        "survey": snapshot.survey and _plain_survey(snapshot.survey),
    }


def _plain_survey(survey: Survey) -> dict[str, Any]:
    return {
        "samples": survey.samples,
        "inputs": _line(survey.inputs),
        "outputs": _lines(survey.outputs),
        "columns": _lines(survey.columns),
        "predictions": " ".join(map(str, survey.predictions)),
    }


def _lines(fingerprints: Mapping[str, Fingerprint]) -> dict[str, str]:
    return {name: _line(fingerprint) for name, fingerprint in fingerprints.items()}
