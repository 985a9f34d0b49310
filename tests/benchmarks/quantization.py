"""The table of docs/measurements.md on quantisation: python -m tests.benchmarks.quantization [MODEL...]

Each model is quantised per tensor, ranked on 32 samples, and judged on others as onnxruntime deploys it.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization import qdq_loss_debug as debug

import bndiag
from bndiag.explain.quantization.quantized_model import QuantizedModel
from bndiag.formats import load_model
from bndiag.options.settings import Settings
from tests.published import MODELS, prepared
from tests.quantizers import Samples, quantized

os.environ["NNCF_CI"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # these turn NNCF's telemetry off
SIZES = (5, 10, 25, 50)
UNSEEN = {"classifier": 512, "resnet18": 64, "detector": 64}
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
"""Its kernels saturate on no CPU, so the rankings alone are compared."""


def outputs(model, x):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"x": each})[0] for each in np.split(x, range(8, len(x), 8))])


def drift(model, x, expected):
    return float(np.linalg.norm(outputs(model, x) - expected) / np.linalg.norm(expected))


def timed(work, *arguments, **options):
    start = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - start


def of_any_rank(*arrays):
    return debug.compute_signal_to_quantization_noice_ratio(*map(np.atleast_1d, arrays))


def by_signal_to_noise(original, path, x, folder):
    """The names of the tensors, noisiest first. Activations are read a batch at a time, to fit in memory."""
    debug.modify_model_output_intermediate_tensors(path, folder / "augmented.onnx")
    ratios = debug.compute_weight_error(debug.create_weight_matching(original, path), of_any_rank)
    batches = np.split(x, range(8, len(x), 8))
    for batch in batches:
        found = debug.collect_activations(str(folder / "augmented.onnx"), Samples(batch))
        for name, each in debug.create_activation_matching(found).items():
            ratio = debug.compute_signal_to_quantization_noice_ratio(each["pre_qdq"], each["post_qdq"])
            ratios[name] = ratios.get(name, 0) + ratio / len(batches)
    return sorted(ratios, key=ratios.get)


def with_tensors_in_float(original, path, names, output, count):
    subject = QuantizedModel(load_model(path, Settings()), [load_model(original, Settings())])
    by_name = {each.name: each for each in subject.known}
    tensors = [by_name[name] for name in names if name in by_name]
    subject.in_float(set(tensors[:count])).save(output, all_outside=False)
    return output


def by_nncf(original, x, most_drift):
    """Its accuracy control, with the drift as the metric. Gives the model and how many tensors it has left in float."""
    import nncf

    nncf.set_log_level(logging.ERROR)
    items = [(each[None], outputs(original, each[None])) for each in x]
    size = np.mean([np.square(expected).sum() for _, expected in items])
    data = nncf.Dataset(items, lambda item: {"x": item[0]})

    def validate(model, some):
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        errors = [np.square(session.run(None, {"x": one})[0] - expected).sum() for one, expected in some]
        return 1 - float(np.sqrt(np.mean(errors) / size))

    def quantizers(model):
        return sum(node.op_type == "DequantizeLinear" for node in model.graph.node)

    model, options = onnx.load(original), {"subset_size": len(x)}
    control = {"validation_fn": validate, "max_drop": most_drift, **options}
    controlled, seconds = timed(nncf.quantize_with_accuracy_control, model, data, data, **control)
    plain, plain_seconds = timed(nncf.quantize, model, data, **options)
    return controlled, quantizers(plain) - quantizers(controlled), seconds - plain_seconds


def rankings(name, original, folder):
    images = MODELS[name][1]
    x, unseen, copy = images(32, 0), images(UNSEEN[name], 1), folder / "copy.onnx"
    path, expected = quantized(original, images(32, 2), **UNSIGNED), outputs(original, unseen)
    report, seconds = timed(bndiag.compare, path, x, ref=original, device="cpu")
    tensors, explained = len(report.models[0].tensors), report.models[0].drift.explained
    print(f"| {name}, {tensors} tensors: drift {drift(path, unseen, expected):.3f} | | | | | "
          f"`compare` {seconds:.0f} s, shares sum to {explained:.2f} |")  # fmt: skip
    drifts, times = [], {}
    for size in SIZES:
        times[size] = timed(bndiag.fix, path, copy, x, ref=original, keep_float=size, force=True, device="cpu")[1]
        drifts.append(drift(copy, unseen, expected))
    print(f"| `fix --keep-float` | {' | '.join(f'{each:.3f}' for each in drifts)} | {times[25]:.0f} s for 25 |")
    names, seconds = timed(by_signal_to_noise, original, path, x, folder)
    theirs = (drift(with_tensors_in_float(original, path, names, copy, size), unseen, expected) for size in SIZES)
    print(f"| `qdq_loss_debug` | {' | '.join(f'{each:.3f}' for each in theirs)} | {seconds:.0f} s |", flush=True)


def nncf_control(name, original, folder):
    """Both aim at half the drift of NNCF's own quantisation, starting from that."""
    import nncf

    x, unseen = MODELS[name][1](32, 0), MODELS[name][1](UNSEEN[name], 1)
    expected, path, copy = outputs(original, unseen), folder / "nncf.onnx", folder / "copy.onnx"
    data = nncf.Dataset([each[None] for each in x], lambda item: {"x": item})
    onnx.save(nncf.quantize(onnx.load(original), data, subset_size=len(x)), path)
    goal = drift(path, x, outputs(original, x)) / 2
    print(f"| {name} by NNCF | {drift(path, unseen, expected):.3f} | goal {goal:.3f} | |", flush=True)
    report, seconds = timed(bndiag.fix, path, copy, x, ref=original, tolerance=goal, force=True, device="cpu")
    count = len(report.models[0].repair.mixed_precision.in_float)
    print(
        f"| `fix --tolerance` | {drift(copy, unseen, expected):.3f} | {count} in float | {seconds:.0f} s |", flush=True
    )
    model, count, seconds = by_nncf(original, x, goal)
    found = drift(model.SerializeToString(), unseen, expected)
    print(f"| accuracy control | {found:.3f} | {count} in float | {seconds:.0f} s |", flush=True)


def sound(name, original, folder):
    images = MODELS[name][1]
    operators = {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator, "reduce_range": True}
    kinds = {"int8": {}, "uint8": UNSIGNED, "QOperator, reduced range": operators}
    for kind, options in kinds.items():
        path = quantized(original, images(32, 2), per_channel=True, **options)
        (report,) = bndiag.compare(path, images(32, 0), ref=original, device="cpu").models
        figures = f"{report.drift.relative_error:.3f} | {report.drift.explained:.2f}"
        print(f"| {name}, per channel, {kind} | {figures} | {report.status} |", flush=True)


if __name__ == "__main__":
    PARTS = {"sound": sound, "rankings": rankings, "nncf": nncf_control}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "bndiag-benchmarks"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for part in arguments.parts:
        for each in arguments.names:
            PARTS[part](each, prepared(arguments.folder, each), arguments.folder)
