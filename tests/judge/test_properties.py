"""What a verdict promises, over random graphs and faults. onnxruntime and torch say what is true.

BNDIAG_GRAPHS sets the number of graphs for each property; `-s` prints what came of them.
"""

import copy
import os
from collections import Counter

import numpy as np
import onnx
import pytest
import torch

import bndiag
from bndiag import BndiagError
from tests.graphs import run_onnx
from tests.ports import export, random_net, sample_inputs
from tests.random_graphs import RandomGraph, rewritten, with_faults
from tests.references import error, other_side, worst_error

QUICK = int(os.environ.get("BNDIAG_GRAPHS", "10"))
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(max(QUICK, 48))]
TOLERANCE, WITH_A_CAST = 1e-4, 1e-2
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
    assert [each for each in report.skipped if each.what == "the search for causes"] == []
    return report


def errors(report):
    return [(each.rule, each.layer, each.message) for each in report.findings if each.severity == "error"]


def a_dump_cannot_tell(kind, report, actual, expected, keywords):
    """The limit of docs/compare.md that applies, if one does."""
    if kind in ("model", "bndiag dump"):
        return None
    if report.coverage.compared == "inner-tensors":
        return "it seems to stop early" if kind == "anonymous" else None
    dump = keywords.get("ref", keywords.get("actual"))
    tensors = [np.load(each) for each in dump.iterdir()] if kind == "folder" else dump.values()
    tensors = expected if len(actual) == len(expected) and kind != "anonymous" else tensors
    forms = [form for each in tensors for form in (each, np.moveaxis(each, 1, -1), np.moveaxis(each, -1, 1))]
    if any(min(error(each.squeeze(), form.squeeze()) for form in forms) > WITH_A_CAST for each in actual):
        return None
    if len(actual) > len(expected) or (kind == "anonymous" and len(expected) > 1):
        return "it does not say which tensors are outputs"
    reshaped = [(a, b) for a, b in zip(actual, expected, strict=False) if a.shape != b.shape]
    return "another layout" if reshaped and len(actual) == len(expected) else None


@pytest.mark.parametrize("seed", SEEDS)
def test_outputs_that_differ_never_pass(seed, tmp_path):
    original = RandomGraph(seed)
    port, faults = with_faults(original, original.pick([1, 1, 2, 3]))
    kind = REFERENCES[seed % len(REFERENCES)]
    onnx.save(port.model(), tmp_path / "port.onnx")
    report = verdict(tmp_path / "port.onnx", **(keywords := other_side(original, kind, tmp_path)))
    actual, expected = port.deployed(), original.deployed()
    differs = worst_error(actual, expected) > (WITH_A_CAST if original.has_cast else 1.1 * TOLERANCE)
    status = report.status if report else "not compared"
    excused = bool(differs) and status == "passed" and a_dump_cannot_tell(kind, report, actual, expected, keywords)
    COUNTS[f"faulty, outputs {'differ' if differs else 'agree'}, {status}{f' ({excused})' if excused else ''}"] += 1
    assert not differs or status != "passed" or excused, (kind, faults)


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
        keywords |= {"ref_factory": f"{__name__}:torch_net"} if kind == "state dict" else {"strict": True}
    else:
        keywords["ref"] = (
            copy.deepcopy(original) if kind == "live" else export(original, tmp_path / "r.onnx", fold=True)
        )
    report, found = verdict(port, inputs=x, **keywords), error(port(x).numpy(), original(x).numpy())
    COUNTS[f"PyTorch, outputs {'differ' if found > 1.1 * TOLERANCE else 'agree'}, {report.status}"] += 1
    assert found <= 1.1 * TOLERANCE or report.status == "failed"
    assert found or errors(report) == []
