"""Folds that are wrong: what scan and compare call them, and what fix makes of them."""

import numpy as np
import onnx
import pytest

import bndiag
from tests.folds import STEPS, Net, X, halved, right_fold
from tests.graphs import run_onnx
from tests.reading import alarms, causes, compared, scanned, skipped_text

NET = Net()


def with_gain(formula):
    def fold(p, own):
        gain = formula(p["scale"], p["variance"], p["epsilon"])
        return gain, (own - p["mean"]) * gain + p["bias"]

    return fold


def with_bias(formula):
    def fold(p, own):
        gain = right_fold(p, own)[0]
        return gain, formula(own, p["mean"], p["bias"], gain)

    return fold


FAULTS = {
    ("epsilon-mismatch", "epsilon"): {"epsilon": 0.03},
    ("epsilon-formula", "outside-root"): with_gain(lambda scale, variance, _: scale / (np.sqrt(variance) + 0.01)),
    ("fold-mismatch", "root-not-taken"): with_gain(lambda scale, variance, epsilon: scale / (variance + epsilon)),
    ("fold-mismatch", "scale-ignored"): with_gain(lambda _, variance, epsilon: 1 / np.sqrt(variance + epsilon)),
    ("fold-mismatch", "sign-lost"): with_gain(
        lambda scale, variance, epsilon: abs(scale) / np.sqrt(variance + epsilon)
    ),
    ("fold-mismatch", "conv-bias-dropped"): with_bias(lambda own, mean, bias, gain: bias - mean * gain),
    ("fold-mismatch", "conv-bias-not-scaled"): with_bias(lambda own, mean, bias, gain: own + bias - mean * gain),
    ("fold-mismatch", "mean-ignored"): with_bias(lambda own, mean, bias, gain: own * gain + bias),
    ("fold-mismatch", "mean-added"): with_bias(lambda own, mean, bias, gain: (own + mean) * gain + bias),
    ("fold-mismatch", "bias-ignored"): with_bias(lambda own, mean, bias, gain: (own - mean) * gain),
    ("parameter-mismatch", "swapped"): lambda p, own: right_fold(p | {"scale": p["bias"], "bias": p["scale"]}, own),
    ("parameter-mismatch", "values"): with_gain(lambda s, v, e: s / np.sqrt(v * np.linspace(1, 2, len(v)) + e)),
}
CASES = [(name, *fault) for name in STEPS for fault in FAULTS if NET.biases[name].any() or "conv-bias" not in fault[1]]


def error_of(path):
    expected = NET.kept().run(X)[0]
    return np.linalg.norm(run_onnx(path, {"x": X})[0] - expected) / np.linalg.norm(expected)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize(("name", "rule", "cause"), CASES)
def test_the_wrong_term_is_named_from_the_weights(name, rule, cause, tmp_path):
    path = NET.folded(**{name: FAULTS[rule, cause]}).save(tmp_path)
    assert causes(scanned(path, source=NET.original(tmp_path), static=True)) == [(rule, f"{name}_bn", cause)]


@pytest.mark.parametrize(("name", "rule", "cause"), CASES[::5])
def test_compare_confirms_it_and_fix_folds_again(name, rule, cause, tmp_path):
    path, original = NET.folded(**{name: FAULTS[rule, cause]}).save(tmp_path), NET.original(tmp_path)
    report = compared(path, X, ref=original)
    assert causes(report) == [(rule, name, cause)]
    assert f"{name}_bn" in report.findings[0].message
    assert "the drift falls from" in report.findings[0].message
    for options in ({"ref": original}, {"source": original})[: 1 if cause == "values" else 2]:
        fixed = bndiag.fix(path, tmp_path / "fixed.onnx", X, force=True, device="cpu", **options).models[0]
        assert (fixed.status, error_of(tmp_path / "fixed.onnx") < 1e-5) == ("passed", True)
        assert operators(tmp_path / "fixed.onnx") in (
            operators(path),
            operators(NET.folded().save(tmp_path / "m.onnx")),
        )


@pytest.mark.parametrize(("name", "rule", "cause"), CASES[1::7])
def test_a_bare_state_dict_is_enough(name, rule, cause, tmp_path):
    path = NET.folded(**{name: FAULTS[rule, cause]}).save(tmp_path)
    assert causes(compared(path, X, ref=NET.checkpoint(tmp_path), assume_epsilon=1e-3)) == [(rule, name, cause)]


@pytest.mark.parametrize("narrow", [False, True])
def test_a_right_fold_passes_against_every_reference(narrow, tmp_path):
    path = halved(NET.folded(), tmp_path / "half.onnx") if narrow else NET.folded().save(tmp_path)
    weights = NET.checkpoint(tmp_path)
    for options in ({"ref": NET.original(tmp_path)}, {"ref": NET.dump()}, {"ref": NET.dump(), "source": weights}):
        report = compared(path, X, strict=True, **options)
        assert (report.status, skipped_text(report), alarms(report)) == ("passed", "", [])
    report = compared(path, ref=weights, static=True)
    assert (report.status, len(report.layers), alarms(report)) == ("passed", 6, [])


def test_other_weights_beside_the_folds_fail_against_a_state_dict(tmp_path):
    graph = NET.folded()
    graph.add("MatMul", graph.nodes[-1].output[0], graph.constant(np.float32(X[0, 0].reshape(12, 3)), "head.weight"))
    weights = NET.checkpoint(tmp_path, NET.tensors() | {"head.weight": X[1, 0].reshape(3, 12)})
    assert causes(compared(graph.save(tmp_path), X, ref=weights)) == [("weight-mismatch", None, "not-loaded")]


