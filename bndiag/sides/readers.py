"""From what the user gave as the other side to a `Reference`."""

from collections.abc import Callable

from bndiag.errors import BndiagError
from bndiag.graph.model import Model
from bndiag.options.settings import Settings
from bndiag.sides import dump as saved
from bndiag.sides import model, original
from bndiag.sides.side import Reference

READERS: list[Callable[[object, Model, Settings], Reference | None]] = [original.read, model.read, saved.read]
"""Each gives None for what is not of its kind. The last takes any path."""


def read_reference(source: object, under_test: Model, settings: Settings) -> Reference:
    if isinstance(source, Reference):
        return source
    for read in READERS:
        if reference := read(source, under_test, settings):
            return reference
    raise BndiagError(
        f"a reference is a path, a PyTorch or Keras model, or a dict of arrays, not {type(source).__name__}"
    )
