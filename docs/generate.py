"""Writes the pages that come from the code: `make docs`. A test fails while they are out of date."""

import dataclasses
import json
import types
import typing
from pathlib import Path
from typing import Any

from bndiag.records import SCHEMA_VERSION, Report
from bndiag.rules import RULES, manual_entry

FOLDER = Path(__file__).parent
_INTRODUCTION = """# Rules

An **error** breaks this model in the chosen precision. A **warning** would break it after an ordinary deployment
step, or needs a look. The rest are **notes**. A difference from the other side is an error once a run confirms it, and
has a [`cause`](report.md#causes). `bndiag explain RULE` prints an entry.
"""
_SIMPLE: dict[Any, Any] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    bool: {"type": "boolean"},
    float: {"$ref": "#/$defs/number"},
    types.NoneType: {"type": "null"},
}


def rules_page() -> str:
    sections = []
    for entry in map(manual_entry, sorted(RULES)):
        paragraphs = (entry.summary, entry.why, f"**Example.** {entry.example}", f"**Remedy.** {entry.remedy}")
        sections.append(f"## {entry.name}\n\n" + "\n\n".join(paragraphs) + "\n")
    return "\n".join([_INTRODUCTION, *sections])


def _schema(annotation: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in _SIMPLE:
        return _SIMPLE[annotation]
    if origin is typing.Literal:
        return {"enum": list(arguments)}
    if origin in (types.UnionType, typing.Union):
        return {"anyOf": [_schema(each, definitions) for each in arguments]}
    if origin is tuple:
        return {"type": "array", "items": _schema(arguments[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(arguments[1], definitions)}
    properties = {field.name: _schema(field.type, definitions) for field in dataclasses.fields(annotation)}
    definitions[annotation.__name__] = {"type": "object", "required": list(properties), "properties": properties}
    return {"$ref": f"#/$defs/{annotation.__name__}"}


def report_schema() -> str:
    definitions = {"number": {"anyOf": [{"type": "number"}, {"enum": ["nan", "inf", "-inf"]}]}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"bndiag report, schema_version {SCHEMA_VERSION}",
        "description": "Later releases may add keys. docs/report.md describes them.",
        **_schema(Report, definitions),
        "$defs": definitions,
    }
    return json.dumps(schema, indent=1) + "\n"


PAGES = {"rules.md": rules_page, "report.schema.json": report_schema}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (FOLDER / name).write_text(make(), encoding="utf-8")
