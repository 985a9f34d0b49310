"""Real architectures, trained with each cause of stale statistics and with none. Each takes about a minute."""

import copy

import pytest
import torch

import bndiag
from tests import digits
from tests.reading import alarms, only

pytestmark = pytest.mark.slow
COSTLY, LEARNT = 0.05, 0.5
"""MobileNetV3 learns nothing from batches of one, and a net at chance has no accuracy to lose."""


def loss_of_accuracy(net, x, y):
    """Against the better of all the samples' statistics and each one's own, as torch computes them."""
    training = copy.deepcopy(net).train()
    runs = net(x), training(x), torch.cat([training(sample) for sample in x.split(1)])
    stored, *others = ((scores.argmax(1) == y).double().mean().item() for scores in runs)
    return max(others) - stored if max(others) > LEARNT else 0


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("cause", digits.CAUSES)
@pytest.mark.parametrize("architecture", digits.ARCHITECTURES)
def test_a_costly_fault_is_an_error_with_its_cause(architecture, cause, seed):
    net, (x, y) = digits.trained(architecture, cause, seed), digits.held_out(cause, seed)
    report = bndiag.scan(net, x, labels=y).models[0]
    if cause == "sound":
        assert alarms(report) == alarms(bndiag.scan(net, x).models[0]) == []
    elif loss_of_accuracy(net, x, y) >= COSTLY:
        finding = only(report, "stale-statistics")
        assert (finding.severity, finding.cause) == ("error", cause)
    else:
        pytest.skip("the fault costs less than five points, or the net has learnt nothing")
