import json

import numpy as np
import pytest
import torch

import bndiag
from bndiag.probing.cases import answers, matrix, named
from bndiag.probing.judging import Results, judge
from bndiag.probing.other_norms import judge_norm, norm_cases
from bndiag.probing.torch_kernel import TorchKernel
from bndiag.probing.worker import _tf32_default
from bndiag.records import Probe
from tests.probing import broken_kernels as broken


def probed(function, name):
    kernel = TorchKernel(torch.device("cpu"), function, "mine")
    cases = [each for each in named() if each.name == name]
    return [probe for case in cases for probe in judge(case, kernel.run(case, False), "mine", "cpu", strict=True)]


@pytest.mark.parametrize(
    ("name", "function", "words"),
    [
        ("inference-gradient", broken.zero_gradient, "grad_x is 0 where it should be 1.99998"),
        ("no-running-statistics", broken.needs_statistics, "running statistics are required"),
        ("tiny-variance", lambda x, mean, *rest: broken.epsilon_outside(x, mean + 1e-4, *rest), "y is"),
        ("epsilon-clamp", broken.clamps_epsilon, "epsilon 1e-12 is clamped to 1e-05"),
        ("subnormal-variance", broken.clamps_epsilon, "clamped"),
        ("training-float64", broken.unwritten, "-6.27744e+66, which is unwritten memory"),
        ("training-float64", broken.overwrites_its_input, "overwrote x"),
        ("training-float64", broken.forgets_to_update, "no known rule"),
        ("channels-last-backward", broken.wrong_backward_layout, "grad_"),
        ("fp16-large-variance", broken.one_pass, "y is"),
        ("large-mean", broken.halves_its_input, "y is"),
        ("many-elements", lambda x, m, v, scale, *rest: broken.batch_norm(x, m, v, scale.abs(), *rest), "y is"),
        ("many-elements", broken.one_block, "y is 0"),
        ("large-mean", broken.other_shape, "the output is 192, not 4x3x4x4"),
        ("large-mean", broken.other_type, "torch.float64, not torch.float32"),
        ("epsilon-clamp", broken.breaks_on_channels_last, "it raised RuntimeError"),
    ],
)
def test_each_named_probe_fails_on_a_broken_kernel_and_passes_on_torchs(name, function, words):
    assert any(each.status == "fail" and words in each.note for each in probed(function, name))
    assert {each.status for each in probed(torch.nn.functional.batch_norm, name)} == {"pass"}


def test_the_ranks_with_a_wrong_gradient_are_told_apart():
    assert [each.rank for each in probed(broken.zero_gradient, "inference-gradient") if each.status == "fail"] == [
        2,
        4,
        5,
    ]


def test_a_known_weakness_passes_with_its_size():
    (probe,) = probed(broken.one_pass, "large-mean")
    assert (probe.status, probe.weakness, "off by" in probe.note) == ("pass", True, True)


@pytest.mark.parametrize(
    ("dtype", "status", "weak"), [("float32", "pass", False), ("float16", "pass", True), ("bfloat16", "fail", False)]
)
def test_tf32_is_told_from_fp32_and_from_worse(dtype, status, weak):
    class Rounding(TorchKernel):
        def convolve(self, x, weight):
            rounded = torch.tensor(x).to(getattr(torch, dtype)).double().numpy()
            return super().convolve(rounded * (1.01 if dtype == "bfloat16" else 1), weight)

    probe = _tf32_default(Rounding(torch.device("cpu")), Probe(name="", backend="", device="", status="skipped"))
    assert (probe.status, probe.weakness) == (status, weak)


def test_mpmaths_gradients_agree_with_autograd_on_the_plain_formula():
    case = next(each for each in matrix() if (each.dtype, each.mode, each.x.ndim) == ("float64", "batch", 4))
    leaves = [torch.tensor(each, requires_grad=True) for each in (case.x, case.scale, case.bias)]
    y = broken.one_pass(leaves[0], None, None, *leaves[1:], True, 0, case.epsilon)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(case.gradient))
    for name, expected in zip(("grad_x", "grad_scale", "grad_bias"), gradients, strict=True):
        np.testing.assert_allclose(answers(case)[name].value, expected, rtol=1e-11)


