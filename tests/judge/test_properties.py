"""What a verdict promises, over random graphs and faults. onnxruntime and torch say what is true.

BNDIAG_GRAPHS sets the number of graphs for each property; `-s` prints what came of them. With
BNDIAG_VERDICT_ONLY=1, faults are judged and not searched for, which is stricter and far quicker.
"""

import copy
import os
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16

import bndiag
from bndiag import BndiagError
from tests.graphs import images, run_onnx
from tests.ports import export, random_net, sample_inputs
from tests.quantizers import quantized
from tests.random_graphs import RandomGraph, rewritten, with_faults
from tests.references import error, other_side, worst_error

QUICK = int(os.environ.get("BNDIAG_GRAPHS", "2"))
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(max(QUICK, 48))]
VERDICT_ONLY = os.environ.get("BNDIAG_VERDICT_ONLY")
TOLERANCE, WITH_A_CAST = 1e-4, 1e-2
LIMITS = {"fp32": 1.1 * TOLERANCE, "fp16": 0.055, "int8": 0.275}
UINT8, QUIET = QuantType.QUInt8, onnxruntime.SessionOptions()
QUIET.log_severity_level = 4
QUANTIZER = {
    "per_channel": True,
    "activation_type": UINT8,
    "weight_type": UINT8,
    "op_types_to_quantize": ["Conv", "Gemm", "Add", "Mul", "Sigmoid", "Softmax"],  # With all, it can loop forever.
}
REFERENCES = ["model", "all", "some", "outputs", "anonymous", "channel-last", "folder", "bndiag dump", "actual"]
TORCH_REFERENCES = ["live", "traced", "state dict", "exported", "weights alone"]
COUNTS = Counter()


@pytest.fixture(scope="module", autouse=True)
def _counts():
    yield
    print(*(f"{key}: {number}" for key, number in sorted(COUNTS.items())), sep="\n")


def verdict(model, **keywords):
    try:
        (report,) = bndiag.compare(model, device="cpu", **keywords).models
    except BndiagError:
        return None
    assert [skip for skip in report.skipped if skip.what == "the search for causes"] == []
    return report


def errors(report):
    return [
        (finding.rule, finding.layer, finding.message) for finding in report.findings if finding.severity == "error"
    ]


def is_a_dump_of_the_port_too(kind, actual, expected, limit):
    """A hand-made dump keeps no axes of size 1, and without names it may as well end with the port's own outputs.

    A lone label after those may be the sample's true class.
    """
    if kind in ("model", "bndiag dump"):
        return False
    if kind == "anonymous" and expected[-1].size == 1 and expected[-1].dtype.kind == "i" != actual[-1].dtype.kind:
        return True
    expected = expected[-len(actual) :] if kind == "anonymous" else expected
    return worst_error([each.squeeze() for each in actual], [each.squeeze() for each in expected]) <= limit


