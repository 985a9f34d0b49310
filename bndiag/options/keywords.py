"""The keywords that the library's functions share, and their merging with the configuration."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bndiag.errors import BndiagError
from bndiag.options.settings import ATTRIBUTES, Settings
from bndiag.support.wording import suggestion

_KEYWORDS = ATTRIBUTES | {"progress": "progress"}


def settings_from(options: Mapping[str, Any], configured: Mapping[str, Any] | None = None) -> Settings:
    """`options` override what is `configured`, unless they are None. Other configured keys are passed over."""
    for key in options.keys() - _KEYWORDS.keys():
        raise TypeError(f"unexpected keyword {key!r}; {suggestion(key, _KEYWORDS)}")
    values = {key.replace("-", "_"): value for key, value in (configured or {}).items()}
    values |= {key: value for key, value in options.items() if value is not None}
    if "shape" in values:
        values["shape"] = shapes_from(values["shape"])
    if isinstance(values.get("outputs"), str):
        values["outputs"] = [values["outputs"]]
    return Settings(**{_KEYWORDS[key]: value for key, value in values.items() if key in _KEYWORDS})


def shapes_from(value: Any) -> dict[str, list[tuple[int, ...]]]:
    """From one shape or a list of them, or a table of either by input name."""
    found = {}
    for name, shapes in (value if isinstance(value, Mapping) else {"": value}).items():
        are_several = isinstance(shapes, list | tuple) and shapes and isinstance(shapes[0], Sequence)
        found[name] = [_sizes(shape) for shape in (shapes if are_several else [shapes])]
    return found


def _sizes(shape: Any) -> tuple[int, ...]:
    text = shape if isinstance(shape, str) else "x".join(map(str, shape)) if isinstance(shape, Sequence) else ""
    if not re.fullmatch(r"[0-9]{1,18}([xX,][0-9]{1,18})*", text):
        raise BndiagError(f"--shape {shape}: write it as 1x3x224x224 or NAME=1x3x224x224")
    return tuple(int(size) for size in re.split("[xX,]", text))
