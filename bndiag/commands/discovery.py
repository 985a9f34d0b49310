"""Finding the model when a command is given none."""

from collections.abc import Sequence
from pathlib import Path

from bndiag.errors import BndiagError
from bndiag.formats import MODEL_SUFFIXES, is_model_file
from bndiag.options.configuration import Configuration
from bndiag.support.wording import some


def find_model(configuration: Configuration, others: Sequence[Path]) -> tuple[Path, str]:
    """The model, and a sentence on why it was chosen. `others` are the reference and the dump."""
    if configuration.models:
        paths = list(dict.fromkeys(path for path, _ in configuration.models))
        wanted = {each.resolve() for each in others}
        linked = [path for path, own in configuration.models if "ref" in own and own["ref"].resolve() in wanted]
        return _only(linked or paths, f"in {configuration.path}")
    places = [(Path(), "in this folder"), *((each.parent, f"beside {each.name}") for each in others)]
    for folder, where in places:
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        files = [each for each in files if each.name.lower().endswith(MODEL_SUFFIXES) and each.is_file()]
        if found := [each for each in files if _is_model(each) and not any(_same(each, other) for other in others)]:
            return _only(found, where)
    raise BndiagError("no model is given, and there is none in this folder or beside the reference; name one")


def _only(paths: Sequence[Path], where: str) -> tuple[Path, str]:
    if len(paths) > 1:
        raise BndiagError(f"there are several models {where}; name one of {some(paths, 12)}")
    return paths[0], f"the model is {paths[0]}, the only one {where}"


def _same(a: Path, b: Path) -> bool:
    return b.exists() and a.samefile(b)


def _is_model(path: Path) -> bool:
    try:
        return is_model_file(path)
    except BndiagError:
        return True  # so that its own message says what is wrong with it