def narrowed(graph, precision, folder):
    """The graph's file, as onnxruntime's own tools convert it. None if they refuse it."""
    onnx.save(graph.model(), path := folder / "port.onnx")
    try:
        if precision == "fp16":
            onnx.save(convert_float_to_float16(graph.model(), keep_io_types=True), path)
        elif precision == "int8":
            calibration = np.concatenate([graph.x, images(16, shape=graph.x.shape[1:])])
            path = quantized(path, calibration, **QUANTIZER)
        return path, onnxruntime.InferenceSession(path, QUIET, ["CPUExecutionProvider"]).run(None, {"x": graph.x})
    except Exception:  # Their errors have no common base.
        return None


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("seed", SEEDS)
def test_outputs_that_differ_never_pass(seed, precision, tmp_path):
    original = RandomGraph(seed)
    port, faults = with_faults(original, original.pick([1, 1, 2, 3]))
    kind, expected = REFERENCES[seed % len(REFERENCES)], original.deployed()
    if kind == "actual" and precision != "fp32":
        kind = "model"  # A suspect is held to the exact run, which is not in that precision.
    if (converted := narrowed(port, precision, tmp_path)) is None:
        COUNTS[f"{precision}, not converted"] += 1
        return
    path, actual = converted
    limit = max(LIMITS[precision], WITH_A_CAST * original.has_cast)
    # In a narrow format, the fault itself must show too, and rounding alone changes some labels.
    labels = 0 if precision == "fp32" and not original.has_cast else limit
    differs = min(worst_error(found, expected, labels) for found in (actual, port.deployed())) > limit
    keywords = other_side(original, kind, tmp_path)
    report = verdict(path, **keywords, verdict_only=bool(VERDICT_ONLY)) if differs or not VERDICT_ONLY else None
    if VERDICT_ONLY and report and report.status == "passed":  # A confirmed cause fails a model too.
        report = verdict(path, **keywords)
    status = report.status if report else "not compared" if differs or not VERDICT_ONLY else "not run"
    excused = bool(differs) and status == "passed" and is_a_dump_of_the_port_too(kind, actual, expected, limit)
    outcome = "passed against a dump that is the port's too" if excused else status
    COUNTS[f"{precision}, faulty, outputs {'differ' if differs else 'agree'}, {outcome}"] += 1
    assert not differs or status != "passed" or excused, (kind, faults)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_narrow_copy_that_stays_close_is_quiet(seed, precision, tmp_path):
    original, kind = RandomGraph(seed), REFERENCES[seed % (len(REFERENCES) - 1)]
    converted = narrowed(original, precision, tmp_path)
    if converted is None or worst_error(converted[1], original.deployed()) > LIMITS[precision] / 4:
        COUNTS[f"{precision}, sound, but not converted or not close"] += 1
        return
    report = verdict(converted[0], **other_side(original, kind, tmp_path))
    COUNTS[f"{precision}, sound, {report.status if report else 'not compared'}"] += 1
    if report is None:
        assert kind == "anonymous"
        return
    loud = [
        finding.message
        for finding in report.findings
        if finding.rule == "unexplained-drift" and finding.severity != "note"
    ]
    assert (report.status, errors(report), loud) == ("passed", [], []), (kind, report.failures)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_function_is_never_an_error(seed, tmp_path):
    original, kind = RandomGraph(seed), REFERENCES[seed % len(REFERENCES)]
    path, how = rewritten(original, tmp_path / "port.onnx")
    keywords = other_side(original, kind, tmp_path)
    if worst_error(run_onnx(path, {"x": original.x}), original.deployed()) == np.inf:
        COUNTS["same function, but rounding changed a label"] += 1
        return
    report = verdict(path, **keywords)
    COUNTS[f"same function, {report.status if report else 'not compared'}"] += 1
    if report is None and kind == "anonymous" and len(original.outputs) > 1:
        return  # It does not say which output is which.
    assert report is not None, (kind, how)
    assert (report.status, errors(report)) == ("passed", []), (kind, how, report.failures)


def torch_net():
    return random_net(0, depth=3)


def damaged_net(seed):
    net, random = torch_net(), np.random.default_rng(seed)
    block, size = net[int(random.integers(3))], 10 ** random.uniform(-3.5, 0)
    faults = [
        lambda: setattr(block.bn, "eps", size),
        lambda: setattr(block, "act", torch.nn.LeakyReLU(size)),
        lambda: setattr(block.conv, "padding_mode", "reflect"),
        lambda: block.conv.weight.data.mul_(1 + size),
        lambda: block.bn.running_mean[0].add_(size),
        lambda: net.append(torch.nn.Softmax(1)),
        lambda: None,
    ]
    faults[random.integers(len(faults))]()
    return net


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
@torch.no_grad()
def test_both_hold_for_pytorch(seed, tmp_path):
    kind, x, original, port = TORCH_REFERENCES[seed % 5], sample_inputs(seed), torch_net(), damaged_net(seed)
    keywords = {"ref": tmp_path / "reference.pt"}
    if kind == "traced":
        torch.jit.trace(original, x).save(keywords["ref"])
        keywords["trust"] = True
    elif kind in ("state dict", "weights alone"):
        torch.save(original.state_dict(), keywords["ref"])
        keywords |= {"ref_factory": f"{__name__}:torch_net"} if kind == "state dict" else {}
    else:
        keywords["ref"] = (
            copy.deepcopy(original) if kind == "live" else export(original, tmp_path / "r.onnx", fold=True)
        )
    report, found = verdict(port, inputs=x, **keywords), error(port(x).numpy(), original(x).numpy())
    if kind == "weights alone" and report is None:
        COUNTS["PyTorch, weights alone, not compared"] += 1
        return
    COUNTS[f"PyTorch, outputs {'differ' if found > 1.1 * TOLERANCE else 'agree'}, {report.status}"] += 1
    assert found <= 1.1 * TOLERANCE or report.status == "failed"
    assert found or errors(report) == []