def test_this_machines_cpu_kernels_pass(cli, tmp_path):
    result = cli("probe", "--device", "cpu", "--report", tmp_path / "probes.json")
    probes = json.loads((tmp_path / "probes.json").read_text())["probes"]
    assert (result.status, max(map(len, result.out.splitlines())) <= 80) == (0, True)
    assert probes[0].keys() >= {
        "name",
        "backend",
        "device",
        "dtype",
        "layout",
        "rank",
        "mode",
        "status",
        "error",
        "kernel",
    }
    statuses = {(probe["backend"], probe["dtype"], probe["status"]) for probe in probes if probe["name"] == "matrix"}
    assert {each for each in statuses if each[1] == "bfloat16"} == {
        ("torch", "bfloat16", "pass"),
        ("onnxruntime", "bfloat16", "unsupported"),
    }
    assert all(probe["weakness"] for probe in probes if probe["name"] == "denormal-flushing")
    for kind in ("layer", "rms", "group"):
        passed = (
            probe for probe in probes if (probe["name"], probe["status"]) == (f"{kind}-norm-fp16-overflow", "pass")
        )
        assert {each["backend"] for each in passed} == {"torch", "onnxruntime"}
    assert np.float32(1e-40) > 0  # the switch stayed in the child


def test_a_crash_fails_one_case_and_the_rest_still_run(cli):
    result = cli("probe", "--kernel", "tests.probing.broken_kernels:crashes", "--device", "cpu", "--format", "json")
    failed = [probe for probe in result.json["probes"] if probe["status"] != "pass"]
    assert (result.status, [each["name"] for each in failed]) == (1, ["training-float64"])
    assert "crashed" in failed[0]["note"]


@pytest.mark.parametrize(
    ("kernel", "words"), [("nothing:f", "No module named"), ("math:sqrt", "no probe could be run")]
)
def test_a_kernel_that_cannot_be_called_is_refused(cli, kernel, words):
    cli("probe", "--kernel", kernel, "--device", "cpu").assert_refused(words)


@pytest.mark.slow
def test_a_kernel_may_leave_out_a_type_but_not_nearly_everything(cli):
    results = [
        cli("probe", "--kernel", f"{broken.__name__}:{name}", "--device", "cpu")
        for name in ("float32_alone", "hardly_anything")
    ]
    assert ([result.status for result in results], "it ran only 7 of" in results[1].words) == ([0, 1], True)


def test_a_runtime_that_was_asked_for_and_runs_nothing_is_refused(monkeypatch):
    def run(job):
        ran = (
            {"status": "pass", "error": 0.0}
            if job.backend == "torch"
            else {"status": "unsupported", "note": "no CUDA provider"}
        )
        return [Probe(name="matrix", backend=job.label, device=job.device, direction="forward", **ran)]

    monkeypatch.setattr("bndiag.probing.children._run", run)
    with pytest.raises(bndiag.BndiagError, match=r"onnxruntime on cpu \(no CUDA provider"):
        bndiag.probe(device="cpu")


def test_a_failure_is_shown_with_its_own_runtimes_text(cli, monkeypatch):
    def run(job):
        ran = (
            {"status": "pass", "note": "torch's timing"}
            if job.backend == "torch"
            else {"status": "fail", "note": "y is 0"}
        )
        return [
            Probe(
                name=each, backend=job.label, device=job.device, dtype="float16", direction="forward", error=0.0, **ran
            )
            for each in ("matrix", "backward")
        ]

    monkeypatch.setattr("bndiag.probing.children._run", run)
    assert "FAIL backward onnxruntime, cpu: y is 0" in cli("probe", "--device", "cpu").words


