"""Each norm is one layer with a kind, however it is written, and nothing else is taken for one."""

import mpmath
import numpy as np
import pytest
import torch
from torch import nn

import bndiag
from tests.graphs import Graph, images
from tests.normed import FORMS, WIDTH, Net, Written, by_std, exported, mean, rows, unbiased
from tests.reading import alarms, findings, scanned

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SCALE, BIAS = np.linspace(0.5, 1.5, 6, dtype=np.float32), np.linspace(-1, 1, 6, dtype=np.float32)


def assert_measured(report, kind, epsilons):
    layers = sorted(report.layers_without_statistics, key=lambda each: each.position)
    assert [layer.kind for layer in layers] == [kind] * len(epsilons)
    assert [layer.epsilon for layer in layers] == pytest.approx(epsilons)
    assert all(0 < layer.local_error < 1e-6 and layer.mpmath_checked and layer.share is not None for layer in layers)
    assert (alarms(report), findings(report, "no-batch-norm")) == ([], [])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
def test_modules(form, device):
    kind, make = FORMS[form]
    report = scanned(Net(make(0.125), make(0.125)), rows(), device=device)
    assert_measured(report, kind, [0.125] * 2)
    assert {norm.id for norm in report.layers_without_statistics} == {"norms.0", "norms.1"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("form", [each for each in FORMS if each != "RMSNorm"])
def test_traced_exports(tmp_path, form, opset, device):
    kind, make = FORMS[form]
    path = exported(Net(make(0.125), make(0.125)), tmp_path, opset)
    assert_measured(scanned(path, rows(), device=device), kind, [0.125] * 2)


@pytest.mark.parametrize("opset", [18, 23])
def test_default_exports(tmp_path, opset):
    net = Net(*(make(0.125) for _, make in FORMS.values()))
    report = scanned(exported(net, tmp_path, opset, dynamo=True), rows())
    layers = sorted(report.layers_without_statistics, key=lambda each: each.position)
    assert [(layer.kind, layer.epsilon) for layer in layers] == [(kind, 0.125) for kind, _ in FORMS.values()]
    assert alarms(report) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("op", "operands", "domain", "kind"),
    [
        ("SimplifiedLayerNormalization", [SCALE], "", "rms_norm"),
        ("SkipLayerNormalization", ["x", SCALE, BIAS, BIAS], "com.microsoft", "layer_norm"),
        ("SkipSimplifiedLayerNormalization", ["x", SCALE], "com.microsoft", "rms_norm"),
    ],
)
def test_onnxruntimes_fused_nodes(tmp_path, op, operands, domain, kind, device):
    graph = Graph(("n", 5, 6))
    graph.add(op, graph.add("Tanh", "x"), *operands, domain=domain, epsilon=0.125)
    assert_measured(scanned(graph.save(tmp_path), images(3, shape=(5, 6)), device=device), kind, [0.125])


def test_onnxruntimes_fused_embedding(tmp_path):
    graph = Graph()
    graph.inputs.clear()
    tables = [graph.random.normal(0, 1, (size, 6)).astype(np.float32) for size in (50, 300, 2)]
    given = [graph.add_input(name, ("n", 7), np.int32) for name in ("input_ids", "segment_ids")]
    options = {"domain": "com.microsoft", "epsilon": 0.125, "outputs": ["y", "lengths"]}
    graph.add("EmbedLayerNormalization", *given, *tables, SCALE, BIAS, **options)
    assert_measured(scanned(graph.save(tmp_path)), "layer_norm", [0.125])


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, m: x / (mean(x.abs()) + 1e-5),
        lambda x, m: x / (x.pow(2).sum(-1, keepdim=True) + 1e-5).sqrt(),
        lambda x, m: x * (mean(x.pow(2)) + 1e-5).sqrt(),
        lambda x, m: x.tanh() / (mean(x.pow(2)) + 1e-5).sqrt(),
    ],
    ids=["mean size", "unit length", "multiplied", "of another value"],
)
def test_look_alikes_are_not_measured_as_what_they_are_not(tmp_path, formula):
    net = Net(Written(formula))
    for model in (net, exported(net, tmp_path)):
        report = scanned(model, rows())
        assert (alarms(report), report.layers_without_statistics) == ([("no-batch-norm", None)], ())


