"""Each known mistake outside the norms, between two PyTorch nets: as modules, as exports, and at ranks 3 to 5."""

import copy
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bndiag
from tests.graphs import Graph, images, run_onnx


class Do(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def layer(name, rank, *arguments, **options):
    return getattr(nn, f"{name}{rank}d")(*arguments, **options)


def linear_mode(rank):
    return ("linear", "bilinear", "trilinear")[rank - 1]


def net(rank, **changes):
    """Each change is a function of the usual module, and gives the one that takes its place."""
    torch.manual_seed(0)
    modules = OrderedDict(
        scale=nn.Identity(),
        stem=layer("Conv", rank, 3, 4, 3, 2, 1),
        bn=layer("BatchNorm", rank, 4),
        act=nn.ReLU(),
        pool=layer("AvgPool", rank, 3, 1, 1),
        grouped=layer("Conv", rank, 4, 8, 3, 1, 1, groups=4),
        act2=nn.GELU(),
        up=nn.Upsample(size=(7,) * rank, mode=linear_mode(rank)),
        shrink=layer("MaxPool", rank, 2),
        deconv=layer("ConvTranspose", rank, 8, 4, 3, 2, 1, output_padding=1),
        mix=layer("Conv", rank, 4, 4, 3, 1, 1, bias=False),
        gate=nn.Hardswish(),
        flatten=nn.Flatten(),
        dense=nn.Linear(4 * 6**rank, 12),
        act3=nn.LeakyReLU(),
        head=nn.Linear(12, 12),
    )
    modules["bn"].running_var.uniform_(0.005, 0.02)
    return nn.Sequential(
        OrderedDict({name: changes.get(name, lambda m: m)(each) for name, each in modules.items()})
    ).eval()


def having(**attributes):
    def change(module):
        vars(module).update(attributes)
        return module

    return change


def weight(function):
    def change(module):
        module.weight.data = function(module.weight.data).contiguous()
        return module

    return change


def instead(module):
    return lambda _: copy.deepcopy(module)


def padded(amounts, **options):
    def change(module):
        rank = module.weight.ndim - 2
        module.padding = (0,) * rank
        return nn.Sequential(Do(lambda x: F.pad(x, amounts * rank, **options)), module)

    return change


def cropped_as_tensorflow(module):
    rank = module.weight.ndim - 2
    module.padding = module.output_padding = (0,) * rank
    return nn.Sequential(module, Do(lambda y: y[(..., *[slice(-1)] * rank)]))


def imagenet(x):
    mean, deviation = (x.new_tensor(each) for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return ((x.movedim(1, -1) - mean) / deviation).movedim(-1, 1)


def with_bias(module):
    module.bias = nn.Parameter(torch.linspace(-0.5, 0.4, len(module.weight)))
    return module


def originals(rank):
    """By rule, cause and place: how the original differs from the usual net."""
    spatial = tuple(range(2, rank + 2))
    found = {
        ("input-mismatch", "scale", "stem"): {"scale": instead(Do(imagenet))},
        ("input-mismatch", "channel-order", "stem"): {"scale": instead(Do(lambda x: x.flip(1)))},
        ("padding-mismatch", "tensorflow-same", "stem"): {"stem": padded((0, 1))},
        ("padding-mismatch", "mode", "mix"): {"mix": padded((1, 1), mode="reflect")},
        ("padding-mismatch", "dilation", "mix"): {"mix": having(dilation=(2,) * rank, padding=(2,) * rank)},
        ("padding-mismatch", "tensorflow-same", "deconv"): {"deconv": cropped_as_tensorflow},
        ("activation-mismatch", "function", "act"): {"act": instead(nn.Hardtanh(0, 6))},
        ("activation-mismatch", "function", "act2"): {"act2": instead(nn.GELU("tanh"))},
        ("activation-mismatch", "slope", "act3"): {"act3": instead(nn.LeakyReLU(0.15))},
        ("activation-mismatch", "slope", "gate"): {"gate": instead(Do(lambda x: x * (0.2 * x + 0.5).clamp(0, 1)))},
        ("activation-mismatch", "extra", "act"): {"act": instead(nn.Identity())},
        ("activation-mismatch", "missing", "deconv"): {"deconv": lambda m: nn.Sequential(m, nn.ReLU())},
        ("pooling-mismatch", "count-include-pad", "pool"): {"pool": having(count_include_pad=False)},
        ("pooling-mismatch", "kind", "shrink"): {"shrink": instead(layer("AvgPool", rank, 2))},
        ("resize-mismatch", "coordinates", "up"): {"up": having(align_corners=True)},
        ("resize-mismatch", "mode", "up"): {"up": having(mode="nearest")},
        ("weight-layout", "kernel-flipped", "deconv"): {"deconv": weight(lambda w: w.flip(spatial))},
        ("weight-layout", "channels-swapped", "mix"): {"mix": weight(lambda w: w.transpose(0, 1))},
        ("weight-layout", "depthwise-order", "grouped"): {"grouped": weight(lambda w: w[[0, 4, 1, 5, 2, 6, 3, 7]])},
        ("weight-layout", "transposed", "head"): {"head": weight(lambda w: w.T)},
        ("weight-layout", "flatten-order", "flatten"): {"flatten": instead(Do(lambda x: x.movedim(1, -1).flatten(1)))},
        ("weight-layout", "bias-dropped", "mix"): {"mix": with_bias},
        ("weight-layout", "bias-added", "dense"): {"dense": lambda m: setattr(m, "bias", None) or m},
    }
    if rank == 2:
        found["weight-layout", "kernel-transposed", "mix"] = {"mix": weight(lambda w: w.mT)}
        found["input-mismatch", "layout", "stem"] = {"scale": instead(Do(lambda x: x.mT))}
    return found


def samples(rank):
    return torch.rand(4, 3, *[8] * rank, generator=torch.Generator().manual_seed(1)) * 4


@torch.no_grad()
def dump_of(module, x, every_layer=True):
    arrays = {"input": x.numpy()}
    for number, each in enumerate(module):
        x = each(x)
        arrays |= {f"layer_{number}": x.numpy().copy()} if every_layer and number else {}
    return arrays | {"output": x.numpy()}


def exported(module, x, path, opset=17):
    options = {"dynamo": False, "opset_version": opset, "do_constant_folding": False, "input_names": ["x"]}
    torch.onnx.export(module, (x,), path, **options)
    return path


def errors(report):
    return [finding for finding in report.models[0].findings if finding.severity == "error"]


def causes(report):
    return sorted((finding.rule, finding.cause, finding.layer) for finding in errors(report))


def cases(*ranks):
    return [pytest.param(rank, key, id=f"{rank + 2}-{key[1]}-{key[2]}") for rank in ranks for key in originals(rank)]


@pytest.mark.parametrize(("rank", "key"), cases(1, 2, 3))
def test_a_mistake_in_a_module_is_named(rank, key):
    x = samples(rank)
    report = bndiag.compare(net(rank), ref=dump_of(net(rank, **originals(rank)[key]), x), device="cpu")
    assert [(rule, cause, place.partition(":")[0]) for rule, cause, place in causes(report)] == [key]


@pytest.mark.parametrize(("rank", "key"), cases(2))
@pytest.mark.slow
def test_a_mistake_is_named_from_the_outputs_and_fixed(rank, key, tmp_path):
    x, fixed = samples(rank), tmp_path / "fixed.onnx"
    dump = dump_of(net(rank, **originals(rank)[key]), x, every_layer=False)
    port = exported(net(rank), x, tmp_path / "port.onnx", opset=11 if key[2] == "act" else 17)
    (change,) = bndiag.fix(port, fixed, ref=dump, device="cpu").models[0].repair.changes
    assert (change.kind, change.layer.split("/")[1]) == (key[0], key[2])
    onnx.checker.check_model(fixed, full_check=True)
    np.testing.assert_allclose(run_onnx(fixed, {"x": x.numpy()})[0], dump["output"], atol=1e-5)


def many_mistakes():
    keys = [key for key in originals(2) if key[1] in ("scale", "count-include-pad", "coordinates", "flatten-order")]
    changes = {name: change for key in keys for name, change in originals(2)[key].items()}
    return net(2, stem=padded((0, 1)), bn=having(eps=1e-3), act=instead(nn.ReLU6()), **changes).append(nn.Softmax(1))


@pytest.mark.parametrize("reference", ["dump", "model"])
@pytest.mark.slow
def test_one_run_finds_all_and_fix_corrects_them(reference, tmp_path):
    x, original, fixed = samples(2), many_mistakes(), tmp_path / "fixed.onnx"
    keywords = {"ref": dump_of(original, x)} if reference == "dump" else {"ref": original, "inputs": x}
    port = exported(net(2), x, tmp_path / "port.onnx")
    report = bndiag.compare(port, device="cpu", **keywords)
    rules = "activation epsilon input output padding pooling resize"
    if reference == "model":  # No weight lies between the scaling and the padding, so their steps are shown together.
        rules = "activation epsilon graph output pooling resize"
    assert [finding[0] for finding in causes(report)] == [
        *(f"{each}-mismatch" for each in rules.split()),
        "weight-layout",
    ]
    assert f"With all {len(rules.split()) + 1} differences corrected" in report.models[0].drift.summary
    bndiag.fix(port, fixed, device="cpu", **keywords)
    np.testing.assert_allclose(run_onnx(fixed, {"x": x.numpy()})[0], original(x).detach(), atol=1e-6)


def test_a_finding_gives_both_settings_and_the_line():
    (finding,) = errors(bndiag.compare(net(2), ref=dump_of(net(2, stem=padded((0, 1))), samples(2)), device="cpu"))
    assert finding.message.startswith("stem pads (1, 1); the reference pads (0, 1), as TensorFlow's `same` does")
    assert finding.remedy == "use F.pad(x, (0, 1, 0, 1)) and padding=0"


def stack(activation, pool=None):
    torch.manual_seed(0)
    blocks = [module for _ in range(4) for module in (nn.Conv2d(3, 3, 3, padding=1), activation())]
    return nn.Sequential(*blocks, *(pool or [])).eval()


@pytest.mark.parametrize("every_layer", [True, False])
def test_one_mistake_in_every_layer_is_one_finding(every_layer):
    dump = dump_of(stack(lambda: nn.LeakyReLU(0.1)), samples(2), every_layer)
    (finding,) = errors(bndiag.compare(stack(nn.LeakyReLU), ref=dump, device="cpu"))
    assert (finding.cause, finding.steps) == ("slope", ("1", "3", "5", "7"))


@pytest.mark.parametrize("every_layer", [True, False])
@pytest.mark.parametrize("pooled", [True, False])
def test_ceil_mode_is_named_though_it_changes_shapes(every_layer, pooled, tmp_path):
    def build(ceil_mode):
        torch.manual_seed(1)
        return stack(
            nn.Tanh, [nn.MaxPool2d(3, 2, ceil_mode=ceil_mode), nn.Conv2d(3, 8, 1), *[nn.AdaptiveAvgPool2d(1)] * pooled]
        )

    x, fixed = samples(2), tmp_path / "fixed.onnx"
    dump, port = dump_of(build(True), x, every_layer), exported(build(False), x, tmp_path / "port.onnx")
    assert causes(bndiag.compare(port, ref=dump, device="cpu")) == [("pooling-mismatch", "ceil-mode", "/8/MaxPool")]
    bndiag.fix(port, fixed, ref=dump, device="cpu")
    np.testing.assert_allclose(run_onnx(fixed, {"x": x.numpy()})[0], dump["output"], atol=1e-6)


@pytest.mark.parametrize("as_file", [False, True])
def test_dropout_that_is_still_on(as_file, tmp_path):
    port = net(2, act2=lambda m: nn.Sequential(m, Do(lambda x: F.dropout(x, 0.2))))
    port = exported(port, samples(2), tmp_path / "port.onnx") if as_file else port
    report = bndiag.compare(port, ref=dump_of(net(2), samples(2)), device="cpu")
    assert [finding[:2] for finding in causes(report)] == [("activation-mismatch", "dropout")]


@pytest.mark.parametrize(
    ("given", "relation"),
    [
        (lambda x: x * 255, "is x / 255"),
        (lambda x: x.flip(1), "channels reversed"),
        (torch.rand_like, "no plain relation"),
    ],
)
@pytest.mark.slow
def test_another_input_than_the_dumps_is_said_first(given, relation):
    x = samples(2)
    dump = dump_of(net(2, stem=padded((0, 1))), x)
    first, second = errors(bndiag.compare(net(2), inputs=given(x), ref=dump, device="cpu"))
    assert (first.cause, second.cause) == ("other-input", "tensorflow-same")
    assert relation in first.message


def test_the_dumps_input_may_be_one_before_its_preprocessing():
    x = samples(2)
    dump = dump_of(net(2, scale=instead(Do(lambda x: x / 255)), up=having(align_corners=True)), x * 255)
    assert causes(bndiag.compare(net(2), inputs=x, ref=dump, device="cpu")) == [
        ("resize-mismatch", "coordinates", "up")
    ]


def test_what_nothing_fits_lists_every_step_that_it_may_lie_in():
    original = net(2, flatten=instead(Do(lambda x: x.flip(2).flatten(1))))
    dump = {key: each for key, each in dump_of(original, samples(2)).items() if key != "layer_12"}
    (finding,) = errors(bndiag.compare(net(2), ref=dump, device="cpu"))
    assert (finding.rule, finding.steps) == ("unexplained-drift", ("flatten:view", "dense"))


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        ({"mix": weight(lambda w: w + (w == w.max()))}, "values", "mix.weight differs from the reference's by"),
        ({"act2": instead(nn.Softmax(2))}, "attribute", "Softmax(axis=1); the reference computes Softmax(axis=2)"),
        ({"pool": instead(Do(lambda x: x**3))}, "constant", "Pow(Y=2); the reference computes Pow(Y=3)"),
    ],
)
def test_a_reference_model_shows_plain_differences(change, cause, words, tmp_path):
    x, usual = samples(2), {"act2": instead(nn.Softmax(1)), "pool": instead(Do(lambda x: x**2))}
    port, original = (
        exported(net(2, **usual), x, tmp_path / "a.onnx"),
        exported(net(2, **usual | change), x, tmp_path / "b.onnx"),
    )
    (finding,) = errors(bndiag.compare(port, inputs=x, ref=original, device="cpu"))
    assert (finding.rule, finding.cause) == ("weight-mismatch" if cause == "values" else "graph-mismatch", cause)
    assert words in finding.message
    assert (
        bndiag.fix(port, tmp_path / "c.onnx", inputs=x, ref=original, device="cpu").models[0].repair.drift_after < 1e-6
    )


