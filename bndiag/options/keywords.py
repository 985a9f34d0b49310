"""The keywords that the library's functions share, and their merging with the configuration."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict

from bndiag.errors import BndiagError
from bndiag.options.settings import Progress, Settings
from bndiag.support.wording import suggestion


class Options(TypedDict, total=False):
    """Each is the command-line option of the same name. None means its default."""

    shape: str | Sequence[int] | Mapping[str, str | Sequence[int]] | None
    image: Mapping[str, object] | None
    seed: int | None
    batch_size: int | None
    outputs: str | Sequence[str] | None
    device: str | None
    backend: str | None
    precision: str | None
    tolerance: float | None
    assume_epsilon: float | None
    factory: str | None
    weights: str | None
    ref_factory: str | None
    ref_weights: str | None
    trust: bool | None
    static: bool | None
    exact: bool | None
    layer: str | None
    map: Mapping[str, str] | None
    progress: Progress | None


def settings_from(options: Mapping[str, Any], configured: Mapping[str, Any] | None = None) -> Settings:
    """`options` override what is `configured`, of which the keys that are no settings are passed over."""
    for key in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword {key!r}; {suggestion(key, Options.__annotations__)}")
    values = {key.replace("-", "_"): value for key, value in (configured or {}).items()}
    values |= {key: value for key, value in options.items() if value is not None}
    if (shape := values.pop("shape", None)) is not None:
        values["shapes"] = {
            name: _sizes(each) for name, each in (shape if isinstance(shape, Mapping) else {"": shape}).items()
        }
    if isinstance(values.get("outputs"), str):
        values["outputs"] = [values["outputs"]]
    values["pairs"] = values.pop("map", {})
    return Settings(**{each.name: values[each.name] for each in fields(Settings) if each.name in values})


def _sizes(shape: Any) -> tuple[int, ...]:
    text = shape if isinstance(shape, str) else "x".join(map(str, shape)) if isinstance(shape, Sequence) else ""
    if not re.fullmatch(r"[0-9]{1,18}([xX,][0-9]{1,18})*", text):
        raise BndiagError(f"--shape {shape}: write it as 1x3x224x224 or NAME=1x3x224x224")
    return tuple(int(size) for size in re.split("[xX,]", text))
