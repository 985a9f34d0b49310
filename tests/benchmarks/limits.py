"""The table of docs/verdict.md, from which the limits follow: python -m tests.benchmarks.limits [FOLDER]"""

import sys
import tempfile
from pathlib import Path

import bndiag
from tests.benchmarks.quantization import UNSIGNED
from tests.published import MODELS, TEXT_MODELS, prepared, text_model
from tests.quantizers import quantized

PER_CHANNEL = {**UNSIGNED, "per_channel": True}
IMAGES = {"classifier": 128, "resnet18": 32, "detector": 16}
COLUMNS = ("variation", "total-variation", "clear-predictions")


def row(name, form, path, original, inputs, **options):
    given, random = (
        bndiag.compare(path, each, ref=original, device="cpu", verdict_only=True, **options).models[0]
        for each in (inputs, None)
    )
    (output,) = given.drift.outputs
    values, counts = {measure.name: f"{measure.value:.2g}" for measure in output.measures}, output.predictions
    changed = f"{counts.changed} of {counts.total}" if counts else "-"
    cells = name, form, f"{output.relative_error:.2g}", changed, *(values.get(each, "-") for each in COLUMNS)
    print("|", " | ".join((*cells, given.status, random.status)), "|", flush=True)


def main(folder):
    for name, count in IMAGES.items():
        original, draw = prepared(folder, name), MODELS[name][1]
        for precision in ("fp16", "bf16") if name != "detector" else ("bf16",):
            row(name, precision, original, original, draw(count, 1), precision=precision)
        for form, options in {"uint8 per channel": PER_CHANNEL, "defaults": {}}.items():
            row(name, form, quantized(original, draw(32, 0), **options), original, draw(count, 1))
    for name in TEXT_MODELS:
        original, inputs = text_model(folder, name)
        for precision in ("fp16", "bf16"):
            row(name, precision, original, original, inputs, precision=precision)
        for form, options in {
            "uint8 per channel": {"weight_type": UNSIGNED["weight_type"], "per_channel": True},
            "defaults": {},
        }.items():
            row(name, form, quantized(original, None, **options), original, inputs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
