"""What fix proves, and what it leaves out."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from onnxruntime.transformers.float16 import convert_float_to_float16

from bndiag import BndiagError
from tests.graphs import Graph, chain, images, make_constant, run_onnx
from tests.nets import Wrapped, batch, small_net
from tests.repair.test_fix import X, batch_file, error, fixed, output_of, overflowing, overflowing_net


def typed(graph, path, element=TensorProto.FLOAT):
    model = graph.model()
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(model.graph.output[0].name, element, [None] * 4))
    onnx.save(model, path)
    return path


def test_a_sub_before_fp16_data_with_fp32_statistics_is_of_the_datas_type(tmp_path):
    graph = Graph()
    graph.norm(graph.add("Cast", "x", to=TensorProto.FLOAT16), mean={1: 300.7}, variance={1: 1e-2})
    report, output = fixed(typed(graph, tmp_path / "m.onnx", TensorProto.FLOAT16), X)
    assert "a new Sub" in report.repair.changes[0].description
    onnx.checker.check_model(output, full_check=True)


def test_a_repair_that_makes_an_invalid_file_is_dropped_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("bndiag.repair.repairs.centring._input_types", lambda _: {"bn0": np.empty((0,) * 4)})
    graph = make_constant(overflowing(), 0)
    graph.add("Add", "head_out", graph.add("Mul", "conv0_out", np.float32(1e-3)))
    report, output = fixed(typed(graph, tmp_path / "m.onnx"), X, precision="fp16")
    assert [change.kind for change in report.repair.changes] == ["rescaling"]
    assert "no longer passes the ONNX checker" in report.skipped[-1].reason
    assert {"it passes the ONNX checker", "it loads in onnxruntime"} <= set(report.repair.proved)
    onnx.checker.check_model(output, full_check=True)


def test_the_user_can_leave_a_repair_out(cli, tmp_path):
    path = make_constant(overflowing(), 0).save(tmp_path)
    for skip, kinds in (
        (["cancellation"], ["rescaling"]),
        (["rescaling:bn?"], ["cancellation"]),
        (["rescaling:bn2"], ["cancellation", "rescaling"]),
    ):
        report, _ = fixed(path, X, precision="fp16", skip=skip, dry_run=True)
        assert [change.kind for change in report.repair.changes] == kinds
    cli("fix", path, "--dry-run", "--skip", "cancelation").assert_refused("did you mean cancellation")


def test_the_verdict_line_says_what_was_not_proved(cli, tmp_path):
    torch.save(overflowing_net().state_dict(), tmp_path / "net.pt")
    assert "not proved: its outputs" in cli("fix", tmp_path / "net.pt", "--dry-run", "--precision", "fp16").words
    assert "not proved: that it passes the ONNX checker" in cli("fix", chain().save(tmp_path), "--dry-run").words
    assert "not proved" not in cli("fix", typed(chain(), tmp_path / "typed.onnx"), "--dry-run").words


@torch.no_grad()
def test_an_epsilon_that_goes_into_the_source_is_not_stored_too(tmp_path):
    original = small_net()
    original[4].eps = 1e-2
    port = small_net()
    port[4].running_var.sqrt_()
    torch.save(port.state_dict(), tmp_path / "port.pt")
    report, output = fixed(tmp_path / "port.pt", batch_file(tmp_path), ref=original, factory="tests.nets:small_net")
    port.load_state_dict(torch.load(output))
    exec(*report.repair.source_changes, {"model": port})
    assert error(port(batch()), original(batch())) < 1e-6


@torch.no_grad()
def test_the_copy_that_was_examined_is_the_one_that_is_patched(tmp_path):
    state = overflowing_net().state_dict()
    copies = {f"{prefix}.{key}": each.clone() for prefix in ("network", "ema") for key, each in state.items()}
    torch.save(copies, tmp_path / "net.pt")
    _, output = fixed(tmp_path / "net.pt", batch_file(tmp_path), precision="fp16", factory="tests.nets:small_net")
    changed = [key for key, each in torch.load(output).items() if not torch.equal(each, copies[key])]
    assert changed == ["network.4.weight", "network.4.running_var"]


def test_a_wrong_bias_is_corrected(tmp_path):
    port = chain()
    port.weights["head.bias"] += 0.1
    report, output = fixed(port.save(tmp_path), X, ref=chain().save(tmp_path / "original.onnx"))
    assert [(change.kind, change.layer) for change in report.repair.changes] == [("weight-mismatch", "head")]
    np.testing.assert_allclose(run_onnx(output, {"x": X})[0], chain().run(X)[0], atol=1e-5)


def one_convolution_for_two_layers():
    return Wrapped(
        lambda net, x: net.head(net.bn(net.conv(x)) + net.other(net.conv(-x))), other=torch.nn.BatchNorm2d(4)
    )


@torch.no_grad()
def test_a_convolution_that_feeds_two_layers_blocks_only_its_own_repair(tmp_path):
    net = one_convolution_for_two_layers()
    net.conv.weight[1], net.conv.bias[1], net.bn.running_mean[1], net.bn.running_var[1] = 0, 9.7, 9.7, 0
    net.other.weight[0] = net.other.bias[0] = 1e-41
    torch.save(net.state_dict(), tmp_path / "net.pt")
    report, output = fixed(
        tmp_path / "net.pt", batch_file(tmp_path), factory=f"{__name__}:one_convolution_for_two_layers"
    )
    assert (
        [change.kind for change in report.repair.changes],
        "cancellation repair of bn" in report.skipped[-1].what,
    ) == (
        ["flush"],
        True,
    )
    (repaired := copy.deepcopy(net)).load_state_dict(torch.load(output))
    assert torch.equal(repaired(batch()), net(batch()))


@pytest.mark.parametrize("shape", [("n", 4, 6, 6), (16, 4, 6, 6)])
def test_recalibration_counts_every_sample_once(tmp_path, shape):
    """The first batch fits the stored statistics, and the last is filled with repeats."""
    graph, x = Graph(shape), images(35)
    x[16:] *= 9
    x[32:] += 20
    graph.norm("x", mean=np.zeros(4, "f") + 0.01, variance=np.ones(4, "f"))
    _, output = fixed(graph.save(tmp_path), x, recalibrate=True, batch_size=16)
    stored = {weight.name: onnx.numpy_helper.to_array(weight) for weight in onnx.load(output).graph.initializer}
    np.testing.assert_allclose(
        [stored["bn.mean"], stored["bn.variance"]], [x.mean((0, 2, 3)), x.var((0, 2, 3))], rtol=1e-4
    )


def test_a_clamped_variance_in_an_fp16_model_is_put_back_rescaled(tmp_path):
    original = overflowing(1e3).save(tmp_path / "original.onnx")
    halved = convert_float_to_float16(onnx.shape_inference.infer_shapes(onnx.load(original)), keep_io_types=True)
    onnx.save(halved, tmp_path / "half.onnx")
    _, output = fixed(tmp_path / "half.onnx", X, ref=original)
    assert error(output_of(output), output_of(original)) < 5e-3 < 0.1 < error(output_of(halved), output_of(original))


@pytest.mark.slow
def test_a_correction_that_takes_the_outputs_further_away_is_not_written(tmp_path):
    port = chain()
    port.weights["bn2.variance"] *= 4
    port.weights["head.weight"] *= np.float32([1.7, 1.9, 2.0, 2.1])[:, None, None]  # by input channel: no known cause
    path, reference = port.save(tmp_path), {"x": X, "a": chain().run(X, "bn2_out")[0], "output": chain().run(X)[0]}
    with pytest.raises(BndiagError, match=r"verification.*would go from"):
        fixed(path, ref=reference)
    assert list(tmp_path.iterdir()) == [path]
