"""Recognising a Hugging Face model, which imports none of its libraries."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError, summarize
from bndiag.options.settings import HUB_PREFIX

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Pretrained:
    """`label` is as the user wrote it. With `trust`, it may bring code of its own."""

    label: str
    trust: bool = False

    @classmethod
    def of(cls, source: object, trust: bool = False) -> "Pretrained | None":
        if not isinstance(source, str | os.PathLike):
            return None
        found = cls(os.fspath(source), trust)
        if found.is_on_the_hub:
            return found
        with suppress(OSError, ValueError, TypeError):
            has_weights = any(any(Path(source).glob(pattern)) for pattern in _WEIGHT_FILES)
            return found if has_weights and ("model_type" in found.config or found.is_timm) else None
        return None

    def has_weights_in(self, file: Path) -> bool:
        return file.parent == Path(self.label) and any(map(file.match, _WEIGHT_FILES))

    @property
    def is_on_the_hub(self) -> bool:
        return self.label.startswith(HUB_PREFIX)

    @property
    def name(self) -> str:
        """As its library takes it."""
        return self.label.removeprefix(HUB_PREFIX).replace(os.sep, "/") if self.is_on_the_hub else self.label

    @cached_property
    def config(self) -> dict[str, Any]:
        file = Path(self.name, "config.json")
        if self.is_on_the_hub:
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(self.name, "config.json"))
        return json.loads(file.read_bytes())

    @property
    def is_timm(self) -> bool:
        return "architecture" in self.config and "pretrained_cfg" in self.config

    @contextmanager
    def loading(self, what: str) -> Iterator[None]:
        """Turns whatever its library raises into one line."""
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (BndiagError, MemoryError):
            raise
        except ImportError as error:
            raise BndiagError(f"{self.label}: {summarize(error, 120)}; pip install 'bndiag[huggingface]'") from error
        except Exception as error:
            raise BndiagError(f"{self.label}: {what} does not load; {summarize(error)}") from error
