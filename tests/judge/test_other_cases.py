"""An export must hold beyond the inputs that it was traced with."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bndiag
from bndiag import BndiagError
from tests.architectures import QUICK, SLOW, architecture
from tests.graphs import Graph, chain, images, run_onnx
from tests.reading import alarms, causes, compared, scanned, skipped_text

X = torch.from_numpy(images(2, shape=(3, 8, 8)))
OPEN = {0: "batch", 2: "height", 3: "width"}


class Traced(nn.Module):
    """Tracing freezes something of each `kind` but the last two."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.conv, self.head = kind, nn.Conv2d(3, 6, 3, padding=1), nn.Linear(6, 4)
        self.eval()

    def forward(self, x):
        if self.kind == "branch" and x.shape[-1] % 2:
            x = x.flip(3)
        y = self.conv(x).tanh()
        if self.kind == "number":
            y = y * x.abs().max().item()
        elif self.kind == "loop":
            for _ in range(x.shape[2] // 4):
                y = y.sin()
        elif self.kind == "batch":
            y = y.reshape(int(x.shape[0]), 6, -1, 1)
        elif self.kind == "even sizes":
            y = y + nn.functional.interpolate(nn.functional.avg_pool2d(y, 2), scale_factor=2)
        area = y.shape[2] * y.shape[3]
        return self.head(y.sum((2, 3)) / (int(area) if self.kind == "size" else area))


def traced(net, path, args=(X,), axes=None):
    axes = axes or {"x": OPEN}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, args, path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    return path


@pytest.mark.parametrize("kind", ["size", "number", "branch", "loop", "batch"])
def test_what_tracing_freezes_is_named(kind, tmp_path):
    path = traced(net := Traced(kind), tmp_path / "model.onnx")
    report = compared(path, X, ref=net)
    assert [finding[::2] for finding in causes(report)] == [("frozen-value", kind.replace("batch", "size"))]
    assert "right on the given 2x3x8x8" in report.findings[0].message
    assert "test_other_cases.py" in report.findings[0].remedy or not report.findings[0].other_steps
    assert (any(case.differs for case in report.run.cases), compared(path, X, ref=net, vary=False).status) == (
        True,
        "passed",
    )


@pytest.mark.parametrize("kind", ["even sizes", "sound"])
def test_a_size_that_the_original_refuses_is_no_case(kind, tmp_path):
    report = compared(traced(net := Traced(kind), tmp_path / "model.onnx"), X, ref=net)
    labels = ["3x3x8x8 (doubled values)", *["1x3x9x9"] * (kind == "sound"), "1x3x4x4"]
    assert (report.status, alarms(report), [case.label for case in report.run.cases]) == ("passed", [], labels)


def test_a_file_with_fixed_sizes_is_tried_at_those(tmp_path):
    report = compared(traced(net := Traced("size"), tmp_path / "model.onnx", axes={"x": {}}), X, ref=net)
    assert (report.status, [case.label for case in report.run.cases]) == ("passed", ["2x3x8x8 (doubled values)"])


def test_at_another_size_than_the_traced_one_it_is_the_same_finding(tmp_path):
    report = compared(traced(net := Traced("size"), tmp_path / "model.onnx"), images(2, shape=(3, 12, 12)), ref=net)
    assert [finding[::2] for finding in causes(report)] == [("frozen-value", "size")]


@pytest.mark.parametrize("kind", ["size", "batch"])
@pytest.mark.parametrize("as_file", [False, True])
@torch.no_grad()
def test_fix_transplants_the_computation(kind, as_file, tmp_path):
    path, net = traced(Traced(kind), tmp_path / "model.onnx"), Traced("sound")
    reference = traced(net, tmp_path / "sound.onnx") if as_file else net
    bndiag.fix(path, tmp_path / "fixed.onnx", X, ref=reference, device="cpu")
    for x in (X.numpy(), images(5, seed=3, shape=(3, 14, 6))):
        np.testing.assert_allclose(run_onnx(tmp_path / "fixed.onnx", {"x": x})[0], net(torch.from_numpy(x)), atol=1e-5)


def test_fix_never_stores_another_constant(tmp_path):
    path = traced(net := Traced("size"), tmp_path / "model.onnx")
    (report,) = bndiag.fix(path, tmp_path / "fixed.onnx", X, ref=net, device="cpu").models
    assert (report.status, report.repair.changes, "holds it fixed too" in skipped_text(report)) == ("failed", (), True)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 4)

    def forward(self, tokens, mask, lengths):
        torch._assert(bool((mask.sum(1) == lengths).all()), "the lengths are not those of the mask")
        return (self.embed(tokens) * mask[..., None]).sum(1) / lengths[:, None]


