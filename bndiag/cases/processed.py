"""Texts and images as inputs, through the tokenizer or the image processor of a Hugging Face side."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.cases.feed import Arrays, ConfiguredInputs, paths_in
from bndiag.cases.images import Preprocessing, image_files
from bndiag.cases.state import is_cache
from bndiag.errors import OptionError
from bndiag.formats.hugging_face.pretrained import Pretrained
from bndiag.graph.model import InputSpec, Model
from bndiag.job import Job
from bndiag.numerics.formats import Array
from bndiag.support.wording import decode, some

_MOST_TOKENS = 512
_PATH = re.compile(r"\S*([/\\]\S*|\.[a-z]{2,5})")
"""What looks like this is meant as a file."""


@dataclass(frozen=True)
class Processed:
    """Either `texts`, or the `images` in a file or folder."""

    source: Pretrained
    texts: tuple[str, ...] = ()
    images: Path | None = None

    def tokens(self, model: Model) -> Arrays:
        """All texts, padded to one length, with whatever else the model takes that follows from them."""
        specs = {spec.name: spec for spec in (*model.inputs, *model.optional_inputs)}
        first = specs.get("input_ids", model.inputs[0])
        if "int" not in first.dtype:
            raise OptionError(
                "text", f"--text: {model.path} takes no tokens, but {some(spec.name for spec in model.inputs)}"
            )
        with self.source.loading("its tokenizer"):
            tokenizer, length = _tokenizer(self.source), first.shape[-1] if first.shape else None
            longest = length or min(tokenizer.model_max_length, _MOST_TOKENS)
            padding = "max_length" if length else True
            encoded = tokenizer(
                list(self.texts),
                padding=padding,
                truncation=True,
                max_length=longest,
                return_attention_mask=True,
                return_tensors="np",
            )
        ids, mask = encoded["input_ids"], encoded["attention_mask"]
        if not mask.any(1).all():
            raise OptionError("text", "--text: a text gives no tokens; pass some words")
        arrays = {first.name: ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        arrays["position_ids"] = (mask.cumsum(1) - 1).clip(min=0)
        arrays["decoder_input_ids"] = ids
        for spec in (spec for spec in model.inputs if is_cache(spec.name) and spec.shape):
            # The cache holds one position, which the mask hides.
            arrays[spec.name] = np.zeros((len(ids), *(size or 1 for size in (spec.shape or ())[1:])), np.float32)
            arrays["attention_mask"] = np.pad(mask, ((0, 0), (1, 0)))
        wanted = {spec.name for spec in model.inputs} | (specs.keys() & {"attention_mask"})
        for spec in (spec for spec in model.inputs if spec.name not in arrays and "attention_mask" not in specs):
            arrays[spec.name] = arrays[
                "token_type_ids" if "type" in spec.name or "seg" in spec.name else "attention_mask"
            ]
        return {name: array for name, array in arrays.items() if name in wanted}

    def pixels(self, file: Path) -> Arrays:
        image = Preprocessing.of({}, InputSpec("", "float32", None)).decoded(file)
        with self.source.loading("its image processor"):
            return _image_processor(self.source)(image)


@lru_cache(2)
def _tokenizer(source: Pretrained) -> Any:
    from bndiag.formats.hugging_face.loading import quiet_transformers  # imports torch

    with quiet_transformers() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.name, trust_remote_code=source.trust)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise OptionError("text", f"--text: {source.label} holds no tokenizer; save it there too, or pass --input")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@lru_cache(2)
def _image_processor(source: Pretrained) -> Callable[[Any], dict[str, Array]]:
    from bndiag.formats.hugging_face.loading import quiet_transformers, timm_model  # imports torch

    if source.is_timm:
        from timm import data

        transform = data.create_transform(**data.resolve_model_data_config(timm_model(source, pretrained=False)))
        return lambda image: {"pixel_values": transform(image)[None].numpy()}
    with quiet_transformers() as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(source.name, trust_remote_code=source.trust)
    return lambda image: {name: x.numpy() for name, x in processor(images=image, return_tensors="pt").items()}


def with_processor(job: Job) -> Job:
    """With its --text as inputs; or with its images through a processor, unless --image says how to read them."""
    settings = job.settings
    sides = (Pretrained.of(side, settings.trust) for side in (job.reference, job.model, job.actual, settings.source))
    source = next(filter(None, sides), None)
    if settings.text:
        if source is None:
            raise OptionError("text", "--text needs a tokenizer, so one side must be a Hugging Face folder or hf:NAME")
        if job.inputs is not None and not isinstance(job.inputs, ConfiguredInputs):
            raise OptionError("text", "--text and --input both give the inputs; drop one")
        return replace(job, inputs=Processed(source, _texts(settings.text)))
    paths = paths_in(job.inputs)
    if source and not settings.image and len(paths) == 1 and paths[0].exists() and image_files(paths[0]):
        return replace(job, inputs=Processed(source, images=paths[0]))
    return job


def _texts(given: Sequence[str]) -> tuple[str, ...]:
    """A file has a text on each line."""
    texts = []
    if not all(isinstance(text, str | os.PathLike) for text in given):
        raise OptionError("text", "--text takes strings, or the paths of files")
    for text in map(os.fspath, given):
        is_file = os.path.isfile(text)  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        if not is_file and (_PATH.fullmatch(text) or os.path.isdir(text)):  # noqa: PTH112
            raise OptionError("text", f"--text {text}: no such file; check the path")
        texts += decode(Path(text).read_bytes()).splitlines() if is_file else [text]
    if not any(map(str.strip, texts)):
        raise OptionError("text", "--text is empty; pass some words, or a file with a text on each line")
    return tuple(filter(str.strip, texts))
