"""The choices that apply to every model of a job."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from bndiag.errors import BndiagError

BACKENDS = ("auto", "onnxruntime", "torch")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
DEFAULT_EPSILON = 1e-5
DEFAULT_TOLERANCES = {"fp64": 1e-10, "fp32": 1e-4, "tf32": 1e-2, "fp16": 5e-2, "bf16": 0.3}

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how much of it is done, and the total."""


def rounding_level(precision: str) -> float:
    """The drift that healthy models stay under."""
    return DEFAULT_TOLERANCES[precision] / 10


def no_progress(task: str, done: int, total: int) -> None:
    """The default `Progress`, which shows nothing."""


@dataclass(frozen=True)
class Settings:
    """Validated options. `bndiag.scan` documents each. The key "" in `shapes` means the first input."""

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    image: Mapping[str, object] = field(default_factory=dict)
    seed: int = 0
    batch_size: int | None = None
    outputs: Sequence[str] = ()
    device: str = "auto"
    backend: str = "auto"
    precision: str | None = None
    tolerance: float | None = None
    assume_epsilon: float | None = None
    factory: str | None = None
    weights: str | None = None
    ref_factory: str | None = None
    ref_weights: str | None = None
    trust: bool = False
    static: bool = False
    exact: bool = False
    layer: str | None = None
    pairs: Mapping[str, str] = field(default_factory=dict)
    progress: Progress = no_progress

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise BndiagError(f"unknown device {self.device!r}; use auto, cpu, cuda or cuda:N")
        if self.backend not in BACKENDS:
            raise BndiagError(f"unknown backend {self.backend!r}; use {', '.join(BACKENDS)}")
        if self.precision not in (None, *PRECISIONS):
            raise BndiagError(f"unknown precision {self.precision!r}; use {', '.join(PRECISIONS)}")
        for option, value in (("--tolerance", self.tolerance), ("--assume-epsilon", self.assume_epsilon)):
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise BndiagError(f"{option} must be a finite number, 0 or more; got {value}")
        if not 0 <= self.seed < 2**63:
            raise BndiagError(f"--seed must be between 0 and 2^63 - 1; got {self.seed}")
        if self.batch_size is not None and self.batch_size < 1:
            raise BndiagError(f"--batch-size must be 1 or more; got {self.batch_size}")
        if any(size < 1 for shape in self.shapes.values() for size in shape):
            raise BndiagError("every size in --shape must be 1 or more")
        if self.static and self.exact:
            raise BndiagError("--static runs nothing and --exact checks a run; choose one")

    def tolerance_for(self, precision: str) -> float:
        return DEFAULT_TOLERANCES[precision] if self.tolerance is None else self.tolerance