def test_derived_inputs_stay_valid(tmp_path):
    args, both = (torch.randint(12, (2, 9)), torch.ones(2, 9).long(), torch.tensor([9, 9])), {0: "batch", 1: "length"}
    path = traced(net := Masked(), tmp_path / "a.onnx", args, {"tokens": both, "mask": both, "lengths": {0: "batch"}})
    report = compared(path, dict(zip(("tokens", "mask", "lengths"), args, strict=True)), ref=net)
    assert (report.status, [case.label.endswith("(padded)") for case in report.run.cases]) == ("passed", [True] * 4)


class Windowed(nn.Module):
    """Attention that reaches `window` positions to either side, with a table of 150 positions."""

    def __init__(self, window):
        super().__init__()
        torch.manual_seed(0)
        self.window, self.words, self.positions = window, nn.Embedding(20, 8), nn.Embedding(150, 8)
        self.eval()

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.words(tokens) + self.positions(places)
        scores = (x @ x.transpose(1, 2) / 8).masked_fill((places[:, None] - places).abs() > self.window, -1e4)
        return scores.softmax(-1) @ x


def tokens(length):
    return torch.randint(20, (2, length), generator=torch.Generator().manual_seed(0))


def windowed(window, path):
    return traced(Windowed(window), path, (tokens(6),), {"tokens": {0: "batch", 1: "length"}})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_short_prompt_does_not_hide_a_wrong_attention_window(device, tmp_path):
    sound, narrow = (
        compared(windowed(window, tmp_path / "model.onnx"), tokens(3), ref=Windowed(30), device=device)
        for window in (30, 20)
    )
    assert (sound.status, sound.run.cases[-1].label) == ("passed", "1x128")
    assert [finding.rule for finding in narrow.findings if finding.fails] == ["graph-mismatch"]
    assert "Greater(B=20)" in narrow.findings[0].message


