"""From a path to an original that a child process runs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bndiag.errors import BndiagError
from bndiag.formats import is_model_file, load_model
from bndiag.formats.hugging_face.pretrained import Pretrained
from bndiag.formats.keras.files import shard_index, unzipped_folder
from bndiag.formats.originals.dump_script import Activations
from bndiag.formats.originals.keras_code import code_in
from bndiag.formats.originals.original import Description, NotRunnable
from bndiag.formats.originals.worker import Failure, Source, answer, import_library
from bndiag.formats.sniff import saved_model_folder, sniff
from bndiag.graph.model import InputSpec, Model
from bndiag.numerics.formats import FP32, Array
from bndiag.options.settings import Settings
from bndiag.supervise import Child, Crash, shared_child, shared_children
from bndiag.support.imports import Factory

PACKAGES = {"keras": "keras", "tensorflow": "tensorflow", "litert": "ai_edge_litert", "openvino": "openvino"}
"""What each extra installs."""
ANSWER_SECONDS = 600.0
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}
"""A GPU would round to TF32, and TensorFlow would take all its memory from the model under test."""
_UNDECLARED = (InputSpec("input", "float32", None),)
_TRUST = "pass --trust if you know where it came from"
_ELSEWHERE = "dump it where it runs (bndiag dump --script)"


def library_for(source: object) -> str | None:
    """The extra that runs this, if it is the path of an original."""
    if not isinstance(source, str | os.PathLike) or Pretrained.of(source):
        return None
    path = Path(source)
    if saved_model_folder(path):
        return "tensorflow"
    if unzipped_folder(path):
        return "keras"
    kind = None if os.path.isdir(path) else sniff(path)  # noqa: PTH112 (Path.is_dir raises for a name too long)
    if kind == "keras" or (kind == "hdf5" and is_model_file(path)) or (kind == "json" and shard_index(path)):
        return "keras"
    return {"tflite": "litert", "openvino": "openvino"}.get(kind or "")


def child_for(library: str) -> Child:
    """It returns before the library is imported."""

    def start() -> Child:
        child = Child(_ON_THE_CPU)
        child.begin(import_library, library)
        return child

    return shared_child(library, start)


@contextmanager
def preparing(*sources: object) -> Iterator[None]:
    """The block in which these can be run. Their libraries take seconds to import, so that begins now."""
    with shared_children():
        for source in sources:
            with suppress(BndiagError):  # it is refused in its turn
                if (library := library_for(source)) and find_spec(PACKAGES[library]):
                    child_for(library)
        yield


class OriginalFile:
    """Raises `NotRunnable` if its library is missing, may not load it, or does not.

    `factory` builds a Keras model for the file's weights, and `factory_flag` is how the user can give one.
    """

    def __init__(
        self, path: Path, library: str, trust: bool, factory: Factory | None = None, factory_flag: str = "--ref-factory"
    ) -> None:
        self._label, self._library = str(path), library
        self._other_ways = f"build it with {factory_flag}, or {_ELSEWHERE}"
        if not find_spec(PACKAGES[library]):
            raise NotRunnable(self._label, f"its library is missing; pip install 'bndiag[{library}]'")
        if library == "tensorflow" and not trust:
            raise NotRunnable(self._label, f"a SavedModel is a program, which can read and write files; {_TRUST}")
        if library == "keras" and not factory:
            self._check_architecture(path, trust)
        file = (saved_model_folder(path) or path).absolute()  # a link keeps its name, and the files beside it
        self._source = Source(file, file.stat().st_mtime_ns, trust, factory)
        found = self._ask(None)
        if isinstance(found, Failure) and factory:
            raise BndiagError(f"{path}: {found.reason}")
        if isinstance(found, Failure):
            reason = f"{found.reason}; {self._other_ways}" if library == "keras" else found.reason
            raise NotRunnable(self._label, reason)
        self.description: Description = found

    def _ask(self, inputs: Sequence[Array] | None) -> Any:
        try:
            return child_for(self._library).call(answer, self._library, self._source, inputs, seconds=ANSWER_SECONDS)
        except Crash as crash:
            raise BndiagError(
                f"{self._label}: the process that runs it {crash}; check the file, or {_ELSEWHERE}"
            ) from None

    def _check_architecture(self, path: Path, trust: bool) -> None:
        from bndiag.formats.keras.files import read_architecture

        architecture = read_architecture(path)
        if not architecture:
            raise NotRunnable(self._label, f"it holds weights alone; {self._other_ways}")
        if not trust and (code := code_in(architecture)):
            raise NotRunnable(self._label, f"it holds {code}, which can run code; {_TRUST}")

    def run(self, inputs: Sequence[Array]) -> Activations:
        found = self._ask(inputs)
        if isinstance(found, Failure):
            raise does_not_run(self._label, found.reason)
        return found


def load_original(path: Path, library: str, settings: Settings) -> Model:
    """As a model that runs, and shows no more than its layers' results."""
    as_usual = settings.backend in ("auto", library) and settings.layout == "channels-first"
    if settings.precision or settings.provider or not as_usual or settings.device not in ("auto", "cpu"):
        flags = "--precision, --backend, --provider, --layout and --device"
        raise BndiagError(f"{path} runs as it is stored, on the CPU; drop {flags}")
    if library == "keras":
        load_model(path, settings)  # This refuses a damaged file before Keras sees it.
    original = OriginalFile(path, library, settings.trust, settings.factory, "--factory")
    inputs, assumptions = original.description.inputs or _UNDECLARED, original.description.assumptions
    return Model(str(path), "original", (), FP32, original, inputs, assumptions=assumptions)


def does_not_run(label: str, reason: str) -> BndiagError:
    return BndiagError(f"{label} does not run on these inputs ({reason}); check their shape and type, or {_ELSEWHERE}")