@pytest.mark.parametrize("reference", ["model", "dump", "outputs"])
def test_several_faults_at_once(reference, tmp_path):
    faults = {"stem": FAULTS["fold-mismatch", "mean-added"], "up": {"epsilon": 0.03}}
    graph, original = NET.folded(**faults), NET.original(tmp_path)
    next(node for node in graph.nodes if node.name == "depthwise_relu").op_type = "Elu"
    dump = NET.dump() if reference == "dump" else {key: NET.dump()[key] for key in ("input", "output")}
    options = {"ref": original} if reference == "model" else {"ref": dump, "source": original}
    report, suffix = compared(graph.save(tmp_path), X, **options), "" if reference == "model" else "_bn"
    assert sorted(finding[:2] for finding in causes(report)) == [
        ("activation-mismatch", "depthwise_relu"),
        ("epsilon-mismatch", f"up{suffix}"),
        ("fold-mismatch", f"stem{suffix}"),
    ]
    bndiag.fix(tmp_path / "model.onnx", tmp_path / "fixed.onnx", X, device="cpu", **options)
    assert error_of(tmp_path / "fixed.onnx") < 1e-5


def test_a_folded_step_can_be_wrong_in_other_ways_too(tmp_path):
    graph = NET.folded(stem={"epsilon": 0.03})
    graph.weights["stem.weight"] = np.ascontiguousarray(graph.weights["stem.weight"].swapaxes(2, 3))
    graph.nodes.remove(next(node for node in graph.nodes if node.name == "up_relu"))
    next(node for node in graph.nodes if node.name == "flatten").input[0] = "up_out"
    report = compared(graph.save(tmp_path), X, ref=NET.original(tmp_path))
    assert {finding[0] for finding in causes(report)} == {"epsilon-mismatch", "weight-layout", "activation-mismatch"}


def test_one_mistake_in_every_fold_is_one_finding(tmp_path):
    path, original = (
        NET.folded(**dict.fromkeys(STEPS, FAULTS["fold-mismatch", "mean-added"])).save(tmp_path),
        NET.original(tmp_path),
    )
    for report in (scanned(path, source=original, static=True), compared(path, X, ref=original)):
        assert (causes(report), len(report.findings[0].steps)) == ([("fold-mismatch", None, "mean-added")], 6)


def test_weights_that_make_up_for_each_other_are_no_fault(tmp_path):
    """As cross-layer equalisation leaves them."""
    graph, factors = NET.folded(), np.float32(2.0 ** np.arange(-4, 4))
    graph.weights["stem.weight"] *= factors[:, None, None, None]
    graph.weights["stem.bias"] *= factors
    graph.weights["depthwise.weight"] /= factors[:, None, None, None]
    assert compared(graph.save(tmp_path), X, ref=NET.original(tmp_path)).coverage.different == ()


@pytest.mark.slow
def test_without_a_source_fix_still_folds_the_correction_in(tmp_path):
    path = NET.folded(up=FAULTS["fold-mismatch", "root-not-taken"], alone=FAULTS["fold-mismatch", "mean-added"]).save(
        tmp_path
    )
    bndiag.fix(path, tmp_path / "fixed.onnx", ref=NET.dump(), device="cpu")
    assert (operators(tmp_path / "fixed.onnx"), error_of(tmp_path / "fixed.onnx") < 1e-5) == (operators(path), True)


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.slow
def test_a_dump_made_in_training_mode_is_no_wrong_fold(with_source, tmp_path):
    net = Net()
    for name in STEPS:  # the statistics of the batch, layer by layer
        graph = net.kept()
        (seen,) = graph.run(X, next(node.input[0] for node in graph.nodes if node.name == f"{name}_bn"))
        axes = (0, *range(2, seen.ndim))
        net.norms[name] |= {"mean": seen.mean(axes), "variance": seen.var(axes)}
    source = NET.checkpoint(tmp_path) if with_source else None
    report = compared(NET.folded().save(tmp_path), ref=net.dump(), source=source)
    assert causes(report) == [("batch-statistics", None, "other-side-training")]


@pytest.mark.parametrize("cause", ["epsilon", "root-not-taken", "mean-added", "values"])
@pytest.mark.slow
def test_a_mistake_in_every_fold_is_not_called_training_mode(cause, tmp_path):
    fault = next(each for key, each in FAULTS.items() if key[1] == cause)
    report = compared(NET.folded(**dict.fromkeys(STEPS, fault)).save(tmp_path), ref=NET.dump())
    assert {finding[0] for finding in causes(report)} == {"fold-mismatch"}


@pytest.mark.gpu
def test_a_folded_model_is_compared_and_fixed_on_a_gpu(tmp_path):
    path = NET.folded(up={"epsilon": 0.03}, alone=FAULTS["fold-mismatch", "mean-added"]).save(tmp_path)
    report = compared(path, ref=NET.dump(), source=NET.checkpoint(tmp_path), device="cuda")
    assert sorted(finding[1] for finding in causes(report)) == ["alone_bn", "up_bn"]
    bndiag.fix(path, tmp_path / "fixed.onnx", X, ref=NET.original(tmp_path), device="cuda")
    assert error_of(tmp_path / "fixed.onnx") < 1e-5


def test_a_filter_that_is_lost_is_taken_from_the_reference(tmp_path):
    path = NET.folded(stem=with_gain(lambda s, v, e: s / np.sqrt(v + e) * (np.arange(8) > 0))).save(tmp_path)
    bndiag.fix(path, tmp_path / "fixed.onnx", X, ref=NET.original(tmp_path), device="cpu")
    assert error_of(tmp_path / "fixed.onnx") < 1e-5
