"""The report as strict JSON."""

import dataclasses
import json
import math

from bndiag.records import Report


def to_json(report: Report) -> str:
    """A number that JSON cannot hold is the string "nan", "inf" or "-inf"."""
    return json.dumps(_plain(report), indent=2, allow_nan=False) + "\n"


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
