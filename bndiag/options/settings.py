"""Every shared option, once. The flags, the keywords and the configuration's keys all come from this file."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bndiag.errors import OptionError
from bndiag.options.runtimes import PROVIDER_PATTERN, RUNTIMES, backend_class_path
from bndiag.support.imports import Factory

Group = Literal["reference", "running", "judging", "policy", "reporting"]
_TOML_TYPES: dict[Any, tuple[type, ...]] = {float: (int, float), Path: (str,), list[str]: (list,)}


class Valid(NamedTuple):
    """`words` completes "--NAME must be ..."."""

    words: str
    accepts: Callable[[Any], object]


@dataclass(frozen=True)
class Option:
    """A flag, a keyword and a configuration key of one name.

    `kind` is the type of the flag's value: a list if it can be repeated, and bool for a switch. A command takes
    whole groups, and names the options that are in none.
    """

    group: Group | None
    kind: Any
    metavar: str | None
    help: str
    valid: Valid | None = None
    configured: bool | tuple[type, ...] = True
    """Whether the configuration takes it; or its TOML types, where they do not follow from `kind`."""
    holds_paths: bool = False
    """In the configuration, they are relative to that file."""
    negatable: bool = False
    """There is a --no-NAME too, to overrule the configuration."""
    name: str | None = None
    """Where it is not that of its field in `Settings`."""

    @property
    def toml_types(self) -> tuple[type, ...]:
        return self.configured if isinstance(self.configured, tuple) else _TOML_TYPES.get(self.kind, (self.kind,))


HUB_PREFIX = "hf:"
"""Before the name of a model on the Hugging Face Hub, where a path would stand."""
INT8 = "int8"
"""The precision of a quantised model, whatever the width of its integers."""
_FLOAT_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
PRECISIONS = (*_FLOAT_PRECISIONS, INT8)
DEFAULT_EPSILON = 1e-5
DEFAULT_TOLERANCES = {"fp64": 1e-10, "fp32": 1e-4, "tf32": 1e-2, "fp16": 5e-2, "bf16": 0.3, INT8: 0.15}
PROBABILITY_MAP_TOLERANCE = 0.25
"""In int8, for outputs that are a Sigmoid at each position. Where an edge moves by a pixel, the error there is 1."""
RANDOM_INT8_TOLERANCE = 0.3
"""Random inputs are unlike those that a model was trained and calibrated on, so a sound one errs more on them."""

NEWS = "so far: "
"""Before a task that is no work, but the verdict or a cause, told while the search goes on."""
Progress = Callable[[str, int, int], None]
"""Called with what is being done, how much of it is done, and the total."""

_DEVICE = Valid("auto, cpu, cuda or cuda:N", re.compile(r"auto|cpu|cuda(:\d+)?").fullmatch)
_BACKEND = Valid(
    f"one of auto, {', '.join(RUNTIMES)}, or one that another package adds",
    lambda name: name == "auto" or bool(backend_class_path(name)),
)
_PROVIDER = Valid("NAME or NAME:KEY=VALUE,...", PROVIDER_PATTERN.fullmatch)
_LAYOUT = Valid("channels-first or channels-last", re.compile("channels-(first|last)").fullmatch)
_PRECISION = Valid(f"one of {', '.join(PRECISIONS)}", lambda name: name in PRECISIONS)
_FLOAT_PRECISION = Valid(f"one of {', '.join(_FLOAT_PRECISIONS)}", lambda name: name in _FLOAT_PRECISIONS)
_SIZE = Valid("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
_JOBS = Valid("1 or more, or -1", lambda value: value >= 1 or value == -1)
_COUNT = Valid("1 or more", lambda value: value >= 1)
_SEED = Valid("between 0 and 2^63 - 1", lambda value: 0 <= value < 2**63)


def rounding_level(precision: str) -> float:
    """The drift that healthy models stay under."""
    return DEFAULT_TOLERANCES[precision] / 10


def no_progress(task: str, done: int, total: int) -> None:
    """The default `Progress`, which shows nothing."""


def _row(default: Any, *columns: Any, **more: Any) -> Any:
    """A field of `Settings` with this default, and the `Option` that sets it."""
    return field(default_factory=lambda: default, metadata={"option": Option(*columns, **more)})


@dataclass(frozen=True)
class Settings:
    """How one model is loaded, run and judged.

    `shapes` has each input's shapes, one for each run or one for all. The key "" means the first input.
    """

    ref_factory: Factory | None = _row(  # noqa: RUF009 (it gives a field)
        None, "reference", str, "MODULE:FUNCTION", "Builds the architecture for weights given as --ref."
    )
    ref_weights: str | None = _row(None, "reference", str, "KEY", "The entry or prefix of a checkpoint given as --ref.")
    ref_precision: str | None = _row(
        None, "reference", str, "|".join(_FLOAT_PRECISIONS), "Convert a model given as --ref first.", _FLOAT_PRECISION
    )
    ref_backend: str | None = _row(None, "reference", str, "NAME", "What runs a model given as --ref.", _BACKEND)
    pairs: Mapping[str, str] = _row(
        {}, "reference", list[str], "DUMP_NAME=MODEL_NAME", "Pair a tensor yourself. DUMP_NAME= leaves it out.",
        configured=(dict,), name="map",
    )  # fmt: skip
    image: Mapping[str, object] = _row(
        {}, "running", list[str], "KEY=VALUE",
        "For images: size=HxW, divide=255, mean=, std=, order=bgr; or imagenet.", configured=(dict,),
    )  # fmt: skip
    text: Sequence[str] = _row(
        (), "running", list[str], "TEXT_OR_FILE", "Inputs through the tokenizer of a Hugging Face side.",
        configured=(str, list),
    )  # fmt: skip
    shapes: Mapping[str, Sequence[Sequence[int]]] = _row(
        {}, "running", list[str], "[NAME=]1x3x224x224", "The shape of a random input. Repeat it to run at several.",
        configured=(str, list, dict), name="shape",
    )  # fmt: skip
    seed: int = _row(0, "running", int, "N", "The seed for random inputs. Default: 0.", _SEED)
    batch_size: int | None = _row(None, "running", int, "N", "Samples run at a time. Default: by their size.", _COUNT)
    device: str = _row("auto", "running", str, "auto|cpu|cuda[:N]", "Where the model runs.", _DEVICE)
    backend: str = _row("auto", "running", str, "NAME", f"What runs it: {', '.join(RUNTIMES)} or a plug-in.", _BACKEND)
    provider: str | None = _row(
        None, "running", str, "NAME[:KEY=VALUE,...]", "An onnxruntime provider and its options.", _PROVIDER
    )
    layout: str = _row(
        "channels-first", "running", str, "channels-first|channels-last", "The memory layout that it runs in.", _LAYOUT
    )
    precision: str | None = _row(
        None, "running", str, "|".join(PRECISIONS), "Convert it first. Default: as stored; fp32 turns TF32 off.",
        _PRECISION,
    )  # fmt: skip
    factory: Factory | None = _row(  # noqa: RUF009 (it gives a field)
        None, "running", str, "MODULE:FUNCTION",
        "Builds the architecture for a state dict given as MODEL. Also as 'net.py:Net(classes=10)'.",
    )  # fmt: skip
    weights: str | None = _row(None, "running", str, "KEY", "The entry or prefix of a checkpoint to use, such as ema.")
    trust: bool = _row(
        False, "running", bool, None, "Run a file that can hold code: pickle, TorchScript, .pt2, SavedModel, Lambda.",
        configured=False,
    )  # fmt: skip
    source: Path | str | None = _row(  # noqa: RUF009 (it gives a field)
        None, "judging", Path, "CHECKPOINT", "The weights that a folded MODEL was exported from.", holds_paths=True
    )
    outputs: Sequence[str] = _row(
        (), "judging", list[str], "NAME", "Judge these tensors, layers or steps in place of the outputs.",
        configured=(str, list),
    )  # fmt: skip
    tolerance: float | None = _row(
        None, "judging", float, "T",
        "The limit on drift. Default: 1e-4 in fp32, 1e-2 in tf32, 5e-2 in fp16, 0.3 in bf16, 0.15 in int8.", _SIZE,
    )  # fmt: skip
    labels: Any = _row(  # noqa: RUF009 (it gives a field)
        None, "judging", Path, "PATH", "The true class of each sample: gives both sides' accuracy.", holds_paths=True
    )
    metric: str | Callable[..., Any] | None = _row(  # noqa: RUF009 (it gives a field)
        None, "judging", str, "MODULE:FUNCTION", "Your own score, from outputs and labels. Higher is better."
    )
    max_drop: float = _row(
        0.01, "judging", float, "D", "How much accuracy, or of that score, may be lost. Default: 0.01.", _SIZE
    )
    assume_epsilon: float | None = _row(
        None, "judging", float, "E", "Epsilon for files that store none. Default: 1e-5.", _SIZE
    )
    jobs: int = _row(1, None, int, "N", "Check so many models side by side; -1 for all cores.", _JOBS)
    static: bool = _row(False, None, bool, None, "Run nothing: check the stored statistics, and compare weights.")
    vary: bool = _row(True, None, bool, None, "Also try other sizes and values, as by default.", negatable=True)
    verdict_only: bool = _row(False, None, bool, None, "Judge the outputs, and look for no cause.", configured=False)
    thorough: bool = _row(False, None, bool, None, "Search a dump for causes beyond the default budget.")
    exact: bool = _row(False, None, bool, None, "Check every batch-norm output with mpmath.", configured=False)
    layer: str | None = _row(None, None, str, "NAME", "Show one layer or step, and its path.", configured=False)
    progress: Progress = no_progress
    ranking: Literal["always", "on-failure", "never"] = "always"
    """When a quantised model's tensors are ranked. It is no option: fix spares the runs whose ranking no one sees."""

    def __post_init__(self) -> None:
        for name, attribute in ATTRIBUTES.items():
            valid, value = OPTIONS[name].valid, getattr(self, attribute)
            if valid and value is not None and not valid.accepts(value):
                flag = name.replace("_", "-")
                raise OptionError(flag, f"--{flag} must be {valid.words}; got {value!r}")
        if any(size < 1 for shapes in self.shapes.values() for shape in shapes for size in shape):
            raise OptionError("shape", "every size in --shape must be 1 or more")
        if self.provider and self.backend not in ("auto", "onnxruntime"):
            raise OptionError(
                ("provider", "backend"), f"--provider is onnxruntime's, and --backend is {self.backend}; drop one"
            )
        if self.static and self.exact:
            raise OptionError("static", "--static runs nothing and --exact checks a run; choose one")

    @property
    def float_precision(self) -> str | None:
        """The format that a model is converted to before it runs. Nothing is quantised for a run."""
        return None if self.precision == INT8 else self.precision

    def of_side(self, role: str, model_is_a_checkpoint: bool) -> "Settings":
        """How a model that is the "reference" or the "actual" side is loaded and run.

        --factory and --weights describe MODEL if that is a PyTorch file. Else they can only mean the other side. The
        suspect runs as the options say, and the reference as it is stored.
        """
        factory, weights = (None, None) if model_is_a_checkpoint else (self.factory, self.weights)
        if role == "actual":
            return replace(self, factory=factory, weights=weights, precision=self.float_precision)
        return replace(
            self,
            factory=self.ref_factory or factory,
            weights=self.ref_weights or weights,
            precision=self.ref_precision,
            backend=self.ref_backend or "auto",
            provider=None,
            layout="channels-first",
        )

    def runs_as(self, other: "Settings") -> bool:
        return all(
            getattr(self, name) == getattr(other, name) for name in ("precision", "backend", "provider", "layout")
        )

    def tolerance_for(self, precision: str) -> float:
        return DEFAULT_TOLERANCES[precision] if self.tolerance is None else self.tolerance