def test_for_a_checkpoint_fix_gives_the_lines(tmp_path):
    torch.save(net(2).state_dict(), tmp_path / "port.pt")
    dump = dump_of(net(2, act=instead(nn.ReLU6())), samples(2))
    report = bndiag.fix(
        tmp_path / "port.pt", tmp_path / "fixed.pt", ref=dump, factory=f"{__name__}:image_net", device="cpu"
    )
    assert report.models[0].repair.source_changes == ("# act: use nn.ReLU6()",)


def image_net():
    return net(2)


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "key"), cases(2))
def test_a_mistake_is_named_on_a_gpu(rank, key):
    dump = dump_of(net(rank, **originals(rank)[key]), samples(rank))
    assert [finding[:2] for finding in causes(bndiag.compare(net(rank), ref=dump, device="cuda"))] == [key[:2]]


@pytest.mark.gpu
def test_many_mistakes_are_fixed_on_a_gpu(tmp_path):
    x, original, fixed = samples(2), many_mistakes(), tmp_path / "fixed.onnx"
    bndiag.fix(exported(net(2), x, tmp_path / "port.onnx"), fixed, inputs=x, ref=original, device="cuda")
    np.testing.assert_allclose(run_onnx(fixed, {"x": x.numpy()})[0], original(x).detach(), atol=1e-6)


