import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import bndiag
import bndiag.commands.gate
from bndiag import BndiagError
from bndiag.testing import assert_no_drift
from tests.docs import ROOT
from tests.graphs import Graph, chain, images, make_constant
from tests.nets import batch, small_net

BASELINE = ["--baseline", "base.json", "--device", "cpu"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """healthy.onnx, fragile.onnx (a warning), broken.onnx (an error) and folded.onnx, in models/."""
    monkeypatch.chdir(tmp_path)
    for name in (".git", "models"):
        Path(name).mkdir()
    chain().save(Path("models/healthy.onnx"))
    (fragile := with_variance(1e6)).weights["bn0.variance"][0] = -1e-7
    fragile.weights["bn0.scale"][0] = 1e-3
    fragile.save(Path("models/fragile.onnx"))
    broken = with_variance(1e-40, epsilon=0.0)
    broken.weights["bn1.scale"][2] = 0
    broken.save(Path("models/broken.onnx"))
    folded = Graph()
    folded.conv("x")
    folded.save(Path("models/folded.onnx"))
    np.save("x.npy", images())


def with_variance(value, **options):
    graph = chain(**options)
    graph.weights["bn1.variance"][2] = value
    return graph


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("healthy.onnx", 0),
        ("healthy.onnx --tolerance 1e-12", 1),
        ("healthy.onnx --fail-on warning --strict", 0),
        ("healthy.onnx --static --strict", 0),
        ("fragile.onnx", 0),
        ("fragile.onnx --fail-on warning", 1),
        ("fragile.onnx --precision fp16", 1),
        ("fragile.onnx --fail-on warning --ignore negative-variance", 0),
        ("broken.onnx", 1),
        ("broken.onnx --static", 1),
        ("broken.onnx --ignore subnormal-variance:bn1", 0),
        ("broken.onnx --ignore subnormal-variance:bn*", 0),
        ("broken.onnx --ignore subnormal-variance:bn2", 1),
        ("broken.onnx --ignore subnormal", 2),
        ("folded.onnx", 2),
        ("folded.onnx --allow-no-batch-norm --fail-on warning", 0),
        ("healthy.onnx --static --ref x.npy", 2),
        ("healthy.onnx --update-baseline", 2),
        ("healthy.onnx --baseline missing.json", 2),
    ],
)
def test_exit_status(cli, arguments, status):
    result = cli("gate", *f"models/{arguments}".split(), "--format", "json")
    assert (result.status, result.model["status"]) == (status, ["passed", "failed", "error"][status])
    assert bool(result.model["failures"]) == (status == 1)


def test_a_verdict_on_random_inputs_says_so(cli):
    assert "PASSED on random inputs" in cli("gate", "models/healthy.onnx").out.splitlines()[0]
    assert "random" not in cli("gate", "models/healthy.onnx", "--input", "x.npy").out


def test_ignoring_a_finding_keeps_it_visible_and_does_not_excuse_the_drift(cli):
    make_constant(chain(), 1).save(Path("constant.onnx"))
    result = cli("gate", "constant.onnx", "--ignore", "cancellation", "--device", "cpu")
    assert (result.status, "ignored cancellation at bn1" in result.words, "fails drift" in result.words) == (
        1,
        True,
        True,
    )


def test_strict_fails_on_what_was_skipped(cli):
    torch.save(small_net().state_dict(), "net.pth")
    assert [cli("gate", "net.pth", *flag).status for flag in ([], ["--strict"])] == [0, 1]


def test_a_folded_model_passes_against_a_dump(cli):
    assert cli("dump", "models/folded.onnx", "-o", "ref.npz").status == 0
    assert cli("gate", "models/folded.onnx", "--ref", "ref.npz", "--fail-on", "warning").status == 0


def test_one_broken_file_does_not_stop_the_rest_and_2_beats_1(cli):
    Path("models/empty.onnx").touch()
    result = cli("gate", "models")
    assert (result.status, len(result.err.splitlines())) == (2, 2)
    assert result.out.splitlines()[-2] == "5 models: 2 passed, 1 failed, 2 could not be checked"


