"""A repair must hold beyond the inputs that it was fitted to."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from bndiag import BndiagError
from bndiag.explain.causes.segment import gain_and_shift
from tests.graphs import Graph, chain, images, run_onnx
from tests.nets import batch, randomized
from tests.porting_mistakes import change
from tests.repair.test_fix import error, fixed

OPEN = ("n", 4, "height", "width")


def mean_over_area(area=None):
    """With an `area`, as a trace at that size has frozen it."""
    graph = Graph(OPEN)
    y = graph.add("Relu", graph.norm(graph.conv("x")))
    sizes = graph.add("Cast", graph.add("ReduceProd", graph.add("Shape", "x", start=2)), to=1) if area is None else None
    mean = graph.add(
        "Div", graph.add("ReduceSum", y, np.array([2, 3]), name="sum"), sizes or np.float32(area), name="mean"
    )
    graph.conv(mean, size=1, name="head")
    return graph


@pytest.mark.parametrize("reference", ["model", pytest.param("dump", marks=pytest.mark.slow)])
def test_a_frozen_size_is_not_replaced_by_another(tmp_path, reference):
    x, original = images(16, shape=(4, 10, 10)), mean_over_area()
    path, traced = mean_over_area(36).save(tmp_path), images(2)
    references = {"model": original.save(tmp_path / "original.onnx"), "dump": {"x": x, "output": original.run(x)[0]}}
    report, output = fixed(path, x, ref=references[reference])
    # A model has the steps that compute the size, and a dump only one more number.
    is_left = any("input's size" in skip.reason for skip in report.skipped)
    assert (report.status, is_left) == (("passed", False) if reference == "model" else ("failed", True))
    assert error(run_onnx(output, {"x": traced})[0], original.run(traced)[0]) < 1e-6


def wrong_epsilon():
    port = chain(shape=OPEN)
    change(port.nodes[1], epsilon=0.1)
    return port


def test_a_model_as_the_reference_proves_it_at_other_sizes(tmp_path):
    report, _ = fixed(wrong_epsilon().save(tmp_path), images(2), ref=chain(shape=OPEN).save(tmp_path / "original.onnx"))
    assert "it holds on other inputs (3x4x6x6 (doubled values), 1x4x7x7, 1x4x4x4)" in report.repair.proved


@pytest.mark.parametrize("samples", [1, 3, 4])
def test_the_verdict_line_says_when_a_dump_has_too_few_samples(cli, tmp_path, samples):
    np.savez(tmp_path / "dump.npz", x=images(samples), output=chain().run(images(samples))[0])
    result = cli("fix", wrong_epsilon().save(tmp_path), "--ref", tmp_path / "dump.npz", "--dry-run")
    verdict = result.words.partition(" drift means")[0]
    assert (result.status, "too few samples" in verdict, "at other sizes" in verdict) == (0, samples < 4, True)
    assert ("samples that it was not fitted to" in result.words) == (samples == 4)


def test_a_change_that_only_brings_the_outputs_nearer_is_not_written(tmp_path, monkeypatch):
    """The diagnosis is made to overshoot."""
    real = gain_and_shift._describe

    def overshooting(*args):
        found = real(*args)
        return replace(found, edits={part: replace(edit, shift=1.2 * edit.shift) for part, edit in found.edits.items()})

    monkeypatch.setattr(gain_and_shift, "_describe", overshooting)
    port = chain()
    port.weights["head.bias"] += 0.1
    with pytest.raises(BndiagError, match="would still differ from the reference's"):
        fixed(port.save(tmp_path), ref={"x": images(4), "output": chain().run(images(4))[0]})


def test_a_right_repair_is_kept_beside_a_fault_that_has_none(tmp_path):
    port, x = wrong_epsilon(), images(4)
    port.weights["head.weight"] *= np.float32([1.001, 0.999, 1.002, 1])[:, None, None]
    report, output = fixed(
        port.save(tmp_path), ref={"x": x, "a": chain().run(x, "relu2_out")[0], "output": chain().run(x)[0]}
    )
    assert (report.status, [change.kind for change in report.repair.changes]) == ("failed", ["epsilon"])
    assert onnx.load(output).graph.node[1].attribute[0].f == pytest.approx(1e-5)


def summed(area, folded_into):
    """A mean over the area, of which the trace has left only a sum and other numbers in a later step."""
    graph = Graph(OPEN)
    y, axes = graph.add("Relu", graph.norm(graph.conv("x"))), np.array([2, 3])
    if folded_into == "shift":
        y = graph.add("Sub", graph.add("ReduceLogSumExp", y, axes=[2, 3]), np.float32(np.log(area)), name="mean")
    else:
        y = graph.add("ReduceSum", y, axes)
    graph.conv(y, size=1, name="head")
    if folded_into == "weights":
        graph.weights["head.weight"] /= area
    return graph


@pytest.mark.slow
@pytest.mark.parametrize("folded_into", ["shift", "weights"])
def test_a_frozen_size_in_any_later_number_is_left_alone(tmp_path, folded_into):
    x, traced, port = images(16, shape=(4, 10, 10)), images(2), summed(36, folded_into)
    ref = {"x": x, "output": summed(100, folded_into).run(x)[0]}
    report, output = fixed(port.save(tmp_path), ref=ref)
    assert (report.status, any("input's size" in skip.reason for skip in report.skipped)) == ("failed", True)
    assert error(run_onnx(output, {"x": traced})[0], port.run(traced)[0]) < 1e-6


def test_samples_that_depend_on_each_other_are_not_split(tmp_path):
    def cumulative(graph):
        graph.add("CumSum", "head_out", np.int64(0))
        return graph

    x = images(8)
    report, output = fixed(cumulative(wrong_epsilon()).save(tmp_path), ref={"x": x, "y": cumulative(chain()).run(x)[0]})
    assert error(run_onnx(output, {"x": x})[0], cumulative(chain()).run(x)[0]) < 1e-6
    assert any("cannot be run apart" in claim for claim in report.repair.not_proved)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Linear(4, 8), nn.LayerNorm(8)
        randomized(self)

    def forward(self, x, unused=None, mask=None):
        y = self.norm(self.dense(x))
        scores = y @ y.transpose(1, 2)
        y = (scores if mask is None else scores + mask[:, None]).softmax(-1) @ y
        return y if unused is None else y + 0 * unused.sum()


def test_no_repair_cuts_off_an_input(tmp_path):
    """The mask pairs with the wrong parameter, so the reference attends to everything."""
    x, mask, path = batch(6, (5, 4)), -1e4 * (batch(6, (5,)) > 0.5), tmp_path / "model.onnx"
    torch.onnx.export(Attention(), (x, None, mask), path, input_names=["x", "padding"], dynamo=False)
    with pytest.raises(BndiagError, match="would ignore its input padding"):
        fixed(path, {"x": x, "padding": mask}, ref=Attention())


def test_a_guard_is_not_removed_on_the_word_of_a_dump(tmp_path):
    def guarded(top):
        graph = Graph(OPEN)
        graph.norm(graph.conv(graph.add("Clip", "x", np.float32(-9), np.float32(top), name="guard")))
        return graph

    x, path = images(8), guarded(1.5).save(tmp_path)
    report, output = fixed(path, x, ref={"x": x, "output": guarded(9).run(x)[0]})
    assert (report.status, report.repair.changes) == ("failed", ())
    assert "a clip that is wider" in report.findings[0].message
    np.testing.assert_array_equal(run_onnx(output, {"x": 50 * x})[0], run_onnx(path, {"x": 50 * x})[0])


def exported(net, path, **inputs):
    axes = {name: range(x.ndim) for name, x in inputs.items() if len(x) > 1}
    options = {"input_names": list(inputs), "dynamic_axes": {name: list(own) for name, own in axes.items()}}
    torch.onnx.export(net.eval(), tuple(inputs.values()), path, dynamo=False, **options)
    return path


class Modulated(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.first, self.last = function, nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x, gain, shift):
        return self.last(self.function(self.first(x) * gain + shift))


@torch.no_grad()
def test_idle_steps_that_both_sides_have_are_not_grafted_again(tmp_path):
    net, given = Modulated(lambda y: y * y.cos()).eval(), {"x": torch.randn(4, 8), "gain": torch.ones(1)}
    given["shift"], port = torch.zeros(1), Modulated(lambda y: y.abs().sqrt() - y)
    _, output = fixed(exported(port, tmp_path / "port.onnx", **given), given, ref=net)
    shifted = given | {"shift": torch.ones(1)}
    (actual,) = run_onnx(output, {name: x.numpy() for name, x in shifted.items()})
    np.testing.assert_allclose(actual, net(**shifted), atol=1e-5)


class Chaotic(nn.Module):
    """Over a long sequence, its state magnifies rounding to the size of the result."""

    def __init__(self, epsilon):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.cell = nn.Embedding(20, 8), nn.GRU(8, 64, batch_first=True)
        self.norm = nn.LayerNorm(64, epsilon)
        self.cell.weight_hh_l0.data *= 8

    def forward(self, tokens):
        return self.norm(self.cell(self.words(tokens))[0])


@torch.no_grad()
def test_an_ill_conditioned_case_disproves_no_repair(tmp_path):
    net, tokens = Chaotic(1e-5).eval(), torch.arange(16).reshape(2, 8)
    _, output = fixed(exported(Chaotic(1e-2), tmp_path / "port.onnx", tokens=tokens), tokens, ref=net)
    np.testing.assert_allclose(run_onnx(output, {"tokens": tokens.numpy() + 3})[0], net(tokens + 3), atol=1e-4)


class Pooled(nn.Module):
    """A mean or a maximum over the positions that are no padding, as the lengths or token 0 show it."""

    def __init__(self, by_maximum):
        super().__init__()
        torch.manual_seed(0)
        self.by_maximum, self.words, self.head = by_maximum, nn.Embedding(30, 8), nn.Linear(8, 4)

    def forward(self, tokens, lengths=None):
        is_real = tokens != 0 if lengths is None else torch.arange(tokens.shape[1]) < lengths[:, None]
        x, is_real = self.words(tokens).tanh(), is_real[..., None]
        if self.by_maximum:
            return self.head(x.masked_fill(~is_real, -1e4).amax(1))
        return self.head((x * is_real).sum(1) / is_real.sum(1))


FULL = torch.arange(1, 25).reshape(4, 6)


@pytest.mark.parametrize("has_lengths", [False, True])
@torch.no_grad()
def test_a_repair_on_full_rows_holds_for_padded_ones(has_lengths, tmp_path):
    net, lengths = Pooled(False).eval(), torch.tensor([6, 2, 5, 3])
    full = {"tokens": FULL} | ({"lengths": torch.full((4,), 6)} if has_lengths else {})
    padded = {"tokens": FULL * (torch.arange(6) < lengths[:, None])} | ({"lengths": lengths} if has_lengths else {})
    path, reference = (exported(model, tmp_path / f"{at}.onnx", **full) for at, model in enumerate((Pooled(True), net)))
    _, output = fixed(path, full, ref=reference)
    (actual,) = run_onnx(output, {name: x.numpy() for name, x in padded.items()})
    np.testing.assert_allclose(actual, net(**padded), atol=1e-5)


@torch.no_grad()
def test_a_dump_of_full_rows_does_not_put_a_masks_fill_into_a_mean(tmp_path):
    path = exported(Pooled(True), tmp_path / "port.onnx", tokens=FULL)
    with pytest.raises(BndiagError, match="would reach"):
        fixed(path, ref={"tokens": FULL.numpy(), "output": Pooled(False)(FULL).numpy()})
