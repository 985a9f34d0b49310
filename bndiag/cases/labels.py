"""What is right for each sample, and the user's own score."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bndiag.cases.feed import Feed
from bndiag.cases.loaders import LABEL_NAMES
from bndiag.errors import OptionError, summarize
from bndiag.formats.dumps.dump import read_dump
from bndiag.formats.pytorch.module import users_code
from bndiag.formats.pytorch.weights import is_tensor, to_array
from bndiag.numerics.formats import Array, has_fractions
from bndiag.options.settings import Settings
from bndiag.support.imports import named_function
from bndiag.support.wording import count, some


@dataclass(frozen=True)
class Truth:
    """`labels` has a row for each sample. Without a `metric`, the score is the accuracy.

    `classes` is the number of class folders, where their order gave the labels. Unless the labels were `asked` for,
    they are dropped if they do not suit the outputs.
    """

    labels: Array | None
    metric: Callable[..., Any] | None
    max_drop: float
    samples: int
    classes: int | None = None
    asked: bool = True

    @property
    def name(self) -> str:
        return getattr(self.metric, "__name__", "score") if self.metric else "accuracy"


def read_truth(settings: Settings, feed: Feed) -> Truth | None:
    given, metric = settings.labels, _metric(settings.metric)
    if feed.source != "given" and (given is not None or metric):
        raise OptionError(
            ("metric", "labels"),
            f"--{'metric' if given is None else 'labels'} needs real samples; pass them with --input",
        )
    is_folder = isinstance(given, str | os.PathLike) and Path(given).is_dir()
    if given is not None and not is_folder:
        labels = _fitted(given, feed.samples)
        return Truth(labels, metric or _metric_for(labels), settings.max_drop, feed.samples)
    if given is None and feed.labels is not None and len(feed.labels) == feed.samples:
        return Truth(
            feed.labels, metric or _metric_for(feed.labels), settings.max_drop, feed.samples, asked=bool(metric)
        )
    folders = [Path(file).parent for file in feed.files]
    if len({folder.parent for folder in folders}) == 1 and len(set(folders)) > 1:
        labels, classes = _by_folder(folders)
        return Truth(labels, metric, settings.max_drop, feed.samples, classes, asked=is_folder or bool(metric))
    if is_folder:
        raise OptionError(
            "labels", f"--labels {given}: a folder gives labels if it is the --input, and has a folder per class"
        )
    return Truth(None, metric, settings.max_drop, feed.samples) if metric else None


def r_squared(outputs: Array | Mapping[str, Array], targets: Array) -> float:
    """The share of the targets' variance that the first output of their size explains."""
    fitting = [y for y in (outputs.values() if isinstance(outputs, Mapping) else [outputs]) if y.size == targets.size]
    if not fitting:
        raise ValueError("the labels are no classes, and no output has their size")
    error = fitting[0].reshape(targets.shape).astype(np.float64) - targets
    return float(1 - np.square(error).mean() / targets.astype(np.float64).var(0).mean())


def _metric_for(labels: Array) -> Callable[..., Any] | None:
    """Fractions are a regressor's targets, unless each row is a distribution over classes."""
    is_distribution = labels.ndim == 2 and labels.min() >= 0 and np.allclose(labels.sum(1), 1, atol=1e-3)
    return r_squared if has_fractions(labels) and not is_distribution else None


def _by_folder(folders: list[Path]) -> tuple[Array, int | None]:
    """A number is the class itself. Names count in sorted order, as in torchvision's ImageFolder."""
    if all(folder.name.isdecimal() for folder in folders):
        return np.array([int(folder.name) for folder in folders]), None
    names = sorted(path.name for path in folders[0].parent.iterdir() if path.is_dir() and not path.name.startswith("."))
    return np.array([names.index(folder.name) for folder in folders]), len(names)


def _fitted(given: object, samples: int) -> Array:
    if isinstance(given, str | os.PathLike):
        arrays = read_dump(Path(given)).runs[0]
        keys = list(arrays) if len(arrays) == 1 else [key for key in arrays if key.lower() in LABEL_NAMES]
        if len(keys) != 1:
            raise OptionError(
                "labels", f"--labels {given}: it holds {some(arrays) or 'no array'}; name the one meant `labels`"
            )
        labels = arrays[keys[0]]
    else:
        labels = to_array(given) if is_tensor(given) else np.asarray(given)
    if labels.dtype.kind not in "biuf":
        raise OptionError("labels", "--labels must be numbers; give each sample the index of its class")
    if not labels.ndim or len(labels) != samples:
        held = count(len(labels) if labels.ndim else 1, "label")
        raise OptionError(
            "labels", f"--labels has {held}, and the inputs have {count(samples, 'sample')}; give one for each"
        )
    return labels


def _metric(given: str | Callable[..., Any] | None) -> Callable[..., Any] | None:
    if not isinstance(given, str):
        return given
    if ":" not in given:
        raise OptionError("metric", f"--metric {given}: write it as package.module:function")
    try:
        with users_code(), named_function(given) as function:
            return function
    except (Exception, SystemExit) as error:
        raise OptionError("metric", f"--metric {given} failed: {type(error).__name__}: {summarize(error)}") from error
