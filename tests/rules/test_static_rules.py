"""Each rule on the stored statistics: a case that fires, with its message, and a near miss."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.graphs import Graph, chain
from tests.nets import small_net
from tests.reading import findings, only, scanned

HALF = {"dtype": np.float16}
FIRES = [
    ("non-finite-statistics", "error", {"mean": {1: np.inf}, "variance": {3: np.nan}}, (1, 3),
     "2 of 4 channels hold NaN or Inf: mean is inf at channel 1, variance is nan at channel 3"),
    ("negative-variance", "error", {"variance": {2: -2.1e-3}}, (2,),
     "1 of 4 channels have a negative variance, worst -2.1e-03 at channel 2; epsilon 1e-05 does not cover it"),
    ("negative-variance", "warning", {"variance": {0: -1e-7}}, (0,),
     "1 of 4 channels have a negative variance, worst -1.0e-07 at channel 0; epsilon 1e-05 still covers it"),
    ("zero-denominator", "error", {"variance": {1: 0}, "epsilon": 0.0}, (1,),
     "1 of 4 channels divide by zero: variance 0.0e+00 at channel 1, with epsilon 0"),
    ("zero-denominator", "note", {"variance": {1: 1e-9}, "epsilon": 1e-8}, (1,),
     "1 of 4 channels divide by zero once rounded to fp16: variance 1.0e-09 at channel 1, with epsilon 1e-08"),
    ("zero-denominator", "error", {"variance": {1: 1e-9}, "epsilon": 1e-8, "precision": "fp16"}, (1,),
     "1 of 4 channels divide by zero once rounded to fp16: variance 1.0e-09 at channel 1, with epsilon 1e-08"),
    ("subnormal-variance", "note", {"variance": {0: 1e-40, 1: 1.2e-37}}, (0,),
     "1 of 4 channels have a subnormal variance, down to 1.0e-40 at channel 0; epsilon 1e-05 covers it"),
    ("subnormal-variance", "error", {"variance": {0: 1e-40}, "epsilon": 0.0}, (0,),
     "1 of 4 channels have a subnormal variance, down to 1.0e-40 at channel 0; epsilon 0 does not cover it"),
    ("subnormal-variance", "note", {"variance": {0: 3e-5}, **HALF}, (0,),
     "1 of 4 channels have a subnormal variance, down to 3.0e-05 at channel 0"),
    ("dead-channel", "note", {"variance": {0: 9e-6, 3: 1.2e-37}}, (0, 3),
     "2 of 4 channels have a variance below epsilon 1e-05, down to 1.2e-37 at channel 3"),
    ("cancellation", "warning", {"mean": {2: 33}, "variance": {2: 1}, "scale": {2: 1}}, (2,),
     "1 of 4 channels lose digits: at channel 2, mean * gain is 33 times the output's size (mean 33, variance 1)"),
    ("precision-overflow", "note", {"variance": {1: 1e6}}, (1,),
     "1 of 4 channels would overflow fp16, which ends at 65504: variance 1.0e+06 at channel 1"),
    ("precision-overflow", "error", {"variance": {1: 1e6}, "precision": "fp16"}, (1,),
     "1 of 4 channels overflow fp16, which ends at 65504: variance 1.0e+06 at channel 1"),
    ("precision-overflow", "error", {"variance": {0: 1e4, 1: 1e4}, **HALF}, (0, 1),
     "2 of 4 channels have a variance of exactly 10000, the model's largest, which is where "
     "onnxconverter-common clamps for fp16"),
    ("subnormal-parameters", "note", {"scale": {0: 1e-41}, "bias": {2: -1e-42}}, (0, 2),
     "2 of 4 channels have a subnormal scale or bias, down to 1.0e-41 at channel 0"),
    ("batch-statistics", "warning", {"training_mode": 1, "outputs": ["y", "a", "b"]}, (),
     "it is in training mode, so all 4 channels use each batch's own mean and variance"),
    ("untrained-statistics", "warning", {"mean": np.zeros(4, "f"), "variance": np.ones(4, "f")}, (),
     "all 4 channels still have mean 0 and variance 1"),
]  # fmt: skip
NEAR_MISSES = [
    ("non-finite-statistics", {"variance": {0: 3e38}}),
    ("negative-variance", {"variance": {0: -0.0}}),
    ("zero-denominator", {"epsilon": 0.0}),
    ("zero-denominator", {"variance": {0: 0}, "precision": "fp16"}),
    ("subnormal-variance", {"variance": {0: 1.2e-37, 1: 0}}),
    ("dead-channel", {"variance": {0: 1.1e-5}}),
    ("cancellation", {"mean": {2: 31}, "variance": {2: 1}, "scale": {2: 1}}),
    ("cancellation", {"mean": {2: 5}, "variance": {2: 0}, "scale": {2: 0}, "bias": {2: 0}}),
    ("cancellation", {"mean": {2: 0}, "variance": {2: 1.2e-37}}),
    ("precision-overflow", {"variance": {1: 65000}, "precision": "fp16"}),
    ("precision-overflow", {"variance": {0: 1e4, 1: 2e4}, **HALF}),
    ("subnormal-parameters", {"bias": {0: 1e-6}, **HALF}),
    ("batch-statistics", {"training_mode": 0}),
    ("untrained-statistics", {"mean": np.zeros(4, "f")}),
    ("no-batch-norm", {}),
]


def static_report(path, dtype=np.float32, precision=None, **changes):
    graph = Graph(dtype=dtype)
    graph.norm("x", **changes)
    return scanned(graph.save(path), static=True, precision=precision)


@pytest.mark.parametrize(("rule", "severity", "changes", "channels", "message"), FIRES)
def test_fires(tmp_path, rule, severity, changes, channels, message):
    finding = only(static_report(tmp_path, **changes), rule)
    assert (finding.severity, finding.layer, finding.channels, finding.message) == (severity, "bn", channels, message)
    assert finding.remedy


@pytest.mark.parametrize(("rule", "changes"), NEAR_MISSES)
def test_stays_quiet(tmp_path, rule, changes):
    assert findings(static_report(tmp_path, **changes), rule) == []


def test_stored_statistics_break_no_layer_in_training_mode(tmp_path):
    report = static_report(tmp_path, variance={0: -1}, training_mode=1, outputs=["y", "a", "b"])
    assert only(report, "negative-variance").severity == "warning"


@pytest.mark.parametrize(
    ("epsilons", "expected"),
    [
        ([1e-3, 1e-3, 1e-5, 1e-3], [("warning", "bn2", "it uses epsilon 1e-05, where 3 other layers use 0.001")]),
        ([1e-5] * 4 + [1e-3] * 3,
         [("note", "bn4", "3 layers, from this one on, use epsilon 0.001, where 4 other layers use 1e-05")]),
        ([1e-5, 1.001e-5, 1e-5], []),
    ],
)  # fmt: skip
def test_an_epsilon_unlike_its_siblings(tmp_path, epsilons, expected):
    graph, x = Graph(), "x"
    for index, epsilon in enumerate(epsilons):
        x = graph.norm(x, f"bn{index}", epsilon=epsilon)
    found = findings(scanned(graph.save(tmp_path), static=True), "epsilon-mismatch")
    assert [(each.severity, each.layer, each.message) for each in found] == expected


@pytest.mark.parametrize(("variance", "fires"), [(0, True), (0.01, False)])
def test_a_fold_that_widens_the_weights(tmp_path, variance, fires):
    graph = chain(channels=8)
    graph.weights["bn1.variance"][5] = variance
    found = findings(scanned(graph.save(tmp_path), static=True), "folded-weight-range")
    assert [(each.layer, each.channels, "into conv1," in each.message) for each in found] == [
        ("bn1", (5,), True)
    ] * fires


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_weights_alone_say_that_the_convolution_is_assumed(tmp_path, save):
    state = small_net().state_dict()
    state["4.running_var"][2] = 0
    save(state, tmp_path / "net")
    assert "into 3, which is assumed" in only(scanned(tmp_path / "net", static=True), "folded-weight-range").message
