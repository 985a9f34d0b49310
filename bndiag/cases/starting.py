"""Finding the backend, device and reading of the inputs with which a model runs, and the memory that it needs."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bndiag.cases.candidates import candidate_feeds
from bndiag.cases.feed import Feed, InputFiles, named_paths
from bndiag.cases.images import Preprocessing, image_files
from bndiag.cases.random_inputs import SIZE_GUESSES
from bndiag.errors import BndiagError, CannotLoad, CannotRun
from bndiag.graph.model import Model
from bndiag.job import Inputs
from bndiag.options.settings import Settings
from bndiag.runtimes.devices import batch_elements
from bndiag.runtimes.program import Program, Runner, Target, Value
from bndiag.runtimes.targets import candidate_targets, open_runner
from bndiag.support.memory import available_memory
from bndiag.support.wording import spell_shape

_MOST_SIZES = 32
"""Of images, that are run in search of the one at fault."""
_STRIDES = (2, 4, 8, 14, 16, 32, 64, 128)
"""By which nets halve their input, or cut it into patches."""
_USUAL_SIDES = (*SIZE_GUESSES, 384, 512, 640)
Size = tuple[int, ...]
MOST_IN_ALL, MOST_IN_ONE = 192 * 2**20, 4 * 2**20
"""Bytes of one sample's activations. Beyond either, a scan spills, since no smaller batch would help."""
_IN_MEMORY, _ON_DISK = 1.3, 4
"""In multiples of the activations: the least that any run holds, and what a scan holds beside it or spills."""
_SMALL_INPUT = 2**18
"""Elements. Below it, the estimate would cost more time than it could save."""
_GIGABYTE = 2**30


@dataclass
class Started:
    """A runner and a feed that work together, with the first batch already run.

    `find_cause` is asked for a better error when a later batch does not run.
    """

    runner: Runner
    feed: Feed
    assumptions: tuple[str, ...]
    _batches: Iterator[tuple[Any, int]]
    _first: list[tuple[Program, Mapping[str, Value], int]]
    find_cause: Callable[[], BndiagError | None] = lambda: None

    def runs(self) -> Iterator[tuple[Program, Mapping[str, Value], int]]:
        """Each batch's program, its actual run and its number of samples."""
        with ThreadPoolExecutor(1) as reader:  # the next batch is read while this one is analysed
            coming = reader.submit(self._read)
            yield self._first.pop()
            while following := coming.result():
                coming = reader.submit(self._read)
                yield *self._run(following[0]), following[1]

    def _read(self) -> tuple[Any, int] | None:
        """The arrays of a mapped file are brought into memory here, so that the run need not wait for them."""
        following = next(self._batches, None)
        if following and isinstance(following[0], dict):
            return {name: np.require(array, requirements="W") for name, array in following[0].items()}, following[1]
        return following

    def _run(self, batch: Any) -> tuple[Program, Mapping[str, Value]]:
        try:
            program = self.runner.bind(batch)
            return program, program.run()
        except CannotRun as error:
            if cause := self.find_cause():
                raise cause from error
            raise


def start(
    model: Model, targets: Sequence[Target], feeds: Sequence[Feed], seed: int, elements: int | None = None
) -> Started:
    """The first target and feed with which the model runs. Raises the first `CannotRun` if none does."""
    failures: list[tuple[Target, CannotRun]] = []
    for target in targets:
        try:
            runner = open_runner(model, target, seed)
        except CannotRun as error:
            failures.append((target, CannotLoad(error)))
            continue
        errors = []
        for feed in feeds:
            batches = feed.batches(elements or batch_elements(target.exact_device))
            batch, samples = next(batches)
            check_fits(model.path, runner, batch, samples if feed.source == "given" else 1)
            try:
                program = runner.bind(batch)
                first = (program, program.run(), samples)
            except CannotRun as error:
                errors.append(error.with_traceback(None))
                continue
            notes = [
                f"{tried.backend} on {tried.device} was tried first, and failed: {why}" for tried, why in failures[:1]
            ]
            return Started(runner, feed, (*notes, *runner.target.assumptions, *feed.assumptions), batches, [first])
        failures.append((target, errors[0]))
    raise failures[0][1]


def failure_to_run(model: Model, error: CannotRun, settings: Settings, inputs: Inputs = None) -> BndiagError:
    if isinstance(error, CannotLoad):
        return BndiagError(f"{model.path} does not load ({error}); try another --backend or --device, or scan --static")
    where = f"in {settings.precision} " if settings.precision else ""
    general = BndiagError(f"{model.path} does not run {where}on these inputs; check their shape and type ({error})")
    return unsuited_image(model, inputs, settings) or general