def test_a_crash_exits_2_and_the_other_models_are_still_judged(cli, monkeypatch):
    real = bndiag.commands.gate.run
    monkeypatch.setattr(bndiag.commands.gate, "run", lambda job: real(job) if "broken" in job.model.path else 1 / 0)
    result = cli("gate", "models/healthy.onnx", "models/broken.onnx", "--format", "json")
    assert (result.status, [checked["status"] for checked in result.json["models"]]) == (2, ["error", "failed"])
    assert "Traceback" not in result.err


CONFIGURATION = """
tolerance = 1e-5
fail-on = "warning"
models = [
    {path = 'models\\healthy.onnx', input = "x.npy"},
    {path = "models/healthy.onnx", precision = "fp16", tolerance = 0.02},
    {path = "models/fragile.onnx", ignore = [{rule = "negative-variance", layer = "bn0", reason = "never halved"}]},
]
"""


@pytest.mark.parametrize(
    ("name", "header", "encoding"), [("pyproject.toml", "[tool.bndiag]", "utf-8-sig"), ("bndiag.toml", "", "utf-16")]
)
def test_each_configured_model_has_its_own_options_and_flags_override(cli, monkeypatch, name, header, encoding):
    Path(name).write_text(header + CONFIGURATION, encoding, newline="\r\n")
    monkeypatch.chdir("models")
    result = cli("gate", "--format", "json")
    runs = [
        (checked["run"]["precision"], checked["run"]["tolerance"], checked["run"]["input_source"])
        for checked in result.json["models"]
    ]
    assert (result.status, runs) == (0, [("fp32", 1e-5, "given"), ("fp16", 0.02, "random"), ("fp32", 1e-5, "random")])
    assert result.json["models"][2]["findings"][0]["suppressed"] == "never halved"
    assert cli("gate", "--tolerance", "1e-4").status == 1
    assert cli("gate", "fragile.onnx").status == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("tolerence = 1e-3", "did you mean tolerance?"),
        ("[[models]]\npath = 'm.onnx'\nprecission = 'fp16'", "did you mean precision?"),
        ("tolerance = '1e-3'", "must be a number"),
        ("trust = true", "unknown key 'trust'"),
        ("ignore = ['cancellation']", "needs a rule and a reason"),
        ("[[models]]\nseed = 1", "needs a path"),
        ("models = [", "not valid TOML"),
        ("input = 'gone.npy'", "bndiag.toml sets input: gone.npy: no such file"),
        ("[tool.bndaig]\ntolerance = 1e-9", "has no [tool.bndiag] table"),
    ],
)
def test_a_wrong_configuration_is_refused(cli, content, words):
    Path("bndiag.toml").write_text(content)
    cli("gate", "models/healthy.onnx").assert_refused(words)


def test_a_report_does_not_replace_a_configured_baseline(cli):
    Path("bndiag.toml").write_text("baseline = 'base.json'\nmodel = 'models/healthy.onnx'")
    assert cli("gate", "--update-baseline").status == 0
    cli("gate", "--report", "base.json").assert_refused("is an input")


def recorded(cli, graph):
    graph.save(Path("m.onnx"))
    assert cli("gate", "m.onnx", *BASELINE, "--update-baseline").status == 0


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (lambda: with_variance(-1e-7), "new warning negative-variance"),
        (lambda: with_variance(-1), "new error negative-variance"),
        (lambda: chain(epsilon=2e-5), "epsilon has changed from 1e-05 to 2e-05"),
        (lambda: chain(2), "baseline-change at bn2 this layer is gone"),
        (lambda: make_constant(chain(), 1), "the drift has grown from"),
    ],
)
def test_a_baseline_fails_on_what_has_changed(cli, later, words):
    recorded(cli, chain())
    assert cli("gate", "m.onnx", *BASELINE).status == 0
    later().save(Path("m.onnx"))
    result = cli("gate", "m.onnx", *BASELINE, "--tolerance", "0.5")
    assert (result.status, words in result.words) == (1, True)