_FIELDS = {row.metadata["option"].name or row.name: row for row in fields(Settings) if row.metadata}
ATTRIBUTES = {name: row.name for name, row in _FIELDS.items()}
"""The field of `Settings` that each option sets."""

OPTIONS: dict[str, Option] = {
    "ref": Option("reference", Path, "REF", "A trusted model, hf:NAME or dump to compare with.", holds_paths=True),
    "actual": Option(None, Path, "DUMP", "The suspect: a dump, or another model.", holds_paths=True),
    "input": Option(
        "running", list[str], "[NAME=]PATH", "Real inputs: arrays, images, or a folder of them. Default: random.",
        configured=(str, list, dict), holds_paths=True,
    ),
    **{name: row.metadata["option"] for name, row in _FIELDS.items()},
    "fail_on": Option("policy", str, "error|warning", "The least severity that fails."),
    "ignore": Option("policy", list[str], "RULE[:LAYER]", "Show such findings, but do not fail on them."),
    "strict": Option("policy", bool, None, "Fail if anything was skipped.", negatable=True),
    "allow_no_batch_norm": Option("policy", bool, None, "Accept a model whose batch norms were folded away."),
    "baseline": Option("policy", Path, "FILE", "Fail on what has changed since this.", holds_paths=True),
    "update_baseline": Option("policy", bool, None, "Record today's state in it.", configured=False),
    "config": Option("policy", Path, "FILE", "Default: bndiag.toml or pyproject.toml.", configured=False),
    "all": Option("reporting", bool, None, "List everything, not only what is most urgent.", configured=False),
    "format": Option(
        "reporting", str, "table|json|...",
        "Standard output: table, json, junit, sarif, markdown, html, csv, text or netron.",
        configured=False,
    ),
    "report": Option(
        "reporting", list[Path], "FILE",
        "Also write this file: .html, .json, .xml, .sarif, .md, .csv, .txt or .netron.json.",
        configured=False,
    ),
    "force": Option("reporting", bool, None, "Replace a file that would otherwise be kept.", configured=False),
}  # fmt: skip
"""By keyword. Beside the settings, these say what to compare, what fails, and how to report it."""
