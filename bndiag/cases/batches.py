"""A model's runs on a comparison's inputs, and the other side's arrays that go with each."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from bndiag.cases.candidates import candidate_feeds
from bndiag.cases.starting import Started, failure_to_run, start, unsuited_image
from bndiag.errors import BndiagError, CannotRun
from bndiag.graph.model import Model
from bndiag.job import Inputs
from bndiag.options.settings import Progress, Settings, no_progress
from bndiag.runtimes.devices import batch_elements, choose_device
from bndiag.runtimes.program import Program, Value
from bndiag.runtimes.targets import candidate_targets
from bndiag.support.wording import some

BATCH_ELEMENTS = 2_500_000
"""Input elements in a batch. It is large because a dump made in training mode shows that only whole."""
_FEWEST_BATCHES = 4
"""So that one can be held back from a ranking."""


@dataclass(frozen=True)
class Batch:
    """One run of the model: on `samples` of all `total` samples, from `first` on.

    `unused` names the user's arrays that the model does not take.
    """

    program: Program
    actual: Mapping[str, Value]
    first: int
    samples: int
    total: int
    unused: tuple[str, ...] = ()


def check_runnable(model: Model) -> None:
    if model.source is None:
        how = "pass --factory, or --trust for a pickled module"
        if model.framework == "keras":
            how = "export it to ONNX, or pass it as --ref or --actual"
        raise BndiagError(f"{model.path}: cannot be run, so it cannot be compared with a dump; {how}")


def in_small_batches(model: Model, inputs: Inputs, settings: Settings) -> Settings:
    """For a ranking, whose backward pass holds every tensor of a batch several times."""
    if settings.batch_size or inputs is None:
        return settings
    feed = candidate_feeds(model, inputs, settings)[0]
    most = max(1, batch_elements(choose_device(settings.device)) // feed.sample_elements)
    return replace(settings, batch_size=min(most, math.ceil(feed.samples / _FEWEST_BATCHES)))


def start_model(model: Model, inputs: Inputs, settings: Settings, runs: int = 1) -> tuple[Started, Settings]:
    """The model running on its first batch, and the settings that give such batches."""
    check_runnable(model)
    feeds = candidate_feeds(model, inputs, settings)
    if feeds[0].left_out:
        raise BndiagError(f"no input is given for {some(feeds[0].left_out)}; add it to the dump, or pass --input")
    if feeds[0].samples % runs:
        raise BndiagError(
            f"the dump holds {runs} runs, which {feeds[0].samples} samples do not divide into; pass its own inputs"
        )
    if settings.batch_size is None and feeds[0].source == "given":
        most = max(1, BATCH_ELEMENTS // max(feeds[0].sample_elements, 1))
        settings = replace(settings, batch_size=feeds[0].samples // runs if runs > 1 else most)
        feeds = candidate_feeds(model, inputs, settings)
    try:
        started = start(model, candidate_targets(model, settings), feeds, settings.seed)
    except CannotRun as error:
        raise failure_to_run(model, error, settings, inputs) from error
    started.find_cause = partial(unsuited_image, model, inputs, settings)
    return started, settings


def start_in_small_batches(model: Model, inputs: Inputs, settings: Settings) -> Started:
    return start_model(model, inputs, in_small_batches(model, inputs, settings))[0]


def batches(started: Started, progress: Progress = no_progress) -> Iterator[Batch]:
    first = 0
    for program, actual, samples in started.runs():
        progress("samples", first, started.feed.samples)
        yield Batch(program, actual, first, samples, started.feed.samples, started.feed.unused)
        first += samples
        del program, actual  # Only one batch is in memory at a time.


def followed_batches(started: Started) -> Iterator[Batch]:
    """For work that needs every step."""
    for batch in batches(started):
        if batch.program.opaque:
            raise BndiagError(f"the module cannot be followed, since {batch.program.opaque}; export it to ONNX")
        yield batch
