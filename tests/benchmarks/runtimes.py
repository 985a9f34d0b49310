"""The table of docs/measurements.md on runtimes: python -m tests.benchmarks.runtimes [RUNTIME...]

Each cell has the gate's drift on random inputs, and the sum of the shares.
"""

import argparse
import tempfile
from pathlib import Path

import bndiag
from tests.published import ocr_model, resnet

ON_CPU, ON_GPU, LAST = {"device": "cpu"}, {"device": "cuda"}, {"layout": "channels-last"}
RUNTIMES = {
    "onnxruntime-cpu": {"backend": "onnxruntime", **ON_CPU},
    "torch-cpu": {"backend": "torch", **ON_CPU},
    "openvino": {"backend": "openvino", "precision": "fp32"},
    "onnxruntime-cuda": {"backend": "onnxruntime", **ON_GPU},
    "onnxruntime-cuda-last": {"backend": "onnxruntime", **ON_GPU, **LAST},
    "torch-cuda": {"backend": "torch", **ON_GPU},
    "torch-cuda-last": {"backend": "torch", **ON_GPU, **LAST},
}


def cell(path, options):
    (report,) = bndiag.gate([path], **options).models
    if report.drift is None:
        return f"not checked: {report.error}"
    measured = sum(layer.input_source == "run" and layer.share is not None for layer in report.layers)
    remarks = [f"{measured} of {len(report.layers)} layers"] * (measured < len(report.layers))
    remarks += [f"{report.status}: {finding.rule} at {finding.layer}" for finding in report.findings if finding.fails]
    return ", ".join([f"{report.drift.relative_error:.1e}", f"{report.drift.explained or 0:.2f}", *remarks])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNTIMES)[:3], help=", ".join(RUNTIMES))
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "bndiag-benchmarks"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    models = [resnet(arguments.folder, 50), *(ocr_model(arguments.folder, each) for each in ("det", "rec", "cls"))]
    models.append(Path("sample_models/constant_channel.onnx"))
    for name in arguments.names:
        print(f"| {name} | {' | '.join(cell(each, RUNTIMES[name]) for each in models)} |", flush=True)
