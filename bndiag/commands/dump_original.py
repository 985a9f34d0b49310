"""Recording a Keras, SavedModel, TFLite or OpenVINO model for `dump`."""

from collections import defaultdict
from pathlib import Path

from bndiag.cases.batches import BATCH_ELEMENTS
from bndiag.cases.candidates import candidate_feeds
from bndiag.commands.dump import check_selection, joined_batches
from bndiag.errors import BndiagError
from bndiag.formats import load_model
from bndiag.formats.dumps.dump import METADATA_KEY
from bndiag.formats.dumps.writing import Recording
from bndiag.formats.originals.files import OriginalFile, preparing
from bndiag.graph.model import InputSpec, Model
from bndiag.numerics.formats import FP32, Array
from bndiag.options.settings import Settings
from bndiag.support.wording import UniqueNames, some

_UNDECLARED = (InputSpec("input", "float32", None),)


def record_original(path: Path, library: str, inputs: object, selection: str, settings: Settings) -> Recording:
    check_selection(selection)
    as_usual = settings.backend in ("auto", library) and settings.layout == "channels-first"
    if settings.precision or settings.provider or not as_usual or settings.device not in ("auto", "cpu"):
        flags = "--precision, --backend, --provider, --layout and --device"
        raise BndiagError(f"{path} runs as it is stored, on the CPU; drop {flags}")
    with preparing(path):
        if library == "keras":
            load_model(path, settings)  # refuses a damaged file before Keras sees it
        original = OriginalFile(path, library, settings.trust, settings.factory, "--factory")
        description = original.description
        model = Model(str(path), "keras", (), FP32, inputs=description.inputs or _UNDECLARED)
        feed = candidate_feeds(model, inputs, settings)[0]
        if feed.left_out:
            raise BndiagError(f"no input is given for {some(feed.left_out)}; pass it with --input")
        parts: dict[str, list[Array]] = defaultdict(list)
        done = 0
        for given, samples in feed.batches(BATCH_ELEMENTS):
            settings.progress("samples", done, feed.samples)
            found = original.run(list(given.values()))
            if len(given) == 1:  # under the name that is taken for an input whatever the port calls its own
                given = {"input": next(iter(given.values()))}
            chosen = {"all": found.inner, "batch-norms": found.around_norms, "outputs": ()}[selection]
            unique = UniqueNames([*given, METADATA_KEY])
            outputs = {unique.claim(name): each for name, each in found.outputs.items()}
            inner = {unique.claim(name): each for name, each in found.inner.items() if name in chosen}
            size = next(iter(given.values())).shape[:1]
            for name, array in (given | inner | outputs).items():
                is_padded = feed.source == "given" and array.ndim > 0 and array.shape[:1] == size
                parts[name].append(array[:samples] if is_padded else array)
            done += samples
    run = {
        "backend": description.runtime,
        "device": "cpu",
        "precision": description.weights or description.precision,
        "inputs": feed.description,
        "assumptions": (*description.assumptions, *feed.assumptions),
    }
    return Recording(joined_batches(parts), list(given), list(outputs), run, found.ordered)
