"""One model to judge, with the flags laid over its configuration."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bndiag.cases.feed import ConfiguredInputs
from bndiag.errors import BndiagError
from bndiag.job import Job
from bndiag.judge.policy import Policy, policy_from
from bndiag.options.configuration import ConfiguredKeys
from bndiag.options.keywords import settings_from

_OF_THE_REFERENCE = ("map", "ref-factory", "ref-weights", "ref-precision", "ref-backend")


def _same_file(flagged: object, configured: Path) -> bool:
    return isinstance(flagged, str | os.PathLike) and Path(flagged).resolve() == configured.resolve()


@dataclass(frozen=True)
class Check:
    job: Job
    policy: Policy
    allows_no_batch_norm: bool
    blame: ConfiguredKeys

    @classmethod
    def of(
        cls,
        source: object,
        configured: Mapping[str, Any],
        flags: Mapping[str, Any],
        options: Mapping[str, Any],
        file: Path | None,
    ) -> "Check":
        """A reference outranks a configured `static`. Only the flag --static leaves out a configured reference."""
        flagged, values = "ref" in flags or "actual" in flags, {**configured, **flags}
        if flagged and options.get("static"):
            raise BndiagError("--static runs nothing, so it cannot compare; drop it, or --ref and --actual")
        if any(
            key in flags and key in configured and not _same_file(flags[key], configured[key])
            for key in ("ref", "actual")
        ):
            configured = {key: each for key, each in configured.items() if key not in _OF_THE_REFERENCE}
        if "ref" in values or "actual" in values:
            configured = {**configured, "static": False}
        inputs = values.get("input")
        if flagged and "input" in configured and "input" not in flags:
            inputs = ConfiguredInputs(inputs)
        given = {key.replace("_", "-") for key, each in options.items() if each is not None}
        given |= {key for key in flags if key != "ignore" or flags[key]}
        blame = ConfiguredKeys(file, [key for key, each in configured.items() if key not in given and each != []])
        with blame.noted():
            settings, policy = settings_from(options, configured), policy_from(configured, flags)
        allowed = bool(values.get("allow-no-batch-norm"))
        return cls(Job(source, inputs, settings, values.get("ref"), values.get("actual")), policy, allowed, blame)
