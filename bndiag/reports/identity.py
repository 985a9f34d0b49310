"""The names by which CI systems know a model and a run of it."""

import os
from collections import Counter
from pathlib import Path, PurePath

from bndiag.records import ModelReport, Report
from bndiag.support.wording import UniqueNames


def in_repository(path: str) -> PurePath:
    """From the root of the repository that the command runs in, or else from its folder; absolute if outside that."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    if not os.path.exists(path):  # noqa: PTH110 (a live module, or a name that is too long)
        return PurePath(path)
    absolute = PurePath(os.path.abspath(path))  # noqa: PTH100 (a link keeps its name)
    return absolute.relative_to(root) if absolute.is_relative_to(root) else absolute


def run_names(report: Report) -> list[str]:
    """Each model's path, with what tells its run from the usual one and from the other runs of that model."""
    runs = Counter(model.path for model in report.models)
    shared = Counter((model.path, fact) for model in report.models for fact in _facts(model))
    names, unique = [], UniqueNames()
    for model in report.models:
        unusual = [model.run.precision] if model.run and model.run.precision != "fp32" else []
        telling = [fact for fact in _facts(model) if fact in unusual or shared[model.path, fact] < runs[model.path]]
        names.append(unique.claim(f"{model.path} ({', '.join(telling)})" if telling else model.path))
    return names


def _facts(model: ModelReport) -> list[str]:
    if (run := model.run) is None:
        return []
    facts = run.precision, run.backend, run.device, run.layout, *(comparison.path for comparison in model.comparisons)
    return list(dict.fromkeys(filter(None, facts)))
