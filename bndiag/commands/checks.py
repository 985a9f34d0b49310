"""What is to be judged: the model, found if none is named, with the flags laid over its configuration."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bndiag.cases.feed import ConfiguredInputs
from bndiag.cases.processed import with_processor
from bndiag.errors import BndiagError
from bndiag.formats import MODEL_SUFFIXES, is_model_file
from bndiag.job import Job, ModelSource
from bndiag.judge.decision import Policy, policy_from
from bndiag.options.configuration import Configuration, ConfiguredKeys, settings_from
from bndiag.support.wording import some

_OF_THE_REFERENCE = ("map", "ref-factory", "ref-weights", "ref-precision", "ref-backend")


def _same_file(flagged: object, configured: Path) -> bool:
    return isinstance(flagged, str | os.PathLike) and Path(flagged).resolve() == configured.resolve()


@dataclass(frozen=True)
class Check:
    """How a job's report is judged. `blame` has the options that come from the configuration."""

    policy: Policy
    allows_no_batch_norm: bool
    blame: ConfiguredKeys
    has_flagged_side: bool


def checked_job(
    source: ModelSource,
    configured: Mapping[str, Any],
    flags: Mapping[str, Any],
    options: Mapping[str, Any],
    file: Path | None,
) -> tuple[Job, Check]:
    """A reference outranks a configured `static`."""
    flagged, values = "ref" in flags or "actual" in flags, {**configured, **flags}
    if any(
        key in flags and key in configured and not _same_file(flags[key], configured[key]) for key in ("ref", "actual")
    ):
        configured = {key: value for key, value in configured.items() if key not in _OF_THE_REFERENCE}
    if "ref" in values or "actual" in values:
        configured = {**configured, "static": False}
    inputs = values.get("input")
    if flagged and "input" in configured and "input" not in flags:
        inputs = ConfiguredInputs(inputs)
    given = {key.replace("_", "-") for key, value in options.items() if value is not None}
    given |= {key for key in flags if key != "ignore" or flags[key]}
    blame = ConfiguredKeys(file, [key for key, value in configured.items() if key not in given and value != []])
    with blame.noted():
        settings, policy = settings_from(options, configured), policy_from(configured, flags)
    allowed = bool(values.get("allow-no-batch-norm"))
    job = with_processor(Job(source, inputs, settings, values.get("ref"), values.get("actual")))
    return job, Check(policy, allowed, blame, flagged)


def find_model(configuration: Configuration, others: Sequence[Path]) -> tuple[Path, str]:
    """The model, and a sentence on why it was chosen. `others` are the reference and the dump."""
    if configuration.models:
        paths = list(dict.fromkeys(path for path, _ in configuration.models))
        wanted = {path.resolve() for path in others}
        linked = [path for path, own in configuration.models if "ref" in own and own["ref"].resolve() in wanted]
        return _only(linked or paths, f"in {configuration.path}")
    places = [(Path(), "in this folder"), *((path.parent, f"beside {path.name}") for path in others)]
    for folder, where in places:
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        files = [path for path in files if path.name.lower().endswith(MODEL_SUFFIXES) and path.is_file()]
        if found := [path for path in files if _is_model(path) and not any(_same(path, other) for other in others)]:
            return _only(found, where)
    raise BndiagError("no model is given, and there is none in this folder or beside the reference; name one")


def _only(paths: Sequence[Path], where: str) -> tuple[Path, str]:
    if len(paths) > 1:
        raise BndiagError(f"there are several models {where}; name one of {some(paths, 12)}")
    return paths[0], f"the model is {paths[0]}, the only one {where}"


def _same(a: Path, b: Path) -> bool:
    return b.exists() and a.samefile(b)


def _is_model(path: Path) -> bool:
    try:
        return is_model_file(path)
    except BndiagError:
        return True  # so that its own message says what is wrong with it
