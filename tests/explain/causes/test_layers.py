"""Each cause, planted in random nets, is found at its layer from each kind of dump."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.ports import DAMAGE, FORMULAS, KEPT, damaged, export, other_side, random_net, sample_inputs, swap, usual
from tests.reading import alarms, causes, compared, only

SEEDS = [1, pytest.param(2, marks=pytest.mark.slow)]


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("seed", range(6))
def test_no_alarm_on_an_unfaulted_net(seed, kept):
    report = compared(random_net(seed), ref=other_side(random_net(seed), sample_inputs(seed), kept=kept))
    assert (report.status, alarms(report), report.comparisons[0].unmatched) == ("passed", [], ())
    assert report.drift.relative_error < 3e-6


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("fault", [*FORMULAS, *DAMAGE])
@pytest.mark.parametrize("seed", SEEDS)
def test_one_fault(seed, fault, kept):
    net, index = random_net(seed), (seed + len(fault) + len(kept)) % 5
    change, rule, cause, *epsilon = (FORMULAS | DAMAGE)[fault]
    model = damaged(net, change, index) if fault in DAMAGE else net
    dump = other_side(net, sample_inputs(seed), {} if fault in DAMAGE else {index: change}, kept)
    report = compared(model, ref=dump)
    assert (report.status, causes(report)) == ("failed", [(rule, f"{index}.bn", cause)])
    assert (report.findings[0].rule, report.layers[0].id) == (rule, f"{index}.bn")
    if epsilon and epsilon[0] is not None:
        assert report.findings[0].fitted_epsilon == pytest.approx(epsilon[0], rel=0.01)


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("fault", ["epsilon", "outside", "batch", "swapped"])
def test_a_fault_in_every_layer_is_reported_once(fault, kept):
    net = random_net(3)
    change, rule, cause, *_ = (FORMULAS | DAMAGE)[fault]
    model = damaged(net, change, *range(5)) if fault in DAMAGE else net
    report = compared(
        model, ref=other_side(net, sample_inputs(3), {} if fault in DAMAGE else dict.fromkeys(range(5), change), kept)
    )
    assert causes(report) == [(rule, None, cause)]
    assert "all 5 layers" in report.findings[0].message


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.slow
def test_two_faults_are_two_findings_the_larger_first(kept):
    net = random_net(4)
    report = compared(damaged(net, swap, 3), ref=other_side(net, sample_inputs(4), {1: FORMULAS["epsilon"][0]}, kept))
    assert causes(report) == [("parameter-mismatch", "3.bn", "swapped"), ("epsilon-mismatch", "1.bn", "epsilon")]
    assert "With all 2 differences corrected" in report.drift.summary


def test_the_message_names_the_framework_and_the_drift_that_is_left():
    net, x = random_net(0), sample_inputs(0)
    dump = other_side(net, x, {2: FORMULAS["epsilon"][0]})
    report = compared(net, ref=dump)
    expected = np.linalg.norm(net(x).detach() - torch.tensor(dump["result"])) / np.linalg.norm(dump["result"])
    assert report.drift.relative_error == pytest.approx(expected, rel=1e-3)
    start, _, left = report.findings[0].message.rpartition(" to ")
    assert start == (
        "this layer uses epsilon 1e-05, but the reference behaves as 0.001 (the default of Keras and TensorFlow); "
        f"with that change the drift falls from {expected:.1e}"
    )
    assert float(left) < 1e-6
    assert report.layers[0].share == pytest.approx(1, abs=1e-3)


def test_a_confirmed_cause_fails_within_tolerance_too():
    net = random_net(0)
    report = compared(net, ref=other_side(net, sample_inputs(0), {2: FORMULAS["epsilon"][0]}), tolerance=1)
    assert report.status == "failed"


@pytest.mark.parametrize("kept", ["norms", "ends"])
@torch.no_grad()
@pytest.mark.slow
def test_variances_that_a_converter_clamped(kept):
    net = random_net(0)
    for tensor, power in (
        (net[2].conv.weight, 1),
        (net[2].conv.bias, 1),
        (net[2].bn.running_mean, 1),
        (net[2].bn.running_var, 2),
    ):
        tensor[[1, 4]] *= 5e3**power
    report = compared(
        damaged(net, lambda bn: bn.running_var.clamp_(max=1e4), 2), ref=other_side(net, sample_inputs(0), kept=kept)
    )
    assert causes(report) == [("parameter-mismatch", "2.bn", "clamped")]
    assert report.findings[0].channels == (1, 4)


@pytest.mark.parametrize("kept", ["norms", "relus", "ends"])
@torch.no_grad()
def test_epsilon_zero_in_the_model_gives_nan_and_is_still_fitted(tmp_path, kept):
    net = random_net(0)
    net[1].conv.weight[2] = net[1].conv.bias[2] = net[1].bn.running_mean[2] = net[1].bn.running_var[2] = 0
    port = damaged(net, lambda bn: setattr(bn, "eps", 1e-60), 1)  # 0 as a float32 attribute
    report = compared(export(port, tmp_path / "port.onnx"), ref=other_side(net, sample_inputs(0), kept=kept))
    assert report.findings[0].rule == "epsilon-mismatch"
    assert report.findings[0].fitted_epsilon == pytest.approx(1e-5, rel=0.01)
    assert "falls from nan" in report.findings[0].message


@torch.no_grad()
def constant_channel_net():
    net = random_net(0)
    net[0].conv.weight[2], net[0].bn.running_var[2], net[0].bn.bias[2] = 0, 1.2e-37, 0.3
    net[0].conv.bias[2] = net[0].bn.running_mean[2] = 900.7
    return net


@pytest.mark.parametrize("kept", ["all", "ends"])
def test_cancellation_in_the_models_own_runtime(kept):
    net = constant_channel_net()
    report = compared(net, ref=other_side(net, sample_inputs(0), kept=kept))
    assert causes(report) == [("cancellation", "0.bn", None)]
    assert "exact run is within" in report.drift.summary


@pytest.mark.parametrize("kept", ["all", "relus", "ends"])
def test_cancellation_in_the_other_sides_kernel(kept):
    def scale_and_shift(x, scale, bias, mean, variance):
        gain = scale / (variance + 1e-5).sqrt()
        return x * gain + (bias - mean * gain)

    net = constant_channel_net()
    report = compared(net, actual=other_side(net, sample_inputs(0), {0: scale_and_shift}, kept))
    assert (causes(report), report.findings[0].channels) == ([("cancellation", "0.bn", "kernel")], (2,))


def in_tf32(conv, x):
    return functional.conv2d(x.half().float(), conv.weight.half().float(), conv.bias, 1, 1, 1, conv.groups)


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("precision", ["tf32", "fp16", "bf16"])
@pytest.mark.slow
def test_plain_rounding_blames_no_layer(precision, kept):
    net, x = random_net(1), sample_inputs(1)
    if precision == "tf32":
        dump = other_side(net, x, kept=kept, convolve=in_tf32)
    else:
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16
        wide = dict.fromkeys(range(5), lambda *operands: usual(*(each.float() for each in operands)).to(dtype))
        dump = other_side(copy.deepcopy(net).to(dtype), x.to(dtype), wide, kept)
    report = compared(net, ref=dump)
    assert (report.status, causes(report)) == ("failed", [])
    assert (report.findings[0].rule, report.findings[0].cause) == ("rounding-noise", precision)
    assert compared(net, ref=dump, tolerance=0.1).status == "passed"


@pytest.mark.parametrize("kept", ["all", "norms"])
def test_a_fault_is_told_from_tf32_noise(kept):
    net = random_net(1)
    report = compared(net, ref=other_side(net, sample_inputs(1), {2: FORMULAS["epsilon"][0]}, kept, convolve=in_tf32))
    assert causes(report) == [("epsilon-mismatch", "2.bn", "epsilon")]
    assert only(report, "rounding-noise").cause == "tf32"


@pytest.mark.parametrize("size", [1e-3, 0.1, 5])
@pytest.mark.parametrize(("kept", "place"), [("all", "2.conv"), ("norms", "2.bn"), ("ends", "7")])
@torch.no_grad()
@pytest.mark.slow
def test_what_fits_nothing_is_unexplained_at_the_first_step_that_departs(kept, place, size):
    net, port = random_net(0), random_net(0)
    port[2].conv.weight *= 1 + size * torch.randn_like(port[2].conv.weight)
    report = compared(port, ref=other_side(net, sample_inputs(0), kept=kept))
    assert causes(report) == [("unexplained-drift", place, "unexplained")]


@pytest.mark.parametrize("kept", ["all", "norms", "relus"])
@torch.no_grad()
@pytest.mark.slow
def test_a_folded_model_is_compared_by_gain_and_shift(tmp_path, kept):
    net, x = random_net(2), sample_inputs(2)
    dump = other_side(net, x, kept=kept)
    clean = compared(export(net, tmp_path / "clean.onnx", fold=True), ref=dump)
    assert (clean.status, clean.layers, alarms(clean)) == ("passed", (), [])
    assert clean.comparisons[0].coverage == {"products": (6, 6)}
    for damage in (lambda bn: bn.bias[:3].add_(0.4), lambda bn: setattr(bn, "eps", 1e-3), swap):
        report = compared(export(damaged(net, damage, 2), tmp_path / "port.onnx", fold=True), ref=dump)
        assert [finding[:2] for finding in causes(report)] == [("fold-mismatch", "/2/conv/Conv")]


def test_a_dump_of_convolutions_alone_does_not_pass_for_a_wrong_fold(tmp_path):
    net = random_net(2)
    dump = other_side(net, sample_inputs(2))
    dump = {key: each for key, each in dump.items() if key[0] != "t" or int(key[1:]) % 3 == 1}
    assert compared(export(net, tmp_path / "clean.onnx", fold=True), ref=dump).status == "passed"


def test_a_saturated_softmax_does_not_hide_a_wrong_epsilon():
    net = random_net(0).append(torch.nn.Softmax(1))
    with torch.no_grad():
        net[7].bias[0] += 25
    report = compared(net, ref=other_side(net, sample_inputs(0), {1: FORMULAS["epsilon"][0]}, "ends"))
    assert causes(report) == [("epsilon-mismatch", "1.bn", "epsilon")]
