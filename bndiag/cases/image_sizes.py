"""The sizes of the user's images, and sizes to try in their place."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from bndiag.cases.feed import InputFiles, named_paths
from bndiag.cases.image_files import image_files
from bndiag.cases.images import Preprocessing
from bndiag.cases.random_inputs import SIZE_GUESSES
from bndiag.graph.model import Model
from bndiag.options.settings import Settings

_STRIDES = (2, 4, 8, 14, 16, 32, 64, 128)
"""By which nets halve their input, or cut it into patches."""
_USUAL_SIDES = (*SIZE_GUESSES, 384, 512, 640)
Size = tuple[int, ...]


@dataclass(frozen=True)
class SizedImage:
    """`size` is its own height and width, and `inputs` are the user's with this image in place of its folder."""

    path: Path
    size: Size
    resized: Size | None
    inputs: InputFiles


def one_of_each_size(model: Model, inputs: object, settings: Settings) -> Iterator[SizedImage]:
    """As the model gets them, and only for inputs that leave their sides open."""
    paths, seen = list(named_paths(inputs)), set[Size]()
    for name, path in paths:
        spec = next((each for each in model.inputs if name in ("", each.name)), None)
        files = image_files(path)
        if spec is None or not files or Preprocessing.of({}, spec).size:
            continue
        how = Preprocessing.of(settings.image, spec)
        others = [] if len(model.inputs) == 1 else [each for each in paths if each != (name, path)]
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
    return sorted(found - {size}, key=lambda each: (math.dist(each, size), each))


def _multiples_around(side: int, stride: int) -> set[int]:
    below, above = side // stride * stride, math.ceil(side / stride) * stride
    return {below or above, above}