@pytest.mark.parametrize("exact", [False, True])
def test_the_error_and_the_statistics_are_those_that_mpmath_gives(tmp_path, exact):
    graph, x = Graph(), images(4)
    graph.add("LayerNormalization", "x", SCALE, BIAS, epsilon=0.125)
    errors, variances, squares = [], [], []
    with mpmath.workdps(50):
        for inputs, outputs in zip(x.reshape(-1, 6).tolist(), graph.run(x)[0].reshape(-1, 6).tolist(), strict=True):
            centred = [given - mpmath.fsum(inputs) / 6 for given in inputs]
            squares += [each**2 for each in centred]
            variances.append(mpmath.fsum(squares[-6:]) / 6)
            terms = zip(centred, outputs, SCALE.tolist(), BIAS.tolist(), strict=True)
            root = mpmath.sqrt(variances[-1] + 0.125)
            errors += [abs(out - (each / root * gain + shift)) for each, out, gain, shift in terms]
    (found,) = scanned(graph.save(tmp_path), x, exact=exact).layers_without_statistics
    expected = [float(each) for each in (max(errors), min(variances), max(squares))]
    assert [found.max_abs_error, found.min_variance, found.max_square] == pytest.approx(expected, rel=1e-6, abs=0)
    assert found.mpmath_checked == (len(errors) if exact else 6)


def test_a_shared_module_is_one_layer_and_a_bare_call_is_one_too():
    shared = nn.LayerNorm(WIDTH)
    net = Net(shared, shared, Written(lambda x, m: torch.group_norm(torch.layer_norm(x, (WIDTH,)), 2)))
    assert sorted(norm.kind for norm in scanned(net, rows()).layers_without_statistics) == [
        "group_norm",
        "layer_norm",
        "layer_norm",
    ]


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras_files(tmp_path, suffix):
    keras = pytest.importorskip("tests.originals").keras
    layers = keras.layers
    norms = [
        layers.LayerNormalization(epsilon=1e-6, name="first"),
        layers.GroupNormalization(2, name="second"),
        layers.BatchNormalization(name="third"),
        layers.RMSNormalization(name="fourth"),
        layers.LayerNormalization(center=False, scale=False, name="fifth"),
    ]
    keras.Sequential([keras.Input((5, 5, 4)), *norms]).save(path := tmp_path / f"model{suffix}")
    (report,) = bndiag.scan(path, static=True).models
    assert [layer.name for layer in report.layers] == ["third"]
    assert {norm.name: (norm.kind, norm.epsilon) for norm in report.layers_without_statistics} == {
        "first": ("layer_norm", 1e-6),
        "second": ("group_norm", 1e-3),
        "fourth": ("rms_norm", 1e-6),
        "fifth": ("layer_norm", 1e-3),
    }


@pytest.mark.parametrize(
    ("back", "kind"),
    [
        ([2, 4, 6, 8], "group_norm"),
        ([0, -1, 6, 8], "group_norm"),
        ([2, 4, 8, 6], "instance_norm"),
        ([2, -1], "instance_norm"),
    ],
)
def test_a_group_norm_gives_its_shape_back(tmp_path, back, kind):
    graph = Graph((2, 4, 6, 8))
    groups = graph.add("Reshape", graph.conv("x"), np.array([0, 2, -1]))
    normed = graph.add("InstanceNormalization", groups, np.ones(2, "f"), np.zeros(2, "f"), epsilon=0.125)
    graph.add("Reshape", normed, np.array(back))
    assert_measured(scanned(graph.save(tmp_path)), kind, [0.125])


def test_a_group_norm_exported_with_fixed_shapes(tmp_path):
    torch.onnx.export(Net(nn.GroupNorm(3, WIDTH, 0.125)), (torch.tensor(rows()),), tmp_path / "m.onnx", dynamo=False)
    assert_measured(scanned(tmp_path / "m.onnx"), "group_norm", [0.125])


def test_a_layer_norm_node_may_have_a_scale_for_each_channel(tmp_path):
    graph = Graph(("n", 6, 6, 6))
    graph.add("LayerNormalization", "x", SCALE[:, None, None], BIAS[:, None, None], axis=1, epsilon=0.125)
    assert_measured(scanned(graph.save(tmp_path)), "layer_norm", [0.125])


def test_default_exports_of_var_and_std_with_a_dynamic_batch(tmp_path):
    def together(x, m):
        variance, centre = torch.var_mean(x, -1, keepdim=True, correction=0)
        return (x - centre) * (variance + m.variance_epsilon).rsqrt() * m.weight + m.bias

    net = Net(*(Written(each, epsilon=0.125) for each in (by_std, unbiased, together)))
    options = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},), "verbose": False}
    torch.onnx.export(net, (torch.tensor(rows()),), path := tmp_path / "model.onnx", **options)
    assert_measured(scanned(path, rows()), "layer_norm", [0.125] * 3)
