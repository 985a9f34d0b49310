"""What fails a model."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from bndiag.errors import BndiagError
from bndiag.records import Finding
from bndiag.rules import RULES
from bndiag.support.wording import suggestion


@dataclass(frozen=True)
class Ignore:
    rule: str
    layer: str | None
    reason: str

    def covers(self, finding: Finding) -> bool:
        return finding.rule == self.rule and self.names(finding.layer or "")

    def names(self, place: str) -> bool:
        return self.layer in (None, place) or fnmatchcase(place, self.layer or "")


@dataclass(frozen=True)
class Policy:
    """With `new_warnings_fail`, those that a baseline knows have been suppressed already.

    Without `needs_outputs`, the caller says by itself which outputs were not compared.
    """

    fail_on: str = "error"
    ignore: tuple[Ignore, ...] = ()
    strict: bool = False
    new_warnings_fail: bool = False
    drift_accepted: bool = False
    needs_outputs: bool = True

    def with_whole_norms(self, inner_steps: Mapping[str, str]) -> "Policy":
        """A norm is judged whole, so to ignore one of its steps is to ignore the norm."""
        of_norms = (
            replace(each, layer=glob.escape(norm))
            for each in self.ignore
            for step, norm in inner_steps.items()
            if each.names(step)
        )
        return replace(self, ignore=tuple(dict.fromkeys((*self.ignore, *of_norms))))


def policy_from(configured: Mapping[str, Any], flags: Mapping[str, Any]) -> Policy:
    values = {**configured, **flags}
    if (fail_on := values.get("fail-on", "error")) not in ("error", "warning"):
        raise BndiagError(f"--fail-on is error or warning, not {fail_on!r}")
    ignore = [_configured_ignore(each) for each in configured.get("ignore", ())]
    for rule, _, layer in (each.partition(":") for each in flags.get("ignore", ())):
        ignore.append(Ignore(rule, layer or None, "by --ignore"))
    for each in ignore:
        if each.rule not in RULES:
            raise BndiagError(f"cannot ignore {each.rule!r}, which is no rule; {suggestion(each.rule, RULES)}")
    return Policy(fail_on, tuple(ignore), values.get("strict", False))


def _configured_ignore(entry: object) -> Ignore:
    keys, table = ("rule", "layer", "reason"), entry if isinstance(entry, dict) else {}
    for key in table.keys() - keys:
        raise BndiagError(f"unknown key {key!r} in the configuration's ignore; {suggestion(key, keys)}")
    if not (table.get("rule") and table.get("reason") and all(isinstance(each, str) for each in table.values())):
        example = '{ rule = "cancellation", layer = "bn1", reason = "..." }'
        raise BndiagError(f"each ignore in the configuration needs a rule and a reason, as in {example}")
    return Ignore(table["rule"], table.get("layer"), table["reason"])
