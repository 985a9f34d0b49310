"""TensorFlow's signatures, which SavedModel and TFLite files share."""

import re
from collections.abc import Iterable, Sequence

_DEFAULT = "serving_default"


def chosen_signature(names: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The one to run, and what the report must say of the choice."""
    if _DEFAULT in names:
        return _DEFAULT, ()
    return names[0], (f"of {len(names)} signatures, {names[0]} is run",) if len(names) > 1 else ()


def are_numbered(outputs: Iterable[str]) -> bool:
    """A signature sorts its outputs by name, so only these names tell the order that the model gave them."""
    return all(re.fullmatch(r"output_\d+", each) for each in outputs)
