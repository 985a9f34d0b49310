"""Modules as people write them. The expected drift comes from running the module itself in float64."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from bndiag import BndiagError
from tests.nets import BatchNormAct2d, FrozenBatchNorm2d, Wrapped, batch, randomized, small_net
from tests.reading import alarms, layer, scanned, skipped_text


@torch.no_grad()
def true_drift(net, x):
    actual, exact = net(x.clone()), copy.deepcopy(net).double()(x.double())
    return ((actual - exact).norm() / exact.norm()).item()


def assert_followed(net, x=None, **options):
    x = batch() if x is None else x
    report = scanned(net, x, **options)
    assert skipped_text(report) == ""
    assert report.drift.outputs[0].traced_error == pytest.approx(true_drift(net, x), rel=1e-3)
    assert report.drift.explained == pytest.approx(1, abs=0.02)
    return report


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x.sigmoid()


def residual_in_place(net, x):
    y = net.conv(x)
    z = net.bn(y)
    z += y
    y.mul_(2)
    return net.head(z.relu_()) + y


def write_through_views(net, x):
    y = net.bn(net.conv(x))
    earlier_view = y.permute(0, 2, 3, 1)
    y[:, :2] = y[:, :2].sigmoid() * 3
    y[..., ::2].add_(1)
    return earlier_view.flatten(1).cumsum(1)


def fill_an_empty_tensor(net, x):
    y = net.bn(net.conv(x))
    out = y.new_empty(2, 8, 8, 8)
    out[:, :4], out[:, 4:] = y, net.head(y)
    return out


def attend(net, x):
    tokens = net.bn(net.conv(x)).flatten(2).transpose(1, 2)
    return net.attention(tokens, tokens, tokens + 1, need_weights=False)[0]


FORWARDS = {
    "in place": residual_in_place,
    "writes through views": write_through_views,
    "fills an empty tensor": fill_an_empty_tensor,
    "changes its input": lambda net, x: net.bn(net.conv(x.sub_(0.5))),
    "reshapes in place": lambda net, x: net.bn(net.conv(x)).unsqueeze_(0).transpose_(1, 2) * 3,
    "custom function": lambda net, x: Swish.apply(net.bn(net.conv(x))),
    "detaches": lambda net, x: net.head(net.bn(net.conv(x)).detach()),
    "channels last": lambda net, x: functional.adaptive_avg_pool2d(
        net.bn(net.conv(x).contiguous(memory_format=torch.channels_last)), 1
    ),
    "masks": lambda net, x: net.bn(net.conv(x)).masked_fill(torch.eye(8, dtype=torch.bool), -torch.inf).softmax(-1) * 2,
    "instance norm": lambda net, x: functional.instance_norm(net.bn(net.conv(x))),
    "recurrent": lambda net, x: net.lstm(net.bn(net.conv(x)).flatten(2).permute(2, 0, 1))[0],
    "attention": attend,
}


def wrapped(form):
    return Wrapped(FORWARDS[form], lstm=nn.LSTM(4, 3, bidirectional=True), attention=nn.MultiheadAttention(4, 2))


@pytest.mark.parametrize("form", FORWARDS)
def test_the_recording_is_the_modules_own_computation(form):
    report = assert_followed(wrapped(form))
    assert [(layer.id, layer.input_source) for layer in report.layers] == [("bn", "run")]
    assert [norm.kind for norm in report.layers_without_statistics] == ["instance_norm"] * (form == "instance norm")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("form", FORWARDS)
def test_the_same_on_a_gpu(form, precision):
    net = wrapped(form)
    if form == "masks":
        net.function = lambda net, x: net.bn(net.conv(x)).masked_fill(x[0, 0] > 1, -torch.inf).softmax(-1) * 2
    report = scanned(net, batch(), device="cuda", precision=precision)
    assert (report.run.device, skipped_text(report)) == ("cuda:0", "")
    assert report.drift.relative_error < report.run.tolerance / 10
    assert report.drift.explained == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.SyncBatchNorm, BatchNormAct2d, FrozenBatchNorm2d])
def test_each_variant_is_measured_without_its_activation(norm):
    for found in assert_followed(small_net(norm)).layers:
        assert (found.epsilon, found.epsilon_source) == (1e-3 if norm is FrozenBatchNorm2d else 1e-5, "model")
        assert found.input_source == "run"
        assert 0 < found.local_error < 2e-7


@pytest.mark.parametrize(("norm", "shape"), [(nn.BatchNorm1d, ()), (nn.BatchNorm1d, (5,)), (nn.BatchNorm3d, (2, 3, 4))])
def test_other_ranks(norm, shape):
    (found,) = assert_followed(randomized(norm(3)), batch(4, (3, *shape))).layers
    assert len(found.layouts) == (2 if shape else 1)


def test_relu_and_views_have_no_error_of_their_own():
    report = scanned(small_net(), batch(), layer="1")
    errors = {step.op: step.local_error for step in layer(report, "1").path}
    assert (errors["relu_"], errors["view"]) == (0, 0)
    assert errors["convolution"] > 0


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, FrozenBatchNorm2d])
def test_a_reused_layer_is_one_layer_with_both_calls(norm):
    net = Wrapped(lambda net, x: net.bn(net.bn(net.conv(x))), bn=norm(4))
    (found,) = assert_followed(net).layers
    assert found.elements == 2 * 2 * 4 * 8 * 8


def test_functional_batch_norm_on_buffers_of_any_name():
    net = Wrapped(lambda net, x: functional.batch_norm(net.conv(x), net.centre, net.spread, eps=0.25))
    net.register_buffer("centre", torch.full((4,), 0.1))
    net.register_buffer("spread", torch.tensor([0.125, 1, 2, 3]))
    report = scanned(net, batch())
    found = layer(report, "spread")
    assert (found.epsilon, found.min_variance, found.input_source) == (0.25, 0.125, "run")
    assert layer(report, "bn").input_source == "statistics"


def test_a_layer_with_another_formula_is_not_judged_by_ours():
    class OutsideTheRoot(FrozenBatchNorm2d):
        def forward(self, x):
            return (x - self.running_mean[:, None, None]) / (self.running_var.sqrt() + 0.1)[:, None, None]

    report = scanned(small_net(OutsideTheRoot), batch())
    assert {layer.input_source for layer in report.layers} == {"statistics"}
    assert report.drift.relative_error < 1e-6


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, image, offset):
        y = self.net(image)
        return {"scores": y + offset, "more": (y.argmax(1), y * 2)}


class DictInput(TwoInputs):
    def forward(self, sample):
        return super().forward(sample["image"], sample["offset"])


@pytest.mark.parametrize(
    ("net", "inputs"),
    [
        (TwoInputs, (batch(), torch.ones(5))),
        (TwoInputs, {"offset": np.ones(5), "image": batch().numpy()}),
        (DictInput, {"image": batch(), "offset": torch.ones(5)}),
    ],
)
def test_tuple_and_dict_inputs_and_outputs(net, inputs):
    drift = scanned(net(), inputs).drift
    assert {"output.scores", "output.more[1]"} <= {output.name for output in drift.outputs}
    assert drift.explained == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_the_users_module_inputs_and_settings_are_unchanged(precision):
    net, x = Wrapped(FORWARDS["changes its input"]).train(), batch()
    net.lock = threading.Lock()
    state, random = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    tf32 = torch.backends.cudnn.allow_tf32
    report = scanned(net, x, precision=precision)
    assert alarms(report) == [("batch-statistics", "bn")]
    assert report.drift.explained == pytest.approx(1, abs=0.05)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, batch())
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.backends.cudnn.allow_tf32 == tf32
    assert all(module.training and not module._forward_hooks for module in net.modules())


def test_works_inside_inference_mode():
    with torch.inference_mode():
        assert scanned(small_net(), batch()).drift.explained == pytest.approx(1, abs=0.02)


def test_a_detour_through_numpy_leaves_the_layers_alone_to_judge():
    report = scanned(Wrapped(lambda net, x: net.bn(torch.from_numpy(net.conv(x).numpy() * 2))), batch())
    assert report.drift is None
    assert "numpy()" in skipped_text(report)
    assert (report.layers[0].input_source, report.layers[0].share) == ("run", None)
    assert 0 < report.layers[0].local_error < 2e-7


def test_a_module_with_state_raises_no_false_alarm():
    def counting(net, x):
        net.calls = getattr(net, "calls", 0) + 1
        return net.bn(net.conv(x)) * net.calls

    report = scanned(Wrapped(counting), batch())
    assert report.drift.relative_error < 1e-6
    assert "from call to call" in skipped_text(report)


SAVERS = {
    "pickled": torch.save,
    "scripted": lambda net, path: torch.jit.script(net).save(path),
    "traced": lambda net, path: torch.jit.trace(net, batch()).save(path),
    "exported": lambda net, path: torch.export.save(torch.export.export(net, (batch(),)), path),
}


def saved(tmp_path, form):
    net = small_net()
    net[4].eps = 0.125
    SAVERS[form](net, tmp_path / "net.pt2")
    np.save(tmp_path / "x.npy", batch())
    return net, tmp_path / "net.pt2", tmp_path / "x.npy"


@pytest.mark.parametrize("form", SAVERS)
def test_trusted_files_run_like_the_live_module(tmp_path, form):
    net, path, inputs = saved(tmp_path, form)
    report = scanned(path, inputs, trust=True)
    assert {layer.id: (layer.epsilon, layer.mode) for layer in report.layers} == {
        "1": (1e-5, "inference"),
        "4": (0.125, "inference"),
    }
    assert report.drift.outputs[0].traced_error == pytest.approx(true_drift(net, batch()), rel=1e-3)
    assert scanned(path, trust=True, precision="bf16").drift.explained == pytest.approx(1, abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("form", SAVERS)
def test_trusted_files_run_on_a_gpu(tmp_path, form):
    report = scanned(*saved(tmp_path, form)[1:], trust=True, device="cuda")
    assert {layer.input_source for layer in report.layers} == {"run"}
    assert report.drift.relative_error < 1e-6


def test_inputs_that_the_module_rejects_are_an_error():
    with pytest.raises(BndiagError, match="does not run on these inputs"):
        scanned(small_net(), batch(shape=(5, 8, 8)))


def test_the_layers_of_a_frozen_script_are_told_apart():
    net = randomized(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.BatchNorm2d(3)))
    net[0].running_var[1] = -1e-6
    report = scanned(torch.jit.freeze(torch.jit.script(net)), batch())
    assert len(report.layers) == 2
    assert ("negative-variance", "batch_norm") in alarms(report)


def test_a_module_that_halves_itself_is_judged_by_that_precision():
    def autocast(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return net.head(net.bn(net.conv(x)))

    report = scanned(Wrapped(autocast), batch())
    assert (report.run.precision, report.run.tolerance, alarms(report)) == ("bf16", 0.3, [])


def test_a_pruned_scale_is_the_one_that_runs():
    net = small_net()
    prune.custom_from_mask(net[1], "weight", torch.tensor([1.0, 0, 1, 1]))
    for static in (False, True):
        found = layer(scanned(net, batch(), layer="1", static=static), "1")
        assert [channel.scale for channel in found.channels] == net[1].weight.tolist()


def test_nearest_neighbours_are_those_of_the_actual_run():
    net = Wrapped(lambda net, x: functional.interpolate(net.bn(net.conv(x)), 74))
    assert scanned(net, batch(shape=(3, 6, 6))).drift.relative_error < 1e-6


def test_errors_pass_through_complex_numbers():
    report = scanned(Wrapped(lambda net, x: net.bn(torch.fft.fft2(net.conv(x)).abs())), batch())
    assert report.drift.explained == pytest.approx(1, abs=0.02)
    assert any("fft" in step.op for step in report.steps)


def test_a_sparse_buffer():
    net = Wrapped(lambda net, x: torch.sparse.mm(net.adjacency, net.bn(net.conv(x)).flatten(1)))
    net.register_buffer("adjacency", torch.tensor([[0.3, 0], [0.1, 0.7]]).to_sparse())
    assert_followed(net)