def unsuited_image(model: Model, inputs: Inputs, settings: Settings) -> BndiagError | None:
    """The error for an image on which the model does not run, if it does once that is resized."""
    images = islice(one_of_each_size(model, inputs, settings), _MOST_SIZES)
    image = next((sample for sample in images if not _runs_on(model, sample.inputs, settings)), None)
    if image is None:
        return None
    for size in map(spell_shape, sizes_near(image.resized or image.size)):
        if _runs_on(model, image.inputs, replace(settings, image={**settings.image, "size": size})):
            resized = f", resized to {spell_shape(image.resized)}" if image.resized else ""
            return BndiagError(
                f"{image.path} is {spell_shape(image.size)} (height x width){resized}, on which {model.path} does not "
                f"run; pass --image size={size}, the nearest size that was found to run"
            )
    return None


def _runs_on(model: Model, inputs: InputFiles, settings: Settings) -> bool:
    try:
        feeds = candidate_feeds(model, inputs, replace(settings, batch_size=1))
        start(model, candidate_targets(model, settings), feeds, settings.seed)
    except BndiagError:
        return False
    return True


@dataclass(frozen=True)
class SizedImage:
    """`size` is its own height and width, and `inputs` are the user's with this image in place of its folder."""

    path: Path
    size: Size
    resized: Size | None
    inputs: InputFiles


def one_of_each_size(model: Model, inputs: Inputs, settings: Settings) -> Iterator[SizedImage]:
    """As the model gets them, and only for inputs that leave their sides open."""
    paths, seen = list(named_paths(inputs)), set[Size]()
    for name, path in paths:
        spec = next((own for own in model.inputs if name in ("", own.name)), None)
        files = image_files(path)
        if spec is None or not files or Preprocessing.of({}, spec).size:
            continue
        how = Preprocessing.of(settings.image, spec)
        others = [] if len(model.inputs) == 1 else [other for other in paths if other != (name, path)]
        for file in files[:1] if how.size else files:
            size = how.decoded(file).size[::-1]
            if size not in seen:
                seen.add(size)
                yield SizedImage(file, size, how.size, InputFiles([(name, file), *others]))


def sizes_near(size: Size) -> list[Size]:
    """Those that a net is likely to take, the nearest first."""
    found: set[Size] = {(side, side) for side in _USUAL_SIDES}
    for stride in _STRIDES:
        found.update(product(*(_multiples_around(side, stride) for side in size)))
    return sorted(found - {size}, key=lambda near: (math.dist(near, size), near))


def _multiples_around(side: int, stride: int) -> set[int]:
    below, above = side // stride * stride, math.ceil(side / stride) * stride
    return {below or above, above}


def _has_room_to_spill(activations: int) -> bool:
    import psutil

    folder = Path(tempfile.gettempdir()).resolve()
    mounts = (disk for disk in psutil.disk_partitions(all=True) if folder.is_relative_to(disk.mountpoint))
    mount = max(mounts, key=lambda disk: len(disk.mountpoint), default=None)
    is_memory = mount is not None and mount.fstype in ("tmpfs", "ramfs")
    return not is_memory and shutil.disk_usage(folder).free > _ON_DISK * activations


def is_worth_spilling(program: Program, actual: Mapping[str, Value]) -> bool:
    sizes = [tensor.nbytes for tensor in actual.values() if isinstance(tensor, Tensor) and tensor.is_cpu]
    samples = program.batch_size
    is_large = sum(sizes) > samples * MOST_IN_ALL or max(sizes, default=0) > samples * MOST_IN_ONE
    return is_large and _has_room_to_spill(sum(sizes))


def check_fits(path: str, runner: Runner, batch: Any, samples: int) -> None:
    """Refuses a batch that will not fit."""
    elements = sum(array.size for array in batch.values()) if isinstance(batch, Mapping) else 0
    if runner.target.exact_device.type != "cpu" or elements < _SMALL_INPUT:
        return
    activations, available = runner.activation_bytes(batch), available_memory()
    spills = _has_room_to_spill(activations)
    needed = activations * (_IN_MEMORY if spills else _IN_MEMORY + _ON_DISK)
    if needed <= available:
        return
    if fitting := int(samples * available / needed):
        advice = f"pass --batch-size {fitting}"
    else:
        side = math.floor(math.sqrt(samples * available / needed) * 100)
        advice = f"scale an image's sides to {side}% with --image size= or --shape"
        advice += ", and pass --batch-size 1" * (samples > 1)
    if not spills and activations * _IN_MEMORY <= available:
        advice += f", or set TMPDIR to a disk with {_ON_DISK * activations / _GIGABYTE:.0f} GB free"
    raise BndiagError(
        f"{path}: on these inputs it needs about {needed / _GIGABYTE:.1f} GB of memory, and "
        f"{available / _GIGABYTE:.1f} GB is free; {advice}"
    )
