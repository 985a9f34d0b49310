"""Models of tokens: padding, random inputs, and the gate."""

from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import bndiag
from bndiag.cases.batches import start_model
from bndiag.engine import load
from bndiag.explain.search.amended import AmendedProgram
from bndiag.measures.padding import paddings
from bndiag.options.settings import Settings
from tests.graphs import Graph, images, run_onnx
from tests.reading import alarms, causes, compared, scanned

TOKENS = np.random.default_rng(0).integers(1, 40, (4, 8))
MASK = (np.arange(8) < np.array([[8], [5], [2], [3]])).astype(np.int64)
INPUTS = {"input_ids": TOKENS * MASK, "attention_mask": MASK}


class Encoder(nn.Module):
    def __init__(self, epsilon=1e-12):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm, self.head = nn.Embedding(40, 16), nn.LayerNorm(16, epsilon), nn.Linear(16, 16)
        self.eval()

    def forward(self, input_ids, attention_mask):
        return self.head(self.norm(self.table(input_ids))) + attention_mask[..., None]


def exported(net, path):
    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    given = tuple(map(torch.tensor, INPUTS.values()))
    torch.onnx.export(net, given, path, input_names=list(INPUTS), output_names=["y"], dynamic_axes=axes, dynamo=False)
    return path


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".git").mkdir()


@pytest.mark.parametrize("is_onnx", [True, False])
def test_padding_does_not_count_and_real_tokens_do(is_onnx):
    (y,) = run_onnx(exported(Encoder(), "m.onnx"), INPUTS)
    model = "m.onnx" if is_onnx else Encoder()
    report = compared(model, INPUTS, ref={"y": y + 3 * (1 - MASK[..., None]).astype("f")})
    assert (report.status, causes(report)) == ("passed", [])
    assert any("attention_mask marks as padding" in note for note in report.run.assumptions)
    y[2, 1] += 1
    assert compared(model, INPUTS, ref={"y": y}).status == "failed"


def test_a_cause_is_found_whatever_the_other_side_has_in_the_padding():
    (y,) = run_onnx(exported(Encoder(1e-2), "other.onnx"), INPUTS)
    report = compared(exported(Encoder(), "m.onnx"), INPUTS, ref={"y": y * MASK[..., None].astype("f")})
    assert ([finding[0] for finding in causes(report)], report.findings[0].fitted_epsilon) == (
        ["epsilon-mismatch"],
        1e-2,
    )


def test_a_quantised_model_is_judged_on_its_real_tokens():
    net = Encoder()
    net.table.weight.data[0] *= 0.01
    original = exported(net, Path("m.onnx"))
    quantize_dynamic(original, quantized := Path("int8.onnx"))
    (expected,), (found,) = (run_onnx(each, INPUTS) for each in (original, quantized))
    real, whole = (np.linalg.norm((found - expected)[at]) / np.linalg.norm(expected[at]) for at in (MASK > 0, ...))
    report = compared(quantized, INPUTS, ref=original)
    assert report.drift.relative_error == pytest.approx(real, rel=0.1)
    assert whole > 3 * real
    assert report.comparisons[0].coverage["products"] == (1, 1)


@pytest.mark.parametrize("is_onnx", [True, False])
def test_random_tokens_vary_within_their_table(is_onnx):
    net = nn.Sequential(Encoder().table, nn.LayerNorm(16))
    (layer,) = scanned(exported(Encoder(), "m.onnx") if is_onnx else net).layers_without_statistics
    assert layer.max_variance > 2 * layer.min_variance


def gated(path, inputs=None, **options):
    return bndiag.gate(path, inputs, device="cpu", baseline="base.json", **options).models[0]


def test_the_gate_checks_a_model_with_layer_norms_alone():
    assert gated(exported(Encoder(), "m.onnx"), update_baseline=True).status == "passed"
    assert gated("m.onnx", strict=True).status == "passed"
    report = gated(exported(Encoder(1e-5), "m.onnx"))
    assert report.status == "failed"
    assert [finding.layer for finding in report.findings if finding.severity == "error"] == ["/norm/LayerNormalization"]


@pytest.mark.parametrize(
    ("score", "masked", "expected"), [(-5, 3, []), (-100, 3, []), (-100, 8, [("precision-overflow", "scores")])]
)
def test_a_masks_fill_is_harmless_unless_a_whole_row_becomes_minus_infinity(score, masked, expected):
    graph = Graph(("n", 8, 8), dtype=np.float16)
    scores = graph.add("LayerNormalization", "x", np.ones(8, "e"), np.full(8, score, "e"))
    graph.add("Softmax", graph.add("Add", scores, graph.add_input("fill", ("n", 1, 8), np.float16), name="scores"))
    inputs = {"x": images(2, shape=(8, 8)).astype("e"), "fill": np.zeros((2, 1, 8), "e")}
    inputs["fill"][0, 0, :masked] = -65504
    assert alarms(scanned(graph.save(Path()), inputs, tolerance=0.5)) == expected