def test_a_kernel_in_another_language_is_judged_through_files(cli, tmp_path):
    folder = tmp_path / "cases"
    assert cli("probe", "--export", folder).status == 0
    cli("probe", "--check", folder).assert_refused("no probe could be run")
    cases = [case for case in json.loads((folder / "probes.json").read_text())["cases"] if case["dtype"] == "float32"]
    cases = [case for case in cases if (case["name"], case["mode"]) == ("matrix", "inference")]
    for case in cases:
        path, axis = folder / case["folder"], -1 if case["layout"] == "channels_last" else 1
        x, scale, bias, mean, variance = (
            np.fromfile(path / f"{n}.bin", "f") for n in ("x", "scale", "bias", "mean", "variance")
        )
        y = (np.moveaxis(x.reshape(case["shape"]), axis, -1) - mean) / np.sqrt(
            variance + case["epsilon"]
        ) * scale + bias
        np.ascontiguousarray(np.moveaxis(y, -1, axis)).tofile(path / "actual" / "y.bin")
    assert [probe.status for probe in bndiag.probe(check=folder).probes].count("pass") == len(cases) == 11
    np.save(path / "actual" / "y.npy", np.zeros(case["shape"]))
    assert cli("probe", "--check", folder).status == 1


def test_saved_statistics_are_not_judged_at_inference():
    case = next(each for each in matrix() if each.mode == "inference")
    arrays = {"y": answers(case)["y"].value, "saved_mean": np.zeros(3), "saved_inverse_std": np.zeros(3)}
    assert next(judge(case, Results("files", arrays), "files", "unknown")).status == "pass"


@pytest.mark.gpu
def test_the_gpus_kernels_run_and_are_named():
    probes = bndiag.probe(device="cuda").probes
    kernels = {probe.kernel for probe in probes if probe.status == "pass"}
    assert kernels >= {"cuDNN", "torch native CUDA", "onnxruntime CUDA", "onnxruntime CUDA, prefer_nhwc"}
    failed = {
        (probe.name, probe.dtype) for probe in probes if probe.status == "fail" and probe.backend.startswith("torch")
    }
    assert failed <= {("group-norm-constant-rows", "float16")}
    x = torch.zeros(4, 8, 24, dtype=torch.float16, device="cuda")
    assert bool(failed) == torch.nn.functional.group_norm(x, 2, eps=1e-12).isnan().any()
    assert all(probe.weakness for probe in probes if probe.name == "tf32-default")


def in_fp16_throughout(case):
    x = torch.tensor(case.x).to(getattr(torch, case.dtype))
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).mean(-1, keepdim=True) + torch.tensor(case.epsilon).to(x)).sqrt()


def in_one_pass(case):
    x = torch.tensor(case.x).float()
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / (((x * x).mean(-1, keepdim=True) - mean * mean).relu() + case.epsilon).sqrt()


@pytest.mark.parametrize(
    ("kernel", "failed", "one_pass"),
    [
        (in_fp16_throughout, {"layer-norm-constant-rows", "layer-norm-fp16-overflow"}, set()),
        (in_one_pass, set(), {"layer-norm-large-mean"}),
    ],
)
def test_the_layer_norm_probes_tell_kernels_apart(kernel, failed, one_pass):
    cases = [each for each in norm_cases() if each.norm.kind == "layer_norm"]
    results = (Results("", {"y": kernel(case).double().numpy() * case.scale + case.bias}) for case in cases)
    probes = [judge_norm(case, each, "", "cpu") for case, each in zip(cases, results, strict=True)]
    assert {probe.name for probe in probes if probe.status == "fail"} == failed
    assert {probe.name for probe in probes if "E[x^2]" in (probe.note or "")} == one_pass


def test_a_constant_row_in_fp16_may_lose_only_what_float32_does():
    case = [each for each in norm_cases() if each.name == "layer-norm-constant-rows"][-1]
    gain = np.float32(case.scale / np.sqrt(case.epsilon))
    fused = case.x * gain + (np.float32(case.bias) - np.float32(case.x) * gain)
    sound, wrong = (judge_norm(case, Results("", {"y": y}), "", "cpu") for y in (fused, fused + 30_000))
    assert (case.dtype, sound.status, sound.weakness, wrong.status) == ("float16", "pass", True, "fail")