@pytest.mark.parametrize("as_file", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_mask_that_hides_nothing_on_these_inputs_is_not_taken_for_absent(as_file, tmp_path):
    reference = windowed(12, tmp_path / "net.onnx") if as_file else Windowed(12)
    bndiag.fix(windowed(8, tmp_path / "port.onnx"), tmp_path / "fixed.onnx", tokens(12), ref=reference, device="cpu")
    (actual,) = run_onnx(tmp_path / "fixed.onnx", {"tokens": tokens(100).numpy()})
    np.testing.assert_allclose(actual, Windowed(12)(tokens(100)).detach(), atol=1e-5)


class Touchy(nn.Module):
    """Beyond the range of its inputs, it magnifies every rounding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6)
        self.norm.running_var.uniform_(0.3, 1)
        self.eval()

    def forward(self, x):
        return (self.norm(self.conv(x)) * (1 + 3e4 * (x.abs().amax(1, keepdim=True) - 1).relu())).sin()


def test_derived_values_on_which_the_reference_is_ill_conditioned_raise_no_alarm(tmp_path):
    x = X.tanh()
    path = traced(net := Touchy(), tmp_path / "model.onnx", (x,))
    assert np.abs(run_onnx(path, {"x": 2 * x.numpy()})[0] - net(2 * x).detach().numpy()).mean() > 1e-4
    report = compared(path, x, ref=net)
    assert (report.status, alarms(report)) == ("passed", [])


class TouchyAndClipped(Touchy):
    def __init__(self, top):
        super().__init__()
        self.top = top

    def forward(self, x):
        return self.conv(x.clamp(max=self.top)), (100 * super().forward(x)).sin()


def test_an_ill_conditioned_output_excuses_no_other(tmp_path):
    path = traced(TouchyAndClipped(1.9), tmp_path / "model.onnx", (X.tanh(),))
    report = compared(path, X.tanh(), ref=TouchyAndClipped(9))
    assert (report.status, report.drift.case) == ("failed", "3x3x8x8 (doubled values)")


class Tagger(nn.Module):
    def __init__(self, packs=True):
        super().__init__()
        torch.manual_seed(0)
        self.packs, self.words, self.head = packs, nn.Embedding(20, 8), nn.Linear(16, 7)
        self.cell = nn.LSTM(8, 8, batch_first=True, bidirectional=True)
        self.eval()

    def forward(self, tokens, lengths):
        x = self.words(tokens)
        if not self.packs:
            return self.head(self.cell(x)[0] * (torch.arange(x.shape[1]) < lengths[:, None])[..., None])
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.cell(packed)[0], True, total_length=x.shape[1])[0])


@pytest.mark.parametrize(("packs", "status"), [(True, "passed"), (False, "failed")])
def test_full_lengths_get_padding_and_their_sorting_makes_no_detections(packs, status, tmp_path):
    given, axes = (tokens(9) % 19 + 1, torch.tensor([9, 9])), {"tokens": {0: "n", 1: "length"}, "lengths": {0: "n"}}
    report = compared(traced(Tagger(packs), tmp_path / "model.onnx", given, axes), given, ref=Tagger())
    kinds = [output.predictions.kind for output in report.drift.outputs if output.predictions]
    assert (report.status, "detections" in kinds) == (status, False)


class Skipping(nn.Module):
    def __init__(self, pads_in_front):
        super().__init__()
        self.pads_in_front = pads_in_front

    def forward(self, x):
        y = nn.functional.interpolate(nn.functional.avg_pool2d(x, 2), scale_factor=2)
        rows, columns = x.shape[2] - y.shape[2], x.shape[3] - y.shape[3]
        return x * nn.functional.pad(y, [columns, 0, rows, 0] if self.pads_in_front else [0, columns, 0, rows])


def test_a_step_that_follows_the_sizes_wrongly_is_not_frozen(tmp_path):
    report = compared(traced(Skipping(True), tmp_path / "model.onnx"), X, ref=Skipping(False))
    assert [finding[0] for finding in causes(report)] == ["padding-mismatch"]


def test_an_input_of_one_number_is_varied(tmp_path):
    graph = Graph((1, 1))
    graph.add("Tanh", "x")
    path = graph.save(tmp_path)
    report = compared(path, np.float32([[0.5]])[::-1], ref=path, ref_backend="torch")
    assert (report.status, len(report.run.cases)) == ("passed", 1)


def test_with_no_other_side_a_frozen_batch_is_a_warning(tmp_path):
    path = traced(Traced("batch"), tmp_path / "model.onnx", axes={"x": {0: "batch"}})
    frozen = onnx.load(path)
    next(node for node in frozen.graph.node if node.op_type == "Reshape").input[1] = "shape"
    frozen.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2, 6, 64, 1]), "shape"))
    onnx.save(frozen, path)
    dump = {"x": X.numpy(), "output": run_onnx(path, {"x": X.numpy()})[0]}
    assert all(("frozen-value", "/Reshape") in alarms(each) for each in (scanned(path, X), compared(path, ref=dump)))
    assert "frozen-value" not in dict(alarms(scanned(path, X, vary=False)))
    assert "frozen-value" not in dict(alarms(scanned(traced(Traced("even sizes"), path), X)))


@pytest.mark.parametrize("samples", [1, 3])
def test_a_sample_that_depends_on_its_neighbours(samples, tmp_path):
    graph = Graph(("n", 4, 6, 6))
    y = graph.conv("x")
    graph.conv(graph.add("Sub", y, graph.add("ReduceMean", y, axes=[0, 2, 3], name="mean")))
    assert ("batch-statistics", "mean") in alarms(scanned(graph.save(tmp_path), images(samples)))
    assert alarms(scanned(chain().save(tmp_path), images(samples))) == []


class Stream(nn.Module):
    """It takes a second of sound at its own rate, and a state."""

    def __init__(self, keeps=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.frames, self.cell, self.keeps = nn.Conv1d(1, 5, 400, 160), nn.GRUCell(5, 6), keeps

    def forward(self, sound, state, rate):
        y = self.frames(sound[:, None]).mean(2) * (rate == 8000)
        new = self.cell(y, state[0])
        return new.sum(1, keepdim=True), self.keeps * new[None]


def streaming(net, path):
    args, axes = (
        (torch.randn(1, 800), torch.randn(1, 1, 6), torch.tensor(8000)),
        {"sound": {0: "n", 1: "t"}, "state": {1: "n"}, "rate": {}},
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net, args, path, input_names=list(axes), output_names=["y", "new_state"], dynamic_axes=axes, dynamo=False
        )
    return path


def test_sizes_and_scalars_are_worked_out_and_the_state_is_carried(tmp_path):
    report = compared(streaming(Stream(), tmp_path / "a.onnx"), ref=Stream())
    assert (report.status, "sound 1x16000, state 1x1x6" in report.run.inputs) == ("passed", True)
    assert [case.label for case in report.run.cases[-7:]] == [f"step {step}" for step in range(2, 9)]
    other = Stream()
    other.frames.reset_parameters()  # This shows only at the rate that the graph expects.
    assert compared(tmp_path / "a.onnx", ref=other).status == "failed"


def test_a_drift_that_builds_up_in_the_state_fails(tmp_path):
    def summing(keeps):
        graph = Graph(("n", 4))
        graph.add("Add", graph.add("Mul", "state", np.float32(keeps)), "x", name="sum")
        model = graph.model()
        model.graph.input.append(onnx.helper.make_tensor_value_info("state", 1, ["n", 4]))
        model.graph.node[-1].output[0] = model.graph.output[0].name = "state_out"
        onnx.save(model, path := tmp_path / f"{keeps}.onnx")
        return path

    x = {"x": np.ones((1, 4), np.float32), "state": np.zeros((1, 4), np.float32)}
    report = compared(summing(1.004), x, ref=summing(1), tolerance=0.01)
    drifts = [case.relative_error for case in report.run.cases if case.label.startswith("step")]
    expected = [(1.004**step - 1) / 0.004 / step - 1 for step in range(2, 9)]
    assert (report.status, drifts[-1]) == ("failed", pytest.approx(expected[-1], rel=1e-2))


def test_where_no_size_suits_it_says_which_flag_to_give(tmp_path):
    with pytest.raises(BndiagError, match="pass --input or --shape"):
        compared(traced(Traced("sound"), tmp_path / "model.onnx"), ref=nn.Sequential(nn.Flatten(), nn.Linear(77, 4)))


class Tensors(nn.Module):
    """The older exporter makes an input of every parameter of forward that has a number as its default."""

    def __init__(self, real):
        super().__init__()
        self.net, self.keys = real.net, list(real.inputs)
        self.eval()

    def forward(self, x=None, input_values=None, input_ids=None, attention_mask=None):
        given = locals()
        return self.net(**{key: given[key] for key in self.keys})


def _dynamic(real, dynamo):
    """Batch and length are open, and so are height and width where the net takes any."""
    pictures = getattr(real.net, "patch_embed", None) is None and "Mixer" not in type(real.net).__name__
    axes = {name: [0, 1] if x.ndim == 2 else [0, 2, 3][: 3 if pictures else 1] for name, x in real.inputs.items()}
    if dynamo:
        return {"dynamic_shapes": {name: dict.fromkeys(own, torch.export.Dim.AUTO) for name, own in axes.items()}}
    names = {name: {axis: f"axis{axis}" for axis in own} for name, own in axes.items()}
    return {"dynamo": False, "input_names": list(axes), "dynamic_axes": names}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    "name", ["resnet", *(pytest.param(each, marks=pytest.mark.slow) for each in list(QUICK | SLOW)[1:])]
)
def test_sound_exports_with_open_axes_pass(name, dynamo, tmp_path):
    if (name, dynamo) == ("efficientnet", True):
        pytest.skip("torch takes over ten minutes to export its padding for open sizes")
    real = architecture(name)
    try:
        path = real.export(tmp_path / "model.onnx", None if dynamo else Tensors(real), **_dynamic(real, dynamo))
    except (RuntimeError, TypeError) as error:
        pytest.skip(f"torch does not export it: {str(error)[:80]}")
    report = compared(path, real.inputs, ref=real.net)
    assert (report.status, alarms(report), bool(report.run.cases)) == ("passed", [], True)


class Decoder(nn.Module):
    """One step of GPT-2 with its cache. Tracing freezes the cache's length if `is_frozen`."""

    def __init__(self, is_frozen):
        import transformers

        super().__init__()
        torch.manual_seed(0)
        configuration = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=300, initializer_range=0.3)
        self.net = transformers.AutoModelForCausalLM.from_config(configuration, attn_implementation="eager").eval()
        self.is_frozen, self.cache_type = is_frozen, transformers.DynamicCache

    def forward(self, ids, keys, values):
        cache, known = self.cache_type(config=self.net.config), int(keys.shape[2]) if self.is_frozen else keys.shape[2]
        cache.update(keys, values, 0)
        logits = self.net(ids, position_ids=(torch.arange(ids.shape[1]) + known)[None], past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


@pytest.mark.slow
def test_a_decoder_is_run_on_its_own_cache(tmp_path):
    inputs = ["input_ids", "past_key_values.0.key", "past_key_values.0.value"]
    outputs, x = ["logits", "present.0.key", "present.0.value"], (torch.tensor([[7]]), *torch.randn(2, 1, 2, 3, 8))
    axes = {name: {2: f"length_{name[:4]}"} for name in (*inputs[1:], *outputs[1:])}
    paths = [tmp_path / "sound.onnx", tmp_path / "frozen.onnx"]
    for is_frozen, path in enumerate(paths):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
            torch.onnx.export(Decoder(is_frozen).eval(), x, path, dynamo=False, **names)
    given = {name: tensor.numpy() for name, tensor in zip(inputs, x, strict=True)}
    sound, frozen = (compared(path, given, ref=paths[0], ref_backend="torch") for path in paths)
    assert (sound.status, sound.run.cases[-1].label) == ("passed", "step 8")
    assert (frozen.status, [finding.rule for finding in frozen.findings if finding.fails]) == (
        "failed",
        ["frozen-value"],
    )