class Masked(nn.Module):
    """It computes every position, and then attends to the real ones."""

    def __init__(self, *layers, seed=0, blanks=False):
        super().__init__()
        torch.manual_seed(seed)
        self.layers, self.blanks = nn.Sequential(*layers), blanks
        for layer in layers:
            getattr(layer, "reset_parameters", list)()

    def forward(self, x, mask):
        x = self.layers(x * mask[..., None] if self.blanks else x)
        weights = (x @ x.transpose(1, 2) - 1e4 * (1 - mask[:, None].float())).softmax(-1)
        return x + weights @ x


class Unmasked(Masked):
    def forward(self, x, mask):
        return self.layers(x) + mask[:, :1, None]


def with_a_fault(net, shape, mask, at):
    x = images(len(mask), shape=shape)
    y = net(torch.tensor(x), torch.tensor(mask)).detach().numpy()
    y[at] += 9
    return compared(net, {"x": x, "mask": mask}, ref={"output": y}, verdict_only=True)


@pytest.mark.parametrize("mask", [MASK[1:] == 0, MASK * [[1], [0], [1], [1]]], ids=["inverted", "empty row"])
def test_a_mask_that_may_mean_something_else_hides_nothing(mask):
    assert with_a_fault(Unmasked(nn.LayerNorm(5)), (8, 5), mask, at=mask == 0).status == "failed"


@pytest.mark.parametrize("net", [Masked(nn.Linear(5, 5), blanks=True), Unmasked(nn.Linear(5, 5))])
def test_the_positions_that_a_model_predicts_are_no_padding(net):
    assert with_a_fault(net, (8, 5), MASK, at=MASK == 0).status == "failed"


def test_an_attention_mask_may_pad_on_the_left():
    inputs = {name: each[:, ::-1].copy() for name, each in INPUTS.items()}
    (y,) = run_onnx(exported(Encoder(), "m.onnx"), inputs)
    y[inputs["attention_mask"] == 0] += 3
    assert compared("m.onnx", inputs, ref={"y": y}).status == "passed"


@pytest.mark.parametrize("layer", [nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 1, stride=2), nn.Tanh()])
def test_channels_are_not_taken_for_as_many_positions(layer):
    assert with_a_fault(Unmasked(layer), (8, 8), MASK[1:], at=np.s_[:, 7, 0]).status == "failed"


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("layer", [nn.LayerNorm(8), nn.Linear(8, 8)])
def test_a_hidden_size_may_equal_the_length(layer, seed):
    net = Masked(layer, nn.Tanh(), seed=seed)
    assert with_a_fault(net, (8, 8), MASK, at=MASK == 0).status == "passed"
    assert with_a_fault(net, (8, 8), MASK, at=np.s_[1, 0, 7]).status == "failed"


def test_padding_does_not_count_after_the_other_sides_last_step():
    settings = Settings(device="cpu")
    program, _, _ = next(start_model(load(Encoder(), settings), INPUTS, settings)[0].runs())
    assert paddings(AmendedProgram(program, {}))[program.outputs["output"]].real.tolist() == (MASK == 1).tolist()


def test_random_tokens_fit_the_smallest_table():
    class Placed(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions, self.tokens = nn.Embedding(512, 16), Encoder().table

        def forward(self, ids):
            return torch.layer_norm(self.tokens(ids) + 0 * self.positions(torch.arange(ids.shape[1])), (16,))

    (layer,) = scanned(Placed()).layers_without_statistics
    assert layer.max_variance > 2 * layer.min_variance


@pytest.mark.parametrize("has_a_hidden_table", [False, True])
def test_random_tokens_fit_the_axis_that_they_pick_from_or_are_ones(has_a_hidden_table):
    graph = Graph()
    graph.inputs.clear()
    ids = graph.add_input("ids", (16,), np.int64)
    y = graph.add("Transpose", graph.add("Gather", images(64, shape=(5,)), ids, axis=1))
    if has_a_hidden_table:
        y = graph.add("Add", y, graph.add("Gather", graph.add("Tanh", images(2, shape=(64,))), ids))
    graph.add("LayerNormalization", y, np.ones(64, "f"))
    report = scanned(graph.save(Path()))
    (layer,) = report.layers_without_statistics
    assert (layer.min_variance == layer.max_variance) == has_a_hidden_table
    assert any("all ones" in note for note in report.run.assumptions) == has_a_hidden_table