def test_a_baseline_accepts_what_it_recorded_but_no_further_channel(cli):
    graph = make_constant(chain(), 1)
    recorded(cli, graph)
    result = cli("gate", "m.onnx", *BASELINE)
    assert (result.status, "[in the baseline]" in result.words) == (0, True)
    assert cli("gate", "m.onnx", *BASELINE, "--static").status == 0
    assert cli("gate", "m.onnx", *BASELINE, "--tolerance", "1e-6").status == 1
    make_constant(graph, 1, channel=3).save(Path("m.onnx"))
    assert cli("gate", "m.onnx", *BASELINE).status == 1


def test_other_kernels_and_inputs_neither_fail_nor_rewrite_a_baseline(cli, monkeypatch):
    recorded(cli, chain(8))
    before = Path("base.json").read_bytes()
    monkeypatch.chdir("models")
    for extra in (["--backend", "torch"], ["--seed", "5"], ["--update-baseline", "--seed", "1"]):
        assert cli("gate", "../m.onnx", "--baseline", "../base.json", "--strict", "--device", "cpu", *extra).status == 0
    assert Path("../base.json").read_bytes() == before


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_baseline_from_a_cpu_holds_on_a_gpu(cli, precision):
    chain(8, channels=32).save(Path("m.onnx"))
    models = ["m.onnx", ROOT / "sample_models/healthy.onnx", "models/fragile.onnx", "--precision", precision]
    assert cli("gate", *models, *BASELINE, "--update-baseline").status == 0
    result = cli("gate", *models, "--baseline", "base.json", "--device", "cuda", "--format", "json")
    assert [(checked["run"]["device"], checked["failures"]) for checked in result.json["models"]] == [
        ("cuda:0", [])
    ] * 3


def test_updating_keeps_other_models_and_never_replaces_another_file(cli):
    for name in ("healthy", "fragile"):
        assert cli("gate", f"models/{name}.onnx", *BASELINE, "--update-baseline").status == 0
    assert [checked["path"] for checked in json.loads(Path("base.json").read_text())["models"]] == [
        "models/fragile.onnx",
        "models/healthy.onnx",
    ]
    cli("gate", "models/healthy.onnx", "--baseline", "x.npy", "--update-baseline").assert_refused(
        "not a bndiag baseline"
    )


def test_a_baseline_of_format_1_still_opens_whole_also_from_windows(cli):
    shutil.copy(ROOT / "tests/fixtures/model.onnx", "model.onnx")
    Path("base.json").write_text((ROOT / "tests/fixtures/baseline-v1.json").read_text(), "utf-8-sig", newline="\r\n")
    assert cli("gate", "model.onnx", *BASELINE, "--strict").status == 0
    chain(1, epsilon=1e-3).save(Path("model.onnx"))
    assert cli("gate", "model.onnx", *BASELINE).status == 1
    Path("base.json").write_text('{"bndiag_baseline": 4}')
    cli("gate", "model.onnx", *BASELINE).assert_refused("upgrade bndiag")


def test_a_baseline_with_an_infinite_seed_is_refused(cli):
    content = (ROOT / "tests/fixtures/baseline-v2.json").read_text()
    Path("base.json").write_text(content.replace('"seed": 0', '"seed": 1e999'))
    cli("gate", "models/healthy.onnx", *BASELINE).assert_refused("damaged")


def test_assert_no_drift_fails_with_the_diagnosis():
    net = small_net()
    assert assert_no_drift(net, batch()).models[0].status == "passed"
    reference = {"input": batch(), "output": net(batch())}
    net[4].eps = 1e-2
    with pytest.raises(AssertionError, match=r"(?s)epsilon-mismatch at 4.*behaves as 1e-05.*fix: set epsilon"):
        assert_no_drift(net, ref=reference)


def test_assert_no_drift_never_passes_without_a_drift():
    torch.save(small_net().state_dict(), "net.pth")
    with pytest.raises(BndiagError, match="could not be measured"):
        assert_no_drift("net.pth")


def test_the_hook_lets_a_plain_tensor_through(tmp_path, cli):
    torch.save(torch.ones(3), path := tmp_path / "mean.pt")
    assert (cli("gate", "--static", "--allow-no-batch-norm", path).status, cli("gate", path).status) == (0, 2)