def test_tensorflows_padding_is_fixed_for_every_size(tmp_path):
    def graph(**padding):
        built = Graph(("n", 4, "h", "w"))
        built.add("Conv", "x", images(4, shape=(4, 3, 3)), strides=[2, 2], **padding)
        return built

    original, odd = graph(auto_pad="SAME_UPPER"), images(shape=(4, 9, 9))
    port = graph(pads=[1] * 4).save(tmp_path)
    bndiag.fix(
        port, tmp_path / "fixed.onnx", inputs=images(), ref=original.save(tmp_path / "original.onnx"), device="cpu"
    )
    np.testing.assert_allclose(run_onnx(tmp_path / "fixed.onnx", {"x": odd})[0], original.run(odd)[0], atol=1e-6)


def test_a_reference_model_shows_an_activation_that_these_inputs_do_not():
    report = bndiag.compare(stack(nn.ReLU), inputs=samples(2) / 4, ref=stack(nn.ReLU6), device="cpu").models[0]
    (finding,) = (finding for finding in report.findings if finding.severity != "note")
    assert (report.status, finding.severity, finding.steps) == ("passed", "warning", ("1", "3", "5", "7"))


def test_other_samples_than_the_dumps_are_refused():
    with pytest.raises(bndiag.BndiagError, match="not the dump's own input: it has 2 samples"):
        bndiag.compare(net(2), inputs=samples(2)[:2], ref=dump_of(net(2), samples(2)), device="cpu")


def test_two_mistakes_in_a_folded_convolution(tmp_path):
    """The dump's tensor before the batch norm has no counterpart, though it has the shape of one."""
    x, original = samples(2), net(2, scale=instead(Do(lambda x: 2 * x - 1)), stem=padded((0, 1)))
    torch.onnx.export(net(2), (x,), tmp_path / "port.onnx", dynamo=False)
    report = bndiag.compare(tmp_path / "port.onnx", ref=dump_of(original, x), device="cpu")
    assert [finding[1] for finding in causes(report)] == ["scale", "tensorflow-same"]
