"""Up to three steps of a real architecture's export are changed, removed or inserted, and held against its module.

BNDIAG_GRAPHS sets the number of cases for each architecture under `-m slow`; `-s` prints what came of them.
"""

import os
from collections import Counter

import numpy as np
import onnx
import pytest

import bndiag
from tests.architectures import QUICK, SLOW, architecture
from tests.graphs import run_onnx
from tests.mutations import mutated

CASES = int(os.environ.get("BNDIAG_GRAPHS", "9"))
VISIBLE, SOUND = 2e-3, 1e-4
NEAR = 3
"""A finding may be so many nodes from the fault, since a norm or an activation that is written out is one step."""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    found = {}

    def export(name):
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        return found.get(name) or found.setdefault(name, onnx.load(architecture(name).export(path)))

    return export


def _is_visible(real, new, old):
    feeds = {given.name: real.inputs[given.name].numpy() for given in old.graph.input}
    try:
        onnx.checker.check_model(new, full_check=True)
        (actual, *_), (expected, *_) = run_onnx(new, feeds), run_onnx(old, feeds)
    except Exception:  # The mutation has left no valid model.
        return False
    fits = actual.shape == expected.shape and np.isfinite(actual).all()
    return fits and np.linalg.norm(actual - expected) > VISIBLE * np.linalg.norm(expected)


def _around(model, names):
    nodes, found = model.graph.node, set(names)
    for _ in range(NEAR - 1):
        values = {value for node in nodes if node.name in found for value in (*node.input, *node.output)}
        values -= {tensor.name for tensor in model.graph.initializer}
        found |= {node.name for node in nodes if not values.isdisjoint((*node.input, *node.output))}
    return found


def outcome(name, export, seed, folder, repairs=True):
    real = architecture(name)
    model, planted = mutated(export, seed, 1 + seed % 3, lambda new, old: _is_visible(real, new, old))
    onnx.save(model, port := folder / "port.onnx")
    (report,) = bndiag.compare(port, real.inputs, ref=real.net, device="cpu").models
    assert report.status == "failed"
    assert [skip for skip in report.skipped if skip.kind == "explanation"] == []
    errors = [
        finding for finding in report.findings if finding.severity == "error" and finding.rule != "optimization-error"
    ]
    places = [_around(model, nodes) for _, nodes in planted]
    blamed = [{finding.layer, *finding.steps} for finding in errors if finding.rule != "unexplained-drift"]
    if any(all(steps.isdisjoint(place) for place in places) for steps in blamed):
        return "wrong place", planted, errors
    if any(all(steps.isdisjoint(place) for steps in blamed) for place in places):
        return "not all named", planted, errors
    if len(errors) > len(planted):
        return "too many findings", planted, errors
    if repairs:
        try:
            bndiag.fix(port, folder / "fixed.onnx", real.inputs, ref=real.net, device="cpu", force=True)
        except bndiag.BndiagError as error:
            return "not repaired", planted, [*errors, error]
        if not real.drift(folder / "fixed.onnx") < SOUND:
            return "not repaired", planted, errors
    return "right", planted, errors


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("name", QUICK)
def test_each_fault_is_named_once(name, seed, exports, tmp_path):
    found, planted, errors = outcome(name, exports(name), seed, tmp_path, repairs=seed == 2)
    assert found == "right", (planted, errors)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK | SLOW)
def test_nearly_all_are_named_and_repaired(name, exports, tmp_path):
    counts = Counter(outcome(name, exports(name), seed, tmp_path)[0] for seed in range(100, 100 + CASES))
    print(f"\n{name}: {dict(counts)}")
    assert CASES - counts["right"] <= max(1, CASES // 10)
