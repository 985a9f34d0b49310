"""What is asked about one model, as plain data."""

import os
from dataclasses import dataclass, field

from bndiag.options.settings import Settings


@dataclass(frozen=True)
class Job:
    """`model` is a path, a live module or a loaded `Model`. Without `inputs` they are random, or a dump's.

    `reference` is a trusted side, and `actual` a suspect one. With neither, the model is held against its exact run.
    `crash` says how an earlier attempt at this job has ended, after which only the verdict is asked for.
    """

    model: object
    inputs: object = None
    settings: Settings = field(default_factory=Settings)
    reference: object = None
    actual: object = None
    crash: str | None = None

    @property
    def has_other_side(self) -> bool:
        return self.reference is not None or self.actual is not None

    @property
    def label(self) -> str:
        return str(self.model) if isinstance(self.model, str | os.PathLike) else type(self.model).__name__
