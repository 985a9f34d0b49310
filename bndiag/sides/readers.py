"""From what the user gave as `--ref` or `--actual` to a `Side`."""

from collections.abc import Callable

from bndiag.errors import BndiagError, OptionError
from bndiag.graph.model import Model
from bndiag.job import SideSource
from bndiag.options.settings import Settings
from bndiag.sides import dump, model, original
from bndiag.sides.side import Role, Side

READERS: list[Callable[[SideSource, Role, Model, Settings], Side | None]] = [original.read, model.read, dump.read]
"""Each gives None for what is not of its kind. The last takes any path."""


def read_side(source: SideSource, role: Role, under_test: Model, settings: Settings) -> Side:
    if isinstance(source, Side):
        return source
    for read in READERS:
        if side := read(source, role, under_test, settings):
            if side.is_saved or side.is_original:
                _check_runs_as_stored(side, role, settings)
            return side
    raise BndiagError(
        f"a reference is a path, a PyTorch or Keras model, or a dict of arrays, not {type(source).__name__}"
    )


def _check_runs_as_stored(side: Side, role: Role, settings: Settings) -> None:
    if role == "reference" and (settings.ref_precision or settings.ref_backend):
        raise OptionError(
            ("ref-precision", "ref-backend"),
            f"--ref-precision and --ref-backend are for an ONNX or PyTorch model, not {side.dump.path}",
        )
